"""One layer of a LoRA or DoRA adapter, and how it follows its weight when that is split, fused or reshaped."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, replace

import torch
from torch import Tensor

from ..errors import CheckpointError
from .layout import TensorConversion

# The update is scale * B @ A. DoRA then gives each row of the weight its own magnitude.
A, B, B_BIAS, MAGNITUDE = "lora_A.weight", "lora_B.weight", "lora_B.bias", "lora_magnitude_vector"
BASE_WEIGHT, BASE_BIAS = "base_layer.weight", "base_layer.bias"
BY_ROW = {B, B_BIAS, MAGNITUDE, BASE_WEIGHT, BASE_BIAS}  # their first axis is the layer's output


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

    def as_convolution(self, conversion: TensorConversion) -> "LoraLayer":
        """For a linear layer over patches. A has the weight's columns, so it is reshaped like the weight."""
        self.require_plain()
        shapes = {B: (-1, self.rank, 1, 1), MAGNITUDE: (1, -1, 1, 1)}
        changed = {tail: conversion.load(self.tensors[tail])[0] for tail in self.tensors.keys() & {A, BASE_WEIGHT}}
        changed |= {tail: self.tensors[tail].reshape(shapes[tail]) for tail in self.tensors.keys() & shapes.keys()}
        return replace(self, tensors=self.tensors | changed)

    def as_linear(self, conversion: TensorConversion) -> "LoraLayer":
        self.require_plain()
        shapes = {B: (-1, self.rank), MAGNITUDE: (-1,)}
        changed = {tail: conversion.save(self.tensors[tail])[0] for tail in self.tensors.keys() & {A, BASE_WEIGHT}}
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
