"""accelerate's FSDP2, which would make a unit of each tower, block, embedding and head.

A unit gathers its weights whenever it is called, and waits for every rank to do the same. But one rank's batch has no
picture, and another's passes the head in three chunks. So the units are those of `core/ranks.py`: each decoder layer,
and all the rest. accelerate has no setting for that.
"""

from collections.abc import Callable
from dataclasses import replace
from functools import wraps
from types import ModuleType
from typing import Any

import torch
from torch import nn

from .patching import Patches


def adapt_fsdp(patches: Patches, model_class: type, accelerate: ModuleType) -> None:
    stock = accelerate.fsdp2_prepare_model

    @wraps(stock)
    def prepare(accelerator: Any, model: nn.Module) -> nn.Module:
        from torch.distributed import fsdp

        with Patches() as meanwhile:
            if bases := [module for module in model.modules() if isinstance(module, model_class)]:
                shard = sharding_in_step(fsdp.fully_shard, model, bases, accelerator.device)
                meanwhile.set_attribute(fsdp, "fully_shard", shard)
            return stock(accelerator, model)

    patches.set_attribute(accelerate, "fsdp2_prepare_model", prepare)


def sharding_in_step(fully_shard: Any, root: nn.Module, bases: list[Any], device: torch.device) -> Callable[..., None]:
    units = [root, *(layer for base in bases for layer in base.language_model.layers)]
    # Left whole, and so in float32, which their codes depend on. They never train.
    autoencoders = nn.ModuleList(base.autoencoder for base in bases if hasattr(base, "autoencoder"))

    def shard(module: Any, *, mp_policy: Any, ignored_params: set[nn.Parameter] | None = None, **options: Any) -> None:
        if module not in units:
            return
        if not any(weight.is_meta for weight in autoencoders.parameters()):  # those are placed as they are filled
            autoencoders.to(device)
        ignored = {*(ignored_params or ()), *autoencoders.parameters()}
        # The model casts what it reads. FSDP would also round the pixels and the rotary tables.
        fully_shard(module, mp_policy=replace(mp_policy, cast_forward_inputs=False), ignored_params=ignored, **options)

    return shard
