"""transformers' quantisers. It finds one by a name in a global table, and calls it through private methods."""

from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
from torch import nn
from transformers.integrations.accelerate import get_device
from transformers.quantizers import HfQuantizer
from transformers.quantizers.auto import AUTO_QUANTIZER_MAPPING
from transformers.utils.quantization_config import QuantizationConfigMixin

METHOD = "mm_models"


@dataclass
class QuantizerSettings(QuantizationConfigMixin):
    quant_method: str = field(default=METHOD, init=False)


class QuantizerHooks(HfQuantizer):
    """Its subclass makes the layers and their tensors itself, in `weights_to_load`, and has `describe` and `widen`."""

    is_trainable: ClassVar[bool] = True  # adapters are
    is_compileable: ClassVar[bool] = True

    @classmethod
    def register(cls) -> None:
        """Before each load, because an export has its own copy of this class."""
        AUTO_QUANTIZER_MAPPING[METHOD] = cls

    def is_serializable(self, *_: Any, **__: Any) -> bool:
        return True

    def attach_to(self, model: Any) -> None:
        """What loading does, for a model that is quantised later."""
        model.is_quantized, model.quantization_method, model.hf_quantizer = True, METHOD, self
        self.postprocess_model(model)

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.describe(model)

    def _dequantize(self, model: Any, dtype: torch.dtype | None = None) -> Any:
        self.widen(model)
        return model


def device_of(tensor_name: str, load_config: Any) -> torch.device:
    """Where the device map puts it. What goes to the disk passes the CPU."""
    return torch.device(get_device(load_config.device_map or {"": "cpu"}, tensor_name, valid_torch_device=True))


def mark_initialized(module: nn.Module) -> None:
    """Or transformers would draw random numbers for its weight."""
    module._is_hf_initialized = True  # type: ignore[assignment]
