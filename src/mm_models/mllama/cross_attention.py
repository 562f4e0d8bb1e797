"""The decoder layers that read pictures, and which pictures each token sees."""

from dataclasses import dataclass, replace
from typing import Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.request_state import RequestState
from ..layers.attend import attend
from ..layers.attention import Attention
from ..layers.decoder import DecoderSpec
from ..layers.step import Step
from ..layers.visibility import Visibility

KeysAndValues = tuple[Tensor, Tensor]  # each (batch, key heads, image keys, head_dim)


@dataclass(frozen=True, eq=False, kw_only=True)
class CrossAttentionStep(Step):
    """A row's image keys are the vectors of its pictures, one picture after another."""

    image_visibility: Visibility
    cached: tuple[KeysAndValues, ...] = ()  # of earlier pictures, for each cross-attention layer
    new_vectors: Tensor | None = None  # (new keys, width)
    new_places: Tensor | None = None  # (batch, image keys): where those go
    state: RequestState | None = None  # keeps the new keys for later steps

    def to(self, device: torch.device | str | int, non_blocking: bool = False) -> Self:
        """Each layer's cached keys lie on its own device already."""
        moved = Step.to(replace(self, cached=()), device)
        return replace(moved, cached=self.cached)


def visible_spans(key_counts: Tensor, opens_sequence: Tensor | None = None) -> tuple[Tensor, Tensor]:
    """Each token's first and last-plus-one key. `key_counts` (batch, length) is 0 except at image tokens.

    Image tokens with nothing between them form a group. A token sees the latest group of its own sequence, as far as
    that has come.
    """
    stop = key_counts.cumsum(1)
    is_image = key_counts > 0
    forgets = is_image & ~F.pad(is_image[:, :-1], (1, 0))
    if opens_sequence is not None:
        forgets = forgets | opens_sequence
    return ((stop - key_counts) * forgets).cummax(1).values, stop


def cached_images(state: RequestState, layers: int) -> tuple[KeysAndValues, ...]:
    if not state.per_row:
        return ()
    return tuple((state.per_row[f"image_keys.{i}"], state.per_row[f"image_values.{i}"]) for i in range(layers))


class CrossAttention(Attention):
    """Its `cache_index` counts the cross-attention layers."""

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        if not isinstance(step, CrossAttentionStep):
            assert step.paged_cache is not None
            return self.o_proj(step.paged_cache.attend_images(self.queries(hidden).transpose(1, 2), self.cache_index))
        keys, values = self.image_keys_and_values(step)
        query = self.queries(hidden).to(values.dtype).transpose(1, 2)
        return self.o_proj(attend(query, keys, values, replace(step, visibility=step.image_visibility)))

    def image_keys_and_values(self, step: CrossAttentionStep) -> KeysAndValues:
        if step.new_vectors is None or step.new_places is None:
            return step.cached[self.cache_index]
        cached_keys, cached_values = step.cached[self.cache_index] if step.cached else (None, None)
        new_keys, new_values = self.keys_and_values(step.new_vectors)
        keys = placed(new_keys.to(new_values.dtype), step.new_places, cached_keys)
        values = placed(new_values, step.new_places, cached_values)
        if step.state is not None:
            step.state.per_row |= {f"image_keys.{self.cache_index}": keys, f"image_values.{self.cache_index}": values}
        return keys, values


def placed(new: Tensor, places: Tensor, earlier: Tensor | None) -> Tensor:
    """Write new (True places, heads, head_dim) over earlier (batch, heads, any number of keys, head_dim)."""
    if earlier is None:
        base = new.new_zeros(*places.shape, *new.shape[1:])
    else:
        base = F.pad(earlier, (0, 0, 0, places.shape[1] - earlier.shape[2])).transpose(1, 2)
    return base.masked_scatter(places[..., None, None], new).transpose(1, 2).contiguous()


def sees_images(step: Step) -> Tensor | None:  # (batch, length, 1)
    if isinstance(step, CrossAttentionStep):
        return (step.image_visibility.start < step.image_visibility.stop)[..., None]
    return None if step.paged_cache is None else step.paged_cache.sees_images


class CrossAttentionBlock(GradientCheckpointingLayer):
    def __init__(self, spec: DecoderSpec, cache_index: int) -> None:
        super().__init__()
        self.cross_attn = spec.head_normed_attention(cache_index, CrossAttention)
        self.mlp = spec.mlp()
        self.input_layernorm, self.post_attention_layernorm = spec.norm(), spec.norm()
        self.cross_attn_attn_gate, self.cross_attn_mlp_gate = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        if (sees := sees_images(step)) is None:  # no picture anywhere
            # Checkpointing reruns only layers that saved a tensor, and ZeRO-3 needs all ranks to rerun the same ones.
            return hidden * hidden.new_ones(()) if self.training else hidden
        # A token that sees no picture gets zeros from the attention, and must get nothing from the MLP either.
        hidden = hidden + self.cross_attn_attn_gate.tanh() * self.cross_attn(self.input_layernorm(hidden), step)
        fed = self.mlp(self.post_attention_layernorm(hidden))
        return hidden + self.cross_attn_mlp_gate.tanh() * fed * sees.to(fed.device)
