"""From the cells of a CSV file or a sheet to rows under their header."""

from collections.abc import Iterable, Iterator
from itertools import chain, islice
from pathlib import Path
from typing import NamedTuple

from ..errors import InputError
from .options import Reading
from .records import BadRow, Record

HEADER_WITHIN = 20  # lines that are not blank


class Line(NamedTuple):
    number: int
    cells: list[str]


def known_names(cells: list[str], reading: Reading) -> int:
    return len({cell for cell in cells if len(cell) < 200 and reading.knows(cell)})


def read_grid(lines: Iterable[Line | BadRow], name: str, folder: Path, reading: Reading) -> Iterator[Record | BadRow]:
    """The header is the line that names most of the columns we know. A title may stand above it."""
    remaining = (line for line in lines if isinstance(line, BadRow) or any(line.cells))
    top = list(islice(remaining, HEADER_WITHIN))
    whole = {index: line for index, line in enumerate(top) if isinstance(line, Line)}
    if not whole:
        yield from (line for line in chain(top, remaining) if isinstance(line, BadRow))
        return
    at = max(whole, key=lambda index: known_names(whole[index].cells, reading))
    header = whole[at].cells
    if at:
        reading.tell(f"The header of {name} is line {whole[at].number}. What stands above it is not read.")
    if repeated := [column for column in header if column and header.count(column) > 1]:
        raise InputError(f"{name} has two columns named {repeated[0]!r} in its header.")
    # Tables that were joined repeat the header.
    rows = (line for line in chain(top[at + 1 :], remaining) if isinstance(line, BadRow) or line.cells != header)
    columns = width(header)
    for number, row in enumerate(rows, 1):
        if isinstance(row, BadRow):
            yield row
            continue
        where = f"{name}, row {number} (line {row.number})"
        # Spreadsheets end rows with empty cells, and pandas starts them with an unnamed index.
        if any(row.cells[columns:]):
            cause = f"It has {width(row.cells)} cells, but the header {header} has {columns}."
            yield BadRow(where, f"{cause} Every column needs a name, and text that holds the separator needs quotes.")
        else:
            cells = row.cells + [""] * (len(header) - len(row.cells))
            yield Record(where, {column: cell for column, cell in zip(header, cells, strict=False) if column}, folder)


def width(cells: list[str]) -> int:
    return max((index for index, cell in enumerate(cells, 1) if cell), default=0)
