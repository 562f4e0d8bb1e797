"""Rows of JSON and JSON Lines files. Both are streamed, and numbers keep their digits."""

import json
import re
from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError
from .coco import is_coco, read_coco
from .options import Reading
from .records import BadRow, Record
from .text_files import NOT_TEXT, is_damaged, open_text, read_lines
from .values import JSON, TOO_DEEP

CHUNK = 2**18
SPACE = re.compile(r"\s*")


def read_json(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    """Either suffix is used for a list of rows and for a row on each line, so the first line decides."""
    with open_text(path, reading) as file:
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
    lines = ((line, text) for line, text in enumerate(read_lines(path, reading), 1) if text.strip())
    for number, (line, text) in enumerate(lines, 1):
        where = f"{path}, row {number} (line {line})"
        try:
            row = BadRow(where, NOT_TEXT) if is_damaged(text) else JSON.decode(text.strip().removesuffix(","))
        except json.JSONDecodeError as error:
            row = BadRow(where, json_fault(error))
        except RecursionError:
            row = BadRow(where, TOO_DEEP)
        yield where, row


def json_document(path: Path, reading: Reading) -> Iterator[tuple[str, Any]]:
    """The items of a list, or else values that follow each other."""
    with open_text(path, reading) as file:
        stream = JsonStream(iter(lambda: file.read(CHUNK), ""))
        try:
            for number, (row, text) in enumerate(stream.rows(), 1):
                where = f"{path}, row {number}"
                yield where, BadRow(where, NOT_TEXT) if is_damaged(text) else row
        except json.JSONDecodeError as error:
            fault = f"{json_fault(error)} Expected one list of rows, or a row on each line."
            raise InputError(f"{path}, line {stream.lines_passed + error.lineno}: {fault}") from None
        except RecursionError:
            raise InputError(f"{path}: {TOO_DEEP}") from None


class JsonStream:
    """Feeds `json` a row at a time. The streaming parsers would change the digits of numbers."""

    def __init__(self, chunks: Iterator[str]):
        self.chunks, self.text, self.at, self.lines_passed = chunks, "", 0, 0

    def rows(self) -> Iterator[tuple[Any, str]]:
        """Each row, and the text that it was read from."""
        while self.peek():
            if not self.skip("["):
                yield self.value()
                continue
            while not self.skip("]"):
                yield self.value()
                if not self.skip(",") and self.peek() != "]":
                    raise json.JSONDecodeError("Expecting ',' or ']'", self.text, self.at)

    def value(self) -> tuple[Any, str]:
        self.peek()
        while True:
            try:
                value, end = JSON.raw_decode(self.text, self.at)
            except json.JSONDecodeError as error:
                is_cut = error.msg.startswith("Unterminated") or len(self.text) - error.pos < len("-Infinity\\u0000")
                if not (is_cut and self.read_more()):
                    raise
            else:
                text, self.at = self.text[self.at : end], end
                return value, text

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
            self.text, self.at = self.text[self.at :] + more, 0
        return bool(more)


def json_fault(error: json.JSONDecodeError) -> str:
    return f"Not valid JSON near {error.doc[error.pos : error.pos + 20]!r} ({error.msg.removesuffix(' at')})."
