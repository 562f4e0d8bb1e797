"""Rows of CSV and TSV files, with every value as it was typed.

Arrow's readers would guess a type for each column, which changes answers such as 007 or 2024-01-02, and they
cannot say which line a row came from.
"""

import csv
import re
from collections import deque
from collections.abc import Iterator
from itertools import chain, islice
from pathlib import Path

from .grids import HEADER_WITHIN, Line, known_names, read_grid
from .options import Reading
from .pictures import is_image_name
from .records import BadRow, Record
from .text_files import NOT_TEXT, is_damaged, read_lines

DELIMITERS = ",;\t|"
LARGEST_CELL = 2**31 - 1  # a cell may hold a whole picture as a data: URL
FENCE = re.compile(r"```\w*\s*")  # around a table that was copied from a chat
STRAY_QUOTE = (
    "A cell starts with a quote but does not end with one. "
    'Put the whole cell in quotes and double the quotes inside it: """Hi"" she said".'
)


def read_csv(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    lines = read_lines(path, reading)
    top = list(islice(lines, 5 * HEADER_WITHIN))
    if top and top[0].startswith("sep="):  # Excel's note on the separator
        top[0] = ""
    delimiter = delimiter_of(top, "\t" if path.suffix.lower() == ".tsv" else ",", reading)
    return read_grid(split_cells(chain(top, lines), delimiter, path, reading), str(path), path.parent, reading)


def delimiter_of(top: list[str], usual: str, reading: Reading) -> str:
    """The one that uncovers a header, or else the one that the first line has most of."""
    lines = [line[:10_000] for line in top if line.strip()][:HEADER_WITHIN] or [""]

    def fit(delimiter: str) -> tuple[int, int]:
        known = [known_names([cell.strip(' \n"') for cell in line.split(delimiter)], reading) for line in lines]
        return max(known), lines[known.index(max(known))].count(delimiter)

    return max(usual + DELIMITERS, key=fit)


def split_cells(lines: Iterator[str], delimiter: str, path: Path, reading: Reading) -> Iterator[Line | BadRow]:
    """A quote that was not meant to open a cell costs at most its own line: the lines that it took are read again."""
    again: deque[str] = deque()
    taken: list[str] = []

    def feed() -> Iterator[str]:
        while (line := again.popleft() if again else next(lines, None)) is not None:
            taken.append(line)
            yield line

    csv.field_size_limit(LARGEST_CELL)
    number, widest = 1, 0
    while True:
        try:
            cells = next(csv.reader(feed(), delimiter=delimiter, skipinitialspace=True, strict=True), None)
        except csv.Error:
            cells = None
        if not taken:
            return
        if cells is None or are_joined(taken, len(cells), widest, delimiter):
            again.extendleft(reversed(taken[1:]))
            del taken[1:]
            cells = taken[0].split("\t") if delimiter == "\t" else None  # most TSV files know no quoting
            if cells:
                reading.warn("quote", f"{path}, line {number}: A cell starts with a quote, which is read as text.")
        if cells is None or any(map(is_damaged, taken)):
            yield BadRow(f"{path}, line {number}", STRAY_QUOTE if cells is None else NOT_TEXT)
        elif not FENCE.fullmatch(taken[0]):
            widest = max(widest, len(cells))
            yield Line(number, [cell.strip() for cell in cells])
        number += len(taken)
        taken.clear()


def are_joined(lines: list[str], parsed: int, widest: int, delimiter: str) -> bool:
    """Whether two stray quotes have joined cells or rows. `parsed` counts the cells, and `widest` earlier rows'."""
    if len(lines) == 1:
        return delimiter == "\t" and parsed < widest == lines[0].count("\t") + 1
    columns = parsed if 1 < parsed <= widest else widest or parsed
    rows = [line.split(delimiter) for line in lines if line.strip()]
    if len(rows) == 1 or columns == 1 or any(len(row) < columns for row in rows):
        return False
    # Prose has commas enough to look like a row, so there only a picture's name on every line tells.
    if pictures := [index for index in range(columns) if is_image_name(rows[0][index])]:
        return all(is_image_name(row[pictures[0]]) for row in rows)
    return delimiter == "\t"
