"""Quantised loading. A quantiser's lists and tensors name the published modules, and must name ours."""

import copy
from collections.abc import Iterable, Mapping
from typing import Any

from torch import Tensor, nn
from transformers.quantizers.quantizers_utils import should_convert_module

from ..integrations.bitsandbytes import dequantized, quantized_layer, split_quantized
from .layout import CheckpointLayout

BITSANDBYTES_SKIPS = "llm_int8_skip_modules"
SKIP_LISTS = (BITSANDBYTES_SKIPS, "modules_to_not_convert")
BASE = "model."  # a base model's names lack it, and so may a checkpoint's


def with_our_skips(settings: Any, model: nn.Module, layout: CheckpointLayout, stored: Iterable[str] = ()) -> Any:
    """A copy of a quantisation config, or of its dict. `stored` names the tensors of a checkpoint that is quantised."""
    settings = copy.deepcopy(settings)
    keys = settings if isinstance(settings, dict) else vars(settings)
    prefix = "" if hasattr(model, "lm_head") else BASE
    layers = [name for name, module in model.named_modules() if isinstance(module, nn.Linear | nn.Embedding)]
    if quantized := our_layers(filter(None, map(quantized_layer, stored)), layout):
        # The tensors tell more than the list, which releases of transformers have read in different ways.
        keys[BITSANDBYTES_SKIPS] = [name for name in layers if name.removeprefix(BASE) not in quantized]
        return settings
    for key in filter(keys.get, SKIP_LISTS):
        keys[key] = [
            name
            for name in layers
            if not all(should_convert_module(meant, keys[key]) for meant in {name, *layout.spellings(prefix + name)})
        ]
    return settings


def our_layers(published: Iterable[str], layout: CheckpointLayout) -> set[str]:
    renamed = map(layout.our_name, published)
    return {part.removeprefix(BASE) for layer in renamed for part in layout.parts(layer) or [layer]}


def for_quantizer(published: Mapping[str, Tensor], model: nn.Module, layout: CheckpointLayout) -> dict[str, Tensor]:
    """Tensors under our names, one quantised layer for each of our linear layers."""
    tensors = {layout.our_name(name): tensor for name, tensor in published.items()}
    modules = {name.removeprefix(BASE): module for name, module in model.named_modules()}

    def take(layer: str) -> dict[str, Tensor]:
        names = [name for name in tensors if name.startswith(f"{layer}.") and name != f"{layer}.bias"]
        return {name.removeprefix(f"{layer}."): tensors.pop(name) for name in names}

    for layer in [layer for layer in map(quantized_layer, tensors) if layer]:
        module = modules.get(layer.removeprefix(BASE))
        if parts := layout.parts(layer):
            for part, stored in zip(parts, split_quantized(take(layer), list(parts.values())), strict=True):
                tensors |= {f"{part}.{tail}": tensor for tail, tensor in stored.items()}
        elif module is not None and not isinstance(module, nn.Linear):  # a patch embedding, for one
            tensors[f"{layer}.weight"] = dequantized(take(layer))
    return layout.converted(tensors)
