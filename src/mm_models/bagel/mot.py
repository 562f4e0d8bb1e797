"""The Mixture of Transformers (MoT): two experts in every layer, which share one attention.

VAE latents pass the generation expert. Text and ViT patches pass the understanding expert.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.block import Block
from ..layers.decoder import Decoder, DecoderSpec
from ..layers.step import Step


class Routing(NamedTuple):
    """Which expert takes each token, as indices into the flattened batch."""

    understanding: Tensor
    generation: Tensor
    original_order: Tensor  # (batch, length)

    @classmethod
    def of(cls, is_latent: Tensor) -> "Routing":
        understanding = (~is_latent).flatten().nonzero()[:, 0]
        generation = is_latent.flatten().nonzero()[:, 0]
        return cls(understanding, generation, torch.cat([understanding, generation]).argsort().view(is_latent.shape))

    def split(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, length, ...) to each expert's tokens (1, tokens, ...)."""
        flat = tokens.flatten(0, 1)[None]
        return flat[:, self.understanding], flat[:, self.generation]

    def merge(self, understanding: Tensor, generation: Tensor) -> Tensor:
        return torch.cat([understanding, generation], dim=1)[0, self.original_order]


class MarkerRouting(NamedTuple):
    """For one row of latents with a few markers. Copying the latents out and back would cost more than it saves.

    So the generation expert takes all tokens, and its results for the markers are overwritten.
    """

    markers: Tensor

    def split(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        return tokens.index_select(1, self.markers), tokens

    def merge(self, understanding: Tensor, generation: Tensor) -> Tensor:
        merged = generation.clone() if torch.is_grad_enabled() else generation  # the backward pass may need it
        return merged.index_copy_(1, self.markers, understanding.to(generation))


@dataclass(frozen=True, eq=False, kw_only=True)
class MoTStep(Step):
    """A step with latents. Any other needs only the understanding expert."""

    routing: Routing | MarkerRouting


class MoTBlock(Block):
    """The block itself is the understanding expert."""

    text_forward = Block.forward

    def __init__(self, spec: DecoderSpec, cache_index: int) -> None:
        super().__init__(spec.head_normed_attention(cache_index), spec.mlp(), spec.norm)
        self.generation = spec.block(spec.head_normed_attention(cache_index))

    def forward(self, hidden: Tensor, step: Step) -> Tensor:  # (batch, length, width)
        if not isinstance(step, MoTStep):
            return self.text_forward(hidden, step)
        routing = step.routing
        text, latents = routing.split(hidden)

        text_query, text_key, text_value = before_attention(self, text)
        latent_query, latent_key, latent_value = before_attention(self.generation, latents)
        query = routing.merge(text_query, latent_query)  # (batch, length, heads, head_dim)
        key = routing.merge(text_key, latent_key)
        value = routing.merge(text_value, latent_value)
        text_mixed, latents_mixed = routing.split(self.self_attn.mix(query, key, value, step))

        text = after_attention(self, text, text_mixed)
        latents = after_attention(self.generation, latents, latents_mixed)
        return routing.merge(text, latents)


def before_attention(expert: Block, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    normed = expert.input_layernorm(hidden)
    return expert.self_attn.queries(normed), *expert.self_attn.keys_and_values(normed)


def after_attention(expert: Block, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + expert.self_attn.o_proj(mixed)
    return hidden + expert.mlp(expert.post_attention_layernorm(hidden))


class MoTDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec, [MoTBlock(spec, index) for index in range(spec.depth)])
        self.generation = spec.norm()  # the generation expert's final norm

    def final_norm(self, hidden: Tensor, step: Step) -> Tensor:
        if not isinstance(step, MoTStep):
            return self.norm(hidden)
        text, latents = step.routing.split(hidden)
        return step.routing.merge(self.norm(text).to(hidden.device), self.generation(latents).to(hidden.device))


def understanding_decoder(spec: DecoderSpec) -> Decoder:
    """Without the generation expert, BAGEL's decoder is Qwen2.5 with QK norms."""
    return Decoder(spec, [spec.block(spec.head_normed_attention(index)) for index in range(spec.depth)])
