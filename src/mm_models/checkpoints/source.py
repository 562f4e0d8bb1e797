"""The files of a checkpoint, whether it is a folder or a Hub repository."""

import json
import os
from collections import Counter
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import huggingface_hub as hub
import torch
from huggingface_hub.errors import CachedRepoTreeNotFoundError, LocalEntryNotFoundError, RevisionNotFoundError

from ..integrations.huggingface_hub import TROUBLE, explaining_download, revision_for, trouble_in
from .weight_files import read_tensors

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
FIRST_FILES = ("README.md", "config.json", "adapter_config.json")  # a snapshot starts with these
WEIGHT_FORMATS = ("model.safetensors", "pytorch_model.bin")  # transformers loads the first that it finds


@dataclass(frozen=True)
class Source:
    name: str
    options: Mapping[str, Any]  # with which `from_pretrained` reads the same commit, and need not ask the Hub again
    folder: Path  # the one that was named, or the commit's in the cache
    commit: str | None = None
    listing: Mapping[str, int] | None = None  # the commit's files and their sizes, if the cache knows them

    @classmethod
    def of(cls, name: str | os.PathLike[str], keywords: Mapping[str, Any] | None = None) -> "Source":
        """`keywords` are those of a `from_pretrained` call; the ones that say where to look are kept."""
        given = keywords or {}
        options = {key: given[key] for key in HUB_OPTIONS if given.get(key) is not None}
        name = os.path.expanduser(name)  # noqa: PTH111 (Path would also rewrite a Hub name on Windows)
        source = cls(name, options, Path(name))
        if source.folder.exists():
            return source
        with explaining_download(source.name):
            return source.resolved(revision_for(source.name, given.get("revision")))

    def resolved(self, revision: str | None) -> "Source":
        """At the commit that the Hub names or, if it does not answer, at the one that it named last."""
        cached = self.cached(revision)
        if cached and (self.offline or (cached.listing and cached.commit == revision)):
            return cached
        if self.offline:
            raise OSError(f"{self.name} is neither a folder nor downloaded, and {self.offline}")
        try:
            timeout = hub.constants.HF_HUB_ETAG_TIMEOUT
            latest = hub.model_info(self.name, revision=revision, timeout=timeout, **self.only("token")).sha
            if cached and cached.listing and cached.commit == latest:
                return cached
            first = list(map(self.in_repository, FIRST_FILES))
            where = self.only("cache_dir", "token")
            return self.at(hub.snapshot_download(self.name, revision=revision, allow_patterns=first, **where))
        except TROUBLE as error:
            if cached is None or isinstance(error, RevisionNotFoundError):
                raise
            # Any true value keeps transformers off the network. This one also says why, should a file be missing.
            return replace(cached, options={**cached.options, "local_files_only": trouble_in(error)})

    @property
    def offline(self) -> str | None:
        """Why the Hub is not asked."""
        reason = self.options.get("local_files_only")
        return "`local_files_only` is set." if reason is True else reason

    def cached(self, revision: str | None) -> "Source | None":
        where = {"revision": revision, **self.only("cache_dir")}
        with suppress(LocalEntryNotFoundError):
            return self.at(hub.snapshot_download(self.name, local_files_only=True, allow_patterns=[], **where))
        return None

    def at(self, snapshot: str) -> "Source":
        folder, listing = Path(snapshot), None
        with suppress(CachedRepoTreeNotFoundError):
            tree = hub.get_cached_repo_tree(self.name, revision=folder.name, **self.only("cache_dir"))
            listing = {file.path: file.size for file in tree}
        return Source(self.name, {**self.options, "revision": folder.name}, folder, folder.name, listing)

    def base(self) -> "Source":
        """For an adapter, the checkpoint that it adapts. Otherwise this source."""
        return self.adapted or self

    @cached_property
    def adapted(self) -> "Source | None":
        adapter = self.json("adapter_config.json")
        name = adapter.get("base_model_name_or_path")
        if not name or (self.has("config.json") and self.weight_files(WEIGHT_FORMATS)):
            return None
        return Source.of(name, {**self.options, "revision": adapter.get("revision"), "subfolder": None})

    def on_disk(self, file: str) -> Path | None:
        path = self.folder / self.in_repository(file)
        return path if path.is_file() else None

    def has(self, file: str) -> bool:
        return self.on_disk(file) is not None if self.listing is None else self.in_repository(file) in self.listing

    def files_in(self, folder: str) -> list[str]:
        inside = Path(self.in_repository(folder))
        if self.listing is None:
            return sorted(path.name for path in (self.folder / inside).glob("*"))
        return sorted(path.name for path in map(Path, self.listing) if path.parent == inside)

    def path(self, file: str) -> Path | None:
        """Where the file is, downloaded if need be, or None if the checkpoint has none of that name."""
        return self.required_path(file) if self.has(file) else None

    def required_path(self, file: str) -> Path:
        if (path := self.on_disk(file)) and not (self.commit and self.options.get("force_download")):
            return path
        if self.commit is None or (self.listing and not self.has(file)):
            raise FileNotFoundError(f"{self.name} has no {file}. Name a whole checkpoint or adapter.")
        if self.offline:
            message = f"{file} of {self.name} is not downloaded at commit {self.commit[:7]}, and {self.offline}"
            if other := next(self.folder.parent.glob(f"*/{self.in_repository(file)}"), None):
                message += f' It is downloaded at `revision="{other.relative_to(self.folder.parent).parts[0]}"`.'
            raise OSError(message)
        where = self.only("cache_dir", "force_download", "revision", "token")
        with explaining_download(self.name):
            return Path(hub.hf_hub_download(self.name, self.in_repository(file), **where))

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
        if not self.has(file):
            return {}
        if self.on_disk(file) or self.offline:
            return {name: tuple(tensor.shape) for name, tensor in read_tensors(self.required_path(file)).items()}
        with explaining_download(self.name):
            where = self.only("revision", "token")
            header = hub.parse_safetensors_file_metadata(self.name, self.in_repository(file), **where)
        return {name: tuple(tensor.shape) for name, tensor in header.tensors.items()}

    def weight_files(self, formats: Sequence[str] = WEIGHT_FORMATS[:1]) -> list[str]:
        """Those that transformers would load, by default only if they are safetensors."""
        for file in formats:
            if self.has(file):
                return [file]
            if index := self.json(f"{file}.index.json"):
                return sorted(set(index["weight_map"].values()))
        return []

    def fetch_weights(self, named: str | None = None) -> None:
        """Where transformers cannot download them, it says that the repository has none."""
        files = [named] if named else self.weight_files(WEIGHT_FORMATS)
        for file in (files or WEIGHT_FORMATS[:1]) if self.commit else ():
            self.required_path(file)

    def stored_dtypes(self) -> list[torch.dtype]:
        """Those of the safetensors files, the most used first. config.json may misstate them. Downloads the files."""
        numbers: Counter[torch.dtype] = Counter()
        for file in self.weight_files():
            for tensor in read_tensors(self.required_path(file)).values():
                if tensor.is_floating_point() and tensor.itemsize > 1:  # FP8 holds codes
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
