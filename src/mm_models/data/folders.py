"""Which files of a folder hold the rows of a split, and pictures with their captions in text files."""

import os
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator
from pathlib import Path

from ..errors import InputError
from ..processing.images import as_stored
from .options import Reading
from .pictures import FoundPath, is_image_name
from .records import BadRow, Record
from .splits import choose_split, is_split, split_of
from .text_files import NOT_TEXT, is_damaged, read_lines

HIDDEN = (".", "__MACOSX", "~$")  # left by systems, archivers and Excel
RUN_SUMMARY = "finetune.json"  # marks a folder as a run's output
SCORES = ".scores.json"  # written by `evaluate`
NAMES_SHOWN = 8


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


def data_files(folder: Path, suffixes: Collection[str], reading: Reading) -> list[Path]:
    found = [file for file in walk(folder, reading) if file.suffix.lower() in suffixes]
    found = [file for file in found if not file.name.endswith(SCORES)]
    if reading.answers == "ignored":  # what earlier batch runs wrote is no input to the next
        found = [file for file in found if not ledger_of(file).exists()]
    if any(file.suffix.lower() == ".json" for file in found):  # downloaders leave pear.json beside pear.jpg
        stems = {file.with_suffix("") for file in found if file.suffix.lower() == ".json"}
        stems = stems.intersection(file.with_suffix("") for file in walk(folder, reading) if is_image_name(file.name))
        if reading.answers != "ignored":
            stems = {stem for stem in stems if caption_beside(stem.with_name(f"{stem.name}.json"))}
        found = [file for file in found if file.with_suffix("") not in stems]
    return found


def files_of_split(folder: Path, found: list[Path], reading: Reading) -> list[Path]:
    """The split's metadata files if the folder has any, or else its other data files."""
    listed = [file for file in found if file.stem.lower() == "metadata"] or found
    splits = by_split(folder, listed, reading, identity, by_name=True)
    unnamed = splits.pop("", [])
    if unnamed and "train" not in splits:
        splits["train"], unnamed = unnamed, []
    chosen = choose_split(splits, reading.split, folder)
    placed = {file for files in splits.values() for file in files}
    lines = {f"{split} ({'read' if split == chosen else 'not read'})": files for split, files in splits.items()}
    lines["left out"] = [file for file in found if file not in placed]
    reading.tell(f"Files of {folder}: " + "; ".join(f"{key}: {names(of, folder)}" for key, of in lines.items() if of))
    if unnamed and chosen == "train":
        reading.warn("unnamed", f"Left out {names(unnamed, folder)}. To read such a file, put 'train' in its name.")
    if len({file.with_suffix("") for file in splits[chosen]}) < len(splits[chosen]):
        reading.warn("twins", f"Files of {folder} differ only in their suffix. If they hold the same rows, name one.")
    return splits[chosen]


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


def read_pictures(folder: Path, reading: Reading) -> Iterator[Record]:
    """A row for each picture, with no caption. Unless a split is asked for, all are read."""
    number = 0
    for file in walk(folder, reading):
        name = file.relative_to(folder)
        if not (is_image_name(file.name) or file.suffix.lower() in reading.documents):
            continue
        if reading.split and not is_split(split_of(name, reading.split, by_name=False) or "train", reading.split):
            continue
        number += 1
        yield Record(f"{folder}, row {number} ({name})", {"image": FoundPath(name)}, folder)
    if not number:
        raise InputError(f"{folder} holds neither a data file nor pictures{' of that `split`' * bool(reading.split)}.")


def read_captioned_images(folder: Path, reading: Reading) -> Iterator[Record | BadRow]:
    files = list(walk(folder, reading))
    captions = {file: caption_beside(file) for file in files if is_image_name(file.name)}
    if not captions:
        raise InputError(f"{folder} holds neither a data file nor pictures.")
    paired = set(captions.values())
    if unused := [file for file in files if file.suffix.lower() == ".txt" and file not in paired]:
        reading.warn("captions", f"Left out {len(unused)} text file(s) with no picture, such as {unused[0]}.")
    splits = by_split(
        folder, captions, reading, lambda file: (identity(file), identity(captions[file] or file)), by_name=False
    )
    if unnamed := splits.pop("", None):
        splits["train"] = sorted(splits.get("train", []) + unnamed)
    chosen = choose_split(splits, reading.split, folder)
    counts = (
        f"{split} ({'read' if split == chosen else 'not read'}): {len(images)} in "
        f"{names(list(dict.fromkeys(image.parent for image in images)), folder)}"
        for split, images in splits.items()
    )
    reading.tell(f"Pictures of {folder}: {'; '.join(counts)}")
    for number, image in enumerate(splits[chosen], 1):
        where = f"{folder}, row {number} ({image.relative_to(folder)})"
        if caption := captions[image]:
            text = "".join(read_lines(caption, reading)).strip()
            cells = {"image": FoundPath(image.relative_to(folder)), "text": text}
            yield BadRow(where, NOT_TEXT, "text") if is_damaged(text) else Record(where, cells, folder)
        elif reading.answers == "optional":
            yield Record(where, {"image": FoundPath(image.relative_to(folder))}, folder)
        else:
            yield BadRow(where, f"There is no {image.stem}.txt beside the picture, and no metadata.csv.", "text")
