"""Which files of a folder hold the rows of a split, and pictures with their captions in text files."""

import os
import re
import warnings
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import TypeVar

from PIL import Image

from ..errors import InputError
from .records import BadRow, Record
from .text_files import read_lines

SPLITS = ("train", "validation", "valid", "val", "dev", "test", "eval")

T = TypeVar("T")


def choose_split(splits: Mapping[str, T], split: str | None, name: object) -> T:
    if split is None and len(splits) == 1:
        return next(iter(splits.values()))
    if (wanted := split or "train") not in splits:
        raise InputError(f"{name} has no split {wanted!r}. Set `split` to one of: {', '.join(map(str, splits))}.")
    return splits[wanted]


def list_files(folder: Path) -> list[Path]:
    """Every file below the folder, except the hidden ones that systems and archivers leave."""
    files = []
    for parent, folders, names in os.walk(folder, followlinks=True):
        folders[:] = [name for name in folders if not name.startswith((".", "__MACOSX"))]
        files += [Path(parent, name) for name in names if not name.startswith(".")]
    return sorted(files)


def is_image(file: Path) -> bool:
    suffix = file.suffix.lower()
    # HEIC counts even where it cannot be read, so that the error names the missing package.
    return suffix in (".heic", ".heif", ".mpo") or Image.registered_extensions().get(suffix) in Image.OPEN


def caption_files(files: list[Path]) -> dict[Path, Path]:
    """The text files, by their path without the suffix."""
    return {file.with_suffix(""): file for file in files if file.suffix.lower() == ".txt"}


def data_files(folder: Path, files: list[Path], suffixes: Collection[str], split: str | None) -> list[Path]:
    """The split's metadata files if the folder has any, or else its other data files."""
    captioned = caption_files(files).keys() & {file.with_suffix("") for file in files if is_image(file)}
    # Downloaders leave pear.json beside pear.jpg and pear.txt.
    found = [file for file in files if file.suffix.lower() in suffixes and file.with_suffix("") not in captioned]
    found = [file for file in found if file.stem.lower() == "metadata"] or found
    splits: dict[str, list[Path]] = {}
    for file in found:
        # The file's own name says most: train.jsonl, llava_train.json, data/train-00000-of-00002.parquet.
        names = [file.stem, *re.split(r"[-_. ]", file.stem), *file.relative_to(folder).parent.parts]
        splits.setdefault(split_among(names, split) or "", []).append(file)
    if unnamed := splits.pop("", None):
        splits.setdefault("train", unnamed)
    return choose_split(splits, split, folder) if splits else []


def split_among(names: Collection[str], split: str | None) -> str | None:
    known = (name if name == split else name.lower() for name in names)
    return next((name for name in known if name == split or name in SPLITS), None)


def read_captioned_images(folder: Path, files: list[Path], split: str | None) -> Iterator[Record | BadRow]:
    splits: dict[str, list[Path]] = {}
    for file in filter(is_image, files):
        splits.setdefault(split_among(file.relative_to(folder).parent.parts, split) or "train", []).append(file)
    if not splits:
        raise InputError(f"{folder} holds neither a data file nor pictures.")
    captions = caption_files(files)
    names = {name for file in files if is_image(file) for name in (file, file.with_suffix(""))}
    if unused := [file for name, file in captions.items() if name not in names]:
        warnings.warn(f"Left out {len(unused)} text file(s) with no picture, such as {unused[0]}.", stacklevel=2)
    for number, image in enumerate(choose_split(splits, split, folder), 1):
        where = f"{folder}, row {number} ({image.relative_to(folder)})"
        if caption := captions.get(image) or captions.get(image.with_suffix("")):
            cells = {"image": image.absolute(), "text": "".join(read_lines(caption)).strip()}
            yield Record(where, cells, folder)
        else:
            yield BadRow(where, f"There is no {image.stem}.txt beside the picture, and no metadata.csv.", "text")
