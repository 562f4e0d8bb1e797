"""Hands a model's linear layers to the CPU kernel."""

import ctypes
import platform
from collections import Counter

import torch
from torch import nn

from ..kernels.cpu_build import cpu_kernels
from ..kernels.packed_linear import PackedLinear, pack
from ..kernels.packed_weight import Arena, PackedWeight


def pack_linears(model: nn.Module, bits: int | None = None) -> list[PackedLinear]:
    """Without loss or, with `bits=8`, rounding the weights that every decoding step reads. Returns the new layers."""
    layers = {name: layer for name, layer in model.named_modules() if is_packable(name, layer)}
    if not layers or cpu_kernels() is None:
        return []
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    arena = Arena()
    for name, layer in layers.items():
        weight = layer.get_parameter("weight")
        rounds = bits == 8 and may_be_rounded(name)
        packed = PackedWeight.of(weight, 8, arena) if rounds else PackedWeight.exact(weight, arena)
        pack(layer, packed, is_tied=uses[id(weight)] > 1)
    release_freed_memory()
    return [layer for layer in layers.values() if isinstance(layer, PackedLinear)]


def release_freed_memory() -> None:
    """glibc would keep the plain weights' pages, in the heaps of the threads that loaded them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_packable(name: str, layer: nn.Module) -> bool:
    # peft reads the weights of its own matrices at every call.
    if type(layer) is not nn.Linear or ".lora_" in name or type(layer.weight) is not nn.Parameter:
        return False
    return layer.weight.is_cpu and layer.weight.dtype in (torch.float32, torch.bfloat16) and layer.weight.numel() > 0


def may_be_rounded(name: str) -> bool:
    """Towers are limited by arithmetic, so they would gain nothing. Rounding a router would reassign tokens."""
    parts = set(name.split("."))
    return bool(parts & {"language_model", "lm_head"}) and "router" not in parts
