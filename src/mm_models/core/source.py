"""The files of a checkpoint, whether it is a folder or a Hub repository."""

import json
import os
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import file_exists, parse_safetensors_file_metadata
from huggingface_hub.constants import HF_HUB_OFFLINE
from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from .errors import CheckpointError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")


@dataclass(frozen=True)
class Source:
    name: str
    options: Mapping[str, Any]

    @classmethod
    def of(cls, name: str | os.PathLike[str], keywords: Mapping[str, Any] | None = None) -> "Source":
        """`keywords` are those of a `from_pretrained` call; the ones that say where to look are kept."""
        given = keywords or {}
        return cls(os.fspath(name), {key: given[key] for key in HUB_OPTIONS if given.get(key) is not None})

    def base(self) -> "Source":
        """For an adapter, the checkpoint that it adapts. Otherwise this source."""
        if self.path("config.json") or not (base := self.json("adapter_config.json").get("base_model_name_or_path")):
            return self
        return Source(base, {key: value for key, value in self.options.items() if key not in ("revision", "subfolder")})

    def path(self, file: str) -> Path | None:
        """Where the file is, downloaded if need be, or None if the checkpoint has none of that name."""
        found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return Path(found) if found else None

    def required_path(self, file: str) -> Path:
        """Unlike `path`, this explains a missing network connection."""
        return self.path(file) or Path(cached_file(self.name, file, **self.options))

    def json(self, file: str) -> dict[str, Any]:
        """The file's content, or {} if there is no such file."""
        path = self.path(file)
        try:
            return json.loads(path.read_bytes()) if path else {}
        except ValueError as error:
            raise OSError(f"{path} is not valid JSON: {error}") from None

    def model_type(self) -> str | None:
        """What config.json says, if there is one and it is JSON."""
        path = self.path("config.json")
        with suppress(ValueError):
            return json.loads(path.read_bytes()).get("model_type") if path else None
        return None

    def has(self, file: str) -> bool:
        """Whether the file exists. Weights are too large to download for an answer."""
        if self.at_hand(file):
            return True
        remote = not (Path(self.name).is_dir() or self.options.get("local_files_only") or HF_HUB_OFFLINE)
        return remote and file_exists(self.name, self.in_repository(file), **self.repository_options())

    def shapes(self, file: str) -> dict[str, tuple[int, ...]]:
        """The tensors of a safetensors file, from its header alone."""
        if path := self.at_hand(file):
            try:
                with safe_open(path, "pt") as tensors:
                    return {name: tuple(tensors.get_slice(name).get_shape()) for name in tensors.keys()}  # noqa: SIM118
            except SafetensorError as error:
                raise CheckpointError(f"{path} is damaged or incomplete ({error}). Download it again.") from None
        if not self.has(file):
            return {}
        header = parse_safetensors_file_metadata(self.name, self.in_repository(file), **self.repository_options())
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}

    def weight_files(self) -> list[str]:
        """The safetensors files that transformers would load."""
        shards = sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))
        whole = "model.safetensors"
        return [whole] if (self.at_hand(whole) if shards else self.has(whole)) else shards

    def tensor_names(self) -> list[str]:
        if self.weight_files() == ["model.safetensors"]:
            return list(self.shapes("model.safetensors"))
        index = self.json("model.safetensors.index.json") or self.json("pytorch_model.bin.index.json")
        if index or not (pickled := self.path("pytorch_model.bin")):
            return list(index.get("weight_map", {}))
        return list(torch.load(pickled, map_location="meta", weights_only=True))

    def at_hand(self, file: str) -> Path | None:
        offline = {**self.options, "local_files_only": True, "force_download": False}
        return replace(self, options=offline).path(file)

    def in_repository(self, file: str) -> str:
        return f"{self.options.get('subfolder', '')}/{file}".lstrip("/")

    def repository_options(self) -> dict[str, Any]:
        return {key: self.options[key] for key in ("revision", "token") if key in self.options}
