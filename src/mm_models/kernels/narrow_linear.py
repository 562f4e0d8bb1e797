"""A float32 linear layer whose weights take half the memory, and so half the time to read, with no loss.

Most published weights are bfloat16 values. Widening them to float32 is exact, and a compiled loop can do it in
registers.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 8  # with more, the accumulators of `few_rows_product` no longer fit in registers
WIDENED_AT_ONCE = 2**21  # weights; their float32 copy should stay in the processor's cache


def few_rows_product(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T, for the compiler: it fuses the sums into one loop that reads each weight once."""
    # Two outputs at a time halve the loads of `rows`, which are the limit once there are several.
    outputs = 2 if len(rows) > 1 and len(weight) % 2 == 0 else 1
    parts = weight.unflatten(0, (-1, outputs)).unbind(1)
    return torch.stack([torch.stack([(row * part.float()).sum(-1) for part in parts], -1).flatten() for row in rows])


def widened_product(rows: Tensor, weight: Tensor) -> Tensor:
    parts = weight.split(max(1, WIDENED_AT_ONCE // weight.shape[1]))
    products = [F.linear(rows, part.to(rows.dtype)) for part in parts]
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)


class NarrowLinear(nn.Linear):
    # What serves a few rows when the caller is not being compiled.
    uncompiled_product: Callable[[Tensor, Tensor], Tensor] = staticmethod(widened_product)

    def forward(self, hidden: Tensor) -> Tensor:
        rows, product = hidden.reshape(-1, hidden.shape[-1]), widened_product
        if 0 < len(rows) <= FEW_ROWS and rows.is_cpu and rows.dtype == torch.float32:
            product = few_rows_product if torch.compiler.is_compiling() else self.uncompiled_product  # type: ignore[assignment]
        output = product(rows, self.weight).view(*hidden.shape[:-1], len(self.weight))
        return output if self.bias is None else output + self.bias


def narrow(layer: nn.Module) -> bool:
    """Turn a plain float32 layer on a CPU into a `NarrowLinear`, in place, if that changes none of its values."""
    if type(layer) is not nn.Linear or layer.weight.dtype != torch.float32 or not layer.weight.is_cpu:
        return False
    narrowed = layer.weight.detach().bfloat16()
    if not torch.equal(narrowed.float(), layer.weight):
        return False
    layer.__class__, layer.weight = NarrowLinear, nn.Parameter(narrowed, requires_grad=False)
    return True
