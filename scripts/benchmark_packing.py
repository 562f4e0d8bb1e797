"""An epoch of LoRA on rows whose lengths vary eightfold, padded and packed.

Both sides get the same shuffled batches, take turns, and must give the same losses. The rows that are long enough
hold a picture. Its features are computed beforehand, and that time is printed apart, since packing cannot change it.
"""

import argparse
import statistics
import tempfile
from functools import partial
from random import Random

import numpy as np
import torch
from benchmarks.timing import Bench, spread
from peft import get_peft_model
from PIL import Image
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models

SPREAD = 8


def make_row(processor, tokens: int, seed: int) -> dict:
    """A conversation of this many tokens, whose answer takes what the question leaves."""
    picture = Image.fromarray(np.random.default_rng(seed).integers(0, 256, (64, 64, 3), dtype=np.uint8))
    question = [{"type": "text", "text": "What is this?"}]

    def row(content: list[dict], words: int) -> dict:
        answer = " ".join(["pear"] * words)
        return {"messages": [{"role": "user", "content": content}, {"role": "assistant", "content": answer}]}

    for content in ([{"type": "image", "image": picture}, *question], question):
        shortest = mm_models.ConversationCollator(processor)([row(content, 1)])["input_ids"].numel()
        if shortest <= tokens:
            return row(content, 1 + tokens - shortest)
    raise SystemExit(f"No row is as short as {tokens} tokens.")


def epoch(model, collate, batches: list[list[dict]]) -> list[float]:
    """Without the optimizer's step, so that every epoch starts from the same weights."""
    losses = []
    for rows in batches:
        loss = model(**{name: tensor.to(model.device) for name, tensor in collate(rows).items()}).loss
        loss.backward()
        model.zero_grad()
        losses.append(loss.item())
    return losses


@torch.no_grad()
def fill_cache(model, collate, rows: list[dict]) -> None:
    for row in rows:
        batch = {name: tensor.to(model.device) for name, tensor in collate([row]).items()}
        model(**batch, logits_to_keep=1)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolVLM-256M-Instruct")
    parser.add_argument("--rows", type=int, default=16)
    parser.add_argument("--batch-size", type=int, default=4)
    parser.add_argument("--shortest", type=int, default=40, help="tokens; the lengths are evenly spaced from here")
    parser.add_argument("--longest-edge", type=int, default=512)
    parser.add_argument("--repeats", type=int, default=3)
    options = parser.parse_args()

    device = "cuda" if torch.cuda.is_available() else "cpu"
    bench = Bench(device, torch.bfloat16 if device == "cuda" else torch.float32, options.repeats, None)
    processor = AutoProcessor.from_pretrained(options.model, longest_edge=options.longest_edge)
    model = AutoModelForCausalLM.from_pretrained(options.model, dtype=bench.dtype, device_map=device)
    model = get_peft_model(model, mm_models.lora_config(model, "language")).train()

    lengths = np.linspace(options.shortest, SPREAD * options.shortest, options.rows).round().astype(int).tolist()
    Random(0).shuffle(lengths)
    rows = [make_row(processor, tokens, seed) for seed, tokens in enumerate(lengths)]
    batches = [rows[start : start + options.batch_size] for start in range(0, len(rows), options.batch_size)]
    collators = {"padded": mm_models.ConversationCollator(processor)}
    collators["packed"] = mm_models.ConversationCollator(processor, pack=True)

    with tempfile.TemporaryDirectory() as folder:
        mm_models.cache_features(model, folder)
        cold, warm = (bench.seconds(partial(fill_cache, model, collators["padded"], rows))[0] for _ in range(2))
        works = [partial(epoch, model, collate, batches) for collate in collators.values()]
        times, losses = bench.alternate(*works, warm_up=False)
    np.testing.assert_allclose(*losses, rtol=1e-4 if bench.dtype == torch.float32 else 2e-2)

    print("| | Tokens | Seconds an epoch |\n| --- | --- | --- |")
    for (name, collate), seconds in zip(collators.items(), times, strict=True):
        print(f"| {name} | {sum(collate(rows)['input_ids'].numel() for rows in batches):,} | {spread(seconds)} |")
    (padded, packed), tower = map(statistics.median, times), cold - warm
    print(f"\nPacking is {padded / packed:.2f} times as fast.")
    print(f"The vision tower takes {tower:.1f} s more. With it: {(padded + tower) / (packed + tower):.2f} times.")


if __name__ == "__main__":
    main()
