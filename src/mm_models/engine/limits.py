"""How much an engine takes on: what the user chose, and otherwise what suits the device."""

from dataclasses import asdict, dataclass
from typing import NamedTuple

import psutil
import torch

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..kernels.cpu.packed_linear import PackedLinear
from ..kernels.quantized import FP8, has_fp8
from ..layers.step import Step
from .page_pool import pages_for

MIN_REUSE_MEMORY = 64 * 2**20
GPU_SHARE = 0.9  # of the free memory; the rest is for graphs and for fragmentation
SAMPLER_TENSORS = 12  # of the logits' size in float32, at its peak with penalties and top_p
TRIAL_LENGTH = 64
LONG_SEQUENCE = 8192  # tokens. The default pool need not hold a full batch of longer ones


class DeviceDefaults(NamedTuple):
    max_batch_size: int
    max_num_batched_tokens: int
    max_encoder_pixels: int


GPU_DEFAULTS, OTHER_DEFAULTS = DeviceDefaults(256, 8192, 2**22), DeviceDefaults(8, 256, 2**18)


@dataclass(frozen=True)
class Limits:
    """As `Engine` takes them. None leaves the choice to it."""

    max_batch_size: int | None = None
    max_num_batched_tokens: int | None = None
    kv_memory: int | None = None
    reuse_memory: int | None = None
    kv_cache_dtype: str | None = None

    def __post_init__(self) -> None:
        numbers = asdict(self)
        if numbers.pop("kv_cache_dtype") not in (None, "auto", "fp8"):
            raise InputError(f'`kv_cache_dtype` is "auto" or "fp8", not {self.kv_cache_dtype!r}.')
        for name, value in numbers.items():
            least = 0 if name == "reuse_memory" else 1
            if value is not None and not (isinstance(value, int | float) and value >= least and value % 1 == 0):
                raise InputError(f"`{name}` must be a whole number of at least {least}, not {value!r}.")

    def on(self, device: torch.device) -> DeviceDefaults:
        usual = GPU_DEFAULTS if device.type == "cuda" else OTHER_DEFAULTS
        batch_size = int(self.max_batch_size or usual.max_batch_size)
        tokens = int(self.max_num_batched_tokens or max(usual.max_num_batched_tokens, 4 * batch_size))
        return DeviceDefaults(batch_size, tokens, usual.max_encoder_pixels)

    def kv_dtype(self, device: torch.device) -> torch.dtype | None:
        if self.kv_cache_dtype != "fp8":
            return None
        if device.type != "cpu" and not has_fp8(device):
            raise InputError('`kv_cache_dtype` "fp8" needs a GPU from Ada or Hopper on.')
        return FP8

    def cache_bytes(self, model: MultimodalForCausalLM) -> int:
        """Of the encoder cache, and of the pages that the prefix cache may keep."""
        if self.reuse_memory is not None:
            return int(self.reuse_memory)
        packed = (module.packed.words.nbytes for module in model.modules() if isinstance(module, PackedLinear))
        return max((sum(packed) + sum(weight.nbytes for weight in model.parameters())) // 8, MIN_REUSE_MEMORY)

    def pages(self, model: MultimodalForCausalLM, device: torch.device, page_bytes: int, rows: int) -> tuple[int, int]:
        """The pool's size, and how much of it the prefix cache may keep."""
        cached = self.cache_bytes(model) // page_bytes
        if self.kv_memory is not None:
            pages = int(self.kv_memory) // page_bytes
        else:
            is_gpu = device.type == "cuda"
            free = self.free_after_a_trial(model, device) if is_gpu else psutil.virtual_memory().available // 2
            context = model.config.context_length
            useful = 2 * pages_for(max(context, rows * min(context, LONG_SEQUENCE)))  # twice, for image keys
            pages = min(free // page_bytes, useful + cached)
        return pages, pages if device.type == "cuda" and self.reuse_memory is None else cached

    def free_after_a_trial(self, model: MultimodalForCausalLM, device: torch.device) -> int:
        """torch keeps the memory that the largest step took, so it does not count as free."""
        torch.cuda.empty_cache()
        limits, base = self.on(device), model.model
        ids = torch.zeros(-(-limits.max_num_batched_tokens // TRIAL_LENGTH), TRIAL_LENGTH, dtype=torch.long)
        ids = ids.to(model.device)
        base.language_model(base.get_input_embeddings()(ids), Step(base.backend, positions=ids))
        free = int(torch.cuda.mem_get_info(device)[0] * GPU_SHARE)
        sampler = SAMPLER_TENSORS * 4 * limits.max_batch_size * model.config.get_text_config().vocab_size
        reserved = sampler + base.working_memory(model.dtype.itemsize) + self.cache_bytes(model)
        return max(free - reserved, free // 4)
