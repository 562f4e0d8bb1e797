"""The Triton kernel on BAGEL's and Mllama's masks, against SDPA with a dense mask and against FlexAttention."""

from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mm_models.bagel.blocks import arrange
from mm_models.layers.attend import triton_attention
from mm_models.layers.step import Step
from mm_models.layers.visibility import Visibility
from mm_models.mllama.cross_attention import visible_spans

from .timing import report

CALLS = 20  # in one timing, since a single call takes about a millisecond


def bagel_mask(device, scale=1):
    """An editing sample at 1024x1024: clean latents, patches, the instruction, noisy latents."""
    lengths = torch.tensor([4098, 4902, 40, 4098], device=device) // scale + 1
    block = torch.tensor([0, 1, -1, 2], device=device).repeat_interleave(lengths)[None]
    real = torch.ones_like(block, dtype=torch.bool)
    step = arrange(Step("triton", Visibility.causal(real, block.shape[1])), real, block, block == 2, ~real, 0)
    return step.visibility, 28, 4


def mllama_mask(device, scale=1):
    """Cross-attention of 2048 tokens to four pictures of four tiles each."""
    key_counts = torch.zeros(1, 2048 // scale, dtype=torch.long, device=device)
    key_counts[0, :: 512 // scale] = 6404 // scale
    return Visibility.spans(*visible_spans(key_counts), int(key_counts.sum())), 32, 8


def repeated(attention):
    return lambda: [attention() for _ in range(CALLS)][-1]


def compare(bench, name, visibility, heads, key_heads):
    def random(heads, length):
        return torch.randn(1, heads, length, 128, device=bench.device, dtype=bench.dtype)

    query, key, value = random(heads, visibility.queries), *(random(key_heads, visibility.keys) for _ in range(2))
    start, stop, expiry = visibility.start[0], visibility.stop[0], visibility.expiry[0]
    dense = visibility.dense()[:, None]
    blocks = create_block_mask(
        lambda b, h, q, k: (start[q] <= k) & (k < stop[q]) & (q < expiry[k]), 1, 1, *dense.shape[2:], bench.device
    )
    all_heads = [part.repeat_interleave(heads // key_heads, 1) for part in (key, value)]  # or SDPA stores every score
    peers = {
        "SDPA with a dense mask": partial(F.scaled_dot_product_attention, query, *all_heads, dense),
        "FlexAttention": partial(
            torch.compile(flex_attention, dynamic=False), query, key, value, block_mask=blocks, enable_gqa=True
        ),
    }
    ours = partial(triton_attention, query, key, value, visibility)
    times, outputs = bench.alternate(*map(repeated, (ours, *peers.values())))
    share = CALLS * 4 * heads * 128 * int(dense.sum()) / sorted(times[0])[len(times[0]) // 2] / bench.flops
    for index, peer in enumerate(peers, 1):
        torch.testing.assert_close(outputs[0], outputs[index], atol=2e-2, rtol=2e-2)
        report(
            f"{CALLS} calls on {name}, against {peer}",
            times[0],
            times[index],
            f"{share:.0%} of matmul speed",
            "within 2e-2",
        )


def kernel(bench):
    scale = 1 if bench.device == "cuda" else 256  # Triton's interpreter can only show that this runs
    compare(bench, "BAGEL's mask", *bagel_mask(bench.device, scale))
    compare(bench, "Mllama's mask", *mllama_mask(bench.device, scale))
