"""bitsandbytes: how it stores a quantised layer, and what it does on some CPUs."""

import sys
from collections.abc import Mapping, Sequence
from importlib import import_module
from importlib.util import find_spec
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

from ..errors import CheckpointError
from .patching import Patches

# A layer's tensors are named by what follows the layer's name. One of these marks it as 4-bit, the other as 8-bit.
SCALES_4BIT, SCALES_8BIT = "weight.absmax", "SCB"


def import_without_download() -> None:
    """On a CPU with AVX512-BF16, importing it runs a kernel from the Hub. That serves only repacked weights."""
    if "bitsandbytes" in sys.modules or not (find_spec("bitsandbytes") and find_spec("kernels")):
        return
    with Patches() as patches:
        patches.set_attribute(
            import_module("kernels"), "get_kernel", lambda *_, **__: SimpleNamespace(gemm_4bit_forward=None)
        )
        import_module("bitsandbytes")


def keep_4bit_weights_as_loaded(model: Any) -> None:
    """On some CPUs bitsandbytes repacks weights at their first use, and fails on widths such as SigLIP's 4304."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def quantized_layer(tensor_name: str) -> str | None:
    """The layer whose scales this tensor holds."""
    tail = next((tail for tail in (SCALES_4BIT, SCALES_8BIT) if tensor_name.endswith(f".{tail}")), None)
    return tail and tensor_name.removesuffix(f".{tail}")


def dequantized(layer: Mapping[str, Tensor]) -> Tensor:
    if SCALES_8BIT in layer:
        return layer["weight"] * layer[SCALES_8BIT][:, None] / 127
    return functional().dequantize_4bit(layer["weight"], state_4bit(layer))


def split_quantized(layer: Mapping[str, Tensor], rows: Sequence[int]) -> list[dict[str, Tensor]]:
    """Layers with these numbers of rows, which dequantise to exactly the rows of `layer`."""
    if SCALES_8BIT in layer:
        pieces = zip(layer["weight"].split(list(rows)), layer[SCALES_8BIT].split(list(rows)), strict=True)
        return [{"weight": weight, SCALES_8BIT: scales} for weight, scales in pieces]
    state = state_4bit(layer)
    packed = layer["weight"]
    columns = state.shape[1]
    scales = state.absmax  # one scale for each block of the flattened weight
    if sum(rows) != state.shape[0] or any(count * columns % state.blocksize for count in rows):
        raise CheckpointError(
            f"A fused 4-bit weight of shape {list(state.shape)} cannot be cut into {list(rows)} rows between its "
            "blocks. Quantise the original checkpoint as you load it."
        )
    if state.nested:  # the scales are quantised too, in blocks that cross the cuts
        scales = functional().dequantize_blockwise(scales, state.state2) + state.offset
    weights = packed.flatten().view(torch.uint8).split([count * columns // 2 for count in rows])
    block_scales = scales.float().split([count * columns // state.blocksize for count in rows])
    parts = []
    for count, weight, absmax in zip(rows, weights, block_scales, strict=True):
        part = functional().QuantState(
            absmax, torch.Size((count, columns)), state.code, state.blocksize, state.quant_type, state.dtype
        )
        tensors = {"weight": weight.view(packed.dtype)[:, None]}
        tensors |= {f"weight.{key}": tensor for key, tensor in part.as_dict(packed=True).items()}
        # Copies, because safetensors refuses to save tensors that share memory.
        parts.append({tail: tensor.clone() for tail, tensor in tensors.items()})
    return parts


def state_4bit(layer: Mapping[str, Tensor]) -> Any:
    described = {tail: tensor for tail, tensor in layer.items() if tail.startswith("weight.")}
    return functional().QuantState.from_dict(described, layer["weight"].device)


def functional() -> Any:
    """Not an import statement, for which transformers would demand the package of everyone who loads an export."""
    return import_module("bitsandbytes.functional")
