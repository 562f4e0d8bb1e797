"""Models that hold `QuantizedLinear`s: rounded while loading or afterwards, or read from a quantised checkpoint."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from ..errors import CheckpointError, InputError
from ..integrations.transformers_quantizers import QuantizerHooks, QuantizerSettings, device_of, mark_initialized
from ..kernels.quantized import QuantizedEmbedding, QuantizedLinear, QuantizedModule, QuantizedWeight
from ..layers.mlp import routed_modules
from .layout import CheckpointLayout
from .quantized import BASE, our_layers
from .quantized_formats import StoredFormat, compressed_layer, compressed_settings

GROUP_SIZE = 32
LARGE_EMBEDDING = 2**26  # weights
# Weights. Rounding makes several float32 copies, which on a CPU should stay in its cache.
ROUNDED_AT_ONCE_ON_CPU, ROUNDED_AT_ONCE = 2**18, 2**24


class Codes(NamedTuple):
    """The form of one layer's weight."""

    bits: int
    group_size: int | None  # None is a whole row, whose scale a GPU's kernel applies once, after the product
    fp8: bool = False

    def bytes_of(self, weight: Tensor) -> int:
        """With its scales, which are float32 for FP8 and otherwise bfloat16."""
        outputs, inputs = weight.shape
        groups = -(-inputs // (self.group_size or inputs))
        return outputs * (inputs * self.bits // 8 + groups * (4 if self.fp8 else 2))

    def rounded(self, weight: Tensor, device: torch.device) -> QuantizedWeight:
        """A few rows at a time."""

        def of(rows: Tensor) -> QuantizedWeight:
            return QuantizedWeight.in_fp8(rows) if self.fp8 else QuantizedWeight.of(rows, self.bits, self.group_size)

        one_row = of(weight[:1])
        codes, scales = (part.new_empty(len(weight), part.shape[1], device=device) for part in one_row[:2])
        step = max(1, (ROUNDED_AT_ONCE_ON_CPU if device.type == "cpu" else ROUNDED_AT_ONCE) // weight.shape[1])
        for first in range(0, len(weight), step):
            rows = slice(first, first + step)
            codes[rows], scales[rows] = of(weight[rows].to(device))[:2]
        return one_row._replace(codes=codes, scales=scales)


@dataclass
class LowBits(QuantizerSettings):
    """As a `quantization_config`, it rounds the weights while they load."""

    bits: int
    stored: StoredFormat | None = None  # then they are read as they are
    stored_layers: frozenset[str] = frozenset()  # under our names, less `BASE`
    fp8: bool = False  # in place of 8-bit integers

    def __post_init__(self) -> None:
        if self.bits not in (4, 8):
            raise InputError(f"Weights can be rounded to 4 or 8 bits, not {self.bits!r}.")
        LowBitQuantizer.register()

    @classmethod
    def reading(cls, stored: StoredFormat, tensor_names: Iterable[str], layout: CheckpointLayout) -> "LowBits":
        return cls(stored.bits or 8, stored, frozenset(our_layers(stored.layers(tensor_names), layout)))

    @property
    def has_fp8_rows(self) -> bool:
        schemes = self.stored.schemes if self.stored else []
        return all(own.get("type") == "float" and own.get("strategy") in ("tensor", "channel") for own in schemes)

    def layers(self, model: Any, on_cpu: bool) -> dict[str, Codes]:
        """Those that are to be quantised. A tied head stays the embedding, and so takes no memory."""
        tied = ("lm_head", "embed_tokens") if model.config.tie_word_embeddings else ()
        return {
            name: codes
            for name, layer in model.named_modules()
            if isinstance(layer, nn.Linear) or (isinstance(layer, nn.Embedding) and name.endswith("embed_tokens"))
            if not name.endswith(tied)
            if (codes := self.stored_codes(name) if self.stored else self.rounding(name, layer, on_cpu))
        }

    def stored_codes(self, name: str) -> Codes | None:
        if not self.stored or name.removeprefix(BASE) not in self.stored_layers:
            return None
        scheme = self.stored.likely_scheme(name)
        _, group_size = scheme.get("block_structure") or (1, scheme.get("group_size"))  # each row repeats its block's
        return Codes(scheme["num_bits"], group_size, scheme.get("type") == "float")

    def rounding(self, name: str, layer: Any, on_cpu: bool) -> Codes | None:
        """The weights that each decoding step reads. Rounding a router would reassign tokens. Adapters stay exact."""
        parts = name.split(".")
        if any(part.startswith("lora_") or part in ("router", "modules_to_save", "original_module") for part in parts):
            return None
        if isinstance(layer, nn.Embedding):  # in a CPU's float32 it would take half as much as all the 4-bit layers
            is_large = layer.num_embeddings * layer.embedding_dim >= LARGE_EMBEDDING
            return Codes(8, GROUP_SIZE) if on_cpu and self.bits == 4 and is_large else None
        if "language_model" not in parts and parts[-1] != "lm_head":
            return None
        if self.bits == 4 and parts[-1] != "lm_head" and layer.in_features % 2 == 0:  # the head would lose most
            return Codes(4, GROUP_SIZE)
        return Codes(8, GROUP_SIZE if on_cpu else None, self.fp8)


def round_weights(model: Any, bits: int | str) -> None:
    """Give a loaded model, with or without an adapter, the layers that `load(bits=bits)` gives it on its device."""
    settings = LowBits(8, fp8=True) if bits == "fp8" else LowBits(int(bits))
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    if getattr(model, "is_quantized", False):
        raise InputError("This model is quantised already. Leave out `bits`, or load the original weights.")
    if any(weight.is_meta for weight in model.parameters()):
        raise InputError("Offloaded weights cannot be rounded. Give `bits` to mm_models.load.")
    for name, codes in settings.layers(model, on_cpu=model.device.type == "cpu").items():
        layer = model.get_submodule(name)
        hold(layer, codes.rounded(layer.weight.data, layer.weight.device))
    LowBitQuantizer(settings).attach_to(model)
    (multiply_in_fp8 if settings.fp8 else multiply_in_integers)(model)


def multiply_in_integers(model: nn.Module) -> None:
    """For a user who chose `bits`. A checkpoint that only came quantised computes what its dequantised weights do."""
    for layer in model.modules():
        if isinstance(layer, QuantizedLinear):
            layer.in_integers = True


def multiply_in_fp8(model: nn.Module) -> None:
    """In the decoder's layers. An expert cannot tell a prompt's tokens from decoding ones, and gets too few to gain."""
    experts = routed_modules(model)
    for name, layer in model.named_modules():
        if isinstance(layer, QuantizedLinear) and "language_model" in name.split(".") and layer not in experts:
            layer.rounds_inputs = True


def hold(layer: Any, weight: QuantizedWeight) -> None:
    """In place, so that the layer keeps its bias, its hooks and whatever wraps it."""
    dtype = layer.weight.dtype
    layer.__class__ = QuantizedLinear if isinstance(layer, nn.Linear) else QuantizedEmbedding
    layer.hold(weight, dtype)
    layer.register_load_state_dict_pre_hook(widen_for_plain_weights)
    mark_initialized(layer)


def quantized_weights(model: nn.Module) -> dict[str, QuantizedWeight]:
    return {name: layer.quantized for name, layer in model.named_modules() if isinstance(layer, QuantizedModule)}


def widen(module: nn.Module) -> None:
    """Its quantised layers become plain ones that compute the same."""
    for layer in module.modules():
        if isinstance(layer, QuantizedModule):
            layer.widen()


def widen_for_plain_weights(module: nn.Module, tensors: Mapping[str, Tensor], prefix: str = "", *_: Any) -> None:
    """Before `tensors` are loaded, as an adapter's own head may be. They would be cast to the codes' bytes."""
    for name, layer in module.named_modules(prefix=prefix.removesuffix(".")):
        weight = tensors.get(f"{name}.weight")
        if isinstance(layer, QuantizedModule) and weight is not None and weight.is_floating_point():
            layer.widen()


class LowBitQuantizer(QuantizerHooks):
    quantization_config: LowBits
    widen = staticmethod(widen)

    def preprocess_model(self, model: Any, *arguments: Any, **keywords: Any) -> None:
        super().preprocess_model(model, *arguments, **keywords)
        self.layers = self.quantization_config.layers(model, on_cpu=not torch.accelerator.is_available())

    def param_element_size(self, model: Any, param_name: str, param: Tensor) -> float:
        """For an automatic device map, which is made before the layers are."""
        codes = self.layers.get(param_name.removesuffix(".weight"))
        return codes.bytes_of(param) / param.numel() if codes else param.element_size()

    def describe(self, model: Any) -> None:
        model.config.quantization_config = compressed_settings(quantized_weights(model))

    def get_state_dict_and_metadata(self, model: Any, *_: Any, **__: Any) -> tuple[Any, dict[str, str]]:
        if getattr(model, "peft_config", None):  # then only the adapter is saved
            return None, {}
        tensors = model.state_dict()
        if any(tensor.is_meta for tensor in tensors.values()):
            raise InputError('Offloaded quantised weights cannot be saved. Load the model with `device="cpu"` for it.')
        self.describe(model)
        for name, weight in quantized_weights(model).items():
            for tail in ("weight", "scale_bytes", "zeros", "order"):
                tensors.pop(f"{name}.{tail}", None)
            tensors |= {f"{name}.{tail}": tensor for tail, tensor in compressed_layer(weight).items()}
        return tensors, {}

    def weights_to_load(self, model: Any, published: Mapping[str, Tensor], load_config: Any) -> dict[str, Tensor]:
        """Quantises the model's layers, and returns all tensors under our names. None is a view of `published`."""
        loading = LowBitLoading(self.quantization_config, model, published, load_config)
        tensors = model.layout.converted(dict(loading.plain_tensors()))
        for name, weight in chain(loading.rounded_joins(tensors), loading.quantized_weights()):
            hold(layer := model.get_submodule(name), weight)
            tensors |= {f"{name}.{tail}": tensor for tail, tensor in layer.state_dict().items() if tail != "bias"}
        return tensors


class LowBitLoading:
    """Reads a checkpoint's layers one at a time. A layer is named after our renames, and may still be fused."""

    def __init__(self, settings: LowBits, model: Any, published: Mapping[str, Tensor], load_config: Any) -> None:
        self.settings, self.published, self.load_config = settings, published, load_config
        self.layout: CheckpointLayout = model.layout
        self.checkpoint = model.name_or_path
        self.wanted = {name.removeprefix(BASE): tensor for name, tensor in model.state_dict().items()}
        on_cpu = all(str(place) in ("cpu", "disk") for place in (load_config.device_map or {}).values())
        self.codes = settings.layers(model, on_cpu)
        self.targets = {name.removeprefix(BASE): name for name in self.codes}
        renamed = {self.layout.our_name(name): name for name in published}
        self.layers: dict[str, dict[str, str]] = defaultdict(dict)  # layer: what follows its name: the file's name
        for name, in_file in renamed.items():
            layer, _, tail = name.rpartition(".")
            self.layers[layer][tail] = in_file
        self.stored_layers = settings.stored.layers(renamed) if settings.stored else set()

    def parts(self, layer: str) -> list[str]:
        return [part.removeprefix(BASE) for part in self.layout.parts(layer) or [layer]]

    def stays_quantized(self, layer: str) -> bool:
        has_weight = layer in self.stored_layers or "weight" in self.layers[layer]
        return has_weight and all(part in self.targets for part in self.parts(layer))

    def plain_tensors(self) -> Iterator[tuple[str, Tensor]]:
        for layer, tails in self.layers.items():
            is_quantized = layer in self.stored_layers or self.stays_quantized(layer)
            for tail in tails.keys() & {"bias"} if is_quantized else tails:
                yield from self.plain(f"{layer}.{tail}".lstrip("."), self.published[tails[tail]])
            if is_quantized and not self.stays_quantized(layer):  # a patch embedding, for one
                yield from self.plain(f"{layer}.weight", self.read(layer).dequantized(torch.float32))

    def plain(self, name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
        """A copy in its final precision, so that the file's pages can go. What the model lacks is never read."""
        wanted = self.wanted.get(name.removeprefix(BASE))
        if wanted is None and not self.layout.conversion_from(name):
            yield name, tensor.to("meta")
        elif name.endswith(".weight") and tensor.itemsize == 1:
            raise self.unfit(name.removesuffix(".weight"), "has codes, but no scales")
        elif tensor.is_floating_point() and "autoencoder" not in name:
            yield name, tensor.to(self.load_config.dtype if wanted is None else wanted.dtype, copy=True)
        else:
            yield name, tensor.clone()

    def rounded_joins(self, converted: dict[str, Tensor]) -> Iterator[tuple[str, QuantizedWeight]]:
        """Takes out the weights that are published in pieces, and so could not be rounded as they were read."""
        for layer, name in self.targets.items():
            joined = converted.get(f"{BASE}{layer}.weight")
            if joined is not None and joined.shape == self.wanted[f"{layer}.weight"].shape:
                del converted[f"{BASE}{layer}.weight"]
                yield name, self.codes[name].rounded(joined, device_of(f"{name}.weight", self.load_config))

    def quantized_weights(self) -> Iterator[tuple[str, QuantizedWeight]]:
        layers = filter(self.stays_quantized, self.layers)
        # The head comes first: its pages are the most that are mapped at once, and the model is still small then.
        for layer in sorted(layers, key=lambda layer: layer != "lm_head"):
            names = [self.targets[part] for part in self.parts(layer)]
            device = device_of(f"{names[0]}.weight", self.load_config)
            if self.settings.stored:
                weight = self.read(layer)
                rows = self.rows(layer, [len(weight.codes), weight.inputs])
                yield from zip(names, (copied_rows(weight, own, device) for own in rows), strict=True)
            else:
                plain = self.published[self.layers[layer]["weight"]]
                for name, own in zip(names, self.rows(layer, list(plain.shape)), strict=True):
                    yield name, self.codes[name].rounded(plain[own], device)

    def rows(self, layer: str, shape: list[int]) -> list[slice]:
        """Those of each part."""
        rows, end = [], 0
        for part in self.parts(layer):
            outputs, inputs = self.wanted[f"{part}.weight"].shape
            rows.append(slice(end, end := end + outputs))
        if shape != [end, inputs]:
            raise self.unfit(layer, f"has shape {shape} instead of {[end, inputs]}")
        return rows

    def read(self, layer: str) -> QuantizedWeight:
        assert self.settings.stored
        try:
            return self.settings.stored.read({tail: self.published[name] for tail, name in self.layers[layer].items()})
        except KeyError as error:
            raise self.unfit(layer, f"lacks {error.args[0]}") from error
        except (ValueError, RuntimeError) as error:
            raise self.unfit(layer, f"cannot be read, because {error}") from error

    def unfit(self, layer: str, fault: str) -> CheckpointError:
        name = next(iter(self.layers[layer].values())).rpartition(".")[0]
        return CheckpointError(f"The weights of {self.checkpoint} do not fit its config: {name} {fault}.")


def copied_rows(weight: QuantizedWeight, rows: slice, device: torch.device) -> QuantizedWeight:
    def copied(tensor: Tensor) -> Tensor:
        return tensor.to(device, copy=True, memory_format=torch.contiguous_format)

    zeros = None if weight.zeros is None else copied(weight.zeros[rows])
    order = None if weight.order is None else copied(weight.order)
    return QuantizedWeight(copied(weight.codes[rows]), copied(weight.scales[rows]), weight.group_size, zeros, order)
