"""The fastest exact inference path: a compiled decoding step over a static cache."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache

from ..errors import InputError
from ..integrations.torch import mark_dynamic
from ..kernels.narrow_linear import compiled, narrow
from ..layers.attend import COMPILED_BACKENDS
from ..layers.block import Block
from ..layers.decoder import Decoder
from ..layers.step import Step, map_tensors
from ..layers.visibility import Visibility
from .cuda_graph import CudaGraph
from .static_cache import Slot, StaticBuffers

Model = TypeVar("Model", bound=nn.Module)

# Each batch size and kind of layer is compiled once. Past torch's limit of 8 it would silently stop compiling.
MOST_VARIANTS = 256


def optimize(model: Model) -> Model:
    """Speed up the decoding of text and of image codes, in place. The answers stay the same.

    Do it last: the result is for inference. The first step at each batch size compiles, which takes some seconds.
    """
    if len({tensor.device for tensor in model.parameters()}) > 1 or next(model.parameters()).is_meta:
        raise InputError("optimize needs the whole model on one device. This one is offloaded or spread over several.")
    torch.compiler.config.recompile_limit = max(torch.compiler.config.recompile_limit, MOST_VARIANTS)
    for name, module in model.named_modules():
        parts = set(name.split("."))
        if isinstance(module, Decoder):
            module.forward = CompiledDecoder(module)  # type: ignore[method-assign]
        elif parts.isdisjoint(("vision_model", "connector")) and narrow(module):
            module.is_head = "language_model" not in parts
    return model.eval()


def run_block(block: Block, hidden: Tensor, step: Step) -> Tensor:
    """All of a model's blocks share this one compiled function, so compiling does not take longer with depth."""
    return block.forward(hidden, step)


def waits_for_device(module: nn.Module) -> bool:
    """bitsandbytes' 8-bit layer looks for outliers from Python."""
    return getattr(module, "waits_for_device", type(module).__name__ == "Linear8bitLt")


class CompiledDecoder:
    """Takes the place of `Decoder.forward`, and leaves everything but a cached step of one token to it."""

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.steps: WeakKeyDictionary[DynamicCache, tuple[StaticBuffers, Callable[..., Tensor]]] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decoder,)  # a copy of the model starts without this one's buffers

    def __call__(self, hidden: Tensor, step: Step, observe: Callable[[Tensor], None] | None = None) -> Tensor:
        cache, visibility = step.cache, step.visibility
        observed = torch.is_grad_enabled() or observe is not None or step.attentions is not None
        if observed or hidden.shape[1] > 1 or not isinstance(cache, DynamicCache) or not cache.get_seq_length():
            return type(self.decoder).forward(self.decoder, hidden, step, observe)
        assert visibility is not None
        buffers, run = self.prepare(cache, hidden.is_cuda)
        step = replace(step, backend=COMPILED_BACKENDS[step.backend], cache=None)
        if isinstance(run, CudaGraph):  # its shapes are fixed, so it looks at the whole buffers
            expiry = F.pad(visibility.expiry, (0, buffers.capacity - visibility.keys))
            step = replace(step, visibility=Visibility(visibility.start, visibility.stop, expiry))
        hidden = run(hidden, step, torch.full((1,), visibility.keys - 1, device=hidden.device))
        buffers.publish(cache, visibility.keys)
        return hidden

    def prepare(self, cache: DynamicCache, on_gpu: bool) -> tuple[StaticBuffers, Callable[..., Tensor]]:
        if cache not in self.steps or not self.steps[cache][0].follow(cache):
            buffers = StaticBuffers(cache, len(self.decoder.layers))
            buffers.follow(cache)
            for layer in buffers.layers:
                if layer.is_initialized:
                    mark_dynamic([layer.keys, layer.values], dim=2)
            run: Callable[..., Tensor] = partial(self.decode, buffers)
            recordable = not any(map(waits_for_device, self.decoder.modules()))
            self.steps[cache] = buffers, CudaGraph(run) if on_gpu and recordable else run
        return self.steps[cache]

    def decode(self, buffers: StaticBuffers, hidden: Tensor, step: Step, index: Tensor) -> Tensor:
        """Nothing here reads a tensor's value, and only the number of keys varies between prompts."""
        assert step.positions is not None
        # Fresh copies have standard strides. A slice's would depend on the prompt, and be compiled again.
        hidden, seen = map_tensors(
            (hidden, step.visibility), partial(torch.clone, memory_format=torch.contiguous_format)
        )
        mark_dynamic([seen.expiry], dim=1)
        rotation = self.decoder.spec.rotary(step.positions)
        for layer in self.decoder.layers:
            if isinstance(layer, Block):
                own = buffers.layers[layer.self_attn.slot]
                hidden = compiled(run_block)(
                    layer, hidden, Step(step.backend, seen, None, rotation, Slot(own.keys, own.values, index))
                )
            else:  # a family's own kind of layer, which reads the step's context
                hidden = layer(hidden, replace(step, cache=buffers))  # type: ignore[arg-type]
        return self.decoder.final_norm(hidden, step)
