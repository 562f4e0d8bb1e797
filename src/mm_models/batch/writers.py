"""Rows written one at a time as JSON Lines, CSV or Parquet."""

import csv
import json
import re
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa
from pyarrow import parquet

Cells = Mapping[str, Any]  # values of the types that JSON has
Columns = Mapping[str, set[str]]  # in order, each with the kinds of its values

FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]|[\t\r]")  # noqa: RUF001 (Asian spreadsheets obey the wide signs too)
NUMBER = re.compile(r"[+-]?(\d+([.,]\d*)?|[.,]\d+)([eE][+-]?\d+)?")
GROUP_ROWS = 1000
ARROW_TYPES = [({"bool"}, pa.bool_()), ({"int", "long"}, pa.int64()), ({"int", "float"}, pa.float64())]


def kind_of(value: Any) -> str:
    if type(value) is int and abs(value) > 2**53:  # which a float would round
        return "long" if abs(value) < 2**63 else "str"
    return type(value).__name__


def write_json_lines(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    with path.open("w", encoding="utf-8", buffering=1) as file:
        for row in rows:
            file.write(json.dumps({column: row.get(column) for column in columns}, ensure_ascii=False) + "\n")


def write_csv(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    # Without the byte-order mark, Excel would read it in the system's code page.
    with path.open("w", encoding="utf-8-sig", newline="", buffering=1) as file:
        writer = csv.writer(file)
        writer.writerow(map(harmless, columns))
        writer.writerows([harmless(as_cell(row.get(column)) or "") for column in columns] for row in rows)


def harmless(cell: str) -> str:
    """Spreadsheets take what follows an apostrophe for text."""
    return f"'{cell}" if FORMULA.match(cell) and not NUMBER.fullmatch(cell) else cell


def as_cell(value: Any) -> str | None:
    return value if value is None or isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def write_parquet(path: Path, columns: Columns, rows: Iterable[Cells]) -> None:
    schema = pa.schema({column: arrow_type(kinds) for column, kinds in columns.items()})
    texts = {column.name for column in schema if column.type == pa.string()}
    typed = ({name: as_cell(value) if name in texts else value for name, value in row.items()} for row in rows)
    with parquet.ParquetWriter(path, schema) as writer:
        while group := list(islice(typed, GROUP_ROWS)):
            writer.write_table(pa.Table.from_pylist(group, schema))


def arrow_type(kinds: set[str]) -> pa.DataType:
    """Text, unless all values are numbers or all are truth values."""
    kinds = kinds - {"NoneType"}
    return next((found for fitting, found in ARROW_TYPES if kinds and kinds <= fitting), pa.string())


WRITERS: dict[str, Callable[[Path, Columns, Iterable[Cells]], None]] = {
    ".jsonl": write_json_lines,
    ".csv": write_csv,
    ".parquet": write_parquet,
}
