"""The ViT block, and the SigLIP tower that three families share."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from ..errors import InputError
from .attention import Attention, AttentionSpec
from .block import Block
from .native_tower import TowerMLP, is_wholly_packed, native_blocks
from .step import Step
from .visibility import Visibility


@dataclass(frozen=True)
class VitSpec:
    width: int
    depth: int
    heads: int
    mlp_width: int
    patch_size: int
    grid_side: int  # patches along one side of the position table
    activation: str
    norm_eps: float
    attention_bias: bool = True
    head_dim: int | None = None  # where it is not width / heads

    @property
    def attention(self) -> AttentionSpec:
        head_dim = self.head_dim or self.width // self.heads
        return AttentionSpec(self.width, self.heads, self.heads, head_dim, self.attention_bias, self.attention_bias)

    def norm(self) -> nn.LayerNorm:
        return nn.LayerNorm(self.width, self.norm_eps)

    def patch_embedding(self, bias: bool) -> nn.Conv2d:
        return nn.Conv2d(3, self.width, self.patch_size, stride=self.patch_size, bias=bias)

    def block(self, kind: type[Block] = Block, attention: type[Attention] = Attention) -> Block:
        return kind(attention(self.attention), TowerMLP(self.width, self.mlp_width, self.activation), self.norm)


def embed_patches(convolution: nn.Conv2d, pixels: Tensor) -> Tensor:
    """(views, 3, height, width) to (views, patches row by row, channels)."""
    return convolution(pixels.to(convolution.weight.dtype)).flatten(2).mT.contiguous()


def grid_positions(rows: int, columns: int, side: int, device: torch.device) -> Tensor:
    """Where the top left `rows` x `columns` corner of a square table lies once the table is flattened."""
    return (torch.arange(rows, device=device)[:, None] * side + torch.arange(columns, device=device)).flatten()


class SiglipTower(nn.Module):
    def __init__(self, spec: VitSpec) -> None:
        super().__init__()
        self.spec = spec
        self.patch_embedding = spec.patch_embedding(bias=True)
        self.position_embedding = nn.Embedding(spec.grid_side**2, spec.width)
        self.layers = nn.ModuleList(spec.block() for _ in range(spec.depth))
        self.post_layernorm = spec.norm()

    def forward(self, images: Sequence[Tensor], backend: str) -> list[Tensor]:
        """Each picture's views (views, 3, height, width) to (views, patches, width). Views do not see each other."""
        embedded = [self.embed(views) for views in images]
        if backend == "native":  # larger activations would be fresh pages from the system in every layer
            return [torch.stack([self.encode_natively(view) for view in views]) for views in embedded]
        lengths = [views.shape[1] for views in embedded for _ in views]
        hidden = torch.cat([views.flatten(0, 1) for views in embedded])
        if len(set(lengths)) == 1:
            hidden = hidden.unflatten(0, (len(lengths), -1))
            step = Step(backend)
        else:
            hidden = hidden[None]
            step = Step(backend, Visibility.packed(torch.tensor(lengths, device=hidden.device)))
        features = self.encode(hidden, step).flatten(0, 1).split([views.shape[:2].numel() for views in embedded])
        return [flat.view_as(views) for flat, views in zip(features, embedded, strict=True)]

    def encode(self, hidden: Tensor, step: Step) -> Tensor:
        for layer in self.layers:
            hidden = layer(hidden, step)
        return self.post_layernorm(hidden)

    def encode_natively(self, view: Tensor) -> Tensor:  # (patches, width)
        if is_wholly_packed(self.layers):
            return self.post_layernorm(native_blocks(self.layers, view))
        return self.encode(view[None], Step("native"))[0]

    def embed(self, views: Tensor) -> Tensor:
        return embed_patches(self.patch_embedding, views) + self.position_embedding(self.positions(views))

    def positions(self, views: Tensor) -> Tensor:
        rows, columns = (side // self.spec.patch_size for side in views.shape[-2:])
        if max(rows, columns) > self.spec.grid_side:
            raise InputError(
                f"Got {rows}x{columns} patches for a vision tower that holds {self.spec.grid_side} a side. "
                "Use the processor of the same checkpoint."
            )
        return grid_positions(rows, columns, self.spec.grid_side, views.device)
