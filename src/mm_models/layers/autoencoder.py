"""Pictures to grids of codes or latents, and back. Autoencoders are never trained here.

One convolutional encoder and decoder stand behind Janus-Pro's VQ-16, Chameleon's VQGAN and BAGEL's VAE.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn


@dataclass(frozen=True)
class ConvSpec:
    base_channels: int
    multipliers: tuple[int, ...]  # one for each level, the finest first
    blocks: int  # residual blocks on each level of the encoder; the decoder has one more
    latent_channels: int
    attention_levels: tuple[int, ...] = ()
    decoder_counts_from_coarsest: bool = False  # how the checkpoint numbers the decoder's levels

    @property
    def widths(self) -> list[int]:
        return [self.base_channels * multiplier for multiplier in self.multipliers]

    @property
    def stride(self) -> int:
        return 2 ** (len(self.multipliers) - 1)


def group_norm(channels: int) -> nn.GroupNorm:
    return nn.GroupNorm(32, channels, eps=1e-6)


def conv3(channels: int, output: int) -> nn.Conv2d:
    return nn.Conv2d(channels, output, 3, padding=1)


class ResidualBlock(nn.Module):
    def __init__(self, channels: int, output: int) -> None:
        super().__init__()
        self.norm1, self.conv1 = group_norm(channels), conv3(channels, output)
        self.norm2, self.conv2 = group_norm(output), conv3(output, output)
        self.nin_shortcut = nn.Identity() if channels == output else nn.Conv2d(channels, output, 1)

    def forward(self, maps: Tensor) -> Tensor:  # (batch, channels, height, width)
        # In place, because a CPU takes about as long to give out a large map's memory as to fill it.
        inner = self.conv1(F.silu(self.norm1(maps), inplace=True))
        return self.conv2(F.silu(self.norm2(inner), inplace=True)).add_(self.nin_shortcut(maps))


class PixelAttention(nn.Module):
    """One head as wide as the feature map, over all of its pixels."""

    def __init__(self, channels: int) -> None:
        super().__init__()
        self.norm = group_norm(channels)
        self.q, self.k, self.v, self.proj_out = (nn.Conv2d(channels, channels, 1) for _ in range(4))

    def forward(self, maps: Tensor) -> Tensor:
        normed = self.norm(maps)
        query, key, value = (conv(normed).flatten(2).mT[:, None].contiguous() for conv in (self.q, self.k, self.v))
        return maps + self.proj_out(F.scaled_dot_product_attention(query, key, value).mT.reshape(maps.shape))


class Middle(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.block_1 = ResidualBlock(channels, channels)
        self.attn_1 = PixelAttention(channels)
        self.block_2 = ResidualBlock(channels, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return self.block_2(self.attn_1(self.block_1(maps)))


class Downsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = nn.Conv2d(channels, channels, 3, stride=2)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(F.pad(maps, (0, 1, 0, 1)))


class Upsample(nn.Module):
    def __init__(self, channels: int) -> None:
        super().__init__()
        self.conv = conv3(channels, channels)

    def forward(self, maps: Tensor) -> Tensor:
        return self.conv(F.interpolate(maps, scale_factor=2.0, mode="nearest"))


class Level(nn.Module):
    """The blocks of one resolution, then the change to the next one."""

    def __init__(
        self, channels: int, output: int, blocks: int, attention: bool, down: bool = False, up: bool = False
    ) -> None:
        super().__init__()
        self.block = nn.ModuleList(ResidualBlock(output if i else channels, output) for i in range(blocks))
        self.attn = nn.ModuleList(PixelAttention(output) if attention else nn.Identity() for _ in range(blocks))
        self.downsample = Downsample(output) if down else nn.Identity()
        self.upsample = Upsample(output) if up else nn.Identity()

    def forward(self, maps: Tensor) -> Tensor:
        for block, attention in zip(self.block, self.attn, strict=True):
            maps = attention(block(maps))
        return self.upsample(self.downsample(maps))


class ConvEncoder(nn.Module):
    def __init__(self, spec: ConvSpec, output: int) -> None:
        super().__init__()
        widths = spec.widths
        inputs = [spec.base_channels, *widths[:-1]]
        self.conv_in = conv3(3, spec.base_channels)
        self.down = nn.ModuleList(
            Level(inputs[i], width, spec.blocks, i in spec.attention_levels, down=i < len(widths) - 1)
            for i, width in enumerate(widths)
        )
        self.mid = Middle(widths[-1])
        self.norm_out, self.conv_out = group_norm(widths[-1]), conv3(widths[-1], output)

    def forward(self, pixels: Tensor) -> Tensor:
        maps = self.conv_in(pixels.to(self.conv_in.weight.dtype))
        for level in self.down:
            maps = level(maps)
        return self.conv_out(F.silu(self.norm_out(self.mid(maps))))


class ConvDecoder(nn.Module):
    def __init__(self, spec: ConvSpec) -> None:
        super().__init__()
        widths = spec.widths
        inputs = [*widths[1:], widths[-1]]
        levels = [
            Level(inputs[i], width, spec.blocks + 1, i in spec.attention_levels, up=i > 0)
            for i, width in enumerate(widths)
        ]
        self.coarsest_first = spec.decoder_counts_from_coarsest
        self.conv_in = conv3(spec.latent_channels, widths[-1])
        self.mid = Middle(widths[-1])
        self.up = nn.ModuleList(levels[::-1] if self.coarsest_first else levels)
        self.norm_out, self.conv_out = group_norm(widths[0]), conv3(widths[0], 3)

    def forward(self, latents: Tensor) -> Tensor:
        maps = self.mid(self.conv_in(latents.to(self.conv_in.weight.dtype)))
        for level in self.up if self.coarsest_first else reversed(self.up):
            maps = level(maps)
        return self.conv_out(F.silu(self.norm_out(maps), inplace=True))


@contextmanager
def frozen_precision(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and no TF32: with a shorter mantissa the nearest code changes."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    usual = convolutions.fp32_precision
    convolutions.fp32_precision = "ieee"
    try:
        with torch.no_grad(), torch.autocast(device.type, enabled=False):
            yield
    finally:
        convolutions.fp32_precision = usual


class CodeAutoencoder(nn.Module):
    """A vector-quantised autoencoder. With `unit_length`, codes are compared and decoded as unit vectors."""

    def __init__(self, spec: ConvSpec, codes: int, code_width: int, unit_length: bool, has_decoder: bool) -> None:
        super().__init__()
        self.spec, self.unit_length = spec, unit_length
        self.encoder = ConvEncoder(spec, spec.latent_channels)
        self.quant_conv = nn.Conv2d(spec.latent_channels, code_width, 1)
        self.codebook = nn.Embedding(codes, code_width)
        self.post_quant_conv = nn.Conv2d(code_width, spec.latent_channels, 1)
        self.decoder = ConvDecoder(spec) if has_decoder else None

    def encode(self, pixels: Tensor) -> Tensor:
        """(batch, 3, height, width) to codebook indices (batch, rows, columns)."""
        with frozen_precision(pixels.device):
            latents = self.quant_conv(self.encoder(pixels)).movedim(1, -1).float()
            vectors = self.vectors(torch.arange(self.codebook.num_embeddings, device=latents.device)).float()
            if self.unit_length:
                latents = F.normalize(latents, dim=-1)
            # The squared distance, less the latent's own length, which is the same for every code.
            return (vectors.square().sum(-1) - 2 * latents @ vectors.T).argmin(-1)

    def decode(self, codes: Tensor) -> Tensor:
        """(batch, rows, columns) to (batch, 3, height, width), roughly in -1..1."""
        assert self.decoder is not None
        with frozen_precision(codes.device):
            return self.decoder(self.post_quant_conv(self.vectors(codes).movedim(-1, 1)))

    def vectors(self, codes: Tensor) -> Tensor:
        vectors = self.codebook(codes)
        return F.normalize(vectors, dim=-1) if self.unit_length else vectors
