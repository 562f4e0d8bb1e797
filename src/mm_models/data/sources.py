"""From what the user names as the data (a file, a folder, a Hub name, a `datasets` object) to its rows."""

import os
import re
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from ..errors import InputError
from ..processing.images import as_stored
from .csv_files import read_csv
from .folders import data_files, files_of_split, read_captioned_images, read_pictures
from .json_files import read_json
from .options import Reading, folded
from .pictures import FoundPath, is_image_name
from .records import BadRow, Record
from .splits import choose_split, is_split, no_such_split, split_of
from .tables import read_dataset, read_objects, read_parquet
from .text_files import read_prompt_lines
from .workbooks import read_workbook

READERS: dict[str, Callable[[Path, Reading], Iterator[Record | BadRow]]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    **dict.fromkeys((".xlsx", ".xlsm", ".xls", ".ods"), read_workbook),
    ".parquet": read_parquet,
}
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")


def name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The data set"


def home_of(source: Any) -> Path:
    """The folder in which the source's pictures are expected."""
    path = as_stored(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else Path()
    return path if path.is_dir() else path.parent if path.is_file() else Path()


def read_source(source: Any, reading: Reading) -> Iterator[Record | BadRow]:
    if isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return read_split(source, reading.split, name_of(source), Path())
    if isinstance(source, list | tuple | pd.DataFrame):
        return read_objects(source, name_of(source))
    if not isinstance(source, str | os.PathLike):
        raise TypeError(f"Expected a file, a folder, a Hub name or a datasets.Dataset, not {type(source).__name__}.")
    path = as_stored(Path(source).expanduser())
    if source and path.is_dir():
        return read_folder(path, reading)
    if path.is_file():
        return rows_of_split(read_file(path, reading), path, reading) if reading.split else read_file(path, reading)
    if isinstance(source, str) and HUB_NAME.fullmatch(source) and path.suffix.lower() not in (*READERS, ".txt"):
        return read_hub(source, reading.split)
    raise FileNotFoundError(f"There is no file or folder {str(source)!r}.")


def read_file(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    suffix = path.suffix.lower()
    if suffix in READERS:
        return READERS[suffix](path, reading)
    if reading.answers != "required" and suffix == ".txt":
        return read_prompt_lines(path, reading)
    if reading.answers != "required" and (is_image_name(path.name) or suffix in reading.documents):
        return iter([Record(str(path), {"image": FoundPath(path.name)}, path.parent)])
    raise InputError(f"Cannot read {path}: a data file's name ends in one of {', '.join(READERS)}.")


def rows_of_split(records: Iterator[Record | BadRow], path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    """A lone file is `train`, and also whatever its name says, unless its rows name their own splits."""
    wanted = str(reading.split)
    own = split_of(Path(path.name), wanted, by_name=True) or "train"
    others: dict[str, None] = {}
    found = False
    for record in records:
        named = split_cell(record, reading) or (wanted if wanted in ("train", reading.sheet_split) else own)
        if is_split(named, wanted):
            found = True
            yield record
        else:
            others[named] = None
    if others and not found:
        raise no_such_split(others, wanted, path)


def split_cell(record: Record | BadRow, reading: Reading) -> str | None:
    if isinstance(record, BadRow):
        return reading.split
    named = (str(value) for column, value in record.cells.items() if folded(column) == "split" and value)
    return None if "split" in reading.unread else next(named, None)


def read_folder(folder: Path, reading: Reading) -> Iterator[Record | BadRow]:
    def has(*names: str) -> bool:
        return all((folder / name).is_file() for name in names)

    if reading.only_pictures:
        return read_pictures(folder, reading)
    if has("dataset_dict.json") or has("state.json", "dataset_info.json"):  # written by save_to_disk
        return read_split(datasets.load_from_disk(str(folder)), reading.split, str(folder), folder)
    found = data_files(folder, READERS, reading)
    if len(found) == 1 and reading.split and not split_of(found[0].relative_to(folder), reading.split, by_name=True):
        reading.tell(f"Files of {folder}: {found[0].relative_to(folder)}")
        return rows_of_split(read_file(found[0], reading), found[0], reading)
    if found:
        return chain.from_iterable(read_file(file, reading) for file in files_of_split(folder, found, reading))
    return read_pictures(folder, reading) if reading.answers == "ignored" else read_captioned_images(folder, reading)


def read_hub(name: str, split: str | None) -> Iterator[Record]:
    try:
        loaded = datasets.load_dataset(name, split=split)
    except (FileNotFoundError, ConnectionError) as error:
        raise FileNotFoundError(f"There is no file or folder {name!r}, and the Hub did not give it: {error}") from error
    except (ValueError, datasets.exceptions.DatasetsError) as error:  # no such split, or a config must be chosen
        raise InputError(f"Cannot load the data set {name!r}: {error.__cause__ or error}") from error
    return read_split(loaded, None, name, Path())


def read_split(
    data: datasets.Dataset | datasets.DatasetDict, split: str | None, name: str, folder: Path
) -> Iterator[Record]:
    splits = data if isinstance(data, datasets.DatasetDict) else {str(data.split or "train"): data}
    return read_dataset(splits[choose_split([str(key) for key in splits], split, name)], name, folder)
