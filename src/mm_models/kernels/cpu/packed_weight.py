"""A weight matrix in the order in which the CPU kernel reads it, and in as few bits as hold it."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

PANEL, GROUP = 32, 32  # as in kernels.cpp
STORED_AS = {32: torch.float32, 16: torch.bfloat16, 8: torch.int8}
PACKED_AT_ONCE = 2**18  # weights; the temporary copies then stay in the processor's cache
SLAB = 2**24  # words


class Arena:
    """Hands out parts of large arrays. numpy asks Linux for huge pages for those, and a step reads them faster."""

    def __init__(self) -> None:
        self.free = np.empty(0, np.int32)

    def take(self, *shape: int) -> Tensor:
        count = math.prod(shape)
        if count > len(self.free):
            slab = np.empty(max(count, SLAB) + 16, np.int32)  # pages that are never written take no memory
            self.free = slab[-slab.ctypes.data % 64 // 4 :]  # from a cache line on
        taken, self.free = self.free[:count], self.free[count:]
        return torch.from_numpy(taken.reshape(shape))


class PackedWeight(NamedTuple):
    """Each 32-bit word holds the weights from 32 / bits consecutive inputs to one output. Both edges are padded."""

    words: Tensor  # (panels, words of one output, PANEL) int32
    scales: Tensor | None  # with 8 bits: (panels, groups of inputs, PANEL) bfloat16
    outputs: int
    inputs: int
    bits: int

    @classmethod
    def exact(cls, weight: Tensor, arena: Arena | None = None) -> "PackedWeight":
        """With 16 bits if the values are bfloat16's, as most published ones are."""
        return cls.of(weight, 16 if all(map(holds_bfloat16, row_chunks(weight))) else 32, arena)

    @classmethod
    def of(cls, weight: Tensor, bits: int, arena: Arena | None = None) -> "PackedWeight":
        outputs, inputs = weight.shape
        panels, depth = -(-outputs // PANEL), -(-inputs * bits // 32)
        words = arena.take(panels, depth, PANEL) if arena else torch.empty(panels, depth, PANEL, dtype=torch.int32)
        scales = torch.empty(panels, -(-inputs // GROUP), PANEL, dtype=torch.bfloat16) if bits == 8 else None
        first = 0
        for rows in row_chunks(weight):
            rows = padded(rows, PANEL, GROUP)
            own = slice(first, first := first + len(rows) // PANEL)
            if scales is not None:
                rows, row_scales = quantised(rows.float())
                scales[own] = as_panels(row_scales)
            words[own] = as_panels(rows.to(STORED_AS[bits]).contiguous().view(torch.int32)[:, :depth])
        return cls(words, scales, outputs, inputs, bits)

    def unpacked(self, dtype: torch.dtype) -> Tensor:  # (outputs, inputs)
        stored = as_rows(self.words).view(STORED_AS[self.bits])[: self.outputs, : self.inputs]
        if self.scales is not None:
            stored = stored * as_rows(self.scales).float().repeat_interleave(GROUP, 1)[: self.outputs, : self.inputs]
        return stored.to(dtype).contiguous()


def row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.detach().split(PANEL * max(1, PACKED_AT_ONCE // (PANEL * weight.shape[1])))


def holds_bfloat16(rows: Tensor) -> bool:
    """A bfloat16 is the upper half of a float32."""
    return rows.dtype == torch.bfloat16 or not (rows.float().view(torch.int32) & 0xFFFF).amax()


def padded(rows: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    spare = (0, -rows.shape[1] % column_multiple, 0, -len(rows) % row_multiple)
    return F.pad(rows, spare) if any(spare) else rows


def quantised(rows: Tensor) -> tuple[Tensor, Tensor]:
    """Whole numbers in -127..127, and a scale for each GROUP of them."""
    groups = rows.unflatten(1, (-1, GROUP))
    scales = (groups.abs().amax(-1) / 127).clamp(min=1e-20).bfloat16()
    return (groups / scales[..., None]).round().clamp(-127, 127).flatten(1), scales


def as_panels(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, PANEL)).mT


def as_rows(panels: Tensor) -> Tensor:
    return panels.mT.flatten(0, 1).clone(memory_format=torch.contiguous_format)
