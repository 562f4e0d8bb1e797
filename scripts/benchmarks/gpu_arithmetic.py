"""The rows of `gpu_check.py` that arithmetic bounds, and the estimates of memory. All weights are seeded."""

import gc
import statistics
from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import peft
import torch
from PIL import Image

import mm_models
from mm_models.checkpoints.placement import WORKSPACES
from mm_models.checkpoints.quantizer import round_weights
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.hub.estimate import Estimate, Job, Precision, batch_size_for
from mm_models.kernels.quantized import has_fp8
from mm_models.processing.messages import user_message
from mm_models.training.callbacks import FusedLora

from . import models, seeded_models
from .engine import exactly
from .gpu import SMALL_MOLMO
from .timing import report


@contextmanager
def plain_layers():
    """Without the Triton kernels, variable-length attention and cuDNN."""
    with (
        patch("mm_models.kernels.triton.elementwise.passes_trial", lambda _: False),
        patch("mm_models.layers.sdpa.has_flash", lambda _: False),
    ):
        yield


def distance(ours, plain):
    return f"{float((ours - plain).norm() / plain.norm()):.1%} apart"


@torch.no_grad()
def flow(bench, tiny):
    config, processor = seeded_models.bagel(tiny)
    model = seeded_models.seeded(config, bench.device)
    inputs = processor.apply_chat_template([user_message("A pear.")], generation_mode="image", **MODEL_INPUTS)

    def draw(steps=2 if tiny else 49):
        generator = torch.Generator().manual_seed(0)
        return model.generate_images(**inputs, num_inference_steps=steps, generator=generator).latents

    def timed():
        draw(1)
        return bench.seconds(draw)

    with plain_layers():
        plain_seconds, plain = timed()
    seconds, latents = timed()
    report("BAGEL, 1024 pixels, 49 steps; plain layers", [seconds], [plain_seconds], "", distance(latents, plain))
    if has_fp8(model.device):
        round_weights(model, "fp8")
        fp8_seconds, rounded = timed()
        report("the same in FP8; our bfloat16", [fp8_seconds], [seconds], "", distance(rounded, latents))


def lora_steps(model, batch):
    """A function that takes a step as `finetune` does, or with peft's own layers."""
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 0.0)
    fused = FusedLora(model)

    def step(fuses=True):
        if fuses:
            fused.on_step_begin()
        with torch.autocast("cuda", torch.bfloat16):
            loss = model(**batch).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        fused.on_step_end()
        return loss.item()

    return step


def lora(bench, tiny):
    model = seeded_models.seeded(seeded_models.molmo(**SMALL_MOLMO if tiny else {}), bench.device)
    tuned = peft.get_peft_model(model, mm_models.lora_config(model, init_lora_weights=False)).train()
    length = 8 if tiny else 1024
    for rows, checkpoints in ((2, False), (4, False), (4, True)):
        ids = models.prompts(bench, 1, rows * length)["input_ids"]
        positions = torch.arange(length, device=bench.device).repeat(1, rows)
        step = lora_steps(tuned, {"input_ids": ids, "position_ids": positions, "labels": ids})
        if checkpoints:
            tuned.gradient_checkpointing_enable()
        times, losses = bench.alternate(step, plain_layers()(partial(step, fuses=False)))
        label = f"Molmo-7B-D, LoRA on {rows} packed rows of {length}{', checkpointed' * checkpoints}; plain layers"
        speed = f"{ids.numel() / statistics.median(times[0]):.0f} tokens/s"
        report(label, *times, speed, "losses {:.3f} and {:.3f}".format(*losses))


def peaks(bench, tiny):
    """BAGEL does every job. The estimate's `WORKSPACES`, for CUDA itself and its libraries, are left out."""
    config, processor = seeded_models.bagel(tiny)
    estimate = Estimate(mm_models.MMBagelForCausalLM.skeleton(config), on_cpu=False)
    photo = Image.new("RGB", (64, 48) if tiny else (2048, 1536))
    square = Image.new("RGB", (64, 64) if tiny else (1024, 1024))
    question = [user_message("What is this?", [photo])]
    edit = processor.apply_chat_template([user_message("Red.", [square])], generation_mode="image", **MODEL_INPUTS)

    def compare(job, bits, work):
        gc.collect()
        torch.cuda.reset_peak_memory_stats()
        work()
        wanted = estimate.peak(job, Precision(bench.dtype, bits)) - WORKSPACES
        found = torch.cuda.max_memory_allocated()
        print(
            f"| BAGEL, {job}, {Precision(bench.dtype, bits)} | {wanted / 2**30:.1f} | {found / 2**30:.1f} |", flush=True
        )

    print("\n| Job | Estimate, GiB | Peak of tensors, GiB |\n| --- | --- | --- |")
    for bits in (4, 8, None):
        model = seeded_models.seeded(config, bench.device)
        if bits:
            round_weights(model, bits)
        inputs = processor.apply_chat_template(question, **MODEL_INPUTS).to(bench.device)
        compare(Job.ANSWER, bits, partial(model.generate, **inputs, **exactly(2)))
        compare(Job.DRAW, bits, partial(model.generate_images, **edit, num_inference_steps=1))
    tuned = peft.get_peft_model(model, mm_models.lora_config(model, "language")).train()
    tuned.gradient_checkpointing_enable()
    rows = [{"messages": [*question, {"role": "assistant", "content": "Black. " * 8}]}]
    batch = mm_models.ConversationCollator(processor)(rows * batch_size_for(inputs["input_ids"].shape[1]))
    step = lora_steps(tuned, {name: value.to(bench.device) for name, value in batch.items()})
    compare(Job.LORA, None, lambda: [step(), step()])
