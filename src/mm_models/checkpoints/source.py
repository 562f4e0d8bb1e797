"""The files of a checkpoint, whether it is a folder or a Hub repository."""

import json
import os
from collections import Counter
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import hf_hub_download, model_info, parse_safetensors_file_metadata, try_to_load_from_cache
from huggingface_hub.errors import HfHubHTTPError, LocalEntryNotFoundError

from ..integrations.huggingface_hub import NO_CONNECTION, explaining_download, out_of_reach
from .weight_files import read_tensors

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# A repository that was used before has left one of these in the cache.
LANDMARKS = ("config.json", "adapter_config.json", "preprocessor_config.json", "tokenizer_config.json", "README.md")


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
        if self.has("config.json") or not (base := self.json("adapter_config.json").get("base_model_name_or_path")):
            return self
        return Source(base, {key: value for key, value in self.options.items() if key not in ("revision", "subfolder")})

    @cached_property
    def hub_files(self) -> set[str] | None:
        """None if only the disk can answer: for a folder, and for a cached repository when the Hub does not."""
        if Path(self.name).exists():
            return None
        with explaining_download(self.name):
            try:
                if self.options.get("local_files_only"):
                    raise LocalEntryNotFoundError(self.name)
                return {
                    file.rfilename for file in model_info(self.name, **self.only("revision", "token")).siblings or ()
                }
            except (HfHubHTTPError, *NO_CONNECTION):
                if any(map(self.on_disk, LANDMARKS)):
                    return None
                raise

    @property
    def commit(self) -> str | None:
        """None for a folder."""
        landmark = None if Path(self.name).exists() else next(filter(None, map(self.path, LANDMARKS)), None)
        return landmark.parent.name if landmark else None

    def on_disk(self, file: str) -> Path | None:
        if Path(self.name).exists():
            return path if (path := Path(self.name, self.in_repository(file))).is_file() else None
        with explaining_download(self.name):
            cached = try_to_load_from_cache(self.name, self.in_repository(file), **self.only("cache_dir", "revision"))
        return Path(cached) if isinstance(cached, str) else None

    def has(self, file: str) -> bool:
        return self.on_disk(file) is not None if self.hub_files is None else self.in_repository(file) in self.hub_files

    def files_in(self, folder: str) -> list[str]:
        """The names of a folder's files. Where the Hub does not answer, of those that were downloaded."""
        if self.hub_files is not None:
            inside = f"{self.in_repository(folder)}/"
            return sorted(file.removeprefix(inside) for file in self.hub_files if file.startswith(inside))
        roots = {path.parent for path in map(self.on_disk, LANDMARKS) if path}
        return sorted(path.name for root in roots for path in (root / folder).glob("*"))

    def path(self, file: str) -> Path | None:
        """Where the file is, downloaded if need be, or None if the checkpoint has none of that name."""
        if self.hub_files is None:
            return self.on_disk(file)
        options = self.only("cache_dir", "force_download", "revision", "token")
        with explaining_download(self.name):
            return Path(hf_hub_download(self.name, self.in_repository(file), **options)) if self.has(file) else None

    def required_path(self, file: str) -> Path:
        if path := self.path(file):
            return path
        if self.hub_files is None and not Path(self.name).exists():
            raise out_of_reach(self.name)
        raise FileNotFoundError(f"{self.name} has no {file}. Name a whole checkpoint or adapter.")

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

    def shapes(self, file: str) -> dict[str, tuple[int, ...]]:
        """The tensors of a safetensors file. Only its header is downloaded."""
        if path := self.on_disk(file):
            return {name: tuple(tensor.shape) for name, tensor in read_tensors(path).items()}
        if not self.has(file):
            return {}
        with explaining_download(self.name):
            header = parse_safetensors_file_metadata(
                self.name, self.in_repository(file), **self.only("revision", "token")
            )
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}

    def weight_files(self) -> list[str]:
        """The safetensors files that transformers would load."""
        if self.has("model.safetensors"):
            return ["model.safetensors"]
        return sorted(set(self.json("model.safetensors.index.json").get("weight_map", {}).values()))

    def stored_dtypes(self) -> list[torch.dtype]:
        """Those of the safetensors files, the most used first. config.json may misstate them. Downloads the files."""
        numbers: Counter[torch.dtype] = Counter()
        for file in self.weight_files():
            for tensor in read_tensors(self.required_path(file)).values():
                if tensor.is_floating_point():
                    numbers[tensor.dtype] += tensor.numel()
        return [dtype for dtype, _ in numbers.most_common()]

    def tensor_names(self) -> list[str]:
        if self.has("model.safetensors"):
            return list(self.shapes("model.safetensors"))
        index = self.json("model.safetensors.index.json") or self.json("pytorch_model.bin.index.json")
        if index or not (pickled := self.path("pytorch_model.bin")):
            return list(index.get("weight_map", {}))
        return list(read_tensors(pickled))

    def in_repository(self, file: str) -> str:
        return f"{self.options.get('subfolder', '')}/{file}".lstrip("/")

    def only(self, *keys: str) -> dict[str, Any]:
        return {key: self.options[key] for key in keys if key in self.options}
