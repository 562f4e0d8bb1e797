"""One model on several GPUs, for answering and drawing."""

import os
from functools import partial, update_wrapper
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.ranks import rank_count
from ..errors import InputError
from ..integrations.deepspeed import create_shard_groups, shard_group
from .launch import prepare_deepspeed, start_ranks
from .mapped import load_mapped, read_config
from .plan import check_size, check_splittable, check_unquantised, projections

RANDOM_METHODS = ("generate", "generate_images", "generate_interleaved")


def tensor_parallel(
    model_or_name: MultimodalForCausalLM | str | os.PathLike[str], size: int | None = None, **keywords: Any
) -> MultimodalForCausalLM:
    """Split the decoder between `size` ranks (by default all), and put each rank's part on its GPU.

    Every rank must then make the same calls, and gets the same results. A model is changed in place. A checkpoint's
    name takes the `keywords` of `from_pretrained`, and is never loaded whole.
    """
    size = rank_count() if size is None else size
    if isinstance(model_or_name, str | os.PathLike):
        model, dtype = load_checked(Source.of(model_or_name, keywords), size, keywords)
    elif keywords:
        raise InputError(f"{min(keywords)} is for loading by name, but this model is loaded already.")
    else:
        model, dtype = model_or_name, None
    check_size(model.config, size)
    check_unquantised(model.config)
    check_splittable(model)
    if len(set(getattr(model, "hf_device_map", {}).values())) > 1:
        raise InputError("This model is spread over devices by device_map. Pass the checkpoint's name instead.")

    device = start_ranks()
    if size > 1:
        split(model, size, dtype)
        share_randomness(model, device)
    place(model, device, dtype)
    return model.eval()


def load_checked(source: Source, size: int, keywords: dict[str, Any]) -> tuple[MultimodalForCausalLM, torch.dtype]:
    """Whatever can be refused is refused before any weights are read."""
    if "device_map" in keywords:
        raise InputError("tensor_parallel chooses each rank's device. Leave device_map out.")
    config = keywords.get("config") or read_config(source)
    check_size(config, size)
    check_unquantised(config, keywords.get("quantization_config"))
    prepare_deepspeed()
    return load_mapped(source, config, keywords)


def split(model: nn.Module, size: int, dtype: torch.dtype | None) -> None:
    """Replace the projections with AutoTP's layers, which copy only their shard to the device."""
    from deepspeed.module_inject.layers import LinearAllreduce, LinearLayer
    from deepspeed.module_inject.tp_shard import AutoTPMeta

    create_shard_groups(size)
    for name, direction in projections(model).items():
        kind = LinearLayer if direction == "column" else LinearAllreduce
        shard = kind(model.get_submodule(name), shard_group(), name=name, tp_meta=AutoTPMeta(training=False))
        model.set_submodule(name, shard.to(dtype))


def place(model: MultimodalForCausalLM, device: torch.device, dtype: torch.dtype | None) -> None:
    """Move what every rank holds whole. Autoencoders stay in float32."""
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        casts = tensor.is_floating_point() and "autoencoder" not in name.split(".")
        tensor.data = tensor.data.to(device, dtype if casts else None)
    for config in (model.config, *(getattr(model.config, name) for name in model.config.sub_configs)):
        config.dtype = dtype or config.dtype


def share_randomness(model: MultimodalForCausalLM, device: torch.device) -> None:
    """Ranks that sampled different tokens would add up the parts of different sums, without an error."""
    for name in RANDOM_METHODS:
        if method := getattr(model, name, None):
            setattr(model, name, update_wrapper(partial(with_shared_randomness, method, device), method))


def with_shared_randomness(method: Any, device: torch.device, /, *arguments: Any, **keywords: Any) -> Any:
    """Call `method` with every generator in the state that it has on the group's first rank."""
    given = keywords.get("generator") or []
    generators = [torch.default_generator, *([given] if isinstance(given, torch.Generator) else given)]
    if device.type != "cpu":
        generators.append(torch.get_device_module(device).default_generators[device.index])
    for generator in generators:
        state = generator.get_state().to(device)
        dist.broadcast(state, group=shard_group(), group_src=0)
        generator.set_state(state.cpu())
    return method(*arguments, **keywords)
