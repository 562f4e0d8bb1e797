"""The fields of one row, found under the user's column names and read as text, lists or checked pictures."""

from collections.abc import Iterable
from functools import cached_property
from typing import Any

from ..processing.messages import as_list, checked_text
from .options import STAND_INS, Reading, field_named, folded
from .pictures import ImageFile, Pictures
from .records import FieldError, Record, blame
from .values import as_json, as_text, is_blank, is_structure, parsed


def columns_by_field(columns: Iterable[str], reading: Reading) -> dict[str, list[str]]:
    """For each of our names, the columns that may hold it. Any other column goes by its own name."""
    found: dict[str, list[str]] = {}
    taken = reading.unread.union(map(folded, reading.mapped.values()))
    for column in columns:
        if folded(column) not in taken:
            found.setdefault(field_named(column), []).append(column)
    for name, theirs in reading.mapped.items():
        if matches := [column for column in columns if folded(column) == folded(theirs)]:
            found[name] = [theirs] if theirs in matches else matches
    return found


class Fields:
    def __init__(self, record: Record, columns: dict[str, list[str]], reading: Reading, pictures: Pictures):
        self.record, self.cells, self.columns = record, record.cells, columns
        self.reading, self.pictures = reading, pictures
        self.filled = {
            name: filled
            for name, candidates in columns.items()
            if (filled := [column for column in candidates if not is_blank(self.cells[column])])
        }
        self.used: set[str] = set()

    def has(self, name: str) -> bool:
        return name in self.filled

    def wants(self, name: str) -> bool:
        """Whether to read this part of the answer."""
        return self.reading.answers == "required" or (self.reading.answers == "optional" and self.has(name))

    def first_of(self, names: tuple[str, ...]) -> str:
        """Of fields that play one part, the one that the user mapped, else one that is filled, else one that exists."""
        return max(names, key=lambda name: (name in self.reading.mapped, self.has(name), name in self.columns))

    def unused(self) -> dict[str, Any]:
        return {name: self.cells[columns[0]] for name, columns in self.filled.items() if name not in self.used}

    def candidates(self, name: str) -> list[str]:
        filled = self.filled.get(name, [])
        return [column for column in filled if folded(column) not in STAND_INS] or filled[:1]

    def column(self, name: str) -> str:
        """The user's name for the field."""
        return (self.candidates(name) or self.columns.get(name) or [name])[0]

    def value(self, name: str) -> Any:
        if name not in self.columns:
            raise FieldError(name, f"The row has no such column, only {list(self.cells)}. {mapping_hint(name)}")
        filled = self.candidates(name)
        if not filled:
            raise FieldError(self.column(name), "It is empty.")
        if len(filled) > 1:
            raise FieldError(filled[0], f"The row also has {filled[1]!r}. {mapping_hint(name)}")
        self.used.add(name)
        return self.cells[filled[0]]

    def text(self, name: str) -> str:
        value = self.value(name)
        with blame(self.column(name)):
            return checked_text(as_text(value), "this field")

    def answer(self, name: str) -> str:
        """Text, or a JSON object written out."""
        value = self.value(name)
        with blame(self.column(name)):
            return checked_text(as_json(value) if is_structure(value) else as_text(value), "this field")

    def nested(self, name: str) -> Any:
        value = parsed(self.value(name))
        if isinstance(value, str):
            raise FieldError(self.column(name), f"Expected a list, but got the text {value[:60]!r}.")
        return value

    def images(self, name: str) -> list[ImageFile]:
        value = self.value(name)
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = self.nested(name)
        with blame(self.column(name)):
            return [self.image(source) for source in as_list(value)]

    @cached_property
    def any_images(self) -> list[ImageFile]:
        return self.images("image") if self.has("image") else []

    def some_images(self, name: str) -> list[ImageFile]:
        if not (images := self.images(name)):
            raise FieldError(self.column(name), "It is empty.")
        return images

    def one_image(self, name: str) -> ImageFile:
        images = self.images(name)
        if len(images) != 1:
            raise FieldError(self.column(name), f"Expected one picture, but got {len(images)}.")
        return images[0]

    def image(self, source: Any) -> ImageFile:
        return self.pictures.read(source, self.record.folder)


def mapping_hint(name: str) -> str:
    return f'Say which column to use with columns={{"{name}": ...}}.'


def unread_hint(column: str) -> str:
    return f'If the column means nothing, pass columns={{"{column}": None}}.'
