"""From what the user names as the data (a file, a folder, a Hub name, rows in memory) to its rows."""

import logging
import os
import re
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import datasets
import pandas as pd

from ..errors import InputError
from ..processing.images import as_stored
from ..processing.video import is_video
from .benchmarks import as_published, with_pairs
from .json_files import read_json
from .options import Reading
from .pictures import FoundPath, is_image_name, is_media_name
from .splits import Splits, choose_split, is_split, rows_of_split, split_of
from .tables import filled_lines, read_csv, read_dataset, read_lines, read_objects, read_parquet
from .values import BadRow, Record
from .workbooks import sheets_of

READERS: dict[str, Callable[[Path, Reading], Iterator[Record | BadRow]]] = {
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), read_json),
    **dict.fromkeys((".csv", ".tsv"), read_csv),
    ".parquet": read_parquet,
}
WORKBOOKS = (".xlsx", ".xlsm", ".xls", ".ods")
DATA_SUFFIXES = (*READERS, *WORKBOOKS)
HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*")
HIDDEN = (".", "__MACOSX", "~$", "Thumbs.db", "desktop.ini")  # left by systems, archivers and Excel
RUN_SUMMARY = "finetune.json"  # marks a folder as a run's output
SCORES = ".scores.json"  # written by `evaluate`
NAMES_SHOWN = 8
PHOTO_SUFFIXES = (".jpg", ".jpeg", ".heic", ".png", ".webp")


def name_of(source: Any) -> str:
    return str(source) if isinstance(source, str | os.PathLike) else "The data set"


def home_of(source: Any) -> Path:
    """The folder in which the source's pictures are expected."""
    path = as_stored(Path(source).expanduser()) if isinstance(source, str | os.PathLike) else Path()
    return path if path.is_dir() else path.parent if path.is_file() else Path()


def read_source(source: Any, reading: Reading) -> Iterator[Record | BadRow]:
    splits, name = splits_of(source, reading), name_of(source)
    records = as_published(rows_of_split(splits, reading, name), lambda: splits[choose_split(splits, reading, name)]())
    return with_pairs(records, reading, name)


def splits_of(source: Any, reading: Reading) -> Splits:
    if isinstance(source, datasets.Dataset | datasets.DatasetDict):
        return dataset_splits(source, name_of(source), Path())
    if isinstance(source, list | tuple | pd.DataFrame):
        return {"train": partial(read_objects, source, name_of(source), reading)}
    if not isinstance(source, str | os.PathLike):
        kinds = "a file, a folder, a Hub name, a list of rows, a DataFrame or a Dataset"
        raise TypeError(f"Expected {kinds}, not {type(source).__name__}.")
    path = as_stored(Path(source).expanduser())
    if source and path.is_dir():
        return folder_splits(path, reading)
    if path.is_file():
        return file_splits(path, reading)
    if isinstance(source, str) and HUB_NAME.fullmatch(source) and path.suffix.lower() not in (*DATA_SUFFIXES, ".txt"):
        return hub_splits(source, reading.split)
    raise FileNotFoundError(f"There is no file or folder {str(source)!r}.")


def dataset_splits(data: datasets.Dataset | datasets.DatasetDict, name: str, folder: Path) -> Splits:
    parts = data if isinstance(data, datasets.DatasetDict) else {data.split or "train": data}
    return {str(split): partial(read_dataset, rows, name, folder) for split, rows in parts.items()}


def hub_splits(name: str, split: str | None) -> Splits:
    try:
        loaded = datasets.load_dataset(name, split=split)
    except (FileNotFoundError, ConnectionError) as error:
        raise FileNotFoundError(f"There is no file or folder {name!r}, and the Hub did not give it: {error}") from error
    except (ValueError, datasets.exceptions.DatasetsError) as error:  # no such split, or a config must be chosen
        raise InputError(f"Cannot load the data set {name!r}: {error.__cause__ or error}") from error
    return {split: partial(read_dataset, loaded, name, Path())} if split else dataset_splits(loaded, name, Path())


def file_splits(path: Path, reading: Reading, own: str | None = None) -> Splits:
    """A file is the split that its name says, unless it is a workbook whose sheets say."""
    suffix = path.suffix.lower()
    own = own or split_of(Path(path.name), reading.split, by_name=True) or "train"
    if suffix in WORKBOOKS:
        sheets = sheets_of(path, reading)
        first = next(iter(sheets))
        return sheets if len(sheets) > 1 or first == reading.split or own == "train" else {own: sheets[first]}
    if suffix in READERS:
        return {own: partial(READERS[suffix], path, reading)}
    if reading.answers != "required" and suffix == ".txt":
        return {own: lambda: (Record(at, {"prompt": text}, path.parent) for at, text in filled_lines(path, reading))}
    if reading.answers != "required" and is_media_name(path.name):
        return {own: lambda: [Record(str(path), {"image": FoundPath(path.name)}, path.parent)]}
    hint = " Prompts alone have no answers: they need `rewards`, or `metrics` that score them." * (suffix == ".txt")
    raise InputError(f"Cannot read {path}: a data file's name ends in one of {', '.join(DATA_SUFFIXES)}.{hint}")


def folder_splits(folder: Path, reading: Reading) -> Splits:
    def has(*names: str) -> bool:
        return all((folder / name).is_file() for name in names)

    if not reading.only_pictures:
        if has("dataset_dict.json") or has("state.json", "dataset_info.json"):  # written by save_to_disk
            return dataset_splits(datasets.load_from_disk(str(folder)), str(folder), folder)
        if found := data_files(folder, reading):
            return data_file_splits(folder, found, reading)
    if reading.answers == "ignored":
        return {reading.split or "train": partial(read_pictures, folder, reading)}
    return caption_splits(folder, reading)


def ledger_of(output: Path) -> Path:
    """The hidden file that marks a table as a batch run's output."""
    return output.with_name(f".{output.name}.batch")


def walk(folder: Path, reading: Reading) -> Iterator[Path]:
    """The files below the folder in sorted order. Only the names in the folders on the way are held."""
    ignored = {os.path.realpath(path) for path in reading.ignore}

    def below(parent: Path, ancestors: tuple[Path, ...]) -> Iterator[Path]:
        real = parent.resolve()
        if real in ancestors or str(real) in ignored or (ancestors and (parent / RUN_SUMMARY).exists()):
            return
        for name in sorted(os.listdir(parent)):  # noqa: PTH208 (names take a fifth of the memory of paths)
            if name.startswith(HIDDEN) or f"{real}{os.sep}{name}" in ignored:
                continue
            path = parent / name
            yield from below(path, (*ancestors, real)) if path.is_dir() else [path]

    return below(folder, ())


def identity(file: Path) -> Hashable:
    """The same for every link to a file."""
    try:
        status = file.stat()
    except OSError:
        return file
    return (status.st_dev, status.st_ino) if status.st_ino else file.resolve()


def data_files(folder: Path, reading: Reading) -> list[Path]:
    found = [file for file in walk(folder, reading) if file.suffix.lower() in DATA_SUFFIXES]
    found = [file for file in found if not file.name.endswith(SCORES)]
    if reading.answers == "ignored":  # what earlier batch runs wrote is no input to the next
        found = [file for file in found if not ledger_of(file).exists()]
    if any(file.suffix.lower() == ".json" for file in found):  # downloaders leave pear.json beside pear.jpg
        stems = {file.with_suffix("") for file in found if file.suffix.lower() == ".json"}
        stems = stems.intersection(file.with_suffix("") for file in walk(folder, reading) if is_media_name(file.name))
        if reading.answers != "ignored":
            stems = {stem for stem in stems if caption_beside(stem.with_name(f"{stem.name}.json"))}
        found = [file for file in found if file.with_suffix("") not in stems]
    return found


def data_file_splits(folder: Path, found: list[Path], reading: Reading) -> Splits:
    """Of the metadata files if the folder has any, or else of its other data files."""
    listed = [file for file in found if file.stem.lower() == "metadata"] or found
    splits = by_split(folder, listed, reading, identity, by_name=True)
    if "" in splits:
        splits.setdefault("train", splits.pop(""))
    chosen = choose_split(splits, reading, folder)
    files = splits[chosen]
    lines = (
        f"{split} ({'read' if split == chosen else 'not read'}): {names(of, folder)}" for split, of in splits.items()
    )
    reading.tell(f"Files of {folder}: {'; '.join(lines)}")
    if left_out := sorted(set(found).difference(*splits.values())):
        hint = " To read such a file, put 'train' in its name." if listed is found else ""
        reading.tell(f"Left out {names(left_out, folder)}.{hint}", logging.WARNING)
    stems = Counter(file.with_suffix("") for file in files)
    if twins := [file for file in files if stems[file.with_suffix("")] > 1]:
        cause = f"{names(twins, folder)} differ only in their suffix, and may hold the same rows"
        raise InputError(f"In {folder}, {cause}. Name one file as the data, or rename one to read both.")
    if len(files) == 1:
        return file_splits(files[0], reading, chosen)

    def read() -> Iterator[Record | BadRow]:
        for file in files:
            parts = file_splits(file, reading, chosen)
            yield from parts[choose_split(parts, reading, file)]()

    return {chosen: read}


def by_split(
    folder: Path, files: Iterable[Path], reading: Reading, key: Callable[[Path], Hashable], by_name: bool
) -> dict[str, list[Path]]:
    """Each file once in each split that names it. "" has the files that none does."""
    splits: dict[str, dict[Hashable, Path]] = {}
    for file in files:
        split = split_of(file.relative_to(folder), reading.split, by_name) or ""
        splits.setdefault(split, {}).setdefault(key(file), file)
    unnamed = splits.pop("", {})
    splits[""] = {same: file for same, file in unnamed.items() if not any(same in named for named in splits.values())}
    return {split: list(files.values()) for split, files in splits.items() if files}


def names(files: list[Path], folder: Path) -> str:
    shown = ", ".join(str(file.relative_to(folder)) for file in files[:NAMES_SHOWN])
    return shown if len(files) <= NAMES_SHOWN else f"{shown} and {len(files) - NAMES_SHOWN} more"


def caption_beside(image: Path) -> Path | None:
    candidates = (image.with_name(stem + suffix) for stem in (image.name, image.stem) for suffix in (".txt", ".TXT"))
    return next((file for file in map(as_stored, candidates) if file.is_file()), None)


def is_wanted(video: Path, reading: Reading) -> bool:
    """Phones keep clips among their photos, some under a photo's name, and most models take none."""
    if reading.answers == "ignored":
        return reading.takes_videos()
    photos = (video.with_suffix(case) for suffix in PHOTO_SUFFIXES for case in (suffix, suffix.upper()))
    caption = caption_beside(video)
    return caption is not None and (caption.stem == video.name or not any(map(Path.exists, photos)))


def pictures_below(folder: Path, reading: Reading) -> Iterator[Path]:
    others: list[Path] = []
    for file in walk(folder, reading):
        if is_image_name(file.name) or (is_video(file.name) and is_wanted(file, reading)):
            yield file
        elif file.suffix.lower() not in (".txt", *DATA_SUFFIXES):
            others.append(file)
    if others:
        hint = " Videos need a model for video, or `num_frames`." if reading.answers == "ignored" else ""
        left_out = f"Left out {len(others)} file(s) that are no pictures: {names(others, folder)}."
        reading.tell(left_out + hint * any(map(is_video, others)), logging.WARNING)


def read_pictures(folder: Path, reading: Reading) -> Iterator[Record]:
    """A row for each picture, with no caption. Unless a split is asked for, all are read."""
    number = 0
    for name in (file.relative_to(folder) for file in pictures_below(folder, reading)):
        if not reading.split or is_split(split_of(name, reading.split, by_name=False) or "train", reading.split):
            number += 1
            yield Record(f"{folder}, row {number} ({name})", {"image": FoundPath(name)}, folder)
    if not number:
        raise InputError(f"{folder} holds neither a data file nor pictures{' of that `split`' * bool(reading.split)}.")


def caption_splits(folder: Path, reading: Reading) -> Splits:
    """Pictures with their captions in text files. A PDF without one is the folder's paperwork."""
    captions = {file: caption_beside(file) for file in pictures_below(folder, reading)}
    captions = {file: caption for file, caption in captions.items() if caption or file.suffix.lower() != ".pdf"}
    if not captions:
        raise InputError(f"{folder} holds neither a data file nor pictures.")
    paired = {*captions, *captions.values()}
    documents = (file for file in walk(folder, reading) if file.suffix.lower() in (".txt", ".pdf"))
    if unused := [file for file in documents if file not in paired]:
        reading.tell(f"Left out, as no pair of a picture and a caption: {names(unused, folder)}.", logging.WARNING)
    splits = by_split(
        folder, captions, reading, lambda file: (identity(file), identity(captions[file] or file)), by_name=False
    )
    if unnamed := splits.pop("", None):
        splits["train"] = sorted(splits.get("train", []) + unnamed)
    chosen = choose_split(splits, reading, folder)
    counts = (
        f"{split} ({'read' if split == chosen else 'not read'}): {len(images)} in "
        f"{names(list(dict.fromkeys(image.parent for image in images)), folder)}"
        for split, images in splits.items()
    )
    reading.tell(f"Pictures of {folder}: {'; '.join(counts)}")

    def read() -> Iterator[Record | BadRow]:
        for number, image in enumerate(splits[chosen], 1):
            where = f"{folder}, row {number} ({image.relative_to(folder)})"
            cells: dict[str, str] = {"image": FoundPath(image.relative_to(folder))}
            if caption := captions[image]:
                yield Record(where, cells | {"text": "".join(read_lines(caption, reading)).strip()}, folder)
            elif reading.answers == "optional":
                yield Record(where, cells, folder)
            else:
                yield BadRow(where, f"There is no {image.stem}.txt beside the picture, and no metadata.csv.", "text")

    return {chosen: read}
