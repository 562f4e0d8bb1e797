"""The values of cells: JSON whose numbers keep their digits, and the ways back to text and to plain JSON."""

import ast
import datetime
import json
import math
from collections.abc import Mapping
from contextlib import suppress
from decimal import Decimal
from pathlib import PurePath
from typing import Any

from ..errors import InputError

DEEPEST = 100  # far beyond any real row, and far within Python's stack
TOO_DEEP = "Its JSON is nested too deeply."


class Number(str):
    """A number as its file wrote it, so that the answer 1.50 keeps its zero."""

    __slots__ = ()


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
    raise InputError(f"Expected text, but got {type(value).__name__}.")


def is_structure(value: Any) -> bool:
    """A JSON object, or a list of them. A list of texts may as well mean several answers to choose from."""
    return isinstance(value, Mapping) or (isinstance(value, list) and all(isinstance(item, Mapping) for item in value))


def as_json(value: Any, depth: int = 0) -> str:
    """On one line, with the keys in their order, and letters and digits as they were written."""
    if depth > DEEPEST:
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
    if depth > DEEPEST:
        return None
    if isinstance(value, Mapping):
        return {json_safe(str(key)): json_safe(item, depth + 1) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [json_safe(item, depth + 1) for item in value]
    if isinstance(value, Number | Decimal):
        whole = str(value).lstrip("-").isdecimal() and len(str(value)) < DEEPEST
        return int(value) if whole else json_safe(float(value))
    if isinstance(value, str | PurePath | datetime.date | datetime.time | datetime.timedelta):
        return str(value).encode(errors="backslashreplace").decode()
    if isinstance(value, float):
        return value if math.isfinite(value) else None
    return value if isinstance(value, int) else None
