"""The model of a fine-tuning run: loaded, with an adapter or with its chosen parts unfrozen."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import torch

from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..hub.estimate import Job
from ..hub.loading import Checkpoint
from ..parallel.sharding import model_to_shard
from .aliases import Model
from .lora import RANK, chosen_parts, default_parts, lora_config, present_parts, train_only
from .recipe import Recipe


def base_name(model: str) -> str:
    """The checkpoint under an adapter, or the model itself, by a name that works from any directory."""
    name = Source.of(model).base().name
    return str(Path(name).resolve()) if Path(name).is_dir() else name


def is_adapter(model: str) -> bool:
    return Source.of(model).base().name != model


def weight_settings(recipe: Recipe, skeleton: MultimodalForCausalLM, draws: bool) -> dict[str, Any]:
    """Which weights train. `draws` says whether the data has picture answers."""
    if is_adapter(recipe.model) and not recipe.full:
        if recipe.parts or recipe.rank:
            raise InputError(f"{recipe.model} is an adapter, which trains on as it is. Leave out --parts and --rank.")
        parts, rank = None, Source.of(recipe.model).json("adapter_config.json").get("r")
    else:
        usual = [part for part in default_parts(skeleton) if draws or part != "drawing"]
        chosen = chosen_parts(skeleton, recipe.parts or (present_parts(skeleton) if recipe.full else usual))
        parts, rank = sorted(chosen), None if recipe.full else recipe.rank or RANK
    return {"method": "full" if recipe.full else "lora", "parts": parts, "rank": rank, "bits": recipe.bits}


def trainable_model(
    recipe: Recipe, checkpoint: Checkpoint, parts: list[str] | None, draws: bool, device: torch.device
) -> Model:
    from peft import PeftModel, get_peft_model

    whole = draws or recipe.full or parts is None or "drawing" in parts
    # An update of 1e-5 is lost in the rounding of a half-precision weight. peft keeps adapters in float32 itself.
    dtype = recipe.dtype or ("float32" if recipe.full else None)
    base = replace(checkpoint.base(), name=base_name(recipe.model))
    if recipe.tensor_parallel > 1 or recipe.zero == 3:
        # On a GPU, DeepSpeed casts the shards and keeps float32 copies of those that train.
        model = model_to_shard(base, recipe.dtype or ("float32" if device.type == "cpu" else None), draws=whole)
    else:
        job = Job.FULL if recipe.full else Job.LORA
        model = base.model("cpu" if device.type == "cpu" else str(device), dtype, recipe.bits, draws=whole, job=job)
    if parts is None or "language" not in parts:
        model.enable_input_require_grads()  # a batch may then pass no trainable weight, yet `backward` must run
    if is_adapter(recipe.model):
        adapted = PeftModel.from_pretrained(model, recipe.model, is_trainable=True)
        if parts is None:
            return adapted
        model = adapted.merge_and_unload()
    assert parts is not None
    if not recipe.full:
        return get_peft_model(model, lora_config(model, parts, r=recipe.rank or RANK))
    train_only(model, parts)
    return model
