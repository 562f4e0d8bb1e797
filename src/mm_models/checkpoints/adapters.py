"""An adapter's files, and the refusal of one that does not fit. peft and transformers warn, and run the base model."""

import os
import re
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from safetensors.torch import save_file
from torch import Tensor, nn

from ..errors import CheckpointError
from ..integrations.peft import config_from
from .source import Source
from .weight_files import follow_umask, read_tensors

CONFIG_FILE = "adapter_config.json"
WEIGHT_FILES = ("adapter_model.safetensors", "adapter_model.bin")
WRAPPER = "base_model.model."  # precedes each name in the files
# Such as "lora_A.default", which captures the adapter's name.
ADAPTER_TENSOR = re.compile(r"\.lora_\w+\.([^.]+)")


@dataclass(frozen=True)
class Adapter:
    config: Any  # a PeftConfig
    tensors: dict[str, Tensor]  # named as in the adapted model

    @classmethod
    def of(cls, config: Any, tensors: dict[str, Tensor]) -> "Adapter":
        named = {name.removeprefix(WRAPPER): tensor for name, tensor in tensors.items()}
        if codes := [name for name, tensor in named.items() if name.endswith(".weight") and tensor.itemsize == 1]:
            raise CheckpointError(f"The adapter holds quantised codes as {codes[0]}. Save it without embedding layers.")
        return cls(config_from(config) if isinstance(config, dict) else config, named)

    @classmethod
    def read(cls, source: Source, config: Any = None) -> "Adapter":
        if config is None:
            source.required_path(CONFIG_FILE)
        file = source.required_path(next(filter(source.has, WEIGHT_FILES), WEIGHT_FILES[0]))
        return cls.of(config or source.json(CONFIG_FILE), read_tensors(file))

    @staticmethod
    def is_in(source: Source) -> bool:
        return source.has(CONFIG_FILE) and any(map(source.has, WEIGHT_FILES))

    def save(self, folder: str | os.PathLike[str]) -> None:
        self.config.save_pretrained(os.fspath(folder))
        # Copies, because the parts of a fused layer share memory, which safetensors refuses.
        tensors = {WRAPPER + name: tensor.contiguous().clone() for name, tensor in self.tensors.items()}
        save_file(tensors, Path(folder, WEIGHT_FILES[0]), metadata={"format": "pt"})
        follow_umask(Path(folder))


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

    wanted = by_adapter(name for name, _ in model.named_parameters())
    missing = by_adapter(keys.missing_keys)
    partly_missing = [
        name for adapter, names in missing.items() if len(names) < len(wanted.get(adapter, ())) for name in names
    ]
    check_adapter_keys(partly_missing, (name for name in keys.unexpected_keys if ".lora_" in name))
