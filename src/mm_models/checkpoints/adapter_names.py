"""Adapters from the published classes' modules to ours, and back, also where a layer is split, fused or reshaped."""

import copy
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor, nn

from ..errors import CheckpointError
from ..integrations.peft import is_target, setting_for
from ..layers.stored import StoredOnly
from .adapters import Adapter, check_adapter_keys
from .layout import CheckpointLayout

LAYER_TENSOR = re.compile(r"(?P<module>.+?)\.(?P<tail>(lora_|base_layer\.).+)")
# Where the adapted model sat in the published one: it was all of it, its base model, or its language model.
ROOTS = ("", "model.", "language_model.")
# The other ways to start also change the base weights, by a decomposition of each whole layer.
PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")
# The update is scale * B @ A. DoRA then gives each row of the weight its own magnitude.
A, B, B_BIAS, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"
BASE_WEIGHT, BASE_BIAS = "base_layer.weight", "base_layer.bias"
BY_ROW = {B, B_BIAS, MAGNITUDE, BASE_WEIGHT, BASE_BIAS}  # their first axis is the layer's output

Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class LoraLayer:
    name: str  # in the adapter's file
    rank: int
    alpha: float
    rank_stabilized: bool
    tensors: dict[str, Tensor]  # by what follows the layer's name

    @property
    def scale(self) -> float:
        return self.alpha / (math.sqrt(self.rank) if self.rank_stabilized else self.rank)

    def require_plain(self) -> None:
        if unknown := sorted((self.tensors.keys() - BY_ROW - {A}) | ({A, B} - self.tensors.keys())):
            raise untranslatable(f"{self.name}.{unknown[0]} is missing, or is no tensor of a linear LoRA or DoRA layer")

    def split(self, parts: Mapping[str, int]) -> dict[str, "LoraLayer"]:
        """Each part has all of A, and its own rows of the rest."""
        self.require_plain()
        rows = list(parts.values())
        if (found := len(self.tensors[B])) != sum(rows):
            raise CheckpointError(
                f"The adapter does not fit this model: {self.name} has {found} rows, not {sum(rows)}."
            )
        pieces = {tail: tensor.split(rows) for tail, tensor in self.tensors.items() if tail != A}
        return {
            part: replace(self, tensors={A: self.tensors[A]} | {tail: cut[index] for tail, cut in pieces.items()})
            for index, part in enumerate(parts)
        }

    def reshaped(self, convert: Callable[[Tensor], Sequence[Tensor]], to_convolution: bool) -> "LoraLayer":
        """Between a linear layer over patches and a convolution. A has the weight's columns, so it converts alike."""
        self.require_plain()
        kernel = (1, 1) if to_convolution else ()
        shapes = {B: (-1, self.rank, *kernel), MAGNITUDE: (1, -1, 1, 1) if to_convolution else (-1,)}
        changed = {tail: convert(self.tensors[tail])[0] for tail in self.tensors.keys() & {A, BASE_WEIGHT}}
        changed |= {tail: self.tensors[tail].reshape(shapes[tail]) for tail in self.tensors.keys() & shapes.keys()}
        return replace(self, tensors=self.tensors | changed)


def fuse(parts: Mapping[str, int], layers: Mapping[str, LoraLayer]) -> LoraLayer:
    """One layer with the parts' ranks side by side. The rows of a part that is not adapted get no update."""
    present = [layers[part] for part in parts if part in layers]
    first = present[0]
    for layer in present:
        layer.require_plain()
    others = first.tensors.keys() - {A, B}
    if others and len(present) < len(parts):
        raise untranslatable(f"{first.name}.{min(others)} would cover only a part of a layer that is published fused")

    def rescaled(layer: LoraLayer, tail: str) -> Tensor:
        return layer.tensors[tail] * (layer.scale / first.scale if tail in (B, B_BIAS) else 1)

    blocks = [
        rescaled(layers[part], B) if part in layers else first.tensors[B].new_zeros(rows, 0)
        for part, rows in parts.items()
    ]
    tensors = {tail: torch.cat([rescaled(layer, tail) for layer in present]) for tail in {A, *others}}
    fused = replace(first, rank=sum(layer.rank for layer in present), tensors=tensors | {B: torch.block_diag(*blocks)})
    return replace(fused, alpha=fused.alpha * first.scale / fused.scale)


def untranslatable(reason: str) -> CheckpointError:
    return CheckpointError(
        f"The adapter cannot be moved between the published modules and those of mm_models: {reason}. "
        "Merge it with the classes that it was trained on, and use the merged model."
    )


def with_our_names(adapter: Adapter, model: nn.Module, layout: CheckpointLayout) -> Adapter:
    """The same adapter if it fits as it is. `model` has no adapters, and needs no weights."""
    prefix = "" if hasattr(model, "lm_head") else "model."
    modules = {prefix + name: module for name, module in model.named_modules()}
    owners = set(map(owner_of, adapter.tensors))

    def is_known(name: str) -> bool:
        return name in modules or bool(layout.parts(name))

    root = max(ROOTS, key=lambda root: sum(is_known(layout.our_name(root + name)) for name in owners))
    config = adapter.config
    if all(layout.our_name(root + name) == prefix + name for name in adapter.tensors):
        adapted = {match["module"] for match in map(LAYER_TENSOR.fullmatch, adapter.tensors) if match}
        only_ours = any(layout.class_name(prefix + name) != prefix + name for name in owners)
        if only_ours or unusual(config) or adapted == {n for n, _ in model.named_modules() if is_target(config, n)}:
            return adapter
    if reason := unusual(config):
        raise untranslatable(reason)

    layers: dict[str, LoraLayer] = {}
    for name, layer in layers_of(adapter).items():
        name = layout.our_name(root + name)
        if parts := layout.parts(name):
            require_plain_start(config)
            layers |= layer.split(parts)
        elif found := layout.conversion_from(f"{name}.weight"):
            layers[name] = layer.reshaped(found[1].load, to_convolution=True)
        elif not isinstance(modules.get(name), StoredOnly):  # nothing is computed from those
            layers[name] = layer
    # A module that the config selects by each of its names was adapted, if this is the model it was trained on.
    weighted = [name for name, module in modules.items() if isinstance(module, nn.Linear) and not root]
    wanted = {name for name in weighted if all(is_target(config, meant) for meant in layout.spellings(name))}
    check_adapter_keys(wanted - layers.keys(), (layer.name for name, layer in layers.items() if name not in modules))

    def convert(tensors: Tensors) -> Tensors:
        converted = layout.converted({root + name: tensor for name, tensor in tensors.items()})
        return {name.removeprefix(prefix): tensor for name, tensor in converted.items()}

    return rebuilt(adapter, {name.removeprefix(prefix): layer for name, layer in layers.items()}, convert)


def with_published_names(adapter: Adapter, layout: CheckpointLayout) -> Adapter:
    """For an adapter of one of our full models."""
    if reason := unusual(adapter.config):
        raise untranslatable(reason)
    ours = layers_of(adapter)
    layers = {}
    for name, layer in ours.items():
        if (fused := layout.fused_module(name)) != name:
            require_plain_start(adapter.config)
            layers[fused] = fuse(layout.parts(fused), ours)
        elif found := layout.conversion_to(f"{name}.weight"):
            layers[name] = layer.reshaped(found[1].save, to_convolution=False)
        else:
            layers[name] = layer
    published = rebuilt(adapter, {layout.class_name(name): layer for name, layer in layers.items()}, layout.restored)
    published.config.auto_mapping = None  # it names our class
    return published


def unusual(config: Any) -> str | None:
    """Why the adapter's tensors alone do not say which modules it changes."""
    if config.peft_type != "LORA":
        return f"it is of the kind {getattr(config.peft_type, 'value', config.peft_type)}, not LoRA or DoRA"
    keys = [key for key in ("target_parameters", "layer_replication") if getattr(config, key)]
    return f"it sets {keys[0]}" if keys else None


def require_plain_start(config: Any) -> None:
    if config.init_lora_weights not in PLAIN_STARTS:
        raise untranslatable(f"init_lora_weights={config.init_lora_weights!r} changes a fused weight as a whole")


def owner_of(tensor_name: str) -> str:
    return match["module"] if (match := LAYER_TENSOR.fullmatch(tensor_name)) else tensor_name.rpartition(".")[0]


def layers_of(adapter: Adapter) -> dict[str, LoraLayer]:
    config = adapter.config
    layers = {}
    for name, tensor in adapter.tensors.items():
        if match := LAYER_TENSOR.fullmatch(name):
            module = match["module"]
            if module not in layers:
                rank = setting_for(module, config.rank_pattern, config.r)
                alpha = setting_for(module, config.alpha_pattern, config.lora_alpha)
                layers[module] = LoraLayer(module, rank, alpha, config.use_rslora, {})
            layers[module].tensors[match["tail"].replace(f"{MAGNITUDE}.weight", MAGNITUDE)] = tensor
    return layers


def rebuilt(adapter: Adapter, layers: Mapping[str, LoraLayer], convert: Callable[[Tensors], Tensors]) -> Adapter:
    """With these layers, its other tensors converted, and a config that lists exactly their modules."""
    config = copy.deepcopy(adapter.config)
    others = {name: tensor for name, tensor in adapter.tensors.items() if not LAYER_TENSOR.fullmatch(name)}
    saved_whole = [f".{module}." for module in config.modules_to_save or ()]
    whole = {name: tensor for name, tensor in others.items() if any(module in f".{name}" for module in saved_whole)}
    owners = set(map(owner_of, convert(whole)))
    outermost = [name for name in owners if not any(name.startswith(f"{other}.") for other in owners)]
    config.modules_to_save = sorted(outermost) or None
    config.target_modules = set(layers)
    config.exclude_modules = config.layers_to_transform = config.layers_pattern = None
    config.rank_pattern = {name: layer.rank for name, layer in layers.items() if layer.rank != config.r}
    config.alpha_pattern = {name: layer.alpha for name, layer in layers.items() if layer.alpha != config.lora_alpha}
    tensors = {f"{name}.{tail}": tensor for name, layer in layers.items() for tail, tensor in layer.tensors.items()}
    return Adapter(config, tensors | convert(others))
