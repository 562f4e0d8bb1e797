"""What a run needs of `Trainer`, and of TRL's subclasses of it, that their arguments do not offer."""

import shutil
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import TrainingArguments

REFERENCE_ADAPTER = "ref"  # TRL's frozen copy of the adapter that it trains


def under_current_names(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """transformers 5.23 renamed gradient checkpointing, and warns of the old name. If both are given, the new wins."""
    renamed = dict(arguments)
    if hasattr(TrainingArguments, "activation_checkpointing") and "gradient_checkpointing" in renamed:
        renamed.setdefault("activation_checkpointing", renamed.pop("gradient_checkpointing"))
    return renamed


def use_one_device(args: TrainingArguments, device: torch.device) -> None:
    """Without a launcher, `Trainer` takes the first GPU, and with several it falls into `nn.DataParallel`.

    The public remedy, CUDA_VISIBLE_DEVICES, has no effect once CUDA has been initialised.
    """
    args._n_gpu = min(args.n_gpu, 1)
    if device != args.device:
        torch.accelerator.set_device_index(device)
        args._setup_devices = args.distributed_state.device = device  # the first is a cached property


def drop_reference_adapter(model: nn.Module) -> None:
    """TRL then takes the model with its adapters switched off as the reference."""
    if REFERENCE_ADAPTER in getattr(model, "peft_config", {}):
        model.delete_adapter(REFERENCE_ADAPTER)  # type: ignore[operator]


def remove_saved_reference(folder: Path) -> None:
    """peft saves that copy in a subfolder. On resuming, transformers 5.17 then loads it in place of the trained one."""
    if (folder / REFERENCE_ADAPTER / "adapter_config.json").exists():
        shutil.rmtree(folder / REFERENCE_ADAPTER)


def through_wrappers(wrapped: nn.Module, model: nn.Module, work: Callable[[], torch.Tensor]) -> torch.Tensor:
    """`work` in place of the model's forward pass. DDP averages only the gradients of a pass that it has seen."""
    own = vars(model).get("forward")  # accelerate's, with mixed precision
    model.forward = lambda given: given()
    try:
        return wrapped(work)
    finally:
        del model.forward
        if own is not None:
            model.forward = own
