"""DeepSpeed's settings for the stock `Trainer`."""

from typing import Any, cast

from torch import nn

from ..core.config import MultimodalConfig
from ..errors import InputError
from ..integrations.deepspeed import hide_weight
from .plan import check_size, check_splittable, check_unquantised, prepare_deepspeed, shipped_config


def deepspeed_config(model: nn.Module | MultimodalConfig, tensor_parallel: int = 1, zero: int = 0) -> dict[str, Any]:
    """Settings for training under DeepSpeed with `Trainer`.

    Args:
        model: As it will be trained, with its adapters. It is also prepared, in place. A config in its place shows
            mistakes before any weights load, and lets ZeRO-3 partition the weights as they are read.
        tensor_parallel: How many processes share one model.
        zero: ZeRO's stage: 2 or 3, or 0 for none.

    Returns:
        The value for `TrainingArguments(deepspeed=...)`.

    Example:
        ```python
        args = TrainingArguments("out", deepspeed=mm_models.deepspeed_config(model, zero=2))
        ```
    """
    if zero not in (0, 2, 3):
        raise InputError(f"The ZeRO stage must be 0, 2 or 3, not {zero!r}.")
    if zero == 3 and tensor_parallel != 1:
        raise InputError("Tensor parallelism does not work with ZeRO-3. Use it with ZeRO-2, or use ZeRO-3 alone.")
    config = cast(MultimodalConfig, model.config) if isinstance(model, nn.Module) else model
    check_size(config, tensor_parallel)
    if zero == 3 or tensor_parallel > 1:
        check_unquantised(config)
    prepare_deepspeed()

    settings = shipped_config("tensor_parallel" if tensor_parallel > 1 else "zero3" if zero == 3 else "zero2")
    settings["zero_optimization"]["stage"] = zero
    if tensor_parallel > 1:
        settings["tensor_parallel"]["autotp_size"] = tensor_parallel
    if isinstance(model, nn.Module):
        if tensor_parallel > 1:
            check_splittable(model)
            expose_adapters(model)
        if zero != 3:
            shield_autoencoder(model)
    return settings


def shield_autoencoder(model: nn.Module) -> None:
    """Except under ZeRO-3, mixed precision rounds every parameter, and so changes codes. It leaves buffers alone."""
    for name, weight in list(model.named_parameters()):
        if "autoencoder" in name.split(".") and not weight.requires_grad:
            owner, _, attribute = name.rpartition(".")
            delattr(module := model.get_submodule(owner), attribute)
            module.register_buffer(attribute, weight.data)


def expose_adapters(model: nn.Module) -> None:
    for module in model.modules():
        if hasattr(module, "language_model") and hasattr(model, "peft_config"):
            module.shards_adapters = True  # type: ignore[assignment]
        if hasattr(module, "lora_A") and hasattr(module, "weight"):
            hide_weight(module)
