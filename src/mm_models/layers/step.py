"""What every layer of one forward pass needs besides its hidden states."""

from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from operator import is_
from typing import Any, Protocol, Self, TypeVar, cast

import torch
from torch import Tensor

from .visibility import Visibility

Nested = TypeVar("Nested")


class KVCache(Protocol):
    def update(self, keys: Tensor, values: Tensor, layer_index: int, /) -> tuple[Tensor, Tensor]:
        """Take a layer's new keys and values (batch, heads, length, head_dim), and return all that it has."""


class PagedCache(Protocol):
    """The engine's cache. Its keys lie in pages, so it attends by itself.

    Heads come first in what it takes, and it returns (batch, length, heads * head_dim).
    """

    @property
    def sees_images(self) -> Tensor | None:
        """(batch, length, 1): the tokens that have image keys. None if there are none."""

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        """Store the new keys and values, and attend to those of each token's own sequence."""

    def attend_images(self, query: Tensor, layer_index: int) -> Tensor:
        """Cross-attention to the image keys."""


@dataclass(frozen=True, eq=False)
class Step:
    """A family whose layers need more passes them a subclass."""

    backend: str  # a key of attend.BACKENDS
    visibility: Visibility | None = None  # None: every query sees every key
    positions: Tensor | None = None  # (batch, length)
    rotation: tuple[Tensor, Tensor] | None = None  # the decoder derives it from the positions
    cache: KVCache | None = None
    paged_cache: PagedCache | None = None  # takes the place of `cache` and `visibility`
    attentions: list[Tensor] | None = None  # if a list, each layer appends its attention weights

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """accelerate calls this where a model continues on another device."""
        return map_tensors(self, lambda tensor: tensor.to(device))


def map_tensors(value: Nested, change: Callable[[Tensor], Tensor]) -> Nested:
    """The same steps, visibilities and tuples around changed tensors. What has not changed is the same object."""
    changed: Any = value
    if isinstance(value, Tensor):
        changed = change(value)
    elif isinstance(value, tuple):
        items = [map_tensors(item, change) for item in value]
        if not all(map(is_, items, value)):
            changed = getattr(value, "_make", tuple)(items)
    elif isinstance(value, Step | Visibility):
        names = [field.name for field in fields(value)]
        before = tuple(getattr(value, name) for name in names)
        if (after := map_tensors(before, change)) is not before:
            changed = replace(value, **dict(zip(names, after, strict=True)))
    return cast(Nested, changed)
