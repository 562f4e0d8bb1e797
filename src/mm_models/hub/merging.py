"""Folding an adapter into the weights that it adapts."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError


def merged(wrapped: nn.Module, reuse_weights: bool = False) -> MultimodalForCausalLM:
    """The plain model inside peft's, torch's or accelerate's wrappers, with its active adapters merged.

    Only adapted layers are copied, to the CPU. With `reuse_weights` not even they are, which spoils `wrapped`.
    """
    model = next((module for module in wrapped.modules() if isinstance(module, MultimodalForCausalLM)), None)
    if model is None:
        raise TypeError(
            f"{type(wrapped).__name__} is not a full model of mm_models. Load it with AutoModelForCausalLM."
        )
    if any(config.is_prompt_learning for config in getattr(wrapped, "peft_config", {}).values()):
        raise InputError("A learned prompt changes no weights, so it cannot be merged. Share the adapter itself.")
    if not (layers := dict(adapted_layers(model))):
        return model
    if getattr(model, "is_quantized", False) or any(parameter.is_meta for parameter in model.parameters()):
        raise InputError(
            "An adapter cannot be merged exactly into quantised or offloaded weights. "
            "Save the adapter, and run `mm-models export` on its folder."
        )
    prefixes = tuple(f"{name}." for name in layers)
    weights = {name: tensor for name, tensor in model.state_dict().items() if not name.startswith(prefixes)}
    for name, layer in layers.items():
        weights |= merged_layer(layer if reuse_weights else copy.deepcopy(layer).cpu()).state_dict(prefix=f"{name}.")
    with torch.device("meta"):
        plain = type(model)(copy.deepcopy(model.config))
    plain.load_state_dict(weights, assign=True)
    plain.generation_config = copy.deepcopy(model.generation_config)
    return plain


def adapted_layers(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """The outermost modules that peft has put in the place of ours."""
    for name, child in module.named_children():
        if hasattr(child, "adapter_layer_names"):
            yield prefix + name, child
        else:
            yield from adapted_layers(child, f"{prefix}{name}.")


def merged_layer(layer: Any) -> nn.Module:
    if hasattr(layer, "unload_and_optionally_merge_module"):  # a module that was trained whole, or some of its rows
        return layer.unload_and_optionally_merge_module(merge=True, safe_merge=True, adapter_names=None)
    layer.merge(safe_merge=True)  # which refuses weights that are not finite
    return layer.get_base_layer()
