"""Fixed memory for keys and values, into which a decoding step writes in place."""

from collections.abc import Sequence

import torch
from torch import Tensor
from transformers import DynamicLayer


class KVBuffers:
    """For each layer, keys and values (batch, key heads, capacity, head_dim), shaped after the layers of a cache."""

    def __init__(self, like: Sequence[DynamicLayer], capacity: int) -> None:
        self.capacity = capacity
        self.layers = [(blank(layer.keys, capacity), blank(layer.values, capacity)) for layer in like]
        self.place = torch.zeros(0, dtype=torch.long)  # (queries,): where the running step writes

    def update(self, keys: Tensor, values: Tensor, layer_index: int, /) -> tuple[Tensor, Tensor]:
        all_keys, all_values = self.layers[layer_index]
        place = self.place.to(all_keys.device)
        return all_keys.index_copy_(2, place, keys), all_values.index_copy_(2, place, values)

    def copy_from(self, layers: Sequence[DynamicLayer], start: int = 0) -> None:
        for (keys, values), layer in zip(self.layers, layers, strict=True):
            keys.narrow(2, start, layer.keys.shape[2]).copy_(layer.keys)
            values.narrow(2, start, layer.keys.shape[2]).copy_(layer.values)

    def span(self, start: int, length: int) -> list[tuple[Tensor, Tensor]]:
        """Views of each layer's keys and values."""
        return [(keys.narrow(2, start, length), values.narrow(2, start, length)) for keys, values in self.layers]

    def grow(self, capacity: int) -> None:
        for index, (keys, values) in enumerate(self.layers):  # layer by layer, to need little more than the result
            self.layers[index] = blank(keys, capacity), blank(values, capacity)
            self.layers[index][0].narrow(2, 0, self.capacity).copy_(keys)
            self.layers[index][1].narrow(2, 0, self.capacity).copy_(values)
        self.capacity = capacity


def blank(like: Tensor, capacity: int) -> Tensor:
    """Zeros, because masked attention multiplies what it does not see by 0."""
    batch, heads, _, head_dim = like.shape
    return like.new_zeros(batch, heads, capacity, head_dim)
