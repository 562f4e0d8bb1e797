"""Rows of CSV and Parquet files, of `datasets` objects, of DataFrames and of lists.

CSV is read by `csv`. Arrow's reader would guess a type for each column, which changes answers such as 007 or
2024-01-02, and cannot say which line a row came from.
"""

import csv
import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
from pyarrow import parquet

from ..errors import InputError
from .options import Reading
from .pictures import is_image_name, looks_like_picture
from .values import JSON, BadRow, Record

HEADER_WITHIN = 20  # lines that are not blank
DELIMITERS = ",;\t|"
MAX_CELL_LENGTH = 2**31 - 1  # a cell may hold a whole picture as a data: URL
# Excel's note on the separator, and the fence around a table that was copied from a chat.
NOT_A_ROW = re.compile(r"sep=.\s*|```\w*\s*")
# A batch run puts an apostrophe before whatever a spreadsheet would take for a formula.
PROTECTED = re.compile(r"\A'(?='*(?:\s*[=+\-@＝＋－＠]|[\t\r\n]))")  # noqa: RUF001
STRAY_QUOTE = (
    "A cell starts with a quote but does not end with one. "
    'Put the whole cell in quotes and double the quotes inside it: """Hi"" she said".'
)
BATCH_ROWS = 32
READ_BUFFER = 2**20
NARROW_FLOATS = {pa.float16(): np.float16, pa.float32(): np.float32}


class GridLine(NamedTuple):
    number: int
    cells: list[Any]


def read_lines(path: Path, reading: Reading) -> Iterator[str]:
    with reading.open_text(path) as file:
        yield from (line.removeprefix("\ufeff") for line in file)  # files that were joined keep each one's mark


def filled_lines(path: Path, reading: Reading) -> Iterator[tuple[str, str]]:
    """Where each line is that is not blank, and its text."""
    lines = ((line, text.strip()) for line, text in enumerate(read_lines(path, reading), 1) if text.strip())
    return ((f"{path}, row {number} (line {line})", text) for number, (line, text) in enumerate(lines, 1))


def read_csv(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    lines = read_lines(path, reading)
    top = list(islice(lines, 5 * HEADER_WITHIN))
    delimiter = delimiter_of(top, "\t" if path.suffix.lower() == ".tsv" else ",", reading)
    for row in read_grid(split_cells(chain(top, lines), delimiter, path), str(path), path.parent, reading):
        if isinstance(row, Record) and "error" in row.cells and row.cells.keys() & {"answer", "drawing"}:
            cells = {PROTECTED.sub("", column): PROTECTED.sub("", cell) for column, cell in row.cells.items()}
            row = row._replace(cells=cells)
        yield row


def delimiter_of(top: list[str], usual: str, reading: Reading) -> str:
    """The one that uncovers a header, or else the one that the first line has most of."""
    lines = [line[:10_000] for line in top if line.strip()][:HEADER_WITHIN] or [""]

    def fit(delimiter: str) -> tuple[int, int]:
        known = [known_names([cell.strip(' \n"') for cell in line.split(delimiter)], reading) for line in lines]
        return max(known), lines[known.index(max(known))].count(delimiter)

    return max(usual + DELIMITERS, key=fit)


def split_cells(lines: Iterable[str], delimiter: str, path: Path) -> Iterator[GridLine]:
    csv.field_size_limit(MAX_CELL_LENGTH)
    rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=True)
    number = 1
    try:
        for cells in rows:
            if any(holds_rows(cell, delimiter, len(cells)) for cell in cells):
                raise csv.Error
            if not NOT_A_ROW.fullmatch(delimiter.join(cells)):
                yield GridLine(number, [cell.strip() for cell in cells])
            number = rows.line_num + 1
    except csv.Error:
        raise InputError(f"{path}, line {number}: {STRAY_QUOTE}") from None


def holds_rows(cell: str, delimiter: str, columns: int) -> bool:
    """Two stray quotes make one cell of all the rows between them. Tabs that indent code are no sign of that."""
    lines = [line.strip("\t").split(delimiter) for line in cell.split("\n")]
    later = [line for line in lines[1:] if len(line) > 1]
    has_a_rows_tabs = delimiter == "\t" and cell.count("\t") >= columns - 1
    return any(has_a_rows_tabs or any(map(is_image_name, line[:-1])) for line in later)


def known_names(cells: list[Any], reading: Reading) -> int:
    return len({cell for cell in cells if isinstance(cell, str) and len(cell) < 200 and reading.knows(cell)})


def read_grid(lines: Iterable[GridLine], name: str, folder: Path, reading: Reading) -> Iterator[Record | BadRow]:
    """The header is the line that names most of the columns we know. A title may stand above it."""
    remaining = (line for line in lines if any(line.cells))
    if not (top := list(islice(remaining, HEADER_WITHIN))):
        return
    at = max(range(len(top)), key=lambda index: known_names(top[index].cells, reading))
    header = [getattr(cell, "stored", cell) for cell in top[at].cells]
    if at:
        reading.tell(f"The header of {name} is line {top[at].number}. What stands above it is not read.")
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r} in its header.")
    rows = (line for line in chain(top[at + 1 :], remaining) if line.cells != header)  # joined tables repeat it
    columns = width(header)
    for number, row in enumerate(rows, 1):
        where = f"{name}, row {number} (line {row.number})"
        # Spreadsheets end rows with empty cells, and pandas starts them with an unnamed index.
        if any(row.cells[columns:]):
            cause = f"It has {width(row.cells)} cells, but the header {header} has {columns}."
            yield BadRow(where, f"{cause} Every column needs a name, and text that holds the separator needs quotes.")
        else:
            cells = row.cells + [""] * (len(header) - len(row.cells))
            yield Record(where, {column: cell for column, cell in zip(header, cells, strict=False) if column}, folder)


def width(cells: list[Any]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell), default=0)


def read_parquet(path: Path, reading: Reading) -> Iterator[Record]:
    try:
        # With a buffer, a row group is read page by page. One group may hold all the pictures.
        with parquet.ParquetFile(path, buffer_size=READ_BUFFER, pre_buffer=False) as file:
            features = features_of(file.schema_arrow)
            yield from numbered(plain_rows(file.iter_batches(BATCH_ROWS), features), str(path), path.parent)
    except (pa.ArrowException, OSError) as error:
        raise InputError(f"Cannot read {path} as Parquet: {error}") from error


def features_of(schema: pa.Schema) -> datasets.Features:
    """Of the columns whose type `datasets` has. The others, such as maps, are read as Arrow gives them."""
    known = []
    for column in schema:
        with suppress(ValueError, NotImplementedError):
            datasets.Features.from_arrow_schema(pa.schema([column]))
            known.append(column)
    return datasets.Features.from_arrow_schema(pa.schema(known, schema.metadata))


def read_dataset(dataset: datasets.Dataset, name: str, folder: Path) -> Iterator[Record]:
    """Pictures stay as they are stored: a path, or a file's bytes."""
    if dataset.format["type"] == "custom":  # the rows are whatever the user's transform makes of them
        return numbered(dataset, name, folder)
    return numbered(plain_rows(dataset.with_format("arrow").iter(BATCH_ROWS), dataset.features), name, folder)


def read_objects(rows: Iterable[Any] | pd.DataFrame, name: str, reading: Reading) -> Iterator[Record]:
    if isinstance(rows, pd.DataFrame):
        if rows.columns.has_duplicates:
            raise InputError(f"{name} has two columns named {rows.columns[rows.columns.duplicated()][0]!r}.")
        rows = rows.reset_index() if any(rows.index.names) and not {*rows.index.names} & {*rows} else rows
        columns = [rows[column].array for column in rows]
        names = list(rows)
        rows = (dict(zip(names, row, strict=True)) for row in zip(*columns, strict=True))
    return numbered((as_cells(row, reading) for row in rows), name, Path())


def as_cells(row: Any, reading: Reading) -> dict[str, Any]:
    """A row may also be just a picture, a prompt or a conversation."""
    if isinstance(row, str) and reading.task == "draw" and " " in row and not os.path.isfile(row):  # noqa: PTH113
        row = {"prompt": row}  # even if it ends like a picture's name
    elif not isinstance(row, Mapping):
        row = {"image" if looks_like_picture(row) else "prompt" if isinstance(row, str) else "messages": row}
    return {str(column): without_numpy(value) for column, value in row.items()}


def without_numpy(value: Any) -> Any:
    """pandas holds lists as arrays, and has its own names for nothing."""
    if isinstance(value, Mapping):
        return {key: without_numpy(item) for key, item in value.items()}
    if isinstance(value, list | tuple) or (isinstance(value, np.ndarray) and not looks_like_picture(value)):
        return [without_numpy(item) for item in value]
    if isinstance(value, np.generic):
        return float(str(value)) if isinstance(value, np.floating) else value.item()
    return None if value is pd.NA or value is pd.NaT else value


def numbered(rows: Iterable[dict[str, Any]], name: str, folder: Path) -> Iterator[Record]:
    return (Record(f"{name}, row {index + 1} (index {index})", row, folder) for index, row in enumerate(rows))


def plain_rows(batches: Iterable[pa.Table | pa.RecordBatch], features: datasets.Features) -> Iterator[dict[str, Any]]:
    for batch in batches:
        kind = pa.struct(batch.schema)
        yield from (plain(row, kind, features) for row in batch.to_pylist())


def plain(value: Any, kind: pa.DataType, feature: Any) -> Any:
    """The stored value, with class numbers as their names, JSON parsed, and floats as short as they were typed."""
    if value is None:
        return None
    if isinstance(feature, datasets.ClassLabel):
        return feature.names[value] if 0 <= value < len(feature.names) else None  # -1 stands for "no label"
    if isinstance(feature, getattr(datasets, "Json", ())):  # not in the first releases of datasets 4
        return JSON.decode(value)
    if isinstance(value, float) and kind in NARROW_FLOATS:
        return float(str(NARROW_FLOATS[kind](value)))  # as a double, 0.1 would be 0.10000000149011612
    if isinstance(kind, pa.StructType):
        features = feature if isinstance(feature, dict) else {}
        return {name: plain(item, kind[name].type, features.get(name)) for name, item in value.items()}
    if isinstance(kind, pa.MapType):
        return {str(key): plain(item, kind.item_type, None) for key, item in value}
    if isinstance(kind, pa.ListType | pa.LargeListType | pa.FixedSizeListType):
        return [plain(item, kind.value_type, getattr(feature, "feature", None)) for item in value]
    return value
