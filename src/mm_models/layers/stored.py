"""Room for published tensors that no computation reads."""

from collections.abc import Mapping

import torch
from torch import nn


class StoredOnly(nn.Module):
    """Keeps tensors so that a saved checkpoint is whole. As buffers, nothing trains, adapts or quantises them."""

    is_stored_only = True  # hides its parts from peft

    def __init__(self, shapes: Mapping[str, tuple[int, ...]]) -> None:
        super().__init__()
        children: dict[str, dict[str, tuple[int, ...]]] = {}
        for name, shape in shapes.items():
            child, _, rest = name.partition(".")
            if rest:
                children.setdefault(child, {})[rest] = shape
            else:
                self.register_buffer(name, torch.zeros(shape))
        for child, child_shapes in children.items():
            self.add_module(child, StoredOnly(child_shapes))


def affine_shapes(**layers: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The weight and bias of each linear layer or norm, given the weight's shape."""
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}
