"""A list of operations on fixed tensors, which the CPU kernels perform with no Python between them.

It is to a CPU what a CUDA graph is to a GPU. The methods only record; `run` computes.
"""

import ctypes
from collections.abc import Callable, Sequence
from enum import IntEnum
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from .build import cpu_kernels
from .packed_weight import BLOCK, FORMATS, PackedWeight


class Kind(IntEnum):
    LINEAR, NORM, ATTENTION, ADD, MULTIPLY, SWIGLU, SPAN_ATTENTION, GELU, REORDER = range(9)


def structure(tensors: int, integers: int, reals: int = 0) -> type[ctypes.Structure]:
    """The arguments of an operation in kernels.cpp: pointers, then sizes and flags, then factors."""
    kinds = [ctypes.c_void_p] * tensors + [ctypes.c_int64] * integers + [ctypes.c_double] * reals
    return type("Arguments", (ctypes.Structure,), {"_fields_": [(f"f{i}", kind) for i, kind in enumerate(kinds)]})


ARGUMENTS = {
    Kind.LINEAR: structure(6, 10),
    Kind.NORM: structure(4, 4, 1),
    Kind.ATTENTION: structure(11, 6),
    Kind.ADD: structure(2, 1),
    Kind.MULTIPLY: structure(2, 1),
    Kind.SWIGLU: structure(2, 1),
    Kind.SPAN_ATTENTION: structure(6, 12),
    Kind.GELU: structure(1, 2),
    Kind.REORDER: structure(3, 2),
}
GELU_FORMS = {"gelu": 0, "gelu_pytorch_tanh": 1, "quick_gelu": 2}  # by transformers' names


class Product(NamedTuple):
    weight: PackedWeight
    bias: Tensor | None
    output: Tensor  # (rows, outputs)


class AttentionInputs(NamedTuple):
    """What all layers of a step share."""

    cos: Tensor  # (rows, head_dim)
    signed_sin: Tensor
    pages: Tensor  # (rows, max_pages)
    lengths: Tensor  # (rows,), the new token included
    visible: Tensor | None  # (rows, max_pages * page_size)


class Program:
    """Activations are contiguous float32 tensors whose first dimension counts the rows."""

    def __init__(self) -> None:
        self.stages: list[Callable[[], object]] = []
        self.pending: list[int] = []  # kind, together and address of each operation since the last stage
        self.formats: set[torch.dtype] = set()  # of the products
        self.kept: list[object] = []  # whatever the operations point to

    def linears(self, inputs: Tensor, products: Sequence[Product], accumulate: bool = False) -> None:
        """Several products of the same inputs, as if their weights were one matrix."""
        sources = [self.reordered(inputs, product.weight) for product in products]
        for source, (weight, bias, output) in zip(sources, products, strict=True):
            require(output, len(inputs), weight.outputs)
            if bias is not None:
                require(bias, weight.outputs)
            self.formats.add(weight.library)
            tensors = (source, weight.words, weight.scales, weight.zeros, bias, output)
            sizes = (FORMATS.index(weight.format), len(inputs), weight.inputs, weight.outputs, weight.words.shape[1])
            groups: tuple[int, ...] = (0, 0, 0)
            if weight.scales is not None:
                group_size = -(-weight.group_size // BLOCK) * BLOCK  # that of a whole row may be any number
                groups = (group_size, weight.scales.shape[1], weight.scales.dtype == torch.float32)
            self.record(Kind.LINEAR, tensors, *sizes, *groups, weight.in_integers, accumulate, together=len(products))

    def reordered(self, inputs: Tensor, weight: PackedWeight) -> Tensor:
        """In the order of the weight's columns."""
        require(inputs, len(inputs), weight.inputs)
        if weight.order is None:
            return inputs
        output = torch.empty_like(inputs)
        self.record(Kind.REORDER, (inputs, weight.order, output), *inputs.shape)
        return output

    def norm(
        self, inputs: Tensor, output: Tensor, weight: Tensor, bias: Tensor | None, eps: float, centred: bool
    ) -> None:
        """Normalises each run of as many values as the weight's last dimension has. Its rows take turns."""
        width = weight.shape[-1]
        require(weight, *weight.shape)
        require(inputs, len(inputs), inputs.shape[1] // weight.numel() * weight.numel())
        require(output, *inputs.shape)
        if bias is not None:
            require(bias, *weight.shape)
        sizes = (inputs.numel() // width, width, weight.numel() // width)
        self.record(Kind.NORM, (inputs, weight, bias, output), *sizes, centred, eps)

    def attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: Sequence[Tensor],
        shared: AttentionInputs,
        output: Tensor,
    ) -> None:
        """`cache` is a layer's keys and values (pages, key heads, page_size, head_dim). The query is overwritten."""
        _, key_heads, page_size, head_dim = cache[0].shape
        rows, max_pages = shared.pages.shape
        heads = query.shape[1] // (key_heads * head_dim) * key_heads
        for tensor, count in ((query, heads), (output, heads), (key, key_heads), (value, key_heads)):
            require(tensor, rows, count * head_dim)
        for tensor in cache:
            require(tensor, *cache[0].shape)
        for tensor in (shared.cos, shared.signed_sin):
            require(tensor, rows, head_dim)
        require(shared.pages, rows, max_pages, dtype=torch.long)
        require(shared.lengths, rows, dtype=torch.long)
        if shared.visible is not None:
            require(shared.visible, rows, max_pages * page_size, dtype=torch.bool)
        tensors = (query, key, value, *shared[:2], *cache, *shared[2:], output)
        self.record(Kind.ATTENTION, tensors, rows, heads, key_heads, head_dim, page_size, max_pages)

    def span_attention(
        self, query: Tensor, key: Tensor, value: Tensor, spans: Tensor, output: Tensor, in_integers: bool = False
    ) -> None:
        """Each is (heads, tokens, head_dim). `spans` (2, queries) has the start and the stop of each query's keys."""
        (heads, queries, head_dim), (key_heads, keys, _) = query.shape, key.shape
        require(query[0, 0], head_dim)
        for tensor in (key, value):
            require(tensor[key_heads - 1, keys - 1], head_dim)
        require(spans, 2, queries, dtype=torch.long)
        require(output, queries, heads // key_heads * key_heads, head_dim)
        strides = [stride for tensor in (query, key, value) for stride in tensor.stride()[:2]]
        tensors = (query, key, value, *spans.clamp(0, keys), output)
        self.record(Kind.SPAN_ATTENTION, tensors, queries, keys, heads, key_heads, head_dim, *strides, in_integers)

    def gelu(self, target: Tensor, name: str) -> None:
        """In place. The name is one of GELU_FORMS."""
        require(target, *target.shape)
        self.record(Kind.GELU, (target,), target.numel(), GELU_FORMS[name])

    def add(self, target: Tensor, other: Tensor) -> None:
        self.elementwise(Kind.ADD, target, other)

    def multiply(self, target: Tensor, other: Tensor) -> None:
        self.elementwise(Kind.MULTIPLY, target, other)

    def swiglu(self, gate: Tensor, up: Tensor) -> None:
        """Turns `gate` into silu(gate) * up."""
        self.elementwise(Kind.SWIGLU, gate, up)

    def elementwise(self, kind: Kind, target: Tensor, other: Tensor) -> None:
        require(target, *other.shape)
        require(other, *target.shape)
        self.record(kind, (target, other), target.numel())

    def call(self, function: Callable[[], object]) -> None:
        """Return to Python for something that the kernels lack."""
        self.end_stage()
        self.stages.append(function)

    def record(self, kind: Kind, tensors: Sequence[Tensor | None], *numbers: float, together: int = 1) -> None:
        arguments = ARGUMENTS[kind](*[None if tensor is None else tensor.data_ptr() for tensor in tensors], *numbers)
        # Aliases, which keep the memory even if a parameter is given other data.
        self.kept += [arguments, *[tensor.data for tensor in tensors if tensor is not None]]
        self.pending += [kind, together, ctypes.addressof(arguments)]

    def end_stage(self) -> None:
        if self.pending:
            operations = (ctypes.c_int64 * len(self.pending))(*self.pending)
            self.stages.append(partial(perform, operations, frozenset(self.formats)))
            self.pending = []

    def run(self) -> None:
        self.end_stage()
        for stage in self.stages:
            stage()


def perform(operations: ctypes.Array[ctypes.c_int64], formats: frozenset[torch.dtype]) -> None:
    cpu_kernels(formats)(operations)


def require(tensor: Tensor, *shape: int, dtype: torch.dtype = torch.float32) -> None:
    """A kernel checks nothing: given the wrong shape, it reads whatever lies beside the tensor."""
    if tensor.shape != shape or tensor.dtype != dtype or not tensor.is_cpu or not tensor.is_contiguous():
        raise RuntimeError(f"The CPU kernels need a contiguous {dtype} {shape}, but got {tensor.dtype} {tensor.shape}.")
