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
from ..hub.estimate import Job
from ..hub.loading import Checkpoint, best_dtype
from ..hub.machine import best_device
from ..integrations.deepspeed import create_shard_groups, shard_count, shard_group
from .mapped import load_mapped, read_config
from .plan import check_size, check_splittable, check_unquantised, prepare_deepspeed, projections

RANDOM_METHODS = ("generate", "generate_images", "generate_interleaved")


def tensor_parallel(
    model_or_name: MultimodalForCausalLM | str | os.PathLike[str], size: int | None = None, **keywords: Any
) -> MultimodalForCausalLM:
    """Split the decoder between ranks. Every rank must then make the same calls, and gets the same results.

    Args:
        model_or_name: A model, which is changed in place, or the name of a checkpoint, which is never loaded whole.
        size: How many ranks share the model. By default all that `torchrun` or `deepspeed` has started.
        **keywords: With a name, those of `from_pretrained`.

    Returns:
        The model, with this rank's part on its GPU. It answers and draws, but cannot be saved.

    Example:
        ```python
        model = mm_models.tensor_parallel("allenai/Molmo-72B-0924", dtype="bfloat16")
        ```
    """
    size = rank_count() if size is None else size
    if isinstance(model_or_name, str | os.PathLike):
        model, dtype = load_checked(Source.of(model_or_name, keywords), size, keywords)
    elif keywords:
        raise InputError(f"`{min(keywords)}` is for loading by name, but this model is loaded already.")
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


def sharded_model(
    checkpoint: Checkpoint, size: int, device: str | None, dtype: str | None, bits: int | str | None, draws: bool
) -> MultimodalForCausalLM:
    """`Checkpoint.inference_model`, split between `size` ranks if that is more than one."""
    if size == 1 or checkpoint.loaded:
        model = checkpoint.inference_model(device, dtype, bits, draws)
        if size not in (1, shard_count(model)):
            raise InputError(f"Split a loaded model yourself, with mm_models.tensor_parallel(model, {size}).")
        return model
    if device or bits:
        raise InputError("`tensor_parallel` cannot be combined with `device` or `bits`.")
    config = checkpoint.needed_config(draws)
    precision = dtype or best_dtype(checkpoint.fit(config, best_device()), best_device(), Job.ANSWER, None)
    return tensor_parallel(checkpoint.name, size, revision=checkpoint.commit, config=config, dtype=precision)


def model_to_shard(checkpoint: Checkpoint, dtype: str | None, draws: bool) -> MultimodalForCausalLM:
    """A model that stays on the host until `Trainer` shards it. Without a `dtype`, its files are only mapped."""
    source, config = checkpoint.source, checkpoint.needed_config(draws)
    if dtype:
        return checkpoint.family.model.from_pretrained(source.name, **source.options, config=config, dtype=dtype)
    return load_mapped(source, config, dict(source.options))[0]


def load_checked(source: Source, size: int, keywords: dict[str, Any]) -> tuple[MultimodalForCausalLM, torch.dtype]:
    """Whatever can be refused is refused before any weights are read."""
    if "device_map" in keywords:
        raise InputError("tensor_parallel chooses each rank's device. Leave `device_map` out.")
    config = keywords.get("config") or read_config(source)
    check_size(config, size)
    check_unquantised(config, keywords.get("quantization_config"))
    prepare_deepspeed()
    return load_mapped(source, config, keywords)


def start_ranks() -> torch.device:
    """Join the launcher's other processes, unless that has been done. Returns this rank's device."""
    prepare_deepspeed()
    import deepspeed

    accelerator = deepspeed.get_accelerator()
    if accelerator.device_name() != "cpu":
        accelerator.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    if rank_count() > 1:
        deepspeed.init_distributed(auto_mpi_discovery=False, verbose=False)
    return torch.device(accelerator.current_device_name())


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
