"""The decoder layers that read pictures, and which pictures each token sees."""

from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ..core.cache import side_layer
from ..layers.attend import attend
from ..layers.attention import Attention
from ..layers.decoder import DecoderSpec
from ..layers.step import Step
from ..layers.visibility import Visibility


class Sight(NamedTuple):
    """A step's context. Each row's keys are the vectors of its pictures, one picture after another."""

    visibility: Visibility
    vectors: Tensor | None = None  # (new keys, width) of the pictures that are not in the cache yet
    places: Tensor | None = None  # (batch, keys): where those go


def visible_spans(key_counts: Tensor) -> tuple[Tensor, Tensor]:
    """Each token's first and last-plus-one key. `key_counts` (batch, length) is 0 except at image tokens.

    Image tokens with nothing between them form a group. A token sees the latest group, as far as it has come.
    """
    stop, is_image = key_counts.cumsum(1), key_counts > 0
    opens_group = is_image & ~F.pad(is_image[:, :-1], (1, 0))
    return ((stop - key_counts) * opens_group).cummax(1).values, stop


class CrossAttention(Attention):
    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        keys, values = self.image_keys(step)
        query = self.queries(hidden).to(values.dtype).transpose(1, 2)
        return self.o_proj(attend(query, keys, values, replace(step, visibility=step.context.visibility)))

    def image_keys(self, step: Step) -> tuple[Tensor, Tensor]:  # (batch, key heads, keys, head_dim)
        sight: Sight = step.context
        layer = None if step.cache is None else side_layer(step.cache, self.slot)
        earlier = (layer.keys, layer.values) if layer is not None and layer.is_initialized else (None, None)
        if sight.vectors is None or sight.places is None:
            return earlier  # type: ignore[return-value]
        new_keys, new_values = self.keys_and_values(sight.vectors)
        keys = placed(new_keys.to(new_values.dtype), sight.places, earlier[0])
        values = placed(new_values, sight.places, earlier[1])
        if layer is not None:
            layer.store(keys, values)
        return keys, values


def placed(new: Tensor, places: Tensor, earlier: Tensor | None) -> Tensor:
    """Write new (True places, heads, head_dim) over earlier (batch, heads, any number of keys, head_dim)."""
    if earlier is None:
        base = new.new_zeros(*places.shape, *new.shape[1:])
    else:
        base = F.pad(earlier, (0, 0, 0, places.shape[1] - earlier.shape[2])).transpose(1, 2)
    return base.masked_scatter(places[..., None, None], new).transpose(1, 2).contiguous()


class CrossAttentionBlock(GradientCheckpointingLayer):
    def __init__(self, spec: DecoderSpec, slot: int) -> None:
        super().__init__()
        self.cross_attn, self.mlp = spec.head_normed_attention(slot, CrossAttention), spec.mlp()
        self.input_layernorm, self.post_attention_layernorm = spec.norm(), spec.norm()
        self.cross_attn_attn_gate, self.cross_attn_mlp_gate = nn.Parameter(torch.zeros(1)), nn.Parameter(torch.zeros(1))

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        if step.context is None:  # no picture anywhere
            # Checkpointing reruns only layers that saved a tensor, and ZeRO-3 needs all ranks to rerun the same ones.
            return hidden * hidden.new_ones(()) if self.training else hidden
        # A token that sees no picture gets zeros from the attention, and must get nothing from the MLP either.
        sees = (step.context.visibility.stop > 0)[..., None]
        hidden = hidden + self.cross_attn_attn_gate.tanh() * self.cross_attn(self.input_layernorm(hidden), step)
        return hidden + self.cross_attn_mlp_gate.tanh() * self.mlp(self.post_attention_layernorm(hidden)) * sees
