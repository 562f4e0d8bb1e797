"""Keeps data-parallel ranks in step when their batches use different weights.

DDP waits for a gradient of every weight. ZeRO-2 needs them in the same order on every rank, and ZeRO-3 also needs
the same calls of the same modules. Yet one batch has no picture, another has three, and each picks its own experts.
So the model is treated as units that every batch passes once: each decoder layer, and all the rest.

It also has what a model must know once DeepSpeed has split its decoder's projections between ranks.
"""

import os
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from transformers import PreTrainedModel

from ..errors import InputError
from ..integrations.deepspeed import gather_as_one, gather_until_the_step, shard_count, under_zero3
from .model import MultimodalModel


def rank_count() -> int:
    """The launcher's environment knows it before there is a process group."""
    return dist.get_world_size() if has_process_group() else int(os.environ.get("WORLD_SIZE", 1))


def is_main_rank() -> bool:
    """Whether this process is the one that prints and writes."""
    return (dist.get_rank() if has_process_group() else int(os.environ.get("RANK", 0))) == 0


def has_process_group() -> bool:
    return dist.is_available() and dist.is_initialized()


def keep_ranks_in_step(model: PreTrainedModel) -> None:
    """Install the hooks on a full model. A single process gets none."""
    if rank_count() == 1:
        return
    rest = OutsideTheLayers(model)
    decoder = model.model.language_model
    model.model.register_forward_pre_hook(rest.before_embedding)  # peft and TRL bypass the full model's hooks
    decoder.register_forward_pre_hook(rest.before_decoding)
    for layer in decoder.layers:
        layer.register_forward_pre_hook(before_layer)
        gather_as_one(layer)


class ZeroGradient(torch.autograd.Function):
    """Passes a tensor on, and gives a weight a gradient of zeros when the backward pass comes by."""

    @staticmethod
    def forward(context: Any, tensor: Tensor, weight: Tensor) -> Tensor:
        context.zeros = weight.new_zeros(()).expand(weight.shape)
        return tensor.view_as(tensor)

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, Tensor]:
        return gradient, context.zeros


def touched(tensor: Tensor, weights: Iterable[Tensor]) -> Tensor:
    """Autograd undoes the earliest operation last. So these weights' gradients all finish here, in a fixed order."""
    for weight in weights:
        if weight.requires_grad:
            tensor = ZeroGradient.apply(tensor, weight)
    return tensor


def trains_on_other_batches(module: nn.Module) -> bool:
    """Whether another rank is learning from a different batch. The ranks that share a model's shards read the same."""
    return module.training and torch.is_grad_enabled() and has_process_group() and rank_count() > shard_count(module)


def before_layer(layer: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
    if under_zero3(layer) or not trains_on_other_batches(layer):
        return None
    return touched(inputs[0], layer.parameters()), *inputs[1:]


class OutsideTheLayers:
    """The embeddings, towers, connectors, autoencoders and heads, as one unit."""

    def __init__(self, model: PreTrainedModel) -> None:
        self.model = model
        self.zero: Tensor | None = None  # made before any picture is read, and added to the decoder's input

    def before_embedding(self, base: MultimodalModel, _: Any) -> None:
        if base.training:
            check_adapters_kept(self.model)
        if under_zero3(base):
            gather_until_the_step([*outside_the_layers(base), *self.model.lm_head.modules()], base)
        if trains_on_other_batches(base):
            # ZeRO-3 reduces a layer's gradients when its input's is ready, and too early if the input needs none.
            learns = any(weight.requires_grad for weight in base.parameters())
            zero = torch.zeros((), device=base.device, requires_grad=learns)
            self.zero = touched(zero, (w for module in outside_the_layers(base) for w in module.parameters(False)))

    def before_decoding(self, _: nn.Module, inputs: tuple[Any, ...]) -> tuple[Any, ...] | None:
        zero, self.zero = self.zero, None
        return None if zero is None else (inputs[0] + zero, *inputs[1:])


def outside_the_layers(base: MultimodalModel) -> list[nn.Module]:
    inside = set(base.language_model.layers.modules())
    return [module for module in base.modules() if module not in inside]


def state_to_save(model: nn.Module, gathered: dict[str, Tensor] | None) -> dict[str, Tensor] | None:
    """The `state_dict` for `save_pretrained`. What DeepSpeed gathers from the shards lacks the buffers."""
    if shard_count(model) == 1:
        return gathered
    if gathered is None:
        raise InputError("This rank holds only a shard of the model. After training, save with trainer.save_model().")
    buffers = dict(model.named_buffers())
    return {name: tensor.cpu() for name, tensor in model.state_dict().items() if name in buffers} | gathered


def check_adapters_kept(model: nn.Module) -> None:
    """Unless `deepspeed_config` has prepared them, DeepSpeed drops the adapters of what it shards, without a word."""
    if hasattr(model, "peft_config") and not hasattr(model.model, "shards_adapters") and shard_count(model) > 1:
        raise InputError(
            "Tensor parallelism has dropped the adapters. Add them first, and then pass "
            "deepspeed=mm_models.deepspeed_config(model, tensor_parallel=...) to TrainingArguments."
        )
