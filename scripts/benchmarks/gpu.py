"""The rows of `gpu_check.py`. They need no download: Molmo-7B-D and Janus-Pro-7B get seeded weights."""

import math
import statistics

import torch
import torch.nn.functional as F
import transformers

import mm_models
from mm_models.engine.adapters import Adapters
from mm_models.engine.core import EngineCore
from mm_models.engine.limits import Limits
from mm_models.engine.prompt import Prompt
from mm_models.engine.request import TextRequest
from mm_models.engine.request_queue import Handle
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.integrations.transformers_generation import CACHE_NAME
from mm_models.processing.messages import user_message

from . import kernel, models, seeded_models
from .engine import exactly
from .timing import Bench, print_header, report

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


def decoding(bench, core, processor, peer, rows, length, steps):
    """Whole steps of the engine, with scheduling, sampling and text, against transformers' forward pass and argmax."""
    ids = models.prompts(bench, rows, length)["input_ids"]
    requests = add_requests(core, processor, ids, core.model.config.context_length)
    while not requests[-1].tokens:
        core.step()
    cache, written = transformers.DynamicCache(), []
    for piece in ids.split(PEER_PIECE, dim=1):
        logits = peer(piece, logits_to_keep=1, **{CACHE_NAME: cache}).logits
    written.append(logits.argmax(-1))

    def theirs():
        for _ in range(steps):
            written.append(peer(written[-1], **{CACHE_NAME: cache}).logits.argmax(-1))

    times, _ = bench.alternate(lambda: [core.step() for _ in range(steps)], theirs)
    keys = sum(len(request.sequences[0].pages) for request in requests) * core.runner.page_bytes
    read = keys + sum(weight.nbytes for weight in models.step_weights(core.model))
    times = [[seconds / steps for seconds in own] for own in times]
    share = f"{read / statistics.median(times[0]) / bench.bandwidth:.0%} of bandwidth"
    ours = torch.tensor([request.tokens[:steps] for request in requests])
    check = models.same_tokens(bench, ours, torch.cat(written[:steps], dim=1).cpu())
    report(f"Molmo-7B-D, a step of {rows} rows of {length} tokens", *times, share, check)
    for handle in list(core.jobs):
        core.end(handle)


def prefill(bench, core, processor, peer, rows, length):
    ids = models.prompts(bench, rows, length)["input_ids"]

    def ours():
        requests = add_requests(core, processor, ids, 1)
        while core.jobs:
            core.step()
        return torch.tensor([request.tokens for request in requests])

    times, tokens = bench.alternate(ours, lambda: peer(ids, logits_to_keep=1).logits.argmax(-1).cpu())
    rate = ids.numel() / statistics.median(times[0])
    products = 2 * sum(weight.numel() for weight in core.model.model.language_model.layers.parameters())
    share = f"{rate:.0f} tokens/s, {rate * products / bench.flops:.0%} of matmul speed"
    report(
        f"Molmo-7B-D, prefill of {rows} prompts of {length} tokens", *times, share, models.same_tokens(bench, *tokens)
    )


def molmo(bench, tiny):
    ours = seeded_models.seeded(seeded_models.molmo(**SMALL_MOLMO if tiny else {}), bench.device)
    limits = Limits(4 if tiny else 256, kv_memory=2**20 if tiny else 18 * 2**30, reuse_memory=0)
    core = EngineCore(ours, limits, Adapters(ours, {}))
    processor, peer = seeded_models.tiny_processor("molmo_d"), seeded_models.as_qwen2(ours)
    for rows in (1, 3) if tiny else (1, 64, 256):
        decoding(bench, core, processor, peer, rows, *((9, 2) if tiny else (900, 32)))
    prefill(bench, core, processor, peer, *((2, 9) if tiny else (8, 1000)))


def janus(bench, tiny):
    config, port = seeded_models.janus(None, large=True)
    ours, peer = seeded_models.pair(bench, shrunk(config) if tiny else config, port)
    processor, messages = seeded_models.tiny_processor("janus_pro_hf"), [user_message("A pear.")]
    ids = processor.apply_chat_template(messages, generation_mode="image", **MODEL_INPUTS)["input_ids"]
    ids = F.pad(ids, (0, 1), value=config.boi_token_id).to(bench.device)
    with mm_models.Engine(ours, processor, 16, kv_memory=2**20 if tiny else 12 * 2**30) as engine:
        for clients in (1, 2) if tiny else (1, 16):
            inputs = {"input_ids": ids.repeat(clients, 1), "attention_mask": torch.ones_like(ids).repeat(clients, 1)}

            def draw(clients=clients, **options):
                futures = [engine.draw(messages, seed=seed, **options) for seed in range(clients)]
                return torch.cat([future.result().tokens.flatten(1) for future in futures])

            greedy = draw(do_sample=False)  # it warms up, too
            ours_seconds = bench.seconds(draw)[0]
            peer_seconds, theirs = bench.seconds(lambda inputs=inputs: models.drawn_by_transformers(ours, peer, inputs))
            label = f"Janus-Pro-7B, pictures for {clients} clients on the engine"
            report(label, [ours_seconds], [peer_seconds], "", models.same_tokens(bench, greedy, theirs))


@torch.no_grad()
def run(tiny):
    bench = Bench("cuda", torch.bfloat16, repeats=1 if tiny else 3, layers=None)
    if tiny:
        print("Tiny sizes: these times mean nothing.")
        bench.bandwidth = bench.flops = math.nan
    print_header(bench)
    molmo(bench, tiny)
    janus(bench, tiny)
    kernel.kernel(bench, tiny)
