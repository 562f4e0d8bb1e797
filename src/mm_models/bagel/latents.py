"""Pictures as patches of FLUX latents, and the decoder's way in and out for them."""

import torch
from einops import rearrange
from torch import Tensor, nn

from ..layers.autoencoder import ConvDecoder, ConvEncoder, frozen_precision
from ..layers.mlp import MLP
from ..layers.vit import grid_positions
from .configuration import MMBagelConfig

TIME_FEATURES = 256


class LatentAutoencoder(nn.Module):
    """FLUX's VAE. Its grids are (batch, rows, columns, features), each cell a patch with its channels last."""

    def __init__(self, config: MMBagelConfig) -> None:
        super().__init__()
        spec = config.vae_config.conv_spec()
        self.encoder, self.decoder = ConvEncoder(spec, 2 * spec.latent_channels), ConvDecoder(spec)
        self.patch = {"y": config.latent_patch_size, "x": config.latent_patch_size}
        self.scale, self.shift = config.vae_config.scale_factor, config.vae_config.shift_factor

    def posterior(self, pixels: Tensor) -> Tensor:
        """The mean and the standard deviation of the scaled latents: (2, batch, rows, columns, features)."""
        with frozen_precision(pixels.device):
            mean, log_variance = self.encoder(pixels).float().chunk(2, dim=1)
            moments = self.scale * torch.stack([mean - self.shift, (log_variance / 2).exp()])
        return rearrange(moments, "moment batch c (row y) (column x) -> moment batch row column (y x c)", **self.patch)

    def encode(self, pixels: Tensor) -> Tensor:
        return self.posterior(pixels)[0]

    def decode(self, grid: Tensor) -> Tensor:
        latents = rearrange(grid.float(), "batch row column (y x c) -> batch c (row y) (column x)", **self.patch)
        with frozen_precision(grid.device):
            return self.decoder(latents / self.scale + self.shift)


def sinusoids(values: Tensor, frequencies: int) -> tuple[Tensor, Tensor]:
    angles = values[:, None] * 10000 ** -(torch.arange(frequencies, device=values.device) / frequencies)
    return angles.sin(), angles.cos()


class PositionTable(nn.Module):
    """A fixed vector for each cell of a square. It starts as sinusoids, but a checkpoint's own values count."""

    table: Tensor

    def __init__(self, side: int, width: int) -> None:
        super().__init__()
        self.side, self.width = side, width
        self.register_buffer("table", self.initial_table())

    def initial_table(self) -> Tensor:  # (side * side, width)
        cells = torch.arange(self.side * self.side)
        column, row = (sinusoids(place, self.width // 4) for place in (cells % self.side, cells // self.side))
        return torch.cat([*column, *row], dim=1)

    def forward(self, rows: int, columns: int) -> Tensor:  # (rows * columns, width)
        return self.table[grid_positions(rows, columns, self.side, self.table.device)]


class LatentInterface(nn.Module):
    def __init__(self, config: MMBagelConfig) -> None:
        super().__init__()
        width = config.llm_config.hidden_size
        self.features = config.latent_patch_size**2 * config.vae_config.z_channels
        self.latent_proj, self.velocity_proj = nn.Linear(self.features, width), nn.Linear(width, self.features)
        self.time = MLP(TIME_FEATURES, width, "silu", width)
        self.positions = PositionTable(config.latent_table_side, width)

    def forward(self, grid: Tensor, time: Tensor) -> Tensor:
        """A grid (rows, columns, features) at a time in 0..1 to embeddings (rows * columns, width)."""
        # DeepSpeed's mixed precision casts parameters but no buffers. A bias is never quantised.
        positions = self.positions(*grid.shape[:2]).to(self.latent_proj.bias.dtype)
        times = torch.ones(1, device=grid.device) * time  # unlike a copy to the device, this does not wait for it
        sines, cosines = sinusoids(times, TIME_FEATURES // 2)
        clock = self.time(torch.cat([cosines, sines], dim=1).to(positions))
        return self.latent_proj(grid.flatten(0, 1).to(positions)) + clock + positions


def shifted(time: Tensor, shift: float) -> Tensor:
    """A shift above 1 spends more of the way at high noise."""
    return shift * time / (1 + (shift - 1) * time)
