"""What 8 and 4 bits cost real SmolVLM in accuracy."""

import json
import re
import sys
import tempfile
from pathlib import Path
from pydoc_data.topics import topics

import torch
from PIL import Image
from transformers import DynamicCache

import mm_models
from mm_models.checkpoints.quantizer import LowBits, multiply_in_fp8
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.hub.defaults import DEFAULT_MODEL
from mm_models.kernels.quantized import FP8, FP8_MAX, QuantizedLinear
from mm_models.processing.messages import user_message

from .engine import exactly
from .llama_cpp import CONTEXT, KINDS, LlamaCpp, printed_by
from .models import GREEDY
from .servers import PHOTOS

ANSWER_TOKENS, TEXT_LENGTH = 128, 9000  # the latter in characters
QUESTIONS = {"shop": "What is the name of the shop?", "total": "What is the total?", "payment": "How was it paid?"}


def load(bench, bits):
    model, processor = mm_models.load(DEFAULT_MODEL, device=bench.device, dtype="float32", bits=bits, longest_edge=512)
    return mm_models.optimize(model), processor


def compared(wanted, found):
    """Of logits: the share of equal next tokens, and the mean KL divergence."""
    wanted, found = wanted.log_softmax(-1), found.log_softmax(-1)
    return (wanted.argmax(-1) == found.argmax(-1)).float().mean(), (wanted.exp() * (wanted - found)).sum(-1).mean()


def report_agreement(work, places, same, divergence):
    print(f"| {work} | | | | | same next token in {same:.1%} of {places}; mean KL {divergence:.4f} |", flush=True)


def along_descriptions(bench):
    """A function for a model's logits along the float32 model's descriptions of four photos, and that model's own."""
    exact, processor = load(bench, None)
    prompts = [[user_message("Describe this photo in detail.", [Image.fromarray(photo())])] for photo in PHOTOS]
    inputs = processor.apply_chat_template(prompts, **MODEL_INPUTS).to(bench.device)
    inputs["input_ids"] = exact.generate(**inputs, **exactly(ANSWER_TOKENS))
    inputs["attention_mask"] = torch.nn.functional.pad(inputs["attention_mask"], (0, ANSWER_TOKENS), value=1)

    def logits(model, **cache):
        return model(**inputs, **cache, logits_to_keep=ANSWER_TOKENS + 1).logits[:, :-1].flatten(0, 1)

    return logits, logits(exact)


def fewer_bits(bench):
    logits, wanted = along_descriptions(bench)
    for bits in (8, 4):
        report_agreement(f"{bits} bits on photos", len(wanted), *compared(wanted, logits(load(bench, bits)[0])))


class CacheInFp8(DynamicCache):
    def update(self, keys, values, *others, **keywords):
        keys, values = (part.clamp(-FP8_MAX, FP8_MAX).to(FP8).to(part.dtype) for part in (keys, values))
        return super().update(keys, values, *others, **keywords)


def gpu_roundings(bench):
    """What only a GPU rounds, computed by the plain layers in float32. Every token counts as one of a prompt."""
    logits, wanted = along_descriptions(bench)

    def plain():
        return mm_models.load(DEFAULT_MODEL, device=bench.device, dtype="float32", longest_edge=512)[0]

    report_agreement("keys and values in FP8", len(wanted), *compared(wanted, logits(plain(), cache=CacheInFp8())))
    for settings in (LowBits(8), LowBits(8, fp8=True)):
        model = plain()
        for name, codes in settings.layers(model, on_cpu=False).items():
            layer = model.get_submodule(name)
            model.set_submodule(name, QuantizedLinear(codes.rounded(layer.weight, model.device), layer.bias))
        if settings.fp8:
            multiply_in_fp8(model)
        label = "FP8 products" if settings.fp8 else "8 bits, a scale a row"
        report_agreement(label, len(wanted), *compared(wanted, logits(model)))


def fewer_bits_on_text(bench):
    """Ours and llama.cpp, each against its own float32, at the same places of Python's language reference."""
    peer = LlamaCpp(bench.llama_cpp)
    with tempfile.TemporaryDirectory() as folder:
        ids = peer.scored_tokens(" ".join(topics["types"].split())[:TEXT_LENGTH], Path(folder))

        def logits(bits):
            return load(bench, bits)[0](ids, logits_to_keep=CONTEXT // 2).logits[:, :-1].flatten(0, 1)

        wanted = logits(None)
        for bits in (8, 4):
            report_agreement(f"{bits} bits on text", len(wanted), *compared(wanted, logits(bits)))
            report_agreement(f"llama.cpp, {KINDS[bits]}", len(wanted), *peer.agreement(KINDS[bits], Path(folder)))


def receipts(bench):
    """Three questions about each test receipt of the example, with no adapter. A right answer holds the field."""
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch, "receipts")
        printed_by(sys.executable, Path(__file__).parents[2] / "examples/receipts/prepare.py", folder, "--train", 0)
        rows = list(map(json.loads, (folder / "test.jsonl").read_text().splitlines()))
        asked = [(row, field) for row in rows for field in QUESTIONS]
        conversations = [[user_message(QUESTIONS[field], [str(folder / row["image"])])] for row, field in asked]
        answers = {}
        for bits in (None, 8, 4):
            with mm_models.Engine(*load(bench, bits)) as engine:
                answers[bits] = [answer.text for answer in engine.map(conversations, max_new_tokens=24, **GREEDY)]
            right = sum(
                bool(re.search(rf"(?<!\w){re.escape(row['answer'][field])}(?!\w)", text, re.IGNORECASE))
                for (row, field), text in zip(asked, answers[bits], strict=True)
            )
            same = sum(a == b for a, b in zip(answers[None], answers[bits], strict=True))
            found = f"{right} of {len(asked)} right; {same} are float32's"
            print(f"| receipts, {f'{bits} bits' if bits else 'float32'} | | | | | {found} |", flush=True)
