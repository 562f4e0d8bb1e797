"""The fields of one row, found under the user's column names and read as text, lists or checked pictures."""

import ast
import json
import math
import os
import zlib
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from PIL import Image

from ..errors import InputError
from ..processing.images import URL_SCHEMES, read_picture
from ..processing.messages import as_list, checked_text
from .records import FieldError, Record, blame
from .text_files import parse_json

FIELDS = (
    *("messages", "conversations", "system", "image"),
    *("question", "answer", "text", "source", "instruction", "target", "label", "points"),
)
SYNONYMS = {"images": "image", "file_name": "image"}


class ImageFile(NamedTuple):
    """A picture that is known to be readable. Its pixels are not kept."""

    path: str | None
    content: bytes | None
    size: tuple[int, int]
    checksum: int


def check_image(path: str | None, content: bytes | None = None) -> ImageFile:
    image = read_picture({"path": path, "bytes": content})  # only decoding finds a truncated file
    return ImageFile(path, content, image.size, zlib.crc32(image.tobytes()))


def folded(column: str) -> str:
    return column.strip().casefold()


def field_named(column: str) -> str:
    return SYNONYMS.get(folded(column), folded(column))


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


class Fields:
    def __init__(self, record: Record, columns: Mapping[str, str], check_file: Callable[[str], ImageFile]):
        self.cells, self.folder, self.check_file = record.cells, record.folder, check_file
        self.columns: dict[str, list[str]] = {}  # for each of our names, the row's columns that may hold it
        taken = set(map(folded, columns.values()))
        for column in self.cells:
            if folded(column) not in taken:
                self.columns.setdefault(field_named(column), []).append(column)
        for name, theirs in columns.items():
            if found := [column for column in self.cells if folded(column) == folded(theirs)]:
                self.columns[name] = [theirs] if theirs in found else found

    def filled_columns(self, name: str) -> list[str]:
        return [column for column in self.columns.get(name, ()) if not is_blank(self.cells[column])]

    def has(self, name: str) -> bool:
        return bool(self.filled_columns(name))

    def column(self, name: str) -> str:
        """The user's name for the field."""
        return (self.filled_columns(name) or self.columns.get(name) or [name])[0]

    def value(self, name: str) -> Any:
        if name not in self.columns:
            raise FieldError(name, f"The row has no such column, only {list(self.cells)}. {mapping_hint(name)}")
        filled = self.filled_columns(name)
        if not filled:
            raise FieldError(self.column(name), "It is empty.")
        if len(filled) > 1:
            # Beside a column of pictures, `file_name` only says where they came from.
            filled = [column for column in filled if folded(column) != "file_name"] or filled
        if len(filled) > 1:
            raise FieldError(filled[0], f"The row also has {filled[1]!r}. {mapping_hint(name)}")
        return self.cells[filled[0]]

    def text(self, name: str) -> str:
        value = self.value(name)
        if type(value) in (int, float):
            return str(value)
        if not isinstance(value, str):
            raise FieldError(self.column(name), f"Expected text, but got {type(value).__name__}.")
        with blame(self.column(name)):
            return checked_text(value, "this field")

    def nested(self, name: str) -> Any:
        """A list or a dict, which a table may hold written out as JSON or, if pandas saved it, as Python."""
        value = self.value(name)
        if not isinstance(value, str):
            return value
        try:
            return parse_json(value)
        except json.JSONDecodeError:
            try:
                return ast.literal_eval(value)
            except (ValueError, SyntaxError, TypeError):
                raise FieldError(self.column(name), f"Expected a list, but got the text {value[:60]!r}.") from None

    def images(self, name: str) -> list[ImageFile]:
        value = self.value(name)
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = self.nested(name)
        with blame(self.column(name)):
            return [self.image(source) for source in as_list(value)]

    def image(self, source: Any) -> ImageFile:
        if isinstance(source, Image.Image):  # made by a data set's transform, so there is no file to point to
            source = datasets.Image().encode_example(read_picture(source))
        if isinstance(source, Mapping):
            if isinstance(source.get("bytes"), bytes):
                return check_image(source.get("path"), source["bytes"])
            source = source.get("path") or source.get("url") or source
        if isinstance(source, bytes):
            return check_image(None, source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a picture's path, URL or bytes, but got {source!r:.60}.")
        return self.check_file(self.locate(os.fspath(source).strip()))

    def locate(self, written: str) -> str:
        """An absolute path or a URL, so that the picture is found from any working directory."""
        if written.lower().startswith(URL_SCHEMES):
            return written
        path = self.folder / os.path.expanduser(written)  # noqa: PTH111 (Path.expanduser raises on "~draft.png")
        if "\\" in written and not path.exists():  # written on Windows
            path = self.folder / Path(written.replace("\\", "/"))
        return checked_text(str(path.absolute()), "the path")


def mapping_hint(name: str) -> str:
    return f'Say which column to use with columns={{"{name}": ...}}.'
