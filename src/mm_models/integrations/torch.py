"""torch's modules, and its attention over packed sequences."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as modules


def is_observed(module: nn.Module) -> bool:
    """Whether calling the module does more than its class's `forward`. Hooks cannot be listed in public."""
    own = module._forward_hooks or module._forward_pre_hooks or "forward" in vars(module)
    return bool(own or modules._global_forward_hooks or modules._global_forward_pre_hooks)


def all_modules(model: nn.Module) -> list[nn.Module]:
    """As `modules()`, which spends most of its time on names. A shared module comes more than once."""
    found = [model]
    for module in found:
        found += [child for child in module._modules.values() if child is not None]
    return found


def own_parameters(module: nn.Module) -> list[Tensor]:
    return [weight for weight in module._parameters.values() if weight is not None]


def times_written(tensor: Tensor) -> int | None:
    """The counter that in-place operations raise. Tensors made in inference mode have none."""
    return None if tensor.is_inference() else tensor._version


def flash_varlen(query: Tensor, key: Tensor, value: Tensor, *runs: Any) -> Tensor:
    """Takes the edges of the queries and keys, the longest of each, and whether a run's last query alone sees all.

    `varlen_attn` calls this operator, but its keywords for grouped heads and its choice of cuDNN differ by release.
    """
    *edges_and_lengths, is_causal = runs
    return torch.ops.aten._flash_attention_forward(query, key, value, *edges_and_lengths, 0.0, is_causal, False)[0]


class StateHooks(nn.Module):
    """For a layer that keeps its weight in another form. `Module.to` has no public hook, and those of the state dict
    would outlive that form."""

    def saved_weight(self) -> Tensor:
        raise NotImplementedError

    def saved_buffers(self) -> dict[str, Tensor]:
        """Those that went into the other form too."""
        return {}

    def is_changed_by(self, conversion: Callable[[Tensor], Tensor]) -> bool:
        raise NotImplementedError

    def restore(self) -> None:
        """Become a plain layer again."""
        raise NotImplementedError

    def _save_to_state_dict(self, destination: dict[str, Tensor], prefix: str, keep_vars: bool) -> None:
        destination[f"{prefix}weight"] = self.saved_weight()
        destination.update({prefix + name: buffer for name, buffer in self.saved_buffers().items()})
        nn.Module._save_to_state_dict(self, destination, prefix, keep_vars)

    def _load_from_state_dict(self, state_dict: dict[str, Tensor], prefix: str, *arguments: Any) -> None:
        self.restore()
        nn.Module._load_from_state_dict(self, state_dict, prefix, *arguments)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if self.is_changed_by(fn):
            self.restore()
        return nn.Module._apply(self, fn, recurse)
