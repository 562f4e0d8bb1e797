"""The tiled ViT.

Meta pads every picture to four tiles, and every tile with zero vectors ("fillers") to a multiple of 8 tokens. The
image's tokens attend to that padding, so it cannot be left out. But equal tokens stay equal in every layer: here each
is computed once, and its keys and values are repeated. Padding attends to the image's tokens only.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..layers.attention import Attention
from ..layers.block import Block
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..layers.vit import embed_patches
from ..processing.image_batch import PreparedImage
from .configuration import MllamaVisionSection, tile_grids


@dataclass(frozen=True, eq=False, kw_only=True)
class RepeatingStep(Step):
    originals: Tensor  # (keys,): the token of which each key is a copy


class RepeatingAttention(Attention):
    def mix(self, query: Tensor, key: Tensor, value: Tensor, step: Step) -> Tensor:
        assert isinstance(step, RepeatingStep)
        return super().mix(query, key[:, step.originals], value[:, step.originals], step)


class GatedBlock(Block):
    def __init__(self, attention: Attention, mlp: nn.Module, norm: Callable[[], nn.Module]) -> None:
        super().__init__(attention, mlp, norm)
        self.gate_attn, self.gate_ffn = nn.Parameter(torch.ones(1)), nn.Parameter(torch.ones(1))

    def forward(self, hidden: Tensor, step: Step) -> Tensor:
        hidden = hidden + self.gate_attn.tanh() * self.self_attn(self.input_layernorm(hidden), step)
        return hidden + self.gate_ffn.tanh() * self.mlp(self.post_attention_layernorm(hidden))


class TileEmbedding(nn.Module):
    def __init__(self, grids: int, slots: int, width: int) -> None:
        super().__init__()
        self.slots = slots
        self.embedding = nn.Embedding(grids + 1, slots * width)
        self.gate = nn.Parameter(torch.zeros(1))

    def forward(self, grid_id: Tensor) -> Tensor:  # (slots, 1, width)
        return self.gate.tanh() * self.embedding(grid_id).view(self.slots, 1, -1)


class TilePositionEmbedding(nn.Module):
    """A blend of one table for all tiles and one for each grid and slot."""

    def __init__(self, grids: int, slots: int, tokens: int, width: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.zeros(tokens, width))
        self.gate = nn.Parameter(torch.zeros(1))
        self.tile_embedding = nn.Embedding(grids + 1, slots * tokens * width)

    def forward(self, grid_id: Tensor) -> Tensor:  # (slots, tokens, width)
        gate = self.gate.tanh()
        return (1 - gate) * self.embedding + gate * self.tile_embedding(grid_id).view(-1, *self.embedding.shape)


class DistinctTokens(NamedTuple):
    """One picture: its image tokens, then those of the padding tiles, then one filler for each tile."""

    states: Tensor  # (tokens, width)
    tile_terms: Tensor  # (tokens, width), added between the two stacks
    copies: Tensor  # (tokens,): how many of Meta's tokens each stands for
    image_tokens: int


class TiledTower(nn.Module):
    def __init__(self, config: MllamaVisionSection) -> None:
        super().__init__()
        spec = config.vit_spec()
        self.slots = config.max_num_tiles
        self.grids = tile_grids(self.slots)
        self.kept_layers = set(config.intermediate_layers_indices)
        tokens = spec.grid_side**2 + 1
        self.patch_embedding = spec.patch_embedding(bias=False)
        self.class_embedding = nn.Parameter(torch.zeros(spec.width))
        self.pre_tile_positional_embedding = TileEmbedding(len(self.grids), self.slots, spec.width)
        self.gated_positional_embedding = TilePositionEmbedding(len(self.grids), self.slots, tokens, spec.width)
        self.post_tile_positional_embedding = TileEmbedding(len(self.grids), self.slots, spec.width)
        self.layernorm_pre, self.layernorm_post = spec.norm(), spec.norm()
        self.layers = nn.ModuleList(spec.block(Block, RepeatingAttention) for _ in range(spec.depth))
        self.global_layers = nn.ModuleList(
            spec.block(GatedBlock, RepeatingAttention) for _ in range(config.num_global_layers)
        )

    def forward(self, images: Sequence[PreparedImage], backend: str) -> list[Tensor]:
        """For each picture, the features (image tokens, channels) of its tiles."""
        embedded = [self.embed(image) for image in images]
        step, in_image = pack(embedded, backend)
        hidden = torch.cat([tokens.states for tokens in embedded])[None]
        kept = []
        for index, layer in enumerate(self.layers):
            if index in self.kept_layers:
                kept.append(hidden[0, in_image])
            hidden = layer(hidden, step)
        hidden = self.layernorm_post(hidden) + torch.cat([tokens.tile_terms for tokens in embedded])
        for layer in self.global_layers:
            hidden = layer(hidden, step)
        # The kept states are interleaved: channel by channel, not state by state.
        features = torch.cat([hidden[0, in_image], torch.stack(kept, dim=-1).flatten(1)], dim=1)
        return list(features.split([tokens.image_tokens for tokens in embedded]))

    def embed(self, image: PreparedImage) -> DistinctTokens:
        patches = embed_patches(self.patch_embedding, image.pixels)  # (filled tiles, patches, width)
        filled = len(patches)
        rows, columns = image.geometry.details
        grid_id = torch.tensor([self.grids.index((rows, columns)) + 1], device=patches.device)
        modules = (
            self.pre_tile_positional_embedding,
            self.gated_positional_embedding,
            self.post_tile_positional_embedding,
        )
        terms = [module(grid_id) for module in modules]
        if filled < self.slots and all((term[filled:] == term[-1]).all() for term in terms):
            # As in the published tables, the padding tiles are all alike. The mean gives each slot its gradient.
            terms = [torch.cat([term[:filled], term[filled:].mean(0, keepdim=True)]) for term in terms]
        before, positions, after = terms
        tiles, length = positions.shape[:2]

        patches = F.pad(patches, (0, 0, 0, 0, 0, tiles - filled)) + before  # a padding tile's pixels are zeros
        states = self.layernorm_pre(torch.cat([self.class_embedding.expand(tiles, 1, -1), patches], dim=1) + positions)
        copies = torch.ones(tiles, dtype=torch.long, device=states.device)
        copies[-1] += self.slots - tiles
        return DistinctTokens(
            states=F.pad(states.flatten(0, 1), (0, 0, 0, tiles)),
            tile_terms=torch.cat([after.expand_as(states).flatten(0, 1), after[:, 0]]),
            copies=torch.cat([copies.repeat_interleave(length), copies * (-length % 8)]),
            image_tokens=filled * length,
        )


def pack(images: Sequence[DistinctTokens], backend: str) -> tuple[Step, Tensor]:
    """The step for pictures that lie end to end in one row, and which of its tokens belong to a picture."""
    in_image, starts, stops = [], [], []
    first = 0
    for tokens in images:
        keys = int(tokens.copies.sum())
        in_image.append(torch.arange(len(tokens.copies), device=tokens.copies.device) < tokens.image_tokens)
        starts.append(torch.full_like(tokens.copies, first))
        stops.append(first + torch.where(in_image[-1], keys, tokens.image_tokens))
        first += keys
    originals = torch.repeat_interleave(torch.cat([tokens.copies for tokens in images]))
    visibility = Visibility.spans(torch.cat(starts)[None], torch.cat(stops)[None], len(originals))
    return RepeatingStep(backend, visibility, originals=originals), torch.cat(in_image)
