"""The decoder with two sets of weights: latents take the generation set, all other tokens the understanding set."""

from collections.abc import Iterable
from typing import NamedTuple

import torch
from torch import Tensor

from ..layers.block import Block
from ..layers.decoder import Decoder, DecoderSpec
from ..layers.step import Step


class Routing(NamedTuple):
    """Indices into the flattened tokens. A step whose context is None holds no latents."""

    understanding: Tensor
    generation: Tensor
    original_order: Tensor  # (batch, length)

    @classmethod
    def of(cls, is_latent: Tensor) -> "Routing":
        understanding, generation = (chosen.flatten().nonzero()[:, 0] for chosen in (~is_latent, is_latent))
        return cls(understanding, generation, torch.cat([understanding, generation]).argsort().view(is_latent.shape))

    def split(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """(batch, length, ...) to two tensors (1, tokens of the set, ...)."""
        flat = tokens.flatten(0, 1)[None]
        return flat[:, self.understanding], flat[:, self.generation]

    def merge(self, parts: Iterable[Tensor]) -> Tensor:
        return torch.cat(list(parts), dim=1)[0, self.original_order]


class MoTBlock(Block):
    def __init__(self, spec: DecoderSpec, slot: int) -> None:
        super().__init__(spec.head_normed_attention(slot), spec.mlp(), spec.norm)
        self.generation = spec.block(spec.head_normed_attention(slot))

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        routing: Routing | None = step.context
        if routing is None:
            return super().forward(hidden, step)
        sets, inputs = (self, self.generation), routing.split(hidden)
        query, key, value = map(routing.merge, zip(*map(before_attention, sets, inputs), strict=True))
        mixed = routing.split(self.self_attn.mix(query, key, value, step))  # one attention over both sets
        return routing.merge(map(after_attention, sets, inputs, mixed))


def before_attention(block: Block, hidden: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    normed = block.input_layernorm(hidden)
    return block.self_attn.queries(normed), *block.self_attn.keys_and_values(normed)


def after_attention(block: Block, hidden: Tensor, mixed: Tensor) -> Tensor:
    hidden = hidden + block.self_attn.o_proj(mixed)
    return hidden + block.mlp(block.post_attention_layernorm(hidden))


class MoTDecoder(Decoder):
    def __init__(self, spec: DecoderSpec) -> None:
        super().__init__(spec, [MoTBlock(spec, slot) for slot in range(spec.depth)])
        self.generation = spec.norm()

    def final_norm(self, hidden: Tensor, step: Step) -> Tensor:
        if step.context is None:
            return self.norm(hidden)
        understanding, generation = step.context.split(hidden)
        return step.context.merge(
            part.to(hidden.device) for part in (self.norm(understanding), self.generation(generation))
        )


def understanding_decoder(spec: DecoderSpec) -> Decoder:
    return Decoder(spec, [spec.block(spec.head_normed_attention(slot)) for slot in range(spec.depth)])
