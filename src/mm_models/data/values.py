"""Rows as they were found, their faults, and their values: JSON whose numbers keep their digits."""

import ast
import datetime
import json
import math
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from decimal import Decimal
from pathlib import Path, PurePath
from typing import Any, NamedTuple

from ..errors import InputError, printable

MAX_DEPTH = 100  # far beyond any real row, and far within Python's stack
MAX_BAD_ROWS = 20
TOO_DEEP = "Its JSON is nested too deeply."


class Number(str):
    """A number as its file wrote it, so that the answer 1.50 keeps its zero."""

    __slots__ = ()


@dataclass(frozen=True)
class UnknownFormat:
    """A workbook's number or date whose spelling on the screen we cannot tell."""

    stored: str
    remedy: str


JSON = json.JSONDecoder(parse_int=Number, parse_float=Number)


def is_blank(value: Any) -> bool:
    if isinstance(value, str):
        return not value.strip()
    return value is None or (isinstance(value, float) and math.isnan(value))


def parsed(value: Any) -> Any:
    """A list or a dict, which a table may hold written out as JSON or, if pandas saved it, as Python.

    Any other text stays as it is.
    """
    if isinstance(value, str) and value.lstrip().startswith(("[", "{", "(")):
        with suppress(ValueError, RecursionError):
            return JSON.decode(value)
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return ast.literal_eval(value.strip())
    return value


def as_rows(value: Any) -> Any:
    """Many Hub data sets store a list of dicts as a dict of lists."""
    if isinstance(value, Mapping) and value and all(isinstance(column, list) for column in value.values()):
        return [dict(zip(value, values, strict=True)) for values in zip(*value.values(), strict=True)]
    return value


def as_text(value: Any) -> str:
    if isinstance(value, bool):
        return json.dumps(value)
    if isinstance(value, str | int | float | Decimal | datetime.date | datetime.time):
        return str(value)
    if isinstance(value, UnknownFormat):
        raise InputError(f"Cannot tell how the workbook shows {value.stored}. {value.remedy}")
    hint = " Give each item a row of its own." if isinstance(value, list) else ""
    raise InputError(f"Expected text, but got {type(value).__name__}.{hint}")


def is_structure(value: Any) -> bool:
    """A JSON object, or a list of them. A list of texts may as well mean several answers to choose from."""
    return isinstance(value, Mapping) or (isinstance(value, list) and all(isinstance(item, Mapping) for item in value))


def as_json(value: Any, depth: int = 0) -> str:
    """On one line, with the keys in their order, and letters and digits as they were written."""
    if depth > MAX_DEPTH:
        raise InputError(TOO_DEEP)
    if isinstance(value, Mapping):
        return "{" + ", ".join(f"{as_json(str(key))}: {as_json(item, depth + 1)}" for key, item in value.items()) + "}"
    if isinstance(value, list | tuple):
        return "[" + ", ".join(as_json(item, depth + 1) for item in value) + "]"
    if isinstance(value, Number | Decimal):
        return str(value)
    if isinstance(value, datetime.date | datetime.time | str):
        return json.dumps(str(value), ensure_ascii=False)
    if value is None or isinstance(value, int | float):
        return json.dumps(json_safe(value))
    raise InputError(f"Expected JSON, but it holds {type(value).__name__}.")


def json_safe(value: Any, depth: int = 0) -> Any:
    """What any JSON writer takes. Pictures, and all else that JSON lacks, become None."""
    if depth > MAX_DEPTH:
        return None
    if isinstance(value, UnknownFormat):
        return value.stored
    if isinstance(value, Mapping):
        return {json_safe(str(key)): json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item, depth + 1) for item in value]
    if isinstance(value, Number | Decimal):
        whole = str(value).lstrip("-").isdecimal() and len(str(value)) < MAX_DEPTH
        return int(value) if whole else json_safe(float(value))
    if isinstance(value, str | PurePath | datetime.date | datetime.time | datetime.timedelta):
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None


class BadRow(NamedTuple):
    where: str
    cause: str
    field: str | None = None

    @property
    def fault(self) -> str:
        return printable(f"Field {self.field!r}: {self.cause}" if self.field else self.cause)


class Record(NamedTuple):
    where: str  # such as "train.csv, row 2 (line 3)"
    cells: dict[str, Any]
    folder: Path  # where its relative picture paths start
    unit: str | None = None  # of its points, if its format fixes one
    frame: tuple[float, float] | None = None  # the width and height that its points count in, if its file says
    names: tuple[tuple[str, str], ...] = ()  # our fields, with the columns that hold them in its benchmark's layout
    meant: dict[str, Any] | None = None  # what cells stand for, where its benchmark abbreviates them


class FieldError(Exception):
    def __init__(self, field: str, cause: str):
        self.field = field
        self.cause = cause


@contextmanager
def blame(field: str) -> Iterator[None]:
    """Tie the errors of the readers in `processing` to the field that is being read."""
    try:
        yield
    except (ValueError, FileNotFoundError) as error:
        raise FieldError(field, str(error)) from error


def report(bad_rows: list[BadRow]) -> str:
    """A line for each fault. Rows with the very same fault share a line."""
    places: dict[tuple[str | None, str], list[str]] = {}
    for row in bad_rows:
        places.setdefault((row.field, row.cause), []).append(row.where)
    lines = []
    for (field, cause), (first, *others) in places.items():
        lines.append(f"{first}, field {field!r}: {cause}" if field else f"{first}: {cause}")
        if others:
            more = f" and {len(others) - 3} more" if len(others) > 3 else ""
            lines.append(f"  The same in {'; '.join(others[:3])}{more}.")
    if len(bad_rows) >= MAX_BAD_ROWS:
        lines.append(f"Stopped checking after {MAX_BAD_ROWS} bad rows.")
    return printable("\n".join(lines))
