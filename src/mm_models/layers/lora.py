"""peft's plain LoRA, read from outside so that fewer passes over memory can compute it."""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.torch import is_observed

LAYER_CLASSES = ("Linear", "Linear4bit", "Linear8bitLt")


class LoraFactors(NamedTuple):
    down: Tensor  # (rank, inputs)
    up: Tensor  # (outputs, rank)
    scale: float
    dropout: nn.Module


def is_plain_lora(layer: Any) -> bool:
    if not hasattr(layer, "lora_A") or type(layer).__name__ not in LAYER_CLASSES:
        return False
    return not layer.lora_variant and not any(layer.lora_bias.values())


def active_factors(layer: Any) -> list[LoraFactors] | None:
    """None unless they, and its base layer, are all that the layer computes."""
    if not is_plain_lora(layer) or layer.merged:
        return None
    names = [] if layer.disable_adapters else [name for name in layer.active_adapters if name in layer.lora_A]
    if any(is_observed(factor[name]) for factor in (layer.lora_A, layer.lora_B) for name in names):
        return None
    return [
        LoraFactors(layer.lora_A[name].weight, layer.lora_B[name].weight, layer.scaling[name], layer.lora_dropout[name])
        for name in names
    ]


def add_lora_in_place(layer: Any, hidden: Tensor, *others: Any, **keywords: Any) -> Tensor:
    """peft casts the input to float32 and back, and then scales and adds whole outputs: five passes where one does."""
    has_plain_base = type(layer.base_layer) is nn.Linear and not is_observed(layer.base_layer)
    if others or keywords or not has_plain_base or (factors := active_factors(layer)) is None:
        return type(layer).forward(layer, hidden, *others, **keywords)
    rows = hidden.flatten(0, -2)
    output = layer.base_layer(rows)
    for down, up, scale, dropout in factors:
        inner = F.linear(dropout(rows).to(output.dtype), down.to(output.dtype))
        output.addmm_(inner, up.to(output.dtype).T, alpha=scale)
    return output.unflatten(0, hidden.shape[:-1])
