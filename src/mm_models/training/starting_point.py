"""The model that a run starts from: which revision it is, and its trainable form."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Self

import torch
from peft import PeftModel, get_peft_model
from torch import nn

from ..checkpoints.weight_files import read_tensors
from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..hub.estimate import RANK, Job
from ..hub.loading import Checkpoint
from ..parallel.sharding import model_to_shard
from .features import sampled_digest
from .lora import chosen_parts, lora_config, train_only
from .recipe import Recipe


@dataclass(frozen=True)
class StartingPoint:
    recipe: Recipe
    checkpoint: Checkpoint  # as the user named it
    base: Checkpoint  # the same, or the one under an adapter

    @classmethod
    def find(cls, recipe: Recipe, pinned: Mapping[str, str]) -> Self:
        """`pinned` has the revisions that a resumed run began with, by name. The Hub's newest may be others."""

        def as_then(found: Checkpoint) -> Checkpoint:
            moved = found.commit and pinned.get(found.name, found.commit) != found.commit
            return Checkpoint.find(found.name, pinned[found.name]) if moved else found

        checkpoint = Checkpoint.find(recipe.model, recipe.revision)
        checkpoint = checkpoint if recipe.revision else as_then(checkpoint)
        if checkpoint.loaded:
            checkpoint.model(None, recipe.dtype, recipe.bits)  # refuses these
            check_loaded(checkpoint, recipe)
        base = as_then(checkpoint.base()) if checkpoint.is_adapter else checkpoint
        return cls(recipe, checkpoint, replace(base, name=stable_name(base.name)))

    def summary(self) -> dict[str, Any]:
        adapter = stable_name(self.checkpoint.name) if self.checkpoint.is_adapter else None
        revisions = {self.base.name: revision_of(self.base)}
        if adapter:
            revisions[adapter] = revision_of(self.checkpoint)
        return {"base_model": self.base.name, "adapter": adapter, "revisions": revisions}

    def weight_settings(self, skeleton: MultimodalForCausalLM, usual_parts: list[str]) -> dict[str, Any]:
        """Which weights train."""
        recipe = self.recipe
        settings = {"method": "full" if recipe.full else "lora", "bits": recipe.bits}
        if self.checkpoint.is_adapter and not recipe.full:
            if recipe.parts or recipe.rank:
                raise InputError(f"{recipe.model} is an adapter, whose shape is fixed. Leave out `parts` and `rank`.")
            return settings | {"parts": None, "rank": self.checkpoint.source.json("adapter_config.json").get("r")}
        parts = chosen_parts(skeleton, recipe.parts or usual_parts)
        return settings | {"parts": sorted(parts), "rank": None if recipe.full else recipe.rank or RANK}

    def trainable_model(self, parts: list[str] | None, draws: bool, device: torch.device) -> nn.Module:
        """Without `parts`, the adapter trains on."""
        model = self.base_model(draws or self.recipe.full or parts is None or "drawing" in parts, device)
        if parts is None or "language" not in parts:
            model.enable_input_require_grads()  # a batch may then pass no trainable weight, yet `backward` must run
        if self.checkpoint.is_adapter:
            adapted = PeftModel.from_pretrained(
                model, self.checkpoint.name, is_trainable=True, revision=self.checkpoint.commit
            )
            if parts is None:
                return adapted
            model = adapted.merge_and_unload()
        assert parts is not None
        if self.recipe.full:
            train_only(model, parts)
            return model
        model.name_or_path = self.base.name  # which the adapter records
        return get_peft_model(model, lora_config(model, parts, r=self.recipe.rank or RANK), revision=self.base.commit)

    def base_model(self, draws: bool, device: torch.device) -> MultimodalForCausalLM:
        # An update of 1e-5 is lost in the rounding of a half-precision weight. peft keeps adapters in float32 itself.
        recipe = self.recipe
        if self.base.loaded:
            model = private_copy(self.base.model(), shares_weights=not recipe.full)
            return model.float() if recipe.full else model
        if recipe.shards_weights:
            # On a GPU, DeepSpeed casts the shards and keeps float32 copies of those that train.
            return model_to_shard(self.base, recipe.dtype or ("float32" if device.type == "cpu" else None), draws)
        dtype = recipe.dtype or ("float32" if recipe.full else None)
        place = "cpu" if device.type == "cpu" else str(device)
        return self.base.model(place, dtype, recipe.bits, draws=draws, job=Job.FULL if recipe.full else Job.LORA)


def check_loaded(checkpoint: Checkpoint, recipe: Recipe) -> None:
    if getattr(checkpoint.model(), "peft_config", None):
        raise InputError("This loaded model has an adapter. To train that further, pass its folder as `model`.")
    if recipe.shards_weights:
        raise InputError("`tensor_parallel` and `zero=3` split weights as they load, so pass a name as `model`.")
    if recipe.full and getattr(checkpoint.model(), "is_quantized", False):
        raise InputError("Quantised weights cannot be trained. Leave out `full`, or load the model without `bits`.")
    if not checkpoint.name and not recipe.full:
        raise InputError("An adapter needs a saved base model. Save this one and pass its folder, or pass `full`.")


def private_copy(model: MultimodalForCausalLM, shares_weights: bool) -> MultimodalForCausalLM:
    """The caller's model stays as it is, so the same call can be made again. Under LoRA the copy takes no memory."""
    weights = model.parameters() if shares_weights else ()
    shared = {id(w): nn.Parameter(w.data, w.requires_grad) if type(w) is nn.Parameter else w for w in weights}
    return copy.deepcopy(model, shared).train().eval()  # `train` unpacks what `optimize` has packed


def revision_of(checkpoint: Checkpoint) -> str:
    """The Hub's commit. Other weights may be replaced under their name, so they are known by some of their values."""
    if checkpoint.commit:
        return checkpoint.commit
    if checkpoint.loaded:
        return sampled_digest(weight for weight in checkpoint.model().parameters() if not weight.is_meta)
    files = [*Path(checkpoint.name).glob("*.safetensors"), *Path(checkpoint.name).glob("*model*.bin")]
    return sampled_digest(tensor for file in sorted(files) for _, tensor in sorted(read_tensors(file).items()))


def stable_name(name: str) -> str:
    """One that works from any directory."""
    return str(Path(name).resolve()) if name and Path(name).is_dir() else name
