"""Molmo's CLIP tower, and the connector that pools its patches."""

from dataclasses import replace

import torch
from einops import rearrange
from torch import Tensor, nn

from ..integrations.deepspeed import whole_shape
from ..layers.attention import Attention
from ..layers.mlp import GatedMLP
from ..layers.step import Step
from ..layers.stored import StoredOnly
from ..layers.vit import VitSpec, embed_patches
from .tiling import Tiling


class ClipTower(nn.Module):
    def __init__(self, spec: VitSpec, feature_blocks: list[int]) -> None:
        super().__init__()
        self.feature_blocks = feature_blocks
        self.patch_embedding = spec.patch_embedding(bias=False)
        self.class_embedding = nn.Parameter(torch.zeros(spec.width))
        self.positional_embedding = nn.Parameter(torch.zeros(spec.grid_side**2 + 1, spec.width))
        self.pre_ln = spec.norm()
        self.layers = nn.ModuleList(spec.block() for _ in range(max(feature_blocks) + 1))
        shapes = {name: whole_shape(weight) for name, weight in self.layers[0].named_parameters()}
        self.layers.extend(StoredOnly(shapes) for _ in range(len(self.layers), spec.depth))  # published, but never read

    def forward(self, crops: Tensor, backend: str) -> Tensor:
        """(crops, 3, height, width) to (crops, patches, joined channels)."""
        patches = embed_patches(self.patch_embedding, crops)
        hidden = torch.cat([self.class_embedding.expand(len(patches), 1, -1), patches], dim=1)
        hidden = self.pre_ln(hidden + self.positional_embedding)
        step = Step(backend)
        outputs = {}
        for index in range(max(self.feature_blocks) + 1):
            hidden = self.layers[index](hidden, step)
            if index in self.feature_blocks:
                outputs[index] = hidden[:, 1:]
        return torch.cat([outputs[index].to(hidden.device) for index in self.feature_blocks], dim=-1)


class PoolingAttention(Attention):
    """The mean of a cell's patches is the one query, and they are the keys."""

    def forward(self, hidden: Tensor, step: Step) -> Tensor:  # (cells, 4, channels) to (cells, width)
        query = self.queries(hidden.mean(1, keepdim=True))
        return self.o_proj(self.mix(query, *self.keys_and_values(hidden), step))[:, 0]


class PoolingConnector(nn.Module):
    def __init__(self, spec: VitSpec, channels: int, inner: int, output: int) -> None:
        super().__init__()
        self.pad_embed = nn.Parameter(torch.zeros(2, channels))
        self.pooling = PoolingAttention(replace(spec.attention, input_width=channels))
        self.projector = GatedMLP(spec.width, inner, output=output)

    def forward(self, crops: Tensor, tiling: Tiling, backend: str) -> Tensor:
        """One picture's features (crops, patches, channels) to a vector for each kept cell."""
        share = tiling.image_shares().flatten(1)[..., None].to(crops.device)
        blank, partly_blank = share == 0, (share < 1) & (share != 0)
        # The one crop of a 1 x 1 tiling broadcasts to both the overview and the tile.
        marked = crops + blank * self.pad_embed[0] + partly_blank * self.pad_embed[1]
        cells = rearrange(marked, "crop (y dy x dx) c -> (crop y x) (dy dx) c", y=tiling.side // 2, dy=2, dx=2)
        return self.projector(self.pooling(cells[tiling.kept_cells()], Step(backend)))
