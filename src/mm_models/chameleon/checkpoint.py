"""Chameleon's tensor names, and the VQ decoder that Meta's Hub checkpoints lack."""

import os
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.source import Source
from ..errors import CheckpointError
from ..layers.conv import ConvDecoder, ConvSpec

LAYOUT = CheckpointLayout(
    {
        "model.embed_tokens": "model.language_model.embed_tokens",
        "model.layers": "model.language_model.layers",
        "model.norm": "model.language_model.norm",
        "model.vqmodel": "model.autoencoder",
        "model.autoencoder.quantize.embedding": "model.autoencoder.codebook",
    }
)


def load_vq_decoder(name: str | os.PathLike[str], spec: ConvSpec) -> ConvDecoder:
    """From Meta's vqgan.ckpt, or from a checkpoint such as Anole."""
    tensors = from_vqgan_file(Path(name)) if Path(name).suffix == ".ckpt" else from_checkpoint(Source.of(name))
    if not tensors:
        raise CheckpointError(f"{name} holds no VQ decoder.")
    with torch.device("meta"):
        decoder = ConvDecoder(spec)
    try:
        decoder.load_state_dict(tensors, assign=True)
    except RuntimeError as error:
        raise CheckpointError(f"The VQ decoder of {name} does not fit this model. {error}") from None
    return decoder.float().requires_grad_(False)


def from_vqgan_file(path: Path) -> dict[str, Tensor]:
    stored = torch.load(path, map_location="cpu", weights_only=True).get("state_dict", {})
    return {name.removeprefix("decoder."): tensor for name, tensor in stored.items() if name.startswith("decoder.")}


def from_checkpoint(source: Source) -> dict[str, Tensor]:
    prefix = "model.vqmodel.decoder."
    tensors: dict[str, Tensor] = {}
    for file in source.weight_files():
        if names := [name for name in source.shapes(file) if name.startswith(prefix)]:  # only these are downloaded
            with safe_open(source.required_path(file), "pt") as stored:
                tensors |= {name.removeprefix(prefix): stored.get_tensor(name) for name in names}
    return tensors
