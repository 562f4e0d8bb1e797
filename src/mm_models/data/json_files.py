"""Rows of JSON, JSON Lines and COCO files. Lists are streamed, and numbers keep their digits."""

import json
import logging
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from .options import Reading
from .tables import filled_lines
from .values import JSON, TOO_DEEP, BadRow, Record

CHUNK = 2**18  # characters
SPACE = re.compile(r"\s*")


def read_json(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    """Either suffix is used for a list of rows and for a row on each line, so the first line decides."""
    with reading.open_text(path) as file:
        first = file.read(CHUNK).lstrip().partition("\n")[0].strip()
    whole_row = first.startswith("{") and (first.endswith("}") or path.suffix.lower() != ".json") and first != "{"
    by_lines = whole_row or not (first.startswith(("[", "{")) or path.suffix.lower() == ".json")
    for where, row in (json_lines if by_lines else json_document)(path, reading):
        if isinstance(row, BadRow):
            yield row
        elif is_coco(row):
            yield from read_coco(row, path, reading)
        elif wrapped := wrapped_rows(row, reading):
            yield from (json_record(item, f"{where}, item {n}", path) for n, item in enumerate(wrapped, 1))
        elif type(row) is str and reading.task == "draw":  # not a Number
            yield Record(where, {"prompt": row}, path.parent)
        else:
            yield json_record(row, where, path)


def json_record(row: Any, where: str, path: Path) -> Record | BadRow:
    if isinstance(row, dict):
        return Record(where, row, path.parent)
    return BadRow(where, 'A row must be a JSON object such as {"messages": [...]}.')


def wrapped_rows(row: Any, reading: Reading) -> list[Any]:
    """The rows of {"version": 1, "data": [...]}."""
    if not isinstance(row, dict) or any(map(reading.knows, row)):
        return []
    lists = [value for value in row.values() if isinstance(value, list) and value and isinstance(value[0], dict)]
    return lists[0] if len(lists) == 1 else []


def json_lines(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    for where, text in filled_lines(path, reading):
        try:
            row = JSON.decode(text.removesuffix(","))
        except json.JSONDecodeError as error:
            row = BadRow(where, json_fault(error))
        except RecursionError:
            row = BadRow(where, TOO_DEEP)
        yield where, row


def json_document(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """The items of a list, or else values that follow each other."""
    with reading.open_text(path) as file:
        stream = JsonStream(iter(lambda: file.read(CHUNK), ""))
        try:
            yield from ((f"{path}, row {number}", row) for number, row in enumerate(stream.rows(), 1))
        except json.JSONDecodeError as error:
            fault = f"{json_fault(error)} Expected one list of rows, or a row on each line."
            raise InputError(f"{path}, line {stream.lines_passed + error.lineno}: {fault}") from None
        except RecursionError:
            raise InputError(f"{path}: {TOO_DEEP}") from None


class JsonStream:
    """Feeds `json` a row at a time. The streaming parsers would change the digits of numbers."""

    def __init__(self, chunks: Iterator[str]):
        self.chunks = chunks
        self.text = ""
        self.at = self.lines_passed = 0

    def rows(self) -> Iterator[Any]:
        while self.peek():
            if not self.skip("["):
                yield self.value()
                continue
            while not self.skip("]"):
                yield self.value()
                if not self.skip(",") and self.peek() != "]":
                    raise json.JSONDecodeError("Expecting ',' or ']'", self.text, self.at)

    def value(self) -> Any:
        self.peek()
        while True:
            try:
                value, self.at = JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos < len("-Infinity\\u0000")
                if not (is_cut and self.read_more()):
                    raise
            else:
                return value

    def skip(self, character: str) -> bool:
        found = self.peek() == character
        self.at += found
        return found

    def peek(self) -> str:
        """The next character that is not space, or "" at the end."""
        while True:
            self.at = SPACE.match(self.text, self.at).end()  # type: ignore[union-attr]
            if self.at < len(self.text) or not self.read_more():
                return self.text[self.at : self.at + 1]

    def read_more(self) -> bool:
        """At least as much again as is waiting, so that a huge row is tried only a few times."""
        more = "".join(islice(self.chunks, 1 + 3 * (len(self.text) - self.at) // CHUNK))
        if more:
            self.lines_passed += self.text.count("\n", 0, self.at)
            self.text = self.text[self.at :] + more
            self.at = 0
        return bool(more)


def json_fault(error: json.JSONDecodeError) -> str:
    return f"Not valid JSON near {error.doc[error.pos : error.pos + 20]!r} ({error.msg.removesuffix(' at')})."


def is_coco(document: Any) -> bool:
    if not isinstance(document, dict) or not isinstance(document.get("annotations"), list):
        return False
    images = document.get("images")
    return isinstance(images, list) and all(isinstance(image, dict) and "id" in image for image in images)


def read_coco(document: dict[str, Any], path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    try:
        yield from coco_rows(document, path, reading)
    except (KeyError, TypeError, ValueError, AttributeError) as error:
        cause = f"it lacks the key or id {error}" if isinstance(error, KeyError) else error
        raise InputError(f"Cannot read {path} as COCO annotations: {cause}") from error


def coco_rows(document: dict[str, Any], path: Path, reading: Reading) -> Iterator[Record]:
    images = {image["id"]: image for image in document["images"]}
    labels = {category["id"]: category["name"] for category in document.get("categories") or []}
    folder = picture_folder(path, next((image["file_name"] for image in images.values()), ""))
    groups: dict[tuple[Any, Any], list[dict[str, Any]]] = {}
    for number, annotation in enumerate(document["annotations"], 1):
        if "caption" in annotation:
            cells = {"image": images[annotation["image_id"]]["file_name"], "text": annotation["caption"].strip()}
            yield Record(f"{path}, annotation {number}", cells, folder)
        else:
            groups.setdefault((annotation["image_id"], annotation["category_id"]), []).append(annotation)
    crowds = 0
    for (image_id, category_id), annotations in groups.items():
        # A crowd is one box around many objects, so any answer would miss most of them.
        if any(str(annotation.get("iscrowd")) in ("1", "True") for annotation in annotations):
            crowds += 1
            continue
        image = images[image_id]
        label = labels[category_id]
        boxes = [corners(*map(float, annotation["bbox"])) for annotation in annotations]
        frame = (float(image["width"]), float(image["height"])) if "width" in image else None
        cells = {"image": image["file_name"], "label": label, "boxes": boxes}
        yield Record(f"{path}, image {image_id}, category {label!r}", cells, folder, "pixels", frame)
    if crowds:
        reading.tell(f"Left out {crowds} row(s) of {path} whose objects are marked as a crowd.", logging.WARNING)


def corners(left: float, top: float, width: float, height: float) -> list[float]:
    return [left, top, left + width, top + height]


def picture_folder(path: Path, first_name: str) -> Path:
    """annotations/captions_val2017.json describes val2017/, and other tools write the file beside the pictures."""
    split = path.stem.rpartition("_")[2]
    homes = [path.parent]
    if path.absolute().parent.name == "annotations":
        homes.append(path.absolute().parent.parent)
    candidates = (home / below for home in homes for below in ("", split, f"images/{split}", "images", "data"))
    return next((folder for folder in candidates if (folder / first_name).is_file()), path.parent)
