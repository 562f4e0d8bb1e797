"""Refuses an adapter that does not fit. peft and transformers only warn, and then run the base model."""

import re
from collections.abc import Iterable
from typing import Any

from torch import nn

from ..errors import CheckpointError

# Such as "lora_A.default", which captures the adapter's name.
ADAPTER_TENSOR = re.compile(r"\.lora_\w+\.([^.]+)")


def check_adapter_keys(missing: Iterable[str], unexpected: Iterable[str]) -> None:
    faults = [f"{name} is missing" for name in sorted(missing)]
    faults += [f"{name} matches nothing in the model" for name in sorted(unexpected)]
    if faults:
        more = f" (and {len(faults) - 1} more)" if len(faults) > 1 else ""
        raise CheckpointError(f"The adapter does not fit this model: {faults[0]}{more}. Was it trained on another one?")


def check_after_loading(model: nn.Module, keys: Any) -> None:
    """A `load_state_dict` hook. peft loads one adapter at a time, so any other is rightly missing as a whole."""

    def by_adapter(names: Iterable[str]) -> dict[str, list[str]]:
        groups: dict[str, list[str]] = {}
        for name in names:
            if match := ADAPTER_TENSOR.search(name):
                groups.setdefault(match[1], []).append(name)
        return groups

    wanted, missing = by_adapter(name for name, _ in model.named_parameters()), by_adapter(keys.missing_keys)
    partly_missing = [
        name for adapter, names in missing.items() if len(names) < len(wanted.get(adapter, ())) for name in names
    ]
    check_adapter_keys(partly_missing, (name for name in keys.unexpected_keys if ".lora_" in name))
