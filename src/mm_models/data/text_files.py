"""Rows of CSV, TSV, JSON and JSON Lines files, with every value as it was typed.

Arrow's readers would guess a type for each column, which changes answers such as 007 or 2024-01-02, and they
cannot say which line a row came from.
"""

import csv
import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from ..errors import InputError
from .records import BadRow, Record

DELIMITERS = ",;\t|"
LARGEST_CELL = 2**31 - 1  # a cell may hold a whole picture as a data: URL


def read_lines(path: Path) -> Iterator[str]:
    with path.open(encoding="utf-8-sig") as file:
        try:
            yield from file
        except UnicodeDecodeError as error:
            near = error.object[max(0, error.start - 20) : error.end + 20]
            raise InputError(f"{path} is not UTF-8 text (near {near!r}). Save it as UTF-8.") from None


def read_csv(path: Path) -> Iterator[Record | BadRow]:
    rows = split_cells(path)
    _, header = next(rows, (0, []))
    if repeated := [name for name in header if name and header.count(name) > 1]:
        raise InputError(f"{path} has two columns named {repeated[0]!r} in its first line, the header.")
    for number, (line, cells) in enumerate(rows, 1):
        where = f"{path}, row {number} (line {line})"
        # Spreadsheets end rows with empty cells, and pandas starts them with an unnamed index.
        if width(cells) > width(header):
            cause = f"It has {width(cells)} cells, but the header {header} has {width(header)}."
            yield BadRow(where, f"{cause} The header must come first, and text that holds the separator needs quotes.")
        else:
            cells += [""] * (len(header) - len(cells))
            yield Record(where, {name: cell for name, cell in zip(header, cells, strict=False) if name}, path.parent)


def width(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell), default=0)


def split_cells(path: Path) -> Iterator[tuple[int, list[str]]]:
    """The cells of each row that is not blank, with the line on which it starts."""
    first = next((line for line in read_lines(path) if line.strip()), "")
    delimiter = max(("\t" if path.suffix.lower() == ".tsv" else ",") + DELIMITERS, key=first.count)
    csv.field_size_limit(LARGEST_CELL)
    reader = csv.reader(read_lines(path), delimiter=delimiter, skipinitialspace=True, strict=True)
    line = 1
    try:
        for row in reader:
            cells = [cell.strip() for cell in row]
            if any(cells) and not (line == 1 and first.startswith("sep=")):  # Excel's note on the separator
                yield line, cells
            line = reader.line_num + 1
    except csv.Error as error:
        raise InputError(
            f"{path}, line {line}: A cell starts with a quote but does not end with one ({error}). "
            'Put the whole cell in quotes and double the quotes inside it: """Hi"" she said".'
        ) from None


def parse_json(text: str) -> Any:
    """Numbers stay text, so that the answer 1.50 keeps its zero."""
    return json.loads(text, parse_int=str, parse_float=str)


def read_json(path: Path) -> Iterator[Record | BadRow]:
    """Either suffix is used for a list of rows and for a row on each line, so the first line decides."""
    first = next((line.strip() for line in read_lines(path) if line.strip()), "")
    whole_row = first.startswith("{") and first.endswith("}")
    if first and not whole_row and (first.startswith("[") or path.suffix.lower() == ".json"):
        return read_json_document(path)
    return read_json_lines(path)


def read_json_document(path: Path) -> Iterator[Record | BadRow]:
    try:
        document = parse_json("".join(read_lines(path)))
    except json.JSONDecodeError as error:
        raise InputError(
            f"{path}, line {error.lineno}: {json_fault(error)} Expected one list of rows, or a row on each line."
        ) from None
    for number, row in enumerate(document if isinstance(document, list) else [document], 1):
        yield json_record(row, f"{path}, row {number}", path.parent)


def read_json_lines(path: Path) -> Iterator[Record | BadRow]:
    lines = ((line, text) for line, text in enumerate(read_lines(path), 1) if text.strip())
    for number, (line, text) in enumerate(lines, 1):
        where = f"{path}, row {number} (line {line})"
        try:
            yield json_record(parse_json(text.rstrip()), where, path.parent)
        except json.JSONDecodeError as error:
            yield BadRow(where, json_fault(error))


def json_record(row: Any, where: str, folder: Path) -> Record | BadRow:
    if isinstance(row, dict):
        return Record(where, row, folder)
    return BadRow(where, 'A row must be a JSON object such as {"messages": [...]}.')


def json_fault(error: json.JSONDecodeError) -> str:
    return f"Not valid JSON at column {error.colno} ({error.msg.removesuffix(' at')})."
