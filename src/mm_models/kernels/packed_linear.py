"""A linear layer that the CPU kernel computes."""

from collections.abc import Callable
from typing import Any, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.torch import StateHooks
from .cpu_program import Product, Program
from .packed_weight import PackedWeight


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
