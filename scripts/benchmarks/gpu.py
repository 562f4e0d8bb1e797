"""The rows of `gpu_check.py`. They need no download: Molmo-7B-D and Janus-Pro-7B get seeded weights."""

import statistics
from contextlib import contextmanager
from functools import partial

import torch
import torch.nn.functional as F
import transformers

import mm_models
from mm_models.checkpoints.quantizer import round_weights
from mm_models.engine.adapters import Adapters
from mm_models.engine.core import EngineCore
from mm_models.engine.limits import Limits
from mm_models.engine.prompt import Prompt
from mm_models.engine.request import TextRequest
from mm_models.engine.request_queue import Handle
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.integrations.transformers_generation import CACHE_NAME
from mm_models.kernels.quantized import has_fp8
from mm_models.layers.sdpa import without_cudnn
from mm_models.processing.messages import user_message

from . import models, seeded_models
from .engine import exactly
from .timing import report

SMALL_MOLMO = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}
SMALL_MOLMO |= {
    "num_key_value_heads": 1,
    "embedding_size": 40000,
    "vision_backbone": {"image_num_layers": 1},
    "vit_layers": [-1],
}
PEER_PIECE = 128  # columns of a prefill, or 256 rows would not fit


def shrunk(config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.text_config.update(sizes | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16})
    config.vision_config.update(sizes | {"projection_dim": 32, "image_size": 32, "num_image_tokens": 4})
    config.vq_config.update({"projection_dim": 32, "image_token_embed_dim": 32, "base_channels": 32, "num_patches": 2})
    return config


def add_requests(core, processor, ids, tokens):
    requests = [TextRequest(core.model, processor, Prompt(row, []), exactly(tokens)) for row in ids.tolist()]
    for request in requests:
        core.add(Handle(), request)
    return requests


@contextmanager
def running(bench, core, processor, rows, length):
    """Requests whose prompts have been read."""
    ids = models.prompts(bench, rows, length)["input_ids"]
    requests = add_requests(core, processor, ids, core.model.config.context_length)
    while not requests[-1].tokens:
        core.step()
    yield ids, requests
    for handle in list(core.jobs):
        core.end(handle)


def share_of_bandwidth(bench, core, requests, times):
    keys = sum(len(request.sequences[0].pages) for request in requests) * core.runner.page_bytes
    read = keys + sum(weight.nbytes for weight in models.step_weights(core.model))
    return f"{read / statistics.median(times) / bench.bandwidth:.0%} of bandwidth"


def decoding(bench, core, processor, peer, rows, length, steps):
    """Whole steps of the engine, with scheduling, sampling and text, against transformers' forward pass and argmax."""
    with running(bench, core, processor, rows, length) as (ids, requests):
        cache, written = transformers.DynamicCache(), []
        for piece in ids.split(PEER_PIECE, dim=1):
            logits = peer(piece, logits_to_keep=1, **{CACHE_NAME: cache}).logits
        written.append(logits.argmax(-1))

        def theirs():
            for _ in range(steps):
                written.append(peer(written[-1], **{CACHE_NAME: cache}).logits.argmax(-1))

        times, _ = bench.alternate(lambda: [core.step() for _ in range(steps)], theirs)
        times = [[seconds / steps for seconds in own] for own in times]
        share = share_of_bandwidth(bench, core, requests, times[0])
    ours = torch.tensor([request.tokens[:steps] for request in requests])
    same = int((ours[:, 0] == written[0][:, 0].cpu()).sum())
    report(f"Molmo-7B-D, a step of {rows} rows of {length} tokens", *times, share, f"{same} first tokens equal")
    return times[0]


def first_tokens(core, processor, ids):
    requests = add_requests(core, processor, ids, 1)
    while core.jobs:
        core.step()
    return torch.tensor([request.tokens for request in requests])


def prefill(bench, core, processor, peer, ids):
    works = partial(first_tokens, core, processor, ids), lambda: peer(ids, logits_to_keep=1).logits.argmax(-1).cpu()
    times, (ours, theirs) = bench.alternate(*works)
    rate = ids.numel() / statistics.median(times[0])
    products = 2 * sum(weight.numel() for weight in core.model.model.language_model.layers.parameters())
    share = f"{rate:.0f} tokens/s, {rate * products / bench.flops:.0%} of matmul speed"
    label = f"Molmo-7B-D, prefill of {len(ids)} prompts of {ids.shape[1]} tokens"
    report(label, *times, share, f"{int((ours == theirs).sum())} first tokens equal")
    return times[0]


@torch.no_grad()
def molmo(bench, tiny):
    def core_for(rows, bits=None):
        model = seeded_models.seeded(seeded_models.molmo(**SMALL_MOLMO if tiny else {}), bench.device)
        if bits:
            round_weights(model, bits)
        limits = Limits(rows, kv_memory=2**20 if tiny else 2**30 + rows * 2**26, reuse_memory=0)
        return EngineCore(model, limits, Adapters(model, {}))

    batches, length, steps = ((1, 3), 9, 2) if tiny else ((1, 64, 256), 900, 16)
    ids = models.prompts(bench, *((2, 9) if tiny else (8, 1000)))["input_ids"]
    core, processor = core_for(max(batches)), seeded_models.tiny_processor("molmo_d")
    peer = seeded_models.as_qwen2(core.model)
    # cuDNN, which torch prefers on a Hopper, would plan anew for the peer at every step.
    with without_cudnn():
        one_row, *_ = (decoding(bench, core, processor, peer, rows, length, steps) for rows in batches)
        whole = prefill(bench, core, processor, peer, ids)
    del core, peer
    for bits in (8, 4, "fp8") if has_fp8(ids.device) else (8, 4):
        core = core_for(8, bits)
        with running(bench, core, processor, 1, length) as (_, requests):
            (times,), _ = bench.alternate(lambda core=core: [core.step() for _ in range(steps)])
            times = [seconds / steps for seconds in times]
            share = share_of_bandwidth(bench, core, requests, times)
        report(f"a step of 1 row with bits={bits}; our bfloat16", times, one_row, share, "")
        (times,), _ = bench.alternate(partial(first_tokens, core, processor, ids))
        report(f"prefill with bits={bits}; our bfloat16", times, whole, "", "")


@torch.no_grad()
def janus(bench, tiny):
    config, port = seeded_models.janus(None, large=True)
    ours = seeded_models.seeded(shrunk(config) if tiny else config, bench.device)
    with torch.device("meta"):  # its weights are others, since writing and reading ours would take a minute
        peer = port._from_config(
            port.config_class.from_dict(config.to_dict() | {"model_type": "janus"}), dtype=bench.dtype
        )
    for tensor in (*peer.to_empty(device=bench.device).eval().parameters(), *peer.buffers()):
        tensor.normal_(0, 0.02) if tensor.is_floating_point() else tensor.zero_()
    processor, messages = seeded_models.tiny_processor("janus_pro_hf"), [user_message("A pear.")]
    ids = processor.apply_chat_template(messages, generation_mode="image", **MODEL_INPUTS)["input_ids"]
    ids = F.pad(ids, (0, 1), value=config.boi_token_id).to(bench.device)
    with mm_models.Engine(ours, processor, 16, kv_memory=2**20 if tiny else 12 * 2**30) as engine:
        for clients in (1, 2) if tiny else (1, 16):
            inputs = {"input_ids": ids.repeat(clients, 1), "attention_mask": torch.ones_like(ids).repeat(clients, 1)}

            def draw(clients=clients, **options):
                futures = [engine.draw(messages, seed=seed, **options) for seed in range(clients)]
                return [future.result() for future in futures]

            draw(1)  # to warm up
            ours_seconds = bench.seconds(draw)[0]
            with without_cudnn():
                peer_seconds = bench.seconds(partial(models.drawn_by_transformers, ours, peer, inputs))[0]
            report(
                f"Janus-Pro-7B, pictures for {clients} clients on the engine", [ours_seconds], [peer_seconds], "", ""
            )
