"""Several LoRA adapters and the base model in one batch.

In the decoder's layers, all adapters' matrices lie side by side, and a mask leaves each row only its own ranks.
Elsewhere (towers, embeddings, heads) the requests of one adapter are computed together, by peft's own modules.
"""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..checkpoints.adapters import Adapter
from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError
from ..integrations.deepspeed import shard_count
from ..integrations.peft import peft
from ..layers.lora import is_plain_lora
from ..layers.mlp import routed_modules

DECODER, EMBEDDING = "model.language_model.", "model.language_model.embed_tokens"
INITIALISATIONS = (True, False, "gaussian", "eva", "orthogonal")  # the others change the base weights


class Selection:
    """Which ranks apply: (ranks,) for all rows, (rows, 1, ranks), or None for none."""

    mask: Tensor | None = None

    @contextmanager
    def of(self, mask: Tensor | None) -> Iterator[None]:
        before, self.mask = self.mask, mask
        try:
            yield
        finally:
            self.mask = before


class MultiLoraLinear(nn.Module):
    def __init__(self, base_layer: nn.Module, down: Tensor, up: Tensor, selection: Selection) -> None:
        super().__init__()
        self.base_layer, self.selection = base_layer, selection
        self.down, self.up = down, up  # (ranks, inputs), and (outputs, ranks) with the scale

    def forward(self, hidden: Tensor) -> Tensor:
        output = self.base_layer(hidden)
        if self.selection.mask is None:
            return output
        inner = F.linear(hidden.to(self.down.dtype), self.down) * self.selection.mask
        return (output + F.linear(inner, self.up)).to(output.dtype)


class Adapters:
    """Installs itself in the model until `remove` is called. Without folders it changes nothing."""

    def __init__(self, model: MultimodalForCausalLM, folders: Mapping[str, str | os.PathLike[str]]) -> None:
        self.model, self.selection = model, Selection()
        is_spread = len({weight.device for weight in model.parameters()}) > 1 or shard_count(model) > 1
        if folders and (is_spread or hasattr(model, "peft_config")):
            raise InputError("`adapters` needs a base model that has no adapter yet, and is whole on one device.")
        loaded = {name: adapted_modules(model, name, folder) for name, folder in folders.items()}
        self.index = {None: 0} | {name: index for index, name in enumerate(loaded, 1)}
        self.outside: dict[str | None, dict[str, nn.Module]] = {None: {}}
        for name, modules in loaded.items():
            self.outside[name] = {path: module for path, module in modules.items() if not is_in_layers(path)}
        inside = sorted({path for modules in loaded.values() for path in modules if is_in_layers(path)})
        ranks = [max((own[path].r["default"] for path in inside if path in own), default=0) for own in loaded.values()]
        self.masks = None  # (1 + adapters, ranks)
        if inside:
            owners = torch.arange(1, len(ranks) + 1).repeat_interleave(torch.tensor(ranks))
            self.masks = (torch.arange(len(self.index))[:, None] == owners).to(model.device, torch.float32)
        self.replaced = {path: model.get_submodule(path) for path in inside}
        for path, base in self.replaced.items():
            down, up = side_by_side([modules.get(path) for modules in loaded.values()], ranks, base, model.device)
            model.set_submodule(path, MultiLoraLinear(base, down, up, self.selection).eval())
        self.can_mix = not any(isinstance(layer, MultiLoraLinear) for layer in routed_modules(model))

    def check(self, name: str | None) -> None:
        if name not in self.index:
            known = ", ".join(repr(own) for own in self.index if own is not None) or "none"
            raise InputError(f"The engine has no adapter {name!r}. Its `adapters` are: {known}.")

    def if_changing(self, name: str | None, *parts: str) -> str | None:
        """The adapter if it changes one of these parts, which are otherwise the base model's."""
        return name if any(path.startswith(parts) for path in self.outside[name]) else None

    @contextmanager
    def active(self, name: str | None) -> Iterator[None]:
        """The whole model with one adapter."""
        originals = {path: self.model.get_submodule(path) for path in self.outside[name]}
        mask = None if name is None or self.masks is None else self.masks[self.index[name]]
        try:
            for path, module in self.outside[name].items():
                self.model.set_submodule(path, module)
            with self.selection.of(mask):
                yield
        finally:
            for path, module in originals.items():
                self.model.set_submodule(path, module)

    def remove(self) -> None:
        for path, base in self.replaced.items():
            self.model.set_submodule(path, base)
        self.replaced = {}


def is_in_layers(path: str) -> bool:
    return path.startswith(DECODER) and path != EMBEDDING


def adapted_modules(model: MultimodalForCausalLM, name: str, folder: str | os.PathLike[str]) -> dict[str, Any]:
    """The modules that peft puts in place of the model's own, by their paths. The model is left as it was."""
    refuse_changed_base(model, name, Adapter.read(Source.of(folder)))
    own, attributes = dict(model.named_modules()), set(vars(model))
    trainable = [(weight, weight.requires_grad) for weight in model.parameters()]
    try:
        peft().PeftModel.from_pretrained(model, os.fspath(folder), torch_device="cpu").eval()
    finally:
        parents = {path: own[path.rpartition(".")[0]] for path in own if path}
        now = {path: getattr(parent, path.rpartition(".")[2]) for path, parent in parents.items()}
        wrappers = {path: module for path, module in now.items() if module is not own[path]}
        for path in wrappers:
            setattr(parents[path], path.rpartition(".")[2], own[path])
        for attribute in vars(model).keys() - attributes:
            delattr(model, attribute)
        for weight, requires_grad in trainable:
            weight.requires_grad_(requires_grad)
    for path, wrapper in wrappers.items():
        if is_in_layers(path) and not is_plain_lora(wrapper):
            raise unmixable(name, f"its {path} is not plain LoRA")
    return wrappers


def refuse_changed_base(model: MultimodalForCausalLM, name: str, adapter: Adapter) -> None:
    """peft would write such tensors into the weights that all requests share."""
    config = adapter.config
    if config.peft_type != "LORA" or config.init_lora_weights not in INITIALISATIONS or config.layer_replication:
        raise unmixable(name, "it is not plain LoRA")
    if getattr(config, "alora_invocation_tokens", None) or getattr(config, "target_parameters", None):
        raise unmixable(name, "it is not plain LoRA")
    whole = [f".{module}." for module in config.modules_to_save or ()]
    for key, tensor in adapter.tensors.items():
        if not tensor.isfinite().all():
            raise InputError(f"The adapter {name!r} has values that are not finite, in {key}.")
        if any(part in f".{key}" for part in ("lora_", "trainable_tokens", *whole)):
            continue
        shared = model.state_dict().get(key.replace(".base_layer", ""))
        if shared is None or not torch.equal(shared.cpu(), tensor.to(shared.dtype)):
            raise unmixable(name, f"it replaces the base model's {key}")


def unmixable(name: str, reason: str) -> InputError:
    return InputError(f"The adapter {name!r} cannot share a batch, as {reason}. Give it an engine of its own.")


@torch.no_grad()
def side_by_side(layers: list[Any], ranks: list[int], base: Any, device: torch.device) -> tuple[Tensor, Tensor]:
    """Each adapter takes its highest rank in every layer, so that one mask serves all layers."""
    down = torch.zeros(sum(ranks), base.in_features, device=device)
    up = torch.zeros(base.out_features, sum(ranks), device=device)
    for index, layer in enumerate(layers):
        if layer is not None:
            own = slice(sum(ranks[:index]), sum(ranks[:index]) + layer.r["default"])
            down[own] = layer.lora_A["default"].weight
            up[:, own] = layer.lora_B["default"].weight * layer.scaling["default"]
    return down, up
