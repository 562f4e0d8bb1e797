"""The Triton kernel on BAGEL's and Mllama's masks, against SDPA with a dense mask and against FlexAttention."""

import statistics
from functools import partial

import torch
import torch.nn.functional as F
from torch.nn.attention.flex_attention import create_block_mask, flex_attention

from mm_models.bagel.blocks import arrange
from mm_models.core.model import Tokens
from mm_models.core.request_state import RequestState
from mm_models.layers.attend import triton_attention
from mm_models.layers.sdpa import sdpa_attention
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
    tokens = Tokens(block, block[..., None], real, block, opens_sequence=None)
    causal = Step("triton", Visibility.causal(real, block.shape[1]), positions=real.cumsum(1) - 1)
    return arrange(causal, tokens, RequestState(), block, noisy=block == 2, dropped=~real).visibility, 28, 4


def mllama_mask(device, scale=1):
    """Cross-attention of 2048 tokens to four pictures of four tiles each."""
    key_counts = torch.zeros(1, 2048 // scale, dtype=torch.long, device=device)
    key_counts[0, :: 512 // scale] = 6404 // scale
    return Visibility.spans(*visible_spans(key_counts), int(key_counts.sum())), 32, 8


def repeated(attention, calls):
    return lambda: [attention() for _ in range(calls)][-1]


def flex(query, key, value, visibility):
    start, stop, expiry = visibility.start[0], visibility.stop[0], visibility.expiry[0]

    def sees(batch, head, q, k):
        return (start[q] <= k) & (k < stop[q]) & (q < expiry[k])

    blocks = create_block_mask(sees, 1, 1, visibility.queries, visibility.keys, query.device)
    return partial(torch.compile(flex_attention, dynamic=False), query, key, value, block_mask=blocks, enable_gqa=True)


def compare(bench, name, visibility, heads, key_heads, tiny):
    def random(heads, length):
        return torch.randn(1, heads, length, 128, device=bench.device, dtype=bench.dtype)

    calls, heads, key_heads = (1, heads // key_heads, 1) if tiny else (CALLS, heads, key_heads)
    query, key, value = random(heads, visibility.queries), *(random(key_heads, visibility.keys) for _ in range(2))
    dense = visibility.dense()[:, None]
    all_heads = [part.repeat_interleave(heads // key_heads, 1) for part in (key, value)]  # or SDPA stores every score
    peers = {
        "SDPA with a dense mask": partial(F.scaled_dot_product_attention, query, *all_heads, dense),
        "the default backend": partial(sdpa_attention, query, key, value, visibility),
    }
    if not tiny:  # it compiles
        peers["FlexAttention"] = flex(query, key, value, visibility)
    ours = partial(triton_attention, query, key, value, visibility)
    times, outputs = bench.alternate(*(repeated(attention, calls) for attention in (ours, *peers.values())))
    share = calls * 4 * heads * 128 * int(dense.sum()) / statistics.median(times[0]) / bench.flops
    for index, peer in enumerate(peers, 1):
        torch.testing.assert_close(outputs[0], outputs[index], atol=2e-2, rtol=2e-2)
        label = f"{calls} calls on {name}, against {peer}"
        report(label, times[0], times[index], f"{share:.0%} of matmul speed", "within 2e-2")


@torch.no_grad()
def kernel(bench, tiny=False):
    tiny = tiny or bench.device != "cuda"  # Triton's interpreter can only show that this runs
    for name, mask in (("BAGEL's mask", bagel_mask), ("Mllama's mask", mllama_mask)):
        compare(bench, name, *mask(bench.device, scale=256 if tiny else 1), tiny)
