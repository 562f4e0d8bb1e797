"""Quantised copies of the tiny checkpoints, with the authors' names and fused layers.

compressed-tensors writes its own. GPTQ's and AWQ's libraries are too heavy to depend on, so their layers are packed
here, and `test_quantized_formats.py` compares the packing with theirs where they are installed.
"""

import json
import re
from pathlib import Path
from tempfile import TemporaryDirectory

import torch
from compressed_tensors import ModelCompressor
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config, preset_name_to_scheme
from compressed_tensors.quantization.utils import calculate_qparams
from torch import nn

from tests.checkpoint_files.helpers import authors_modules, is_linear, stored_tensors, with_tensors

GROUP = 8  # the tiny models' widths are multiples of it


def compressed(folder, preset, ignore=(), **changes):
    """The tensors, the weights that they stand for, and the `quantization_config`."""
    model, scheme = authors_modules(folder), preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = scheme.weights.model_copy(update=changes)
    linears = {name: layer for name, layer in model.named_modules() if isinstance(layer, nn.Linear)}
    ragged = [name for name, layer in linears.items() if layer.in_features % (scheme.weights.group_size or 1)]
    settings = QuantizationConfig(config_groups={"group_0": scheme}, ignore=[*ignore, *ragged])
    apply_quantization_config(model, settings)
    for layer in filter(lambda layer: hasattr(layer, "weight_scale"), linears.values()):
        rows, columns = torch.atleast_2d(layer.weight_scale).shape
        height, width = scheme.weights.block_structure or (layer.out_features // rows, layer.in_features // columns)
        blocks = [block for band in layer.weight.data.split(height) for block in band.split(width, dim=1)]
        least, most = (torch.stack([end(block) for block in blocks]) for end in (torch.min, torch.max))
        for name, values in zip(("scale", "zero_point"), calculate_qparams(least, most, scheme.weights), strict=True):
            if (stored := getattr(layer, f"weight_{name}", None)) is not None:
                stored.data = values.view(stored.shape)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    tensors = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    with TemporaryDirectory() as scratch:
        compressor.update_config(scratch)
        written = json.loads(Path(scratch, "config.json").read_text())["quantization_config"] | {
            "ignore": settings.ignore
        }
    compressor.decompress_model(model)
    return tensors, {name: model.state_dict()[name] for name in stored_tensors(folder)}, written


def asymmetric(weight, bits, groups):
    """Codes (outputs, inputs), scales and zeros (outputs, groups), and what they stand for."""
    members = [weight[:, groups == group] for group in groups.unique()]
    least = torch.stack([member.amin(1).clamp(max=0) for member in members], dim=1)
    most = torch.stack([member.amax(1).clamp(min=1e-3) for member in members], dim=1)
    scales = ((most - least) / (2**bits - 1)).half().float()
    zeros = (-least / scales).round().clamp(0, 2**bits - 1)
    codes = ((weight / scales[:, groups]).round() + zeros[:, groups]).clamp(0, 2**bits - 1)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups]


def words(numbers, bits, order=None):
    """Along the last axis, the first number in the lowest bits. A negative number borrows from the next."""
    each_word = numbers.long().unflatten(-1, (-1, 32 // bits))[..., order or slice(None)]
    return (each_word * 2 ** torch.arange(0, 32, bits)).sum(-1).to(torch.int32)


def gptq_layer(weight, bits=4, group_size=GROUP, desc_act=False, checkpoint_format="gptq"):
    inputs = weight.shape[1]
    places = torch.randperm(inputs, generator=torch.Generator().manual_seed(0)) if desc_act else torch.arange(inputs)
    groups = places // (group_size if group_size > 0 else inputs)
    codes, scales, zeros, meant = asymmetric(weight, bits, groups)
    qzeros = words(zeros.T - int(checkpoint_format == "gptq"), bits)
    return {"qweight": words(codes, bits).T, "qzeros": qzeros, "scales": scales.T.half(), "g_idx": groups.int()}, meant


def awq_layer(weight, bits=4, group_size=GROUP, version="gemm"):
    codes, scales, zeros, meant = asymmetric(weight, bits, torch.arange(weight.shape[1]) // group_size)
    qweight, qzeros = (words(numbers.T, bits, order=[0, 2, 4, 6, 1, 3, 5, 7]) for numbers in (codes, zeros))
    return {"qweight": qweight, "qzeros": qzeros, "scales": scales.T.half()}, meant


def packed(folder, method, ignore=(), **settings):
    tensors, plain = stored_tensors(folder), stored_tensors(folder)
    for name, weight in stored_tensors(folder).items():
        is_ignored = any(re.match(pattern.removeprefix("re:"), name) for pattern in ignore)
        if is_linear(name, weight) and not is_ignored and not any(size % GROUP for size in weight.shape):
            layer, plain[name] = {"gptq": gptq_layer, "awq": awq_layer}[method](tensors.pop(name), **settings)
            tensors |= {name.removesuffix("weight") + tail: tensor for tail, tensor in layer.items()}
    return tensors, plain, {"quant_method": method, "bits": 4, "group_size": GROUP} | settings


FORMATS = {
    "fp8": (compressed, "FP8_DYNAMIC", {}),
    "fp8 static": (compressed, "FP8", {}),
    "fp8 blocks": (compressed, "FP8_BLOCK", {"block_structure": [24, 16]}),
    "w8a8": (compressed, "W8A8", {}),
    "w8a16": (compressed, "W8A16", {"symmetric": False, "group_size": GROUP}),
    "w4a16": (compressed, "W4A16", {"group_size": GROUP}),
    "w4a16 asymmetric": (compressed, "W4A16_ASYM", {"group_size": GROUP}),
    "gptq": (packed, "gptq", {}),
    "gptq desc_act": (packed, "gptq", {"desc_act": True}),
    "gptq v2 8 bits": (packed, "gptq", {"bits": 8, "desc_act": True, "checkpoint_format": "gptq_v2"}),
    "gptq rows": (packed, "gptq", {"group_size": -1}),
    "awq": (packed, "awq", {"version": "gemm"}),
}


def quantized_copy(folder, destination, kind, ignore=()):
    """Two folders: the quantised checkpoint, and a plain one with the weights that it stands for."""
    quantize, scheme, settings = FORMATS[kind]
    tensors, plain, written = quantize(folder, scheme, ignore, **settings)
    small = with_tensors(folder, destination / "small", tensors, quantization_config=written)
    return small, with_tensors(folder, destination / "plain", plain)
