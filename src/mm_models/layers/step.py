"""What every layer of one forward pass needs besides its hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, fields
from operator import is_
from typing import Any, Protocol

import torch
from torch import Tensor

from .visibility import Visibility


class KeyValueCache(Protocol):
    def update(self, keys: Tensor, values: Tensor, slot: int, /) -> tuple[Tensor, Tensor]:
        """Take a layer's new keys and values (batch, heads, length, head_dim), and return all that it has."""


@dataclass(frozen=True, eq=False)
class Step:
    backend: str  # a key of attend.BACKENDS
    visibility: Visibility | None = None  # None: every query sees every key
    positions: Tensor | None = None  # (batch, length)
    rotation: tuple[Tensor, Tensor] | None = None  # the decoder derives it from the positions
    cache: KeyValueCache | None = None
    context: Any = None  # read only by the family's own layers: a tensor, or a named tuple of them
    attentions: list[Tensor] | None = None  # if a list, each layer appends its attention weights

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> "Step":
        """accelerate calls this where a model continues on another device."""
        return map_tensors(self, lambda tensor: tensor.to(device))


def map_tensors(value: Any, change: Callable[[Tensor], Tensor]) -> Any:
    """The same steps, visibilities and tuples around changed tensors. What has not changed is the same object."""
    if isinstance(value, Step | Visibility):
        names = [field.name for field in fields(value) if field.init]
        before = tuple(getattr(value, name) for name in names)
        after = map_tensors(before, change)
        return value if after is before else type(value)(*after)
    if isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        return value if all(map(is_, items, value)) else getattr(value, "_make", tuple)(items)
    return change(value) if isinstance(value, Tensor) else value
