"""Fixed buffers behind an ordinary `DynamicCache`, so that a compiled step can write keys and values in place.

The cache's layers become views of the buffers. Whatever else is done to the cache (a further prefill, beams) gives it
new tensors, which `follow` notices and copies in. So callers need no special cache.
"""

from typing import NamedTuple

from torch import Tensor
from transformers import Cache

from ..core.cache import SideLayer

GROWTH = 256  # tokens


class Slot(NamedTuple):
    """One layer's buffers (batch, heads, capacity, head_dim), as the cache of a step that writes at `place`."""

    keys: Tensor
    values: Tensor
    place: Tensor  # (1,)

    def update(self, keys: Tensor, values: Tensor, slot: int, /) -> tuple[Tensor, Tensor]:
        self.keys[:, :, self.place], self.values[:, :, self.place] = keys, values
        return self.keys, self.values


class StaticBuffers:
    """For the first `depth` layers of a cache. `layers` holds the buffers as a cache's layers would."""

    def __init__(self, cache: Cache, depth: int) -> None:
        self.capacity = ((cache.get_seq_length() + 1) // GROWTH + 1) * GROWTH
        self.layers = [SideLayer() for _ in range(depth)]
        for own, layer in zip(self.layers, cache.layers, strict=False):
            if layer.is_initialized:
                own.store(*(layer.keys.new_zeros(self.shape_for(layer)) for _ in range(2)))

    def shape_for(self, layer: SideLayer) -> tuple[int, ...]:
        batch, heads, length, head_dim = layer.keys.shape
        return batch, heads, length if isinstance(layer, SideLayer) else self.capacity, head_dim

    def follow(self, cache: Cache) -> bool:
        """Make the buffers hold what the cache holds. False if they cannot, or have no room for one more token."""
        if cache.get_seq_length() + 1 >= self.capacity:  # exactly full buffers would be another case to compile
            return False
        for own, layer in zip(self.layers, cache.layers, strict=False):
            if not layer.is_initialized or (own.is_initialized and layer.keys.data_ptr() == own.keys.data_ptr()):
                continue
            if not own.is_initialized or own.keys.shape != self.shape_for(layer):
                return False
            length = layer.keys.shape[2]
            layer.keys, layer.values = (
                own.keys[:, :, :length].copy_(layer.keys),
                own.values[:, :, :length].copy_(layer.values),
            )
        return True

    def publish(self, cache: Cache, length: int) -> None:
        """Let the cache see the token that a step has written."""
        for own, layer in zip(self.layers, cache.layers, strict=False):
            if not isinstance(layer, SideLayer):
                layer.keys, layer.values = own.keys.narrow(2, 0, length), own.values.narrow(2, 0, length)
