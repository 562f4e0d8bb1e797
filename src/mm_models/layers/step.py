"""What every layer of one forward pass needs besides its hidden states."""

from dataclasses import dataclass, fields, replace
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
        return replace(self, **{field.name: moved(getattr(self, field.name), device) for field in fields(self)})


def moved(value: Any, device: torch.device | str | int) -> Any:
    if isinstance(value, tuple):
        return getattr(value, "_make", tuple)(moved(item, device) for item in value)
    return value.to(device) if isinstance(value, Tensor | Visibility) else value
