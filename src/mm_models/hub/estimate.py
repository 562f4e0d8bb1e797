"""The memory that each job takes, told from a model without weights. `scripts/check_memory.py` measures it."""

from dataclasses import dataclass
from enum import StrEnum
from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import nn

from ..checkpoints.placement import WORKSPACES
from ..checkpoints.quantizer import Codes, LowBits
from ..checkpoints.weight_files import MAPPED_AT_ONCE
from ..core.causal_lm import MultimodalForCausalLM
from ..core.workload import answering_memory, drawing_memory, looking_memory, saved_numbers

PYTHON = 500 * 10**6  # the process with its libraries, before it loads a model
TRAINING_LIBRARIES = 200 * 10**6
HEAP_OVERHEAD = 1.5  # training on a CPU leaves holes between the activations that it keeps. Fitted to measurements
BITSANDBYTES_BYTES = {8: 1.0, 4: 0.5 + 4 / 64}  # a weight. 4 bits come with a float32 scale for every 64
ROW_TEXT_TOKENS = 64
# The defaults of `finetune`, on which its memory depends.
RANK = 16
CHECKPOINTING_FROM = 10**9  # parameters
ROWS_PER_STEP = 4
MAX_BATCH_TOKENS = 2048


class Job(StrEnum):
    ANSWER = "answer"
    DRAW = "draw"
    LORA = "fine-tune with LoRA"
    FULL = "fine-tune all weights"


class Precision(NamedTuple):
    dtype: torch.dtype
    bits: int | None = None

    def __str__(self) -> str:
        return f"{self.bits} bits" if self.bits else str(self.dtype).removeprefix("torch.")

    @property
    def keyword(self) -> str:
        return f"`bits={self.bits}`" if self.bits else f'`dtype="{self}"`'


@dataclass(frozen=True)
class Estimate:
    """All sizes are in bytes."""

    skeleton: MultimodalForCausalLM
    on_cpu: bool
    stored: LowBits | None = None  # of a checkpoint in compressed-tensors, GPTQ or AWQ

    def peak(self, job: Job, precision: Precision, mapped: int = 0) -> int:
        """On a CPU, the system also counts the pages of the `mapped` weight files, which it can drop at any time."""
        weights, working = self.weights(precision, job), self.working(job, precision)
        if not self.on_cpu:
            return WORKSPACES + weights + working
        plain = self.linear_weights
        if quantized := self.quantized(precision, job):  # the files are then mapped a few tensors at a time
            plain -= sum(layer.weight.numel() for layer in quantized if isinstance(layer, nn.Linear))
            mapped = min(mapped, 2 * MAPPED_AT_ONCE)
        if job in (Job.LORA, Job.FULL):
            return PYTHON + TRAINING_LIBRARIES + weights + max(working, mapped)
        if precision.bits and not quantized:
            return PYTHON + weights + max(working, mapped)
        # Once a model is loaded, the native kernels pack its plain layers into 16 bits. They compute in float32.
        working = self.working(job, Precision(torch.float32))
        if precision == Precision(torch.bfloat16) and mapped:  # the weights are the files' pages, and stay counted
            return PYTHON + mapped + 2 * plain + working
        return PYTHON + max(weights + mapped, weights - plain * (precision.dtype.itemsize - 2) + working)

    def weights(self, precision: Precision, job: Job = Job.ANSWER) -> int:
        width = precision.dtype.itemsize
        total = self.numbers * width + self.autoencoder_weights * (4 - width)
        if quantized := self.quantized(precision, job):
            total -= sum(
                layer.weight.numel() * width - codes.bytes_of(layer.weight) for layer, codes in quantized.items()
            )
        elif precision.bits:
            quantised = self.linear_weights - self.skeleton.lm_head.weight.numel()
            total -= int(quantised * (width - BITSANDBYTES_BYTES[precision.bits]))
        return total

    def quantized(self, precision: Precision, job: Job) -> dict[Any, Codes]:
        """By layer. Those of bitsandbytes, with which `finetune` quantises, are not among them."""
        low_bits = self.stored
        if precision.bits and not self.stored_bits and job != Job.LORA:
            low_bits = LowBits(precision.bits)
        layers = low_bits.layers(self.skeleton, self.on_cpu) if low_bits else {}
        return {self.skeleton.get_submodule(name): codes for name, codes in layers.items()}

    def working(self, job: Job, precision: Precision) -> int:
        base = self.skeleton.model
        width = precision.dtype.itemsize
        if job in (Job.ANSWER, Job.DRAW):
            return (answering_memory if job == Job.ANSWER else drawing_memory)(base, width)
        length = base.workload.photo_tokens + ROW_TEXT_TOKENS
        rows = batch_size_for(length)
        logits = 3 * rows * ROW_TEXT_TOKENS * self.skeleton.lm_head.out_features * 4
        activations = self.kept_for_backward(base.language_model, rows * length) * width + logits
        if self.on_cpu:
            activations = int(activations * HEAP_OVERHEAD)
        if job == Job.LORA:  # in float32: the adapter, its gradients and AdamW's two moments
            adapter = RANK * sum(layer.in_features + layer.out_features for layer in linears(base.language_model))
            return 4 * adapter * 4 + max(activations, rows * looking_memory(base, width))
        if hasattr(base, "vision_model"):
            activations += self.kept_for_backward(base.vision_model, rows * base.workload.patches) * width
        return 3 * (self.numbers - self.autoencoder_weights) * width + activations

    def kept_for_backward(self, stack: nn.Module, tokens: int) -> int:
        """A large model keeps only each block's input, and computes the rest again, one block at a time."""
        blocks = [module for module in stack.modules() if hasattr(module, "gradient_checkpointing")]
        if self.numbers < CHECKPOINTING_FROM or not blocks:
            return tokens * len(blocks) * saved_numbers(stack)
        return tokens * (len(blocks) * linears(blocks[0])[0].in_features + 2 * saved_numbers(stack))

    @property
    def stored_bits(self) -> int | None:
        """Of a quantised checkpoint."""
        if self.stored:
            return self.stored.bits
        stored = getattr(self.skeleton.config, "quantization_config", None) or {}
        return next((bits for bits in BITSANDBYTES_BYTES if stored.get(f"load_in_{bits}bit")), None)

    @cached_property
    def numbers(self) -> int:
        return sum(tensor.numel() for tensor in (*self.skeleton.parameters(), *self.skeleton.buffers()))

    @cached_property
    def linear_weights(self) -> int:
        return sum(layer.weight.numel() for layer in linears(self.skeleton))

    @cached_property
    def autoencoder_weights(self) -> int:
        """They stay in float32."""
        return sum(weight.numel() for weight in getattr(self.skeleton.model, "autoencoder", nn.Module()).parameters())


def batch_size_for(tokens: int) -> int:
    """Activations take most of the memory, so long rows are taken fewer at a time."""
    return next(size for size in (ROWS_PER_STEP, 2, 1) if size == 1 or size * tokens <= MAX_BATCH_TOKENS)


def linears(module: nn.Module) -> list[nn.Linear]:
    return [layer for layer in module.modules() if isinstance(layer, nn.Linear)]
