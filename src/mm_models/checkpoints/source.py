"""The files of a checkpoint, whether it is a folder or a Hub repository."""

import json
import os
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from huggingface_hub import (
    file_exists,
    get_hf_file_metadata,
    hf_hub_url,
    is_offline_mode,
    parse_safetensors_file_metadata,
    try_to_load_from_cache,
)
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    RepositoryNotFoundError,
)
from huggingface_hub.utils import httpx
from safetensors import SafetensorError, safe_open
from transformers.modeling_utils import load_state_dict
from transformers.utils import cached_file

from ..errors import CheckpointError

HUB_OPTIONS = ("cache_dir", "force_download", "local_files_only", "proxies", "revision", "subfolder", "token")
# A repository that was loaded before has left one of these in the cache.
LANDMARKS = ("config.json", "adapter_config.json", "preprocessor_config.json", "tokenizer_config.json")
# ConnectionError is what offline mode raises.
NO_CONNECTION = (httpx.TransportError, ConnectionError, LocalEntryNotFoundError)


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
        # Without a network, each request for a file that is not in the cache retries for a long time.
        if self.is_remote and not self.options.get("force_download"):
            if not any(map(self.at_hand, LANDMARKS)):
                self.check_access(file)
            elif self.known_absent(file):
                return None
        with self.explaining():
            found = cached_file(self.name, file, _raise_exceptions_for_missing_entries=False, **self.options)
        return Path(found) if found else None

    def required_path(self, file: str) -> Path:
        """Unlike `path`, this explains a missing network connection."""
        if path := self.path(file):
            return path
        self.check_access(file)
        raise FileNotFoundError(f"{self.name} has no {file}. Name a whole checkpoint or adapter.")

    @property
    def is_remote(self) -> bool:
        return not (Path(self.name).is_dir() or self.options.get("local_files_only") or is_offline_mode())

    def known_absent(self, file: str) -> bool:
        """Whether the Hub has said before that the latest commit we know of lacks the file."""
        place = {key: self.options.get(key) for key in ("cache_dir", "revision")}
        with self.explaining():
            cached = try_to_load_from_cache(self.name, self.in_repository(file), **place)
        return cached is not None and not isinstance(cached, str)

    def check_access(self, file: str) -> None:
        """Ask the Hub once whether it can be reached, and would let us read such a file."""
        if Path(self.name).is_dir():
            return
        with self.explaining(), suppress(RemoteEntryNotFoundError):
            if self.options.get("local_files_only"):
                raise LocalEntryNotFoundError(self.name)
            url = hf_hub_url(self.name, self.in_repository(file), revision=self.options.get("revision"))
            get_hf_file_metadata(url, token=self.options.get("token"))

    @contextmanager
    def explaining(self) -> Iterator[None]:
        """Turns the Hub's refusals into one line that says what to do. transformers wraps them in errors of its own."""
        advice = {
            (
                GatedRepoError,
            ): f"is gated. Ask for access at https://huggingface.co/{self.name}, then run `hf auth login`.",
            (RepositoryNotFoundError, HFValidationError): "is neither a folder nor a Hub repository that you can see. "
            "Check the spelling and, if the repository is private, run `hf auth login`.",
            NO_CONNECTION: "is neither a folder nor downloaded in full, and the Hub cannot be reached. "
            "Check the spelling, the network and HF_HUB_OFFLINE.",
        }
        try:
            yield
        except Exception as error:
            for kinds, sentence in advice.items():
                if isinstance(error, kinds) or isinstance(error.__cause__, kinds):
                    raise OSError(f"{self.name} {sentence}") from error
            raise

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
        return (
            self.is_remote
            and not self.known_absent(file)
            and file_exists(self.name, self.in_repository(file), **self.repository_options())
        )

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

    def stored_dtypes(self) -> list[torch.dtype]:
        """Those of the safetensors files, the most used first. config.json may misstate them. Downloads the files."""
        numbers: Counter[torch.dtype] = Counter()
        for file in self.weight_files():
            for tensor in load_state_dict(str(self.required_path(file)), map_location="meta").values():
                if tensor.is_floating_point():
                    numbers[tensor.dtype] += tensor.numel()
        return [dtype for dtype, _ in numbers.most_common()]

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
