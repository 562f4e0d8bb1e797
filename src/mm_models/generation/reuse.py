"""What has been computed before: the KV caches of earlier prompts, and the features of their pictures."""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
from torch import Tensor
from transformers import DynamicCache, DynamicLayer

from ..core.request_state import RequestState, kv_layers_of, state_of
from .prompt import Prompt


@dataclass(frozen=True)
class Prefix:
    keys: np.ndarray
    layers: list[tuple[Tensor, Tensor]]  # keys and values (1, key heads, tokens, head_dim)
    state: RequestState

    def shared_with(self, keys: np.ndarray) -> int:
        length = min(len(keys), len(self.keys))
        differences = np.flatnonzero(keys[:length] != self.keys[:length])
        return int(differences[0]) if len(differences) else length


class ReuseCache:
    """Keeps the most recently used entries within `budget` bytes or, without a budget, only the latest."""

    def __init__(self, budget: int | None = None) -> None:
        self.budget, self.bytes = budget, 0
        self.entries: OrderedDict[int | bytes, tuple[Prefix | Tensor, int]] = OrderedDict()

    def resume(self, prompt: Prompt) -> DynamicCache:
        """A new cache with the longest known start of the prompt: never part of a picture, and never the last token."""
        keys, cache = prompt.keys()[:-1], DynamicCache()
        shared = {name: prefix.shared_with(keys) for name, prefix in self.prefixes().items()}
        best = max(shared, key=shared.__getitem__, default=None)
        if best is None or not (length := prompt.outside_images(shared[best])):
            return cache
        self.entries.move_to_end(best)
        prefix = self.prefixes()[best]
        # Views suffice, because a cache grows into new tensors.
        cache.layers += [kv_layer(keys[:, :, :length], values[:, :, :length]) for keys, values in prefix.layers]
        if prefix.state.per_token:
            cache.layers.append(prefix.state.first_tokens(length))
        return cache

    def keep_cache(self, keys: np.ndarray, cache: DynamicCache) -> None:
        layers = [(layer.keys, layer.values) for layer in kv_layers_of(cache) if layer.is_initialized]
        self.keep_prefix(Prefix(keys[: cache.get_seq_length()], layers, state_of(cache)))

    def keep_prefix(self, new: Prefix) -> None:
        size = size_of([*(tensor for layer in new.layers for tensor in layer), *new.state.per_row.values()])
        if self.fits(size):
            for name, prefix in self.prefixes().items():
                if prefix.shared_with(new.keys) == len(prefix.keys):  # the new one serves wherever this would
                    self.remove(name)
            self.add(new.keys.tobytes(), new, size)

    def features(self, key: int) -> Tensor | None:
        if key not in self.entries:
            return None
        self.entries.move_to_end(key)
        features = self.entries[key][0]
        assert isinstance(features, Tensor)
        return features

    def keep_features(self, key: int, features: Tensor) -> None:
        if self.fits(size := size_of([features])):
            self.add(key, features, size)

    def prefixes(self) -> dict[int | bytes, Prefix]:
        return {name: entry for name, (entry, _) in self.entries.items() if isinstance(entry, Prefix)}

    def fits(self, size: int) -> bool:
        return self.budget is None or size <= self.budget

    def add(self, name: int | bytes, entry: Prefix | Tensor, size: int) -> None:
        while self.entries and (self.budget is None or self.bytes + size > self.budget):
            self.remove(next(iter(self.entries)))
        self.entries[name] = entry, size
        self.bytes += size

    def remove(self, name: int | bytes) -> None:
        self.bytes -= self.entries.pop(name)[1]


def kv_layer(keys: Tensor, values: Tensor) -> DynamicLayer:
    layer = DynamicLayer()
    layer.lazy_initialization(keys, values)
    layer.keys, layer.values = keys, values
    return layer


def size_of(tensors: Iterable[Tensor]) -> int:
    return sum(tensor.nbytes for tensor in tensors)
