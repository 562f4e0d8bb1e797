"""DeepSpeed's settings for the stock `Trainer`."""

from functools import cache
from typing import Any

from torch import nn

from .launch import prepare_deepspeed
from .plan import check_size, check_splittable, check_unquantised, shipped_config


def deepspeed_config(model: Any, tensor_parallel: int = 1, zero: int = 0) -> dict[str, Any]:
    """The value for `TrainingArguments(deepspeed=...)`: the size of tensor parallelism, and ZeRO's stage.

    `model` may be only its config, so that mistakes show before any weights load. For LoRA with tensor parallelism
    it must be the model with its adapters, which this prepares for being split.
    """
    if zero not in (0, 2, 3):
        raise ValueError(f"The ZeRO stage must be 0, 2 or 3, not {zero!r}.")
    if zero == 3 and tensor_parallel != 1:
        raise ValueError("Tensor parallelism does not work with ZeRO-3. Use it with ZeRO-2, or use ZeRO-3 alone.")
    config = model.config if isinstance(model, nn.Module) else model
    check_size(config, tensor_parallel)
    if zero == 3 or tensor_parallel > 1:
        check_unquantised(config)
    prepare_deepspeed()

    settings = shipped_config("tensor_parallel" if tensor_parallel > 1 else "zero3" if zero == 3 else "zero2")
    settings["zero_optimization"]["stage"] = zero
    if tensor_parallel > 1:
        settings["tensor_parallel"]["autotp_size"] = tensor_parallel
        if isinstance(model, nn.Module):
            check_splittable(model)
            expose_adapters(model)
    return settings


def expose_adapters(model: nn.Module) -> None:
    """AutoTP takes whatever has a `weight` for one linear layer. Without one, it splits a LoRA layer's three."""
    for module in model.modules():
        if hasattr(module, "language_model") and hasattr(model, "peft_config"):
            module.shards_adapters = True  # type: ignore[assignment]
        if hasattr(module, "lora_A") and hasattr(module, "weight"):
            module.__class__ = without_weight(type(module))


@cache
def without_weight(wrapper: type) -> type:
    return type(wrapper.__name__, (wrapper,), {"weight": property()})
