"""The one decoding step, which `optimize`, `Chat` and `Engine` share."""

from collections import OrderedDict
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..integrations.deepspeed import shard_count
from ..integrations.torch import is_observed
from ..kernels.packed_linear import PackedLinear
from ..layers.attend import RECORDABLE_BACKENDS
from ..layers.decoder import Decoder
from ..layers.step import Step
from ..layers.visibility import Visibility
from .cuda_graph import CudaGraph, tensors_in
from .kv_buffers import KVBuffers
from .native_step import NativeStep

MOST_GRAPHS = 32
MOST_INPUT_BYTES = 2**28  # of the graphs not in use. Each has its own copy of Mllama's image keys
FEWEST_RECORDED_KEYS = 256


class DecodingStep:
    """Runs the decoder on one new token for each sequence, and writes its keys and values into fixed buffers.

    It takes the fastest way that the model allows: the native program on a CPU, a CUDA graph on a GPU, or the plain
    layers. Programs and graphs are kept for as long as the buffers.
    """

    def __init__(self, decoder: Decoder, buffers: KVBuffers) -> None:
        self.decoder, self.buffers = decoder, buffers
        self.programs: dict[torch.Size, NativeStep] = {}
        self.graphs: OrderedDict[tuple[object, ...], CudaGraph] = OrderedDict()
        keys = buffers.layers[0][0]
        packed = any(isinstance(module, PackedLinear) for module in decoder.modules())
        self.is_native = packed and keys.is_cpu and keys.dtype == torch.float32
        self.is_recorded = keys.is_cuda and is_recordable(decoder)

    def __call__(self, hidden: Tensor, step: Step, place: Tensor) -> Tensor:
        """Embeddings (batch, queries, width) to final states. Query q's key is written at `place[q]`."""
        self.buffers.place = place
        if self.is_native:
            return self.program(hidden.shape[:2])(hidden, step, place)
        if not hidden.is_cpu:
            step = replace(step, backend=RECORDABLE_BACKENDS[step.backend])
        if self.is_recorded:
            return self.replay(hidden, self.with_rounded_keys(step), place)
        return self.plain(hidden, step, place)

    def grow(self, capacity: int) -> None:
        self.programs.clear()
        self.graphs.clear()
        self.buffers.grow(capacity)

    def plain(self, hidden: Tensor, step: Step, place: Tensor) -> Tensor:
        self.buffers.place = place
        return type(self.decoder).forward(self.decoder, hidden, replace(step, cache=self.buffers))

    def program(self, shape: torch.Size) -> NativeStep:
        program = self.programs.get(shape)
        if program is None or program.adapters() != program.recorded_adapters:
            program = self.programs[shape] = NativeStep(self.decoder, self.buffers, *shape)
        return program

    def with_rounded_keys(self, step: Step) -> Step:
        """A graph's shapes are fixed. It looks at a power of two of keys, so that few graphs serve all lengths."""
        seen = step.visibility
        assert seen is not None
        keys = min(max(1 << (seen.keys - 1).bit_length(), FEWEST_RECORDED_KEYS), self.buffers.capacity)
        expiry = F.pad(seen.expiry, (0, keys - seen.keys))
        return replace(step, visibility=Visibility(seen.start, seen.stop, expiry), cache=None)

    def replay(self, *arguments: Tensor | Step) -> Tensor:
        shapes = (type(arguments[1]), *(tensor.shape for tensor in tensors_in(arguments)))
        if shapes not in self.graphs:
            while (
                len(self.graphs) == MOST_GRAPHS or sum(g.input_bytes for g in self.graphs.values()) > MOST_INPUT_BYTES
            ):
                self.graphs.popitem(last=False)
            self.graphs[shapes] = CudaGraph(self.plain, *arguments)
        self.graphs.move_to_end(shapes)
        return self.graphs[shapes](*arguments)


def is_recordable(decoder: Decoder) -> bool:
    """A graph runs on one device, and neither calls Python nor waits for values."""
    if len({weight.device for weight in decoder.parameters()}) > 1 or shard_count(decoder) > 1:
        return False
    return not any(is_observed(module) or waits_for_device(module) for module in decoder.layers.modules())


def waits_for_device(module: nn.Module) -> bool:
    """bitsandbytes' 8-bit layer looks for outliers from Python."""
    return getattr(module, "waits_for_device", type(module).__name__ == "Linear8bitLt")
