"""The rows of `gpu_check.py`. They need no download: Janus-Pro-7B gets seeded weights."""

import math
import tempfile

import torch
import transformers

import mm_models
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.processing.messages import user_message
from tests.checkpoints import build

from . import kernel, models, seeded_models
from .timing import Bench, print_header, report

REQUESTS, BATCH, TOKENS = 32, 8, 64


def shrunk(config):
    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    config.text_config.update(sizes | {"intermediate_size": 32, "num_key_value_heads": 2, "head_dim": 16})
    config.vision_config.update(sizes | {"projection_dim": 32, "image_size": 32, "num_image_tokens": 4})
    config.vq_config.update({"projection_dim": 32, "image_token_embed_dim": 32, "base_channels": 32, "num_patches": 2})
    return config


def engine(bench, ours, peer, requests, tokens):
    with tempfile.TemporaryDirectory() as folder:
        processor = transformers.AutoProcessor.from_pretrained(build("janus_pro_hf", folder))
    conversations = [[user_message(f"{number}. Tell a story.")] for number in range(requests)]
    options = models.GREEDY | {"max_new_tokens": tokens, "min_new_tokens": tokens}

    def padded_batches():
        batches = (conversations[start : start + BATCH] for start in range(0, requests, BATCH))
        inputs = (processor.apply_chat_template(batch, **MODEL_INPUTS).to(peer.device) for batch in batches)
        return torch.cat([peer.generate(**batch, **options)[:, -tokens:] for batch in inputs]).cpu()

    with mm_models.Engine(ours, processor, max_batch_size=BATCH, reuse_memory=0) as running:
        times, answers = bench.alternate(
            lambda: torch.tensor([answer.token_ids for answer in running.map(conversations, **options)]), padded_batches
        )
    label = f"Janus-Pro-7B, {requests} requests on the engine, against padded batches of {BATCH}"
    report(label, *times, "", models.same_tokens(bench, *answers))


@torch.no_grad()
def run(tiny):
    bench = Bench("cuda", torch.bfloat16, repeats=1 if tiny else 3, layers=None)
    config, port = seeded_models.janus(None, large=True)
    if tiny:
        print("Tiny sizes: these times mean nothing.")
        bench.bandwidth = bench.flops = math.nan
    print_header(bench)
    ours, peer = seeded_models.pair(bench, shrunk(config) if tiny else config, port)
    models.decode(bench, "Janus-Pro-7B, decoding with `optimize`", mm_models.optimize(ours), peer)
    models.drawing(bench, "Janus-Pro-7B, one picture with `optimize`", ours, peer, pictures=1)
    engine(bench, ours, peer, *((3, 4) if tiny else (REQUESTS, TOKENS)))
    del ours, peer
    kernel.kernel(bench, tiny)
