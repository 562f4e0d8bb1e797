"""DeepSpeed. It is imported only where a model is sharded."""

import os
import sys
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, nn

from .patching import Patches


@contextmanager
def import_only_when_used() -> Iterator[None]:
    """To unwrap any model, accelerate imports DeepSpeed if it is installed, which takes seconds and prints a warning.

    It only wants the engine's class, and no model can be such an engine before someone has imported DeepSpeed.
    """

    def adapt(module: ModuleType) -> None:
        patches.set_attribute(module, "is_deepspeed_available", lambda: sys.modules.get("deepspeed") is not None)

    with Patches() as patches:
        patches.after_import("accelerate.utils.other", adapt)
        yield


def prepare_import() -> None:
    """On a CPU DeepSpeed would warn, and compile a shared-memory transport, which takes a minute and easily crashes."""
    if not torch.accelerator.is_available():
        os.environ.setdefault("DS_ACCELERATOR", "cpu")
    import_module("deepspeed").ops.__compatible_ops__["deepspeed_shm_comm"] = False


def create_shard_groups(size: int) -> None:
    """Only `deepspeed.initialize` does this in public, and it needs the whole model on the device."""
    import_module("deepspeed.utils.groups")._init_tp_mesh_device(size)


def shard_group() -> Any:
    """The ranks that share this rank's model."""
    return import_module("deepspeed.utils.groups").get_tensor_model_parallel_group()


def shard_count(module: nn.Module) -> int:
    """How many ranks share this module's projections."""
    return max(getattr(part, "tp_world_size", 1) for part in module.modules())


def under_zero3(module: nn.Module) -> bool:
    return hasattr(module, "ds_id")


def whole_shape(weight: Tensor) -> tuple[int, ...]:
    """The shape that a weight had before ZeRO-3 partitioned it."""
    return tuple(getattr(weight, "ds_shape", weight.shape))


def gather_as_one(layer: nn.Module) -> None:
    """Have ZeRO-3 gather and reduce a layer as a whole. The public way imports DeepSpeed in runs that do not use it."""
    layer._z3_leaf = True  # type: ignore[assignment]


def gather_until_the_step(modules: Iterable[nn.Module], running: nn.Module) -> None:
    """Take modules out of ZeRO-3's gathering call by call. The optimizer's step partitions their weights again."""
    for module in modules:
        for weight in module.parameters(recurse=False):
            weight.all_gather()  # type: ignore[attr-defined]
        if module is not running:
            for hooks in (module._forward_pre_hooks, module._forward_hooks):
                for key, hook in list(hooks.items()):
                    if getattr(hook, "__module__", "").startswith("deepspeed."):
                        del hooks[key]


def hide_weight(adapted: nn.Module) -> None:
    """AutoTP takes whatever has a `weight` for one linear layer. Without one, it splits a LoRA layer's three."""
    adapted.__class__ = without_weight(type(adapted))  # type: ignore[arg-type]


@cache
def without_weight(wrapper: type) -> type:
    return type(wrapper.__name__, (wrapper,), {"weight": property()})
