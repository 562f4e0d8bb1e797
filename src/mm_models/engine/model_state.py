"""Noticing that a model no longer computes what its caches, programs and graphs were made from."""

from typing import Any

from torch import Tensor, nn

from ..integrations.torch import all_modules, own_parameters, times_written
from ..kernels.cpu.packed_linear import PackedLinear


class ModelState:
    def __init__(self, model: nn.Module) -> None:
        self.model = model
        self.adapted = [module for module in model.modules() if hasattr(module, "merged_adapters")]
        self.switches = switches_of(self.adapted)
        self.weights = weights_of(model)
        self.marks = marks_of(self.weights)
        self.adapter_names = list(getattr(model, "peft_config", ()))

    def has_switched(self) -> bool:
        """Quick enough for every step: peft switches all of a model's layers together, so one tells."""
        names = list(getattr(self.model, "peft_config", ()))
        return names != self.adapter_names or switches_of(self.adapted[:1]) != self.switches[:1]

    def was_written(self) -> bool:
        return marks_of(self.weights) != self.marks

    def has_changed(self) -> bool:
        """In any way. It walks the whole model."""
        return switches_of(self.adapted) != self.switches or marks_of(weights_of(self.model)) != self.marks


def switches_of(layers: list[Any]) -> list[str]:
    return [
        str((layer.disable_adapters, layer.merged_adapters, layer.active_adapters, getattr(layer, "scaling", None)))
        for layer in layers
    ]


def weights_of(model: nn.Module) -> list[Tensor]:
    """Without the offloaded ones, which come and go."""
    weights: list[Tensor] = []
    for module in all_modules(model):
        weights += own_parameters(module)
        if isinstance(module, PackedLinear):
            weights += module.set_aside
    return [weight for weight in weights if not weight.is_meta]


def marks_of(weights: list[Tensor]) -> dict[int, tuple[object, ...]]:
    """Packing and joining layers move their values, but change none of this."""
    return {id(weight): (times_written(weight), weight.dtype, weight.device) for weight in weights}
