"""The one decoding step, which `Engine`, `Chat` and `optimize` share."""

import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from threading import Lock
from typing import Any

import torch
from torch import Tensor, nn

from ..integrations.deepspeed import shard_count
from ..integrations.torch import is_observed
from ..kernels.cpu.packed_linear import PackedLinear
from ..kernels.triton.availability import runs_triton
from ..layers.attend import CAPTURABLE_BACKENDS
from ..layers.decoder import Decoder
from ..layers.step import Step, map_tensors
from .adapters import Selection
from .fast_layers import DecodeBatch
from .native_layers import NativeLayers, PackedLoras
from .paged_cache import DecodeCache, KVPool, PagedAttention, plain_paged_attention

# Of the fused step's output, relative to the plain layers'. A wrong kernel is off by about 1.
TOLERANCES = {torch.float32: 0.01, torch.float16: 0.05, torch.bfloat16: 0.15}
WARM_UP_RUNS = 2
CAPTURING = Lock()  # a process can capture only one graph at a time


@contextmanager
def plain_inference(device: torch.device) -> Iterator[None]:
    """Pools, programs and graphs outlive a call, so its autocast and its inference mode must leave no mark on them."""
    kind = "cpu" if device.type == "meta" else device.type
    with torch.inference_mode(False), torch.no_grad(), torch.autocast(kind, enabled=False):
        yield


class DecodingStep:
    """Runs the decoder on one new token for each sequence, and writes its keys and values into the pool.

    It takes the fastest way that the model allows: the native program on a CPU, the fused layers on a GPU, in a CUDA
    graph if possible, or the plain layers. Programs and graphs last as long as it does.
    """

    def __init__(self, decoder: Decoder, pool: KVPool, max_pages: int, selection: Selection | None = None) -> None:
        self.decoder, self.pool, self.max_pages = decoder, pool, max_pages
        self.selection = selection or Selection()
        self.is_native = is_native(decoder, pool.memory)
        self.programs: dict[int, NativeLayers] = {}
        self.packed_loras: PackedLoras = {}
        self.is_fused = not self.is_native and can_fuse(decoder, pool.memory.new_empty(0, dtype=pool.dtype))
        self.fused_layers: Any = None  # made by the self-check
        self.addresses: list[int] = []
        self.can_capture = pool.memory.is_cuda and can_capture(decoder)
        self.graphs: dict[tuple[object, ...], CudaGraph] = {}

    @property
    def is_captured(self) -> bool:
        return self.is_fused and self.can_capture

    def have_weights_moved(self) -> bool:
        """The fused layers and their graphs read the memory that the weights had when they were checked."""
        return self.is_fused and self.fused_layers is not None and self.addresses != addresses_of(self.decoder)

    def __call__(self, batch: DecodeBatch) -> Tensor:
        """Embeddings to final states (rows, 1, width)."""
        if self.is_native:
            if (rows := len(batch.hidden)) not in self.programs:
                self.programs[rows] = NativeLayers(self.decoder, self.pool, batch, self.max_pages, self.packed_loras)
            with self.selection.of(batch.lora_mask):
                return self.programs[rows](self.prepared(batch, plain_paged_attention))
        if not batch.hidden.is_cpu:
            batch = batch._replace(step=replace(batch.step, backend=CAPTURABLE_BACKENDS[batch.step.backend]))
        if self.is_fused and self.fused_layers is None:
            self.check_fused_layers([batch])
        if self.is_captured and (graph := self.graph_for(batch)).takes(batch):
            return graph(batch)
        return self.fused(batch) if self.is_fused else self.plain(batch)

    def prepared(self, batch: DecodeBatch, attention: PagedAttention) -> DecodeBatch:
        assert batch.step.positions is not None
        cache = DecodeCache(self.pool, batch.table, batch.image_table, attention)
        rotation = self.decoder.spec.rotary(batch.step.positions)
        return batch._replace(step=replace(batch.step, rotation=rotation, paged_cache=cache))

    def plain(self, batch: DecodeBatch) -> Tensor:
        step = self.prepared(batch, plain_paged_attention).step
        with self.selection.of(batch.lora_mask):
            return type(self.decoder).forward(self.decoder, batch.hidden, step)

    def fused(self, batch: DecodeBatch) -> Tensor:
        with self.selection.of(batch.lora_mask):
            return self.fused_layers(self.prepared(batch, self.fused_layers.paged_attention))

    def check_fused_layers(self, batches: Sequence[DecodeBatch]) -> None:
        """The plain layers are the definition. Running a step twice is harmless: it writes the same keys again.

        One batch that agrees suffices. In another, rounding may have sent a token to another expert.
        """
        wanted = [self.plain(batch).float() for batch in batches]
        try:
            from .triton_layers import TritonLayers

            self.fused_layers = TritonLayers(self.decoder, self.pool)
            pairs = zip(map(self.fused, batches), wanted, strict=True)
            error = min(float((found.float() - own).norm() / own.norm()) for found, own in pairs)
            self.addresses = addresses_of(self.decoder)
            fault = None if error <= TOLERANCES[self.pool.dtype] else f"it differs from them by {error:.1%}"
        except torch.OutOfMemoryError:
            raise
        except Exception as failure:  # such as Triton finding no C compiler
            fault = f"{type(failure).__name__}: {failure}"
        if fault:
            self.is_fused = False
            warnings.warn(
                f"The slower plain layers run, because the fused step failed its check: {fault}", stacklevel=2
            )

    def graph_for(self, batch: DecodeBatch) -> "CudaGraph":
        """Lengths and pages are data. Only the rows, and what a family's own step holds, are shapes."""
        key = (batch.image_table is None, type(batch.step), *(tensor.shape for tensor in tensors_in(batch.step)))
        if key not in self.graphs:
            if type(batch.step) is not Step and any(other[1] is not Step for other in self.graphs):
                self.graphs.clear()  # each keeps a copy of large inputs. They go together, as they share a workspace
            self.graphs[key] = CudaGraph(self.fused, batch, next(iter(self.graphs.values()), None))
        return self.graphs[key]


class CudaGraph:
    """Captures `function` for a batch, on the stream and in the memory of its `sibling`.

    Later batches have tensors of the same shapes, or narrower page tables.
    """

    def __init__(self, function: Callable[[DecodeBatch], Tensor], batch: DecodeBatch, sibling: Any = None) -> None:
        self.graph = torch.cuda.CUDAGraph()
        self.given = tensors_in(batch)
        own = map_tensors(batch, Tensor.clone)
        self.inputs = tensors_in(own)
        with CAPTURING, torch.cuda.device(self.inputs[0].device):
            self.stream: Any = sibling.stream if sibling else torch.cuda.Stream()
            self.memory: Any = sibling.memory if sibling else torch.cuda.graph_pool_handle()
            # Compiling a kernel, and a library's first call, cannot be captured.
            self.stream.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(self.stream):
                for _ in range(WARM_UP_RUNS):
                    # New objects around new tensors, or a plan that is remembered now would be missing from the graph.
                    function(map_tensors(own, Tensor.detach))
            torch.cuda.current_stream().wait_stream(self.stream)
            with torch.cuda.graph(self.graph, pool=self.memory, stream=self.stream, capture_error_mode="thread_local"):
                self.output = function(own)

    def takes(self, batch: DecodeBatch) -> bool:
        return all(new.shape[-1] <= own.shape[-1] for own, new in zip(self.inputs, tensors_in(batch), strict=True))

    def __call__(self, batch: DecodeBatch) -> Tensor:
        earlier, self.given = self.given, tensors_in(batch)
        for captured, old, new in zip(self.inputs, earlier, self.given, strict=True):
            if new is not old:  # such as the keys of a picture, which are large and stay the same
                captured[..., : new.shape[-1]].copy_(new)
        self.graph.replay()
        return self.output.clone()  # the next replay of any sibling overwrites it


def tensors_in(value: Any) -> list[Tensor]:
    found: list[Tensor] = []

    def note(tensor: Tensor) -> Tensor:
        found.append(tensor)
        return tensor

    map_tensors(value, note)
    return found


def addresses_of(decoder: Decoder) -> list[int]:
    return [weight.data_ptr() for weight in decoder.parameters()]


def is_native(decoder: Decoder, keys: Tensor) -> bool:
    return keys.is_cpu and keys.dtype == torch.float32 and any(isinstance(m, PackedLinear) for m in decoder.modules())


def can_fuse(decoder: Decoder, keys: Tensor) -> bool:
    if {weight.device for weight in decoder.parameters()} != {keys.device} or keys.dtype not in TOLERANCES:
        return False
    if not (runs := runs_triton(keys.device)) and keys.is_cuda:
        needs = "the 'triton' extra and an NVIDIA GPU from Ampere on"
        warnings.warn(f"The slower plain layers run, because the fused step needs {needs}.", stacklevel=2)
    return runs


def can_capture(decoder: Decoder) -> bool:
    """A graph neither calls Python nor waits for values."""
    return shard_count(decoder) == 1 and not any(
        is_observed(m) or waits_for_device(m) for m in decoder.layers.modules()
    )


def waits_for_device(module: nn.Module) -> bool:
    """bitsandbytes' 8-bit layer looks for outliers from Python."""
    return getattr(module, "waits_for_device", type(module).__name__ == "Linear8bitLt")
