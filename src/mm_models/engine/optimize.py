"""`optimize`: the engine's decoding step behind `generate` and `generate_images`."""

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import Any, TypeVar
from weakref import WeakKeyDictionary, finalize

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from ..checkpoints.quantizer import round_weights
from ..core.request_state import kv_layers_of
from ..errors import InputError
from ..kernels.cpu.packed_linear import pack_linears
from ..layers.decoder import Decoder
from ..layers.step import Step
from .decoding_step import DecodingStep, can_capture, can_fuse, is_native, plain_inference
from .fast_layers import DecodeBatch
from .model_state import ModelState
from .paged_cache import KVPool, PageTable

Model = TypeVar("Model", bound=nn.Module)

MIN_CAPACITY = 256  # tokens


def optimize(model: Model, bits: int | None = None) -> Model:
    """Speed up `generate` and `generate_images`, in place. Call it last, on a model that is whole on one device.

    Args:
        model: A full model, with or without a peft adapter.
        bits: 8 or 4, to round the weights as `load` does. Otherwise the answers stay the same.

    Returns:
        The same model.

    Example:
        >>> model = mm_models.optimize(model)
    """
    devices = {tensor.device for tensor in model.parameters()}
    if len(devices) > 1 or any(device.type == "meta" for device in devices):
        raise InputError("optimize needs the whole model on one device. This one is offloaded or spread over several.")
    if bits is not None:
        round_weights(model, bits)
    pack_linears(model.eval())
    for module in model.modules():
        if isinstance(module, Decoder):
            module.forward = OptimizedDecoder(module)  # type: ignore[method-assign]
    return model


class RowBuffers:
    """A pool with one long page for each row of a batch, so that a cache's layers can be views of it."""

    def __init__(self, decoder: Decoder, layers: list[DynamicLayer], length: int) -> None:
        keys = layers[0].keys
        self.capacity = max(1 << length.bit_length(), MIN_CAPACITY)
        self.decode = DecodingStep(decoder, KVPool(keys, len(layers), len(keys), self.capacity), max_pages=1)
        self.pages = torch.arange(len(keys), device=keys.device)[:, None]
        self.state = ModelState(decoder)

    def serves(self, keys: Tensor) -> bool:
        """Whether there is room for these keys and one more token, and the adapters are as they were."""
        return len(keys) == len(self.pages) and keys.shape[2] < self.capacity and not self.state.has_switched()

    def is_stale(self) -> bool:
        return self.state.has_changed() or self.decode.have_weights_moved() or not can_capture(self.decode.decoder)

    def __call__(self, hidden: Tensor, step: Step) -> Tensor:
        assert step.visibility is not None
        keys = step.visibility.keys
        visible = F.pad(step.visibility.dense()[:, 0], (0, self.capacity - keys))
        table = PageTable(self.pages, torch.full_like(self.pages[:, 0], keys), len(self.pages), visible)
        return self.decode(DecodeBatch(hidden, replace(step, visibility=None, cache=None), table))


class OptimizedDecoder:
    """Takes the place of `Decoder.forward`, and gives each cached step of one token to a `DecodingStep`.

    The layers of the caller's `DynamicCache` become views of that step's buffers. Whatever else is done to the cache
    (a further prefill, beams) gives it new tensors, which are noticed and copied in. So callers need no special cache.
    When nothing looks at the buffers any more, they and their graphs serve the next call.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.lent: WeakKeyDictionary[DynamicCache, tuple[RowBuffers, Tensor]] = WeakKeyDictionary()
        self.idle: deque[RowBuffers] = deque(maxlen=1)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decoder,)  # a copy of the model starts without this one's buffers

    def __call__(
        self, hidden: Tensor, step: Step, observe: Callable[[Tensor], None] | None = None, normalize: bool = True
    ) -> Tensor:
        cache = step.cache
        watched = torch.is_grad_enabled() or observe is not None or step.attentions is not None or not normalize
        is_unusual = watched or self.decoder.training or torch.is_autocast_enabled(hidden.device.type)
        if is_unusual or hidden.shape[1] > 1 or not self.speeds_up(cache):
            if isinstance(cache, DynamicCache):
                self.lent.pop(cache, None)  # the model may have changed since its last turn
            return type(self.decoder).forward(self.decoder, hidden, step, observe, normalize)
        assert isinstance(cache, DynamicCache)
        with plain_inference(hidden.device):
            return self.decode(hidden, step, cache)

    def decode(self, hidden: Tensor, step: Step, cache: DynamicCache) -> Tensor:
        layers, past = kv_layers_of(cache), cache.get_seq_length()
        if cache not in self.lent or not self.lent[cache][0].serves(layers[0].keys):
            self.lent[cache] = self.lend(layers)
        buffers, memory = self.lent[cache]
        for layer, keys, values in zip(layers, *memory, strict=True):
            if layer.keys.data_ptr() != keys.data_ptr():
                keys[:, :, :past], values[:, :, :past] = layer.keys, layer.values
            layer.keys, layer.values = keys[:, :, : past + 1], values[:, :, : past + 1]
        return buffers(hidden, step)

    def speeds_up(self, cache: Any) -> bool:
        """Whether the cache has been filled, holds only whole tensors of keys and values, and has a fast step."""
        if type(cache) is not DynamicCache or cache.offloading or not cache.get_seq_length():
            return False
        if any(type(layer) is not DynamicLayer for layer in kv_layers_of(cache)):
            return False
        keys = cache.layers[0].keys
        if keys.dtype != self.decoder.norm.weight.dtype:  # it was filled under autocast
            return False
        return cache in self.lent or is_native(self.decoder, keys) or can_fuse(self.decoder, keys)

    def lend(self, layers: list[DynamicLayer]) -> tuple[RowBuffers, Tensor]:
        try:
            buffers = self.idle.pop()
        except IndexError:
            buffers = None
        if buffers is None or not buffers.serves(layers[0].keys) or buffers.is_stale():
            buffers = RowBuffers(self.decoder, layers, layers[0].keys.shape[2])
        memory = buffers.decode.pool.memory.data  # a new tensor, which lives for as long as a view of it does
        if buffers.decode.is_captured:
            finalize(memory, self.idle.append, buffers)
        return buffers, memory
