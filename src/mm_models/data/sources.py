"""From what the user names as the data (a file, a folder, a Hub name, a `datasets` object) to its rows."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import datasets

from ..errors import InputError
from .folders import choose_split, data_files, list_files, read_captioned_images
from .records import BadRow, Record
from .tables import read_dataset, read_parquet
from .text_files import read_csv, read_json

READERS: dict[str, Callable[[Path], Iterator[Record | BadRow]]] = {
    ".json": read_json,
    ".jsonl": read_json,
    ".ndjson": read_json,
    ".csv": read_csv,
    ".tsv": read_csv,
    ".parquet": read_parquet,
}
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def read_source(source: Any, split: str | None) -> Iterator[Record | BadRow]:
    if isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return read_split(source, split, "The data set", Path())
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected a file, a folder, a Hub name or a datasets.Dataset, not {type(source).__name__}.")
    path = Path(source).expanduser()
    if source and path.is_dir():
        return read_folder(path, split)
    if path.is_file():
        return read_file(choose_split({path.stem: path, "train": path}, split, path))
    if isinstance(source, str) and HUB_NAME.fullmatch(source) and path.suffix.lower() not in READERS:
        return read_hub(source, split)
    raise FileNotFoundError(f"There is no file or folder {str(source)!r}.")


def read_file(path: Path) -> Iterator[Record | BadRow]:
    if path.suffix.lower() not in READERS:
        raise InputError(f"Cannot read {path}: a data file's name ends in one of {', '.join(READERS)}.")
    return READERS[path.suffix.lower()](path)


def read_folder(folder: Path, split: str | None) -> Iterator[Record | BadRow]:
    def has(*names: str) -> bool:
        return all((folder / name).is_file() for name in names)

    if has("dataset_dict.json") or has("state.json", "dataset_info.json"):  # written by save_to_disk
        return read_split(datasets.load_from_disk(str(folder)), split, str(folder), folder)
    files = list_files(folder)
    if found := data_files(folder, files, READERS, split):
        return chain.from_iterable(map(read_file, found))
    return read_captioned_images(folder, files, split)


def read_hub(name: str, split: str | None) -> Iterator[Record]:
    try:
        loaded = datasets.load_dataset(name, split=split)
    except (FileNotFoundError, ConnectionError) as error:
        raise FileNotFoundError(f"There is no file or folder {name!r}, and the Hub did not give it: {error}") from error
    return read_split(loaded, None, name, Path())


def read_split(
    data: datasets.Dataset | datasets.DatasetDict, split: str | None, name: str, folder: Path
) -> Iterator[Record]:
    splits = data if isinstance(data, datasets.DatasetDict) else {str(data.split or "train"): data}
    return read_dataset(choose_split(splits, split, name), name, folder)
