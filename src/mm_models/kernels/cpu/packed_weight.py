"""A weight matrix in the order in which the CPU kernel reads it, and in as few bits as hold it."""

import math
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ..quantized import FP8, QuantizedWeight

PANEL, BLOCK = 32, 32  # as in linear.h
FORMATS = (torch.float32, torch.bfloat16, FP8, torch.int8, torch.uint8)  # likewise. A uint8 is two 4-bit codes
LARGEST = 2**15 - 1  # as in integer_products.h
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
    """Each 32-bit word holds the weights from 32 / bits consecutive inputs to one output. Both edges are padded.

    The fields from `scales` to `order` are those of a `QuantizedWeight`. bfloat16 has scales only `in_integers`.
    """

    words: Tensor  # (panels, words of one output, PANEL) int32
    format: torch.dtype  # one of FORMATS
    outputs: int
    inputs: int
    scales: Tensor | None = None  # (panels, groups, PANEL) bfloat16 or float32
    group_size: int = 0
    zeros: Tensor | None = None  # (panels, groups, PANEL) int8
    order: Tensor | None = None  # (inputs,) int64
    in_integers: bool = False  # whether a product may round its inputs to 16-bit integers, which approximates

    @classmethod
    def exact(cls, weight: Tensor, arena: Arena | None = None, in_integers: bool = False) -> "PackedWeight":
        """With 16 bits if the values are bfloat16's, as most published ones are.

        With `in_integers`, a product of many rows rounds these to 16-bit integers too.
        """
        if not all(map(holds_bfloat16, row_chunks(weight))):
            return cls.of(weight, torch.float32, arena)
        packed = cls.of(weight, torch.bfloat16, arena)
        if not in_integers:
            return packed
        lengths = torch.cat([rows.float().norm(dim=1, keepdim=True) for rows in row_chunks(weight)])
        scales = as_panels(padded(lengths, PANEL, 1) / LARGEST + 1e-37).contiguous()
        return packed._replace(scales=scales, in_integers=True)

    @classmethod
    def of(cls, weight: Tensor, format: torch.dtype, arena: Arena | None = None) -> "PackedWeight":
        return cls(as_words(weight, format, 4 // format.itemsize, arena), format, *weight.shape)

    @classmethod
    def of_quantized(
        cls, weight: QuantizedWeight, arena: Arena | None = None, in_integers: bool = False
    ) -> "PackedWeight":
        """The same codes and scales, if `can_pack` allows it."""
        words = as_words(weight.codes.view(torch.uint8), torch.uint8, BLOCK * weight.bits // 8, arena)
        scales = weight.scales if weight.scales.dtype == torch.bfloat16 else weight.scales.float()
        scales = as_panels(padded(scales, PANEL, 1)).contiguous()
        zeros = None if weight.zeros is None else as_panels(padded(weight.zeros, PANEL, 1)).contiguous()
        order = None if weight.order is None else weight.order.long().contiguous()
        shape = len(weight.codes), weight.inputs
        return cls(words, weight.codes.dtype, *shape, scales, weight.group_size, zeros, order, in_integers)

    @staticmethod
    def can_pack(weight: QuantizedWeight) -> bool:
        return weight.group_size % BLOCK == 0 or weight.group_size >= weight.inputs

    @property
    def library(self) -> torch.dtype:
        """Which build of products.cpp multiplies by it."""
        return torch.float32 if self.scales is None else self.format

    @property
    def bits(self) -> int:
        return 4 if self.format == torch.uint8 else 8 * self.format.itemsize

    @property
    def stored(self) -> Tensor:  # (outputs, inputs), or half as wide with 4 bits
        return as_rows(self.words).view(self.format)[: self.outputs, : self.inputs // (2 if self.bits == 4 else 1)]

    @property
    def quantized(self) -> QuantizedWeight:
        assert self.scales is not None
        zeros = None if self.zeros is None else as_rows(self.zeros)[: self.outputs]
        return QuantizedWeight(self.stored, as_rows(self.scales)[: self.outputs], self.group_size, zeros, self.order)

    def unpacked(self, dtype: torch.dtype) -> Tensor:  # (outputs, inputs)
        return self.stored.to(dtype).contiguous() if self.bits >= 16 else self.quantized.dequantized(dtype)


def as_words(values: Tensor, dtype: torch.dtype, column_multiple: int, arena: Arena | None) -> Tensor:
    depth = -(-values.shape[1] // column_multiple) * column_multiple * dtype.itemsize // 4
    shape = -(-len(values) // PANEL), depth, PANEL
    words = arena.take(*shape) if arena else torch.empty(shape, dtype=torch.int32)
    first = 0
    for rows in row_chunks(values):
        rows = padded(rows, PANEL, column_multiple).to(dtype).flatten().view(torch.int32).view(-1, depth)
        words[first : (first := first + len(rows) // PANEL)] = as_panels(rows)
    return words


def row_chunks(weight: Tensor) -> tuple[Tensor, ...]:
    return weight.detach().split(PANEL * max(1, PACKED_AT_ONCE // (PANEL * weight.shape[1])))


def holds_bfloat16(rows: Tensor) -> bool:
    """A bfloat16 is the upper half of a float32."""
    return rows.dtype == torch.bfloat16 or not (rows.float().view(torch.int32) & 0xFFFF).amax()


def padded(rows: Tensor, row_multiple: int, column_multiple: int) -> Tensor:
    spare = (0, -rows.shape[1] % column_multiple, 0, -len(rows) % row_multiple)
    return F.pad(rows, spare) if any(spare) else rows


def as_panels(rows: Tensor) -> Tensor:
    return rows.unflatten(0, (-1, PANEL)).mT


def as_rows(panels: Tensor) -> Tensor:
    return panels.mT.flatten(0, 1).clone(memory_format=torch.contiguous_format)
