"""A float32 linear layer whose weights take half the memory, and so half the time to read, with no loss.

Most published weights are bfloat16 values. Widening them to float32 is exact, and a compiled loop can do it in
registers.
"""

import math
import re
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

FEW_ROWS = 8  # with more, the accumulators of `few_rows_product` no longer fit in registers
LONGEST_SUM = 4096  # the compiler sums longer rows in a slower way
WIDENED_AT_ONCE = 2**21  # weights; their float32 copy should stay in the processor's cache
# Fused multiply-add, as BLAS uses, and room to fuse all the sums of a product.
COMPILER_OPTIONS: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast", "max_fusion_size": 256}
# An exported model brings its own copy of this module, which must not redefine the operator.
OPERATOR = "mm_models::product_" + re.sub(r"\W", "_", __name__, flags=re.ASCII)


@cache
def compiled(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return torch.compile(function, dynamic=False, options=COMPILER_OPTIONS)


def few_rows_product(rows: Tensor, weight: Tensor) -> Tensor:
    """rows @ weight.T, for the compiler: it fuses the sums into one loop that reads each weight once."""
    # Walking distant parts of the weight together keeps more reads in flight, and shares the loads of `rows`.
    streams, width = math.gcd(len(weight), 4 if len(rows) == 1 else 2), weight.shape[1]
    pieces = next(count for count in range(1, width + 1) if width % count == 0 and width <= count * LONGEST_SUM)
    parts = weight.view(streams, -1, pieces, width // pieces).unbind()
    sums = [torch.stack([(row.view(pieces, -1) * part.float()).sum(-1) for part in parts]) for row in rows]
    return torch.stack(sums).sum(-1).flatten(1)


@torch.library.custom_op(OPERATOR, mutates_args=())
def separate_product(rows: Tensor, weight: Tensor) -> Tensor:
    """Compiled by itself. Inside a larger graph, the sums of several rows are fused with other things instead."""
    return compiled(few_rows_product)(rows.clone(memory_format=torch.contiguous_format), weight)


@separate_product.register_fake
def _(rows: Tensor, weight: Tensor) -> Tensor:
    return rows.new_empty(len(rows), len(weight))


def widened_product(rows: Tensor, weight: Tensor) -> Tensor:
    parts = weight.split(max(1, WIDENED_AT_ONCE // weight.shape[1]))
    products = [F.linear(rows, part.to(rows.dtype)) for part in parts]
    return products[0] if len(products) == 1 else torch.cat(products, dim=1)


class NarrowLinear(nn.Linear):
    is_head = False  # a head is called outside the compiled blocks, but at every step

    def forward(self, hidden: Tensor) -> Tensor:
        rows = hidden.reshape(-1, hidden.shape[-1])
        product: Callable[[Tensor, Tensor], Tensor] = widened_product
        if 0 < len(rows) <= FEW_ROWS and rows.is_cpu and rows.dtype == torch.float32 and not rows.requires_grad:
            if torch.compiler.is_compiling():
                product = few_rows_product if len(rows) == 1 else separate_product
            elif self.is_head:
                product = separate_product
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
