"""From a name to a model and its processor, on a device and in a precision that suit this machine."""

import copy
import os
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import nn
from transformers import BitsAndBytesConfig

from ..checkpoints.pretrained import pinned
from ..checkpoints.quantized_formats import StoredFormat
from ..checkpoints.quantizer import LowBits, multiply_in_fp8, multiply_in_integers
from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.config import MultimodalConfig
from ..engine.optimize import optimize
from ..errors import InputError, checked_device, require_extra
from ..generation.answers import unwrapped
from ..kernels.quantized import has_fp8
from ..processing.processor import MultimodalProcessor
from .estimate import Estimate, Job, Precision
from .families import FAMILIES, Family, add_installed_families, family_of, family_of_type
from .machine import Fit, FreeMemory, best_device, emulates_bfloat16

SHARE_FOR_WEIGHTS = 0.7  # of the free memory

LoadedPair = tuple[nn.Module, MultimodalProcessor[Any]]
ModelSource = str | os.PathLike[str] | LoadedPair


def load(
    name: str | os.PathLike[str],
    *,
    device: str | None = None,
    dtype: str | None = None,
    bits: int | str | None = None,
    revision: str | None = None,
    longest_edge: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    **settings: Any,
) -> tuple[MultimodalForCausalLM, MultimodalProcessor[Any]]:
    """Load a model and its processor, on the device and in the precision that the commands would choose.

    Args:
        name: A Hub name, a folder, or an adapter's folder.
        device: Such as `"cpu"` or `"cuda:1"`. By default the best one, or several GPUs if one is too small.
        dtype: `"float32"`, `"bfloat16"` or `"float16"`. By default bfloat16 on a GPU, and float32 on a CPU if it fits.
        bits: 8 or 4, to round the decoder's weights while they load. `"fp8"` also multiplies prompts and
            BAGEL's flow in FP8, on a GPU from Ada or Hopper on. These approximate.
        revision: A branch, tag or commit of a Hub repository.
        longest_edge: Lowers pictures to this many pixels, for speed.
        num_frames: Of a video, at most. With it, a model that was not trained on video sees them as pictures.
        fps: Frames for each second of a video, up to `num_frames`.
        **settings: Other settings of the family's processor.

    Returns:
        `(model, processor)`, which every job also takes as its `model`.

    Example:
        ```python
        model, processor = mm_models.load("HuggingFaceTB/SmolVLM-256M-Instruct", longest_edge=512)
        ```
    """
    checkpoint = Checkpoint.find(name, revision)
    processor = checkpoint.processor(longest_edge=longest_edge, num_frames=num_frames, fps=fps, **settings)
    return checkpoint.model(device, dtype, bits), processor


@dataclass(frozen=True)
class Checkpoint:
    """A checkpoint, an adapter or a loaded pair. Nothing large is read until `model` is called."""

    name: str  # of a loaded pair, what its model was loaded from; empty if it was built from a config
    family: Family
    files: Source | None = None
    loaded: LoadedPair | None = None

    @classmethod
    def find(cls, model: ModelSource, revision: str | None = None) -> "Checkpoint":
        if not isinstance(model, str | os.PathLike):
            refuse_for_loaded(revision=revision)
            return cls.of_loaded(model)
        source = Source.of(model, {"revision": revision})
        if revision is not None and source.commit is None:
            raise InputError(f"`revision` chooses a commit of a Hub repository, and {source.name} is a folder.")
        if family_of(source) is None:
            add_installed_families()
        if family := family_of(source):
            return cls(source.name, family, source)
        base = source.base()
        base.required_path("config.json")
        base.json("config.json")
        known = ", ".join(family.processor.family for family in FAMILIES)
        raise InputError(f"{source.name} is a {base.model_type()!r} model. mm_models runs {known}.")

    @classmethod
    def of_loaded(cls, pair: LoadedPair) -> "Checkpoint":
        if not isinstance(pair, tuple | list) or len(pair) != 2 or not isinstance(pair[0], nn.Module):
            raise InputError(
                f"`model` is a Hub name, a folder or a loaded (model, processor), not this {type(pair).__name__}."
            )
        wrapped, processor = pair
        model = unwrapped(wrapped)
        family = family_of_type(model.config.model_type)
        if family is None:
            raise InputError(f"{type(model).__name__} belongs to no family. Call mm_models.register_family first.")
        if not isinstance(processor, family.processor):
            needed = family.processor.__name__
            raise InputError(f"{type(model).__name__} needs {needed}, not {type(processor).__name__}.")
        return cls(model.name_or_path, family, loaded=(wrapped, processor))

    @property
    def source(self) -> Source:
        if self.files is None:
            raise InputError("This needs a model's files. Save the loaded model, and pass its folder as `model`.")
        return self.files

    @property
    def commit(self) -> str | None:
        """Of a Hub repository. Every file is read at this commit."""
        return self.files.commit if self.files else None

    @property
    def is_adapter(self) -> bool:
        """Whether its files hold an adapter, so never for a loaded pair."""
        return not self.loaded and self.source.has("adapter_config.json")

    def base(self) -> "Checkpoint":
        """For an adapter, the checkpoint that it adapts. Otherwise this one."""
        return self if self.loaded else Checkpoint(self.source.base().name, self.family, self.source.base())

    def processor(self, **settings: Any) -> MultimodalProcessor[Any]:
        """A setting of None stays as it is. A loaded processor is never changed: other settings give a copy."""
        given = {name: value for name, value in settings.items() if value is not None}
        if self.loaded:
            return self.loaded[1].changed(given) if given else self.loaded[1]
        source = self.source if self.source.has("tokenizer.json") else self.source.base()
        return self.family.processor.from_pretrained(source.name, **source.options, **given)

    def config(self, **changes: Any) -> MultimodalConfig:
        if self.loaded:
            config = copy.deepcopy(unwrapped(self.loaded[0]).config)
            config.update(changes)
            return config
        base = self.source.base()
        config_class = self.family.model.config_class
        return config_class.from_pretrained(base.name, **base.options, **(config_class.read_checkpoint(base) | changes))

    def needed_config(self, draws: bool) -> MultimodalConfig:
        """With `draws=False`, a family that can leave out its drawing weights does so."""
        whole = draws or self.loaded or self.is_adapter  # an adapter may adapt those weights
        return self.config(**({} if whole else self.family.model.config_class.without_drawing))

    def model(
        self,
        device: str | None = None,
        dtype: str | None = None,
        bits: int | str | None = None,
        draws: bool = True,
        job: Job | None = None,
        **keywords: Any,
    ) -> MultimodalForCausalLM:
        """Warns first if the `job` will not fit. By default that is to draw, where the model does, or to answer.

        A loaded model is returned as it was given, in peft's wrapper if it has one.
        """
        if self.loaded:
            refuse_for_loaded(device=device, dtype=dtype, bits=bits, **keywords)
            return cast(MultimodalForCausalLM, self.loaded[0])
        dtype = dtype and str(dtype).removeprefix("torch.")
        if dtype not in (None, "float32", "bfloat16", "float16"):
            raise InputError(f'`dtype` is "float32", "bfloat16" or "float16", not {dtype!r}.')
        if bits not in (None, 4, 8, "fp8"):
            raise InputError(f'Weights can be loaded with 4 or 8 bits, or as "fp8", not {bits!r}.')
        in_fp8 = bits == "fp8"
        bits = 8 if isinstance(bits, str) else bits
        config = self.needed_config(draws)
        device = checked_device(device) or best_device()
        fit = self.fit(config, device)
        job = job or (Job.DRAW if draws and self.family.processor.can_draw else Job.ANSWER)
        stored_bits = fit.estimate.stored_bits
        if stored_bits and bits not in (None, stored_bits):
            raise InputError(f"{self.name} is saved with {stored_bits} bits. Leave out `bits`, or name the original.")
        if stored_bits and job == Job.FULL:
            raise InputError("Quantised weights cannot be trained. Leave out `full`, or name the original model.")
        precision = getattr(torch, dtype) if dtype else best_dtype(fit, device, job, stored_bits or bits)
        loaded_as = Precision(precision, stored_bits or bits)
        if in_fp8:
            check_fp8(device, loaded_as, job, fit.estimate)
        if bits is not None and not stored_bits:
            keywords["quantization_config"] = (
                for_qlora(bits, precision) if job == Job.LORA else LowBits(bits, fp8=in_fp8)
            )
        fit.warn(self.source.base(), job, loaded_as)
        if device == "auto" and torch.cuda.is_available() and fit.fits_one_device(job, loaded_as):
            device = "cuda:0"  # left to itself, transformers would spread even a small model over every GPU
        model = self.from_pretrained(config=config, device_map=device, dtype=precision, **keywords)
        if bits is not None:
            (multiply_in_fp8 if in_fp8 else multiply_in_integers)(model)
        return model

    def from_pretrained(self, **keywords: Any) -> MultimodalForCausalLM:
        name, keywords = pinned(self.source, keywords)
        return self.family.model.from_pretrained(name, **keywords)

    def inference_model(
        self, device: str | None = None, dtype: str | None = None, bits: int | str | None = None, draws: bool = True
    ) -> MultimodalForCausalLM:
        """On a CPU it is optimised. A loaded model stays the caller's."""
        if self.loaded:
            return self.model(device, dtype, bits).eval()
        model = self.model(device, dtype, bits, draws)
        return optimize(model) if (device or best_device()) == "cpu" else model

    def skeleton(self, config: MultimodalConfig | None = None) -> MultimodalForCausalLM:
        """The model without weights."""
        return self.family.model.skeleton(config or self.config())

    def fit(self, config: MultimodalConfig, device: str) -> Fit:
        on_cpu = device == "cpu" or (device == "auto" and best_device() == "cpu")
        skeleton, stored = self.skeleton(config), None
        if self.files and (found := StoredFormat.of(config)) and found.bits in (4, 8):
            stored = LowBits.reading(found, self.files.base().tensor_names(), skeleton.layout)
        return Fit(Estimate(skeleton, on_cpu, stored), FreeMemory.on(device))


def best_dtype(fit: Fit, device: str, job: Job, bits: int | None) -> torch.dtype:
    """On a CPU float32, if it fits: where bfloat16 is emulated, the first token takes several times longer."""
    if device != "cpu":
        return torch.float16 if emulates_bfloat16() else torch.bfloat16
    size = fit.estimate.weights(Precision(torch.float32, bits), job)
    return torch.float32 if size <= fit.memory.parts[0] * SHARE_FOR_WEIGHTS else torch.bfloat16


def check_fp8(device: str, precision: Precision, job: Job, estimate: Estimate) -> None:
    if job in (Job.LORA, Job.FULL):
        raise InputError('`bits` "fp8" is for answering and drawing. Train with 8 or 4.')
    gpu = torch.device("cuda" if device == "auto" else device)
    if not (torch.cuda.is_available() and has_fp8(gpu) and precision.dtype == torch.bfloat16):
        raise InputError('`bits` "fp8" needs a GPU from Ada or Hopper on, and bfloat16.')
    require_extra("triton", "FP8", "triton")
    if estimate.stored_bits and not (estimate.stored and estimate.stored.has_fp8_rows):
        raise InputError('`bits` "fp8" needs the original weights, or FP8 ones with one scale for a row or a tensor.')


def refuse_for_loaded(**options: Any) -> None:
    for name, value in options.items():
        if value is not None:
            raise InputError(f"`{name}` cannot apply to a model that is loaded already. Give it to mm_models.load.")


def for_qlora(bits: int, compute_dtype: torch.dtype) -> BitsAndBytesConfig:
    require_extra("quantize", "QLoRA", "bitsandbytes")
    if bits == 8:
        return BitsAndBytesConfig(load_in_8bit=True)
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=compute_dtype)


def can_draw(model: MultimodalForCausalLM) -> bool:
    """A family that draws may have been published or loaded without the weights for it."""
    if "image" not in model.output_modalities:
        return False
    try:
        model.require_autoencoder(decoding=True)
    except InputError:
        return False
    return True
