"""From a name to a model and its processor, on a device and in a precision that suit this machine."""

import os
from dataclasses import dataclass
from typing import Any

import psutil
import torch
from transformers import BitsAndBytesConfig

from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.config import MultimodalConfig
from ..core.family import Family
from ..errors import InputError, require_extra
from ..generation.optimize import optimize
from ..kernels.cpu_build import cpu_kernels
from ..processing.processor import MultimodalProcessor
from .estimate import Estimate, Job, Precision
from .families import FAMILIES, add_installed_families, family_of
from .fit import Fit, emulates_bfloat16
from .machine import Room, best_device

SHARE_FOR_WEIGHTS = 0.7  # of the free memory


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint or an adapter. Nothing large is read until `model` is called, so mistakes show early."""

    name: str
    family: Family

    @classmethod
    def find(cls, name: str | os.PathLike[str]) -> "Checkpoint":
        source = Source.of(name)
        if family_of(source) is None:
            add_installed_families()
        if family := family_of(source):
            return cls(source.name, family)
        base = source.base()
        base.required_path("config.json")
        base.json("config.json")
        known = ", ".join(family.processor.family for family in FAMILIES)
        raise InputError(f"{source.name} is a {base.model_type()!r} model. mm_models runs {known}.")

    def processor(self, **settings: Any) -> MultimodalProcessor[Any]:
        given = {name: value for name, value in settings.items() if value is not None}
        return self.family.processor.from_pretrained(self.name, **given)

    def config(self, **changes: Any) -> MultimodalConfig:
        base, config_class = Source.of(self.name).base(), self.family.model.config_class
        return config_class.from_pretrained(base.name, **(config_class.read_checkpoint(base) | changes))

    def needed_config(self, draws: bool) -> MultimodalConfig:
        """With `draws=False`, a family that can leave out its drawing weights does so."""
        whole = draws or Source.of(self.name).json("adapter_config.json")  # an adapter may adapt those weights
        return self.config(**({} if whole else self.family.model.config_class.without_drawing))

    def model(
        self,
        device: str | None = None,
        dtype: str | None = None,
        bits: int | None = None,
        draws: bool = True,
        job: Job | None = None,
        **keywords: Any,
    ) -> MultimodalForCausalLM:
        """Warns first if the `job` will not fit. By default that is to draw, where the model does, or to answer."""
        config = self.needed_config(draws)
        device = device or best_device()
        precision = getattr(torch, dtype) if dtype else self.best_dtype(config, device, bits)
        fit = self.fit(config, device)
        job = job or (Job.DRAW if draws and self.family.processor.can_draw else Job.ANSWER)
        loaded_as = Precision(precision, fit.estimate.stored_bits or bits)
        if bits is not None:
            keywords["quantization_config"] = quantization(bits, precision)
        fit.warn(self.name, job, loaded_as)
        if device == "auto" and torch.cuda.is_available() and fit.fits_one_device(job, loaded_as):
            device = "cuda:0"  # left to itself, transformers would spread even a small model over every GPU
        return self.family.model.from_pretrained(
            self.name, config=config, device_map=device, dtype=precision, **keywords
        )

    def inference_model(
        self,
        device: str | None = None,
        dtype: str | None = None,
        bits: int | None = None,
        draws: bool = True,
        compile: bool = False,
    ) -> MultimodalForCausalLM:
        """On a CPU it is optimised, with the native kernel's own 8 bits. On a GPU that takes `compile`."""
        on_cpu = (device or best_device()) == "cpu"
        if on_cpu and bits == 8 and dtype != "float16" and cpu_kernels() is not None:
            return optimize(self.model("cpu", dtype, None, draws), bits=8)
        model = self.model(device, dtype, bits, draws)
        return optimize(model) if on_cpu or compile else model

    def skeleton(self, config: MultimodalConfig | None = None) -> MultimodalForCausalLM:
        """The model without weights."""
        with torch.device("meta"):
            return self.family.model(config or self.config())

    def fit(self, config: MultimodalConfig, device: str) -> Fit:
        on_cpu = device == "cpu" or (device == "auto" and best_device() == "cpu")
        return Fit(Estimate(self.family.model.skeleton(config), on_cpu), Room.on(device))

    def best_dtype(self, config: MultimodalConfig, device: str, bits: int | None) -> torch.dtype:
        """On a CPU float32, if it fits: where bfloat16 is emulated, the first token takes several times longer."""
        if device != "cpu":
            return torch.float16 if emulates_bfloat16() else torch.bfloat16
        fits = self.size(config, bits or 32) <= psutil.virtual_memory().available * SHARE_FOR_WEIGHTS
        return torch.float32 if fits else torch.bfloat16

    def size(self, config: MultimodalConfig, bits: int) -> float:  # in bytes
        return self.skeleton(config).num_parameters() * bits / 8


def quantization(bits: int, compute_dtype: torch.dtype) -> BitsAndBytesConfig:
    require_extra("quantize", "8-bit and 4-bit loading", "bitsandbytes")
    if bits not in (4, 8):
        raise InputError(f"Weights can be loaded with 4 or 8 bits, not {bits}.")
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)


def load_as_stored(checkpoint: Checkpoint) -> Any:
    """On the CPU, in the precision of the weights. Where that is not known beforehand, transformers finds it."""
    source = Source.of(checkpoint.name)
    if source.json("adapter_config.json"):
        require_extra("train", "Merging an adapter", "peft")
    dtype = next(iter(source.base().stored_dtypes()), "auto")
    return checkpoint.family.model.from_pretrained(checkpoint.name, config=checkpoint.config(dtype=None), dtype=dtype)
