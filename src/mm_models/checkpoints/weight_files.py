"""Files of tensors: reading them, naming one that is damaged, and who may read those that we write."""

import json
import shutil
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor

from ..errors import CheckpointError

# What the readers raise for a file that ends early.
DAMAGE = (SafetensorError, RuntimeError, OSError, EOFError, json.JSONDecodeError)
MAPPED_AT_ONCE = 2**28  # bytes


@contextmanager
def reading(file: Path) -> Iterator[None]:
    try:
        yield
    except (FileNotFoundError, PermissionError):
        raise
    except DAMAGE as error:
        raise CheckpointError(f"{file} is damaged or incomplete. Download or copy it again.") from error


def read_tensors(file: Path) -> dict[str, Tensor]:
    """The tensors are pages of the file, so none is read until it is used."""
    with reading(file):
        if file.suffix == ".safetensors":
            return load_file(file)
        with file.open("rb") as stream:
            is_archive = stream.read(2) == b"PK"  # torch's format before 1.6 cannot be mapped
        return torch.load(file, map_location="cpu", weights_only=True, mmap=is_archive)


class TensorFiles(Mapping[str, Tensor]):
    """The tensors of several files, for one pass. A page counts as our memory for as long as its file stays mapped."""

    def __init__(self, files: Iterable[Path]) -> None:
        self.files = {name: file for file in files for name in read_tensors(file)}
        self.mapped: dict[Path, dict[str, Tensor]] = {}
        self.taken = 0  # bytes

    def __getitem__(self, name: str) -> Tensor:
        if self.taken > MAPPED_AT_ONCE:
            self.mapped, self.taken = {}, 0
        if (file := self.files[name]) not in self.mapped:
            self.mapped[file] = read_tensors(file)
        self.taken += self.mapped[file][name].nbytes
        return self.mapped[file][name]

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)


def check_weight_files(folder: Path) -> None:
    for file in sorted(folder.glob("*.index.json")):
        with reading(file):
            json.loads(file.read_bytes())
    for file in sorted([*folder.glob("*.safetensors"), *folder.glob("pytorch_model*.bin")]):
        read_tensors(file)


def follow_umask(folder: Path) -> None:
    """safetensors writes files that only their owner can read. Give them the mode of the config beside them."""
    if config := next(folder.glob("*config.json"), None):
        for file in (*folder.glob("model*.safetensors"), *folder.glob("adapter_model*.safetensors")):
            shutil.copymode(config, file)
