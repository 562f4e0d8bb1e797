"""State that a family keeps beside the keys and values, inside any of transformers' caches."""

import torch
from torch import Tensor
from transformers import Cache, DynamicLayer

from ..errors import InputError


class SideLayer(DynamicLayer):
    """Follows the cache's rows when beams reorder or repeat them, but is not cropped: its owner knows what is stale."""

    def crop(self, *_: int, **__: int) -> None:
        pass

    def store(self, keys: Tensor, values: Tensor) -> None:
        self.lazy_initialization(keys, values)
        self.keys, self.values = keys, values


def side_layer(cache: Cache, slot: int) -> SideLayer:
    if getattr(cache, "offloading", False):
        raise InputError("This model keeps more than keys and values in its cache, so the cache cannot be offloaded.")
    while len(cache.layers) <= slot:
        cache.layers.append(DynamicLayer())
    if not isinstance(cache.layers[slot], SideLayer):
        cache.layers[slot] = SideLayer()
    return cache.layers[slot]


def remember(cache: Cache | None, slot: int, past: int, notes: Tensor) -> Tensor:
    """Keep one integer for each new token (batch, length), and return those of all tokens (batch, past + length).

    A cached step sees only its new ids. With these notes a family derives positions and visibility from the whole
    sequence in the same way with and without a cache.
    """
    if cache is None:
        return notes
    layer = side_layer(cache, slot)
    if past:
        notes = torch.cat([recall(cache, slot)[:, :past], notes], dim=1)
    layer.store(notes[:, None, :, None], notes[:, None, :, None])
    return notes


def recall(cache: Cache, slot: int) -> Tensor:
    return side_layer(cache, slot).keys[:, 0, :, 0]
