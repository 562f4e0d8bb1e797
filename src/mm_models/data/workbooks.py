"""Rows of Excel and OpenDocument workbooks."""

from collections.abc import Iterator
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..errors import InputError, require_extra
from .grids import HEADER_WITHIN, Line, known_names, read_grid
from .options import Reading
from .records import BadRow, Record
from .splits import choose_split, is_split

if TYPE_CHECKING:
    from python_calamine import CalamineSheet


def read_workbook(path: Path, reading: Reading) -> Iterator[Record | BadRow]:
    require_extra("train", "Reading a workbook", "python_calamine")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = {
                sheet.name: book.get_sheet_by_name(sheet.name)
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == reading.split)
            }
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error
    sheets = {name: sheet for name, sheet in sheets.items() if sheet.start is not None}
    if not sheets:
        return
    chosen = choose_sheet(sheets, path, reading)
    if reading.split and is_split(chosen, reading.split):
        reading.sheet_split = reading.split
    name = str(path) if len(sheets) == 1 else f"{path}, sheet {chosen!r}"
    if len(sheets) > 1:
        reading.tell(f"Sheets of {path}: read: {chosen}; not read: {', '.join(s for s in sheets if s != chosen)}")
    yield from read_grid(lines_of(sheets[chosen], name, reading), name, path.parent, reading)


def choose_sheet(sheets: dict[str, "CalamineSheet"], path: Path, reading: Reading) -> str:
    """Sheets with a header that we know are the splits. Covers and notes are not."""
    if reading.split in sheets:
        return str(reading.split)

    def fit(sheet: "CalamineSheet") -> int:
        top = islice(filter(any, sheet.iter_rows()), HEADER_WITHIN)
        return min(2, max((known_names([str(cell) for cell in row], reading) for row in top), default=0))

    fits = {name: fit(sheet) for name, sheet in sheets.items()}
    tables = [name for name in sheets if fits[name] == max(fits.values())]
    if len(tables) == 1:
        return tables[0]
    return choose_split(tables, reading.split, path)


def lines_of(sheet: "CalamineSheet", name: str, reading: Reading) -> Iterator[Line]:
    rows = sheet.to_python(skip_empty_area=False)
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:  # one picture for several questions, say
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    for number, row in enumerate(rows, 1):
        cells = [cell_text(value) for value in row]
        for value, text in zip(row, cells, strict=True):
            if not isinstance(value, str | int) and not text.lstrip("-").isdecimal():
                reading.warn(
                    "formats",
                    f"{name}, line {number}: Dates and numbers are read without their cell's format, as in {text!r}. "
                    "Where the spelling matters, store them as text.",
                )
        yield Line(number, cells)


def cell_text(value: Any) -> str:
    if isinstance(value, bool):
        return str(value).upper()
    return f"{value:.15g}" if isinstance(value, float) else str(value).strip()  # Excel shows 15 digits
