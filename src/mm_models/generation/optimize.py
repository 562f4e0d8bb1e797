"""The fastest exact inference path behind `generate`, `generate_images` and `Chat`."""

from collections.abc import Callable
from typing import Any, TypeVar
from weakref import WeakKeyDictionary

import torch
from torch import Tensor, nn
from transformers import DynamicCache, DynamicLayer

from ..core.request_state import kv_layers_of
from ..errors import InputError
from ..layers.decoder import Decoder
from ..layers.step import Step
from .decoding_step import DecodingStep
from .kv_buffers import KVBuffers
from .packing import pack_linears

Model = TypeVar("Model", bound=nn.Module)

GROWTH = 256  # tokens


def optimize(model: Model, bits: int | None = None) -> Model:
    """Speed up inference, in place. The answers stay the same, unless `bits=8` rounds the weights, on a CPU."""
    devices = {tensor.device for tensor in model.parameters()}
    if len(devices) > 1 or any(device.type == "meta" for device in devices):
        raise InputError("optimize needs the whole model on one device. This one is offloaded or spread over several.")
    if bits not in (None, 8):
        raise InputError(f"optimize keeps the weights exact, or takes bits=8; not {bits!r}.")
    if not pack_linears(model.eval(), bits) and bits:
        raise InputError(
            "bits=8 needs the native CPU kernels, and a model on the CPU that is neither quantised nor optimised yet. "
            "Elsewhere, load it with a BitsAndBytesConfig."
        )
    for module in model.modules():
        if isinstance(module, Decoder):
            module.forward = BufferedDecoder(module)  # type: ignore[method-assign]
    return model


class BufferedDecoder:
    """Takes the place of `Decoder.forward`, and gives each cached step of one token to a `DecodingStep`.

    The layers of the caller's `DynamicCache` become views of that step's buffers. Whatever else is done to the cache
    (a further prefill, beams) gives it new tensors, which are noticed and copied in. So callers need no special cache.
    """

    def __init__(self, decoder: Decoder) -> None:
        self.decoder = decoder
        self.steps: WeakKeyDictionary[DynamicCache, DecodingStep] = WeakKeyDictionary()

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.decoder,)  # a copy of the model starts without this one's buffers

    def __call__(
        self, hidden: Tensor, step: Step, observe: Callable[[Tensor], None] | None = None, normalize: bool = True
    ) -> Tensor:
        cache = step.cache
        watched = torch.is_grad_enabled() or observe is not None or step.attentions is not None or not normalize
        if watched or hidden.shape[1] > 1 or not is_plain_cache(cache) or self.decoder.training:
            if isinstance(cache, DynamicCache):
                self.steps.pop(cache, None)  # the model may have changed since its last turn
            return type(self.decoder).forward(self.decoder, hidden, step, observe, normalize)
        assert isinstance(cache, DynamicCache)
        layers, past = kv_layers_of(cache), cache.get_seq_length()
        decode = self.step_for(cache, layers)
        hidden = decode(hidden, step, torch.full((1,), past, device=hidden.device))
        for layer, views in zip(layers, decode.buffers.span(0, past + 1), strict=True):
            layer.keys, layer.values = views
        return hidden

    def step_for(self, cache: DynamicCache, layers: list[DynamicLayer]) -> DecodingStep:
        """A step whose buffers hold what the cache holds, with room for one more token."""
        decode, length = self.steps.get(cache), cache.get_seq_length()
        if (
            decode is None
            or length >= decode.buffers.capacity
            or len(decode.buffers.layers[0][0]) != len(layers[0].keys)
        ):
            buffers = KVBuffers(layers, (length // GROWTH + 1) * GROWTH)
            decode = self.steps[cache] = DecodingStep(self.decoder, buffers)
        own = decode.buffers.layers
        if any(layer.keys.data_ptr() != keys.data_ptr() for layer, (keys, _) in zip(layers, own, strict=True)):
            decode.buffers.copy_from(layers)
        return decode


def is_plain_cache(cache: Any) -> bool:
    """Whether it has been filled, and holds nothing but whole tensors of keys and values."""
    if type(cache) is not DynamicCache or cache.offloading or not cache.get_seq_length():
        return False
    return all(type(layer) is DynamicLayer for layer in kv_layers_of(cache))
