"""What a family remembers of each request besides keys and values. It travels inside transformers' cache."""

from collections.abc import Callable
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache, DynamicLayer

from ..errors import InputError


class RequestState(DynamicLayer):
    """Named, batch-first tensors. As the cache's last layer, they follow its rows when beams reorder or repeat them.

    `per_token` holds (batch, length) integers that are 0 for ordinary text, so that steps of text record nothing and
    a tensor may end before the cache does. Tensors are replaced and never written to, so copies may share them.
    """

    def __init__(self) -> None:
        super().__init__()
        self.per_token: dict[str, Tensor] = {}
        self.per_row: dict[str, Tensor] = {}

    def record(self, name: str, new: Tensor, past: int) -> Tensor:
        """Append the values of new tokens (batch, length), and return those of all (batch, past + length)."""
        earlier = self.read(name, past) if name in self.per_token else new.new_zeros(len(new), past)
        self.per_token[name] = torch.cat([earlier, new], dim=1)
        return self.per_token[name]

    def read(self, name: str, length: int) -> Tensor:  # (batch, length)
        recorded = self.per_token[name]
        return F.pad(recorded, (0, length - recorded.shape[1]))

    def first_tokens(self, length: int) -> Self:
        """A copy that knows only so many tokens."""
        state = type(self)()
        state.per_token = {name: values[:, :length] for name, values in self.per_token.items()}
        state.per_row = dict(self.per_row)
        return state

    def change_rows(self, change: Callable[[Tensor], Tensor]) -> None:
        for table in (self.per_token, self.per_row):
            table.update({name: change(tensor) for name, tensor in table.items()})

    def reorder_cache(self, beam_idx: Tensor) -> None:
        self.batch_select_indices(beam_idx)

    def batch_select_indices(self, indices: Tensor) -> None:
        self.change_rows(lambda tensor: tensor[indices.to(tensor.device)])

    def batch_repeat_interleave(self, repeats: int) -> None:
        self.change_rows(lambda tensor: tensor.repeat_interleave(repeats, dim=0))

    def crop(self, *_: int, **__: int) -> None:
        """The next forward pass crops the state to the length of the keys."""

    def reset(self) -> None:
        self.per_token, self.per_row = {}, {}


def attach_state(cache: Cache | None, kv_layers: int) -> RequestState:
    """The state of a cache with this many layers of keys and values, cropped to their length."""
    if cache is None:
        return RequestState()
    if getattr(cache, "offloading", False):
        raise InputError("This model keeps more than keys and values in its cache, so the cache cannot be offloaded.")
    state = state_of(cache).first_tokens(int(cache.get_seq_length()))
    layers = kv_layers_of(cache)[:kv_layers]
    cache.layers[:] = [*layers, *(DynamicLayer() for _ in range(len(layers), kv_layers)), state]
    return state


def state_of(cache: Cache) -> RequestState:
    return cache.layers[-1] if cache.layers and isinstance(cache.layers[-1], RequestState) else RequestState()


def kv_layers_of(cache: Cache) -> list[DynamicLayer]:
    return [layer for layer in cache.layers if not isinstance(layer, RequestState)]
