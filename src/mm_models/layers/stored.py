"""Room for published tensors that no computation reads."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

import torch
from torch import nn


class StoredOnly(nn.Module):
    """Keeps tensors so that a saved checkpoint is whole. As buffers, nothing trains, adapts or quantises them."""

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


@contextmanager
def stored_layers_hidden(model: nn.Module) -> Iterator[None]:
    """They are named as real layers are, such as `q_proj`, and would mislead whoever picks layers by name."""
    owners = [module for module in model.modules() if isinstance(module, StoredOnly)]
    hidden = [(owner, name, child) for owner in owners for name, child in owner.named_children()]
    for owner, name, _ in hidden:
        delattr(owner, name)
    try:
        yield
    finally:
        for owner, name, child in hidden:
            owner.add_module(name, child)


def affine_shapes(**layers: tuple[int, ...]) -> dict[str, tuple[int, ...]]:
    """The weight and bias of each linear layer or norm, given the weight's shape."""
    weights = {f"{name}.weight": shape for name, shape in layers.items()}
    return weights | {f"{name}.bias": shape[:1] for name, shape in layers.items()}
