"""Pictures to grids of codes or latents, and back. Autoencoders are never trained here."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .conv import ConvDecoder, ConvEncoder, ConvSpec


@contextmanager
def frozen_precision(device: torch.device) -> Iterator[None]:
    """No gradients, no autocast, and no TF32: with a shorter mantissa the nearest code changes."""
    convolutions = torch.backends.cudnn.conv  # type: ignore[attr-defined]
    usual, convolutions.fp32_precision = convolutions.fp32_precision, "ieee"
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
