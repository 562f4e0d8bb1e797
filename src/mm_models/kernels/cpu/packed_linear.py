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
from ..quantized import QuantizedLinear, QuantizedWeight
from .build import can_build
from .packed_weight import Arena, PackedWeight, as_rows
from .program import Product, Program

MANY_ROWS = 128  # from here on, unpacking a weight for oneDNN's bfloat16 product costs less than that saves
LARGE_WEIGHT = 2**22  # bytes


class PackedLinear(StateHooks, nn.Linear):
    """What `pack` makes of a layer, in place. Its packed weight takes the place of the parameter's memory.

    Whatever needs the real parameter (reading `weight`, training, loading, moving) first turns the layer back into
    an `nn.Linear`. So merging an adapter or resizing the head gives what it would without packing.
    """

    plain_class: type[nn.Linear] = nn.Linear
    packed: PackedWeight
    set_aside: tuple[nn.Parameter]  # in a tuple, so that torch does not register it

    @property
    def weight(self) -> nn.Parameter:  # type: ignore[override]
        self.restore()
        return self.weight

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, self.in_features)
        suits_onednn = hidden.dtype == self.packed.format and len(rows) >= MANY_ROWS and is_native_half(hidden.dtype)
        if suits_onednn or needs_gradient(hidden):
            bias = None if self.bias is None else self.bias.to(hidden.dtype)
            return F.linear(hidden, self.packed.unpacked(hidden.dtype), bias)
        program = Program()
        output = self.record(program, rows.float().contiguous())
        program.run()
        return output.view(*hidden.shape[:-1], self.out_features).to(hidden.dtype)

    def record(self, program: Program, rows: Tensor) -> Tensor:
        """Returns the tensor that running the program fills."""
        output = rows.new_empty(len(rows), self.out_features)
        program.linears(rows, [self.product(output)])
        return output

    def product(self, output: Tensor) -> Product:
        return Product(self.packed, None if self.bias is None else self.bias.float(), output)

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
            for name, buffer in self.saved_buffers().items():
                self.register_buffer(name, buffer)
        del self.packed, self.set_aside
        self.__class__ = self.plain_class  # type: ignore[assignment]
        self.register_parameter("weight", parameter)

    def train(self, mode: bool = True) -> Self:
        if mode:
            self.restore()
        return nn.Linear.train(self, mode)


class PackedQuantizedLinear(PackedLinear, QuantizedLinear):
    """Its codes and scales are only rearranged. It turns back into a `QuantizedLinear`."""

    plain_class = QuantizedLinear

    @property
    def quantized(self) -> QuantizedWeight:
        weight = self.packed.quantized
        return weight._replace(codes=weight.codes.contiguous(), scales=weight.scales.to(self.scale_dtype))

    def saved_weight(self) -> Tensor:
        return self.packed.stored.contiguous().view(torch.uint8)

    def saved_buffers(self) -> dict[str, Tensor]:
        assert self.packed.scales is not None
        scales = as_rows(self.packed.scales)[: self.out_features].to(self.scale_dtype)
        return {"scale_bytes": scales.flatten().view(torch.uint8).view(self.out_features, -1)}

    def widen(self) -> None:
        self.restore()
        self.widen()


def pack(layer: Any, packed: PackedWeight, is_tied: bool = False) -> None:
    """A tied parameter keeps its memory, which the embedding reads."""
    parameter, layer.weight = layer.weight, None
    if not is_tied:
        parameter.data = parameter.new_empty(0)
    if isinstance(layer, QuantizedLinear):
        layer.register_buffer("scale_bytes", None)
    layer.__class__ = PackedQuantizedLinear if isinstance(layer, QuantizedLinear) else PackedLinear
    layer.packed, layer.set_aside = packed, (parameter,)
    if packed.words.nbytes >= LARGE_WEIGHT:  # or the model would be held twice until the end
        release_freed_memory()


def pack_linears(model: nn.Module) -> list[PackedLinear]:
    """Without loss, unless its user chose `bits`. Then its quantised layers and its tower may multiply in integers.

    Returns the new layers.
    """
    layers = {name: layer for name, layer in model.named_modules() if is_packable(name, layer)}
    in_integers = any(isinstance(layer, QuantizedLinear) and layer.in_integers for layer in model.modules())
    formats = {layer.code_dtype for layer in layers.values() if isinstance(layer, QuantizedLinear)}
    formats |= {torch.float32, torch.bfloat16} if in_integers else {torch.float32}
    if not layers or not can_build(frozenset(formats)):
        return []
    uses = Counter(id(weight) for _, weight in model.named_parameters(remove_duplicate=False))
    arena = Arena()
    for name, layer in layers.items():
        weight = layer.get_parameter("weight")
        if isinstance(layer, QuantizedLinear):
            packed = PackedWeight.of_quantized(layer.quantized, arena, in_integers)
        else:
            packed = PackedWeight.exact(weight, arena, in_integers and is_in_tower(name))
        pack(layer, packed, is_tied=uses[id(weight)] > 1)
    release_freed_memory()
    return [layer for layer in layers.values() if isinstance(layer, PackedLinear)]


def release_freed_memory() -> None:
    """glibc would keep the plain weights' pages, in the heaps of the threads that loaded them."""
    if platform.libc_ver()[0] == "glibc":
        ctypes.CDLL(None).malloc_trim(0)


def is_packable(name: str, layer: nn.Module) -> bool:
    if type(layer) is QuantizedLinear:
        return layer.weight.is_cpu and PackedWeight.can_pack(layer.quantized)
    # peft reads the weights of its own matrices at every call.
    if type(layer) is not nn.Linear or ".lora_" in name or type(layer.weight) is not nn.Parameter:
        return False
    if is_in_tower(name) and is_native_half(layer.weight.dtype):
        return False  # a tower always has many rows
    return layer.weight.is_cpu and layer.weight.dtype in (torch.float32, torch.bfloat16) and layer.weight.numel() > 0


def is_in_tower(name: str) -> bool:
    return "vision_model" in name.split(".")


def is_native_half(dtype: torch.dtype) -> bool:
    """Whether it is bfloat16 and the CPU has instructions for that, which torch uses through oneDNN."""
    return dtype == torch.bfloat16 and any(map(torch.cpu.get_capabilities().get, ("avx512_bf16", "amx_bf16")))


def needs_gradient(*tensors: Tensor) -> bool:
    return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)
