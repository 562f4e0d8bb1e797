"""Linear layers that the CPU kernel computes."""

import ctypes
import platform
from collections import Counter
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ...integrations.torch import StateHooks
from .build import cpu_kernels
from .packed_weight import Arena, PackedWeight
from .program import Product, Program


class PackedLinear(StateHooks, nn.Linear):
    """What `pack` makes of a layer, in place. Its packed weight takes the place of the parameter's memory.

    Whatever needs the real parameter (reading `weight`, training, loading, moving) first turns the layer back into
    an `nn.Linear`. So merging an adapter or resizing the head gives what it would without packing.
    """

    packed: PackedWeight
    set_aside: tuple[nn.Parameter]  # in a tuple, so that torch does not register it

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override]
        self.restore()
        return self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        if hidden.requires_grad and torch.is_grad_enabled():
            return F.linear(hidden, self.saved_weight(), self.bias)
        rows = hidden.reshape(-1, self.in_features).float().contiguous()
        output = rows.new_empty(len(rows), self.out_features)
        program = Program()
        program.linears(rows, [Product(self.packed, None if self.bias is None else self.bias.float(), output)])
        program.run()
        return output.view(*hidden.shape[:-1], self.out_features).to(hidden.dtype)

    def saved_weight(self) -> Tensor:
        (parameter,) = self.set_aside
        return parameter.detach() if parameter.numel() else self.packed.unpacked(parameter.dtype)

    def is_changed_by(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        probe = self.set_aside[0].new_empty(0)
        return (conversion(probe).dtype, conversion(probe).device) != (probe.dtype, probe.device)

    def restore(self) -> None:
        (parameter,) = self.set_aside
        with torch.inference_mode(False):
            parameter.data = self.saved_weight()
        del self.packed, self.set_aside
        self.__class__ = nn.Linear  # type: ignore[assignment]
        self.register_parameter("weight", parameter)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.restore()
        return nn.Linear.train(self, mode)


def pack(layer: Any, packed: PackedWeight, is_tied: bool = False) -> None:
    """A tied parameter keeps its memory, which the embedding reads."""
    parameter, layer.weight = layer.weight, None
    if not is_tied:
        parameter.data = parameter.new_empty(0)
    layer.__class__, layer.packed, layer.set_aside = PackedLinear, packed, (parameter,)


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
