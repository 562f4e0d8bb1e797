"""Rows of Excel and OpenDocument workbooks, with each cell as the screen shows it."""

import datetime
import re
from collections.abc import Iterator
from contextlib import closing
from decimal import ROUND_HALF_UP, Decimal, localcontext
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any

from ..errors import InputError, require_extra
from .options import Reading
from .splits import Splits
from .tables import HEADER_WITHIN, GridLine, known_names, read_grid
from .values import BadRow, Record, UnknownFormat

# Text in quotes, escapes, spacers and fillers, currencies, colours, and the signs that stand for themselves.
LITERAL = r"""(?:"[^"]*"|[\\_*].|\[\$[^]]*\]|\[[A-Z][a-z]{2,}\]|[-+()%$: ]|[^\x00-\x7f])"""
NUMBER_FORMAT = re.compile(rf"({LITERAL}*)([#0?]+(?:,[#0]+)*)(?:\.(0*)(#*))?({LITERAL}*)")
DATE_PART = re.compile(rf"{LITERAL}|(?i:am/pm|y+|m+|d+|h+|s+)|.")
DATE_CODES = {"yyyy": "%Y", "yy": "%y", "mmmm": "%B", "mmm": "%b", "mm": "%m", "dddd": "%A", "ddd": "%a", "dd": "%d"}
DATE_CODES |= {"hh": "%H", "ss": "%S", "am/pm": "%p"}
# Excel shows these in the order of whoever opens the file, so the file does not say.
LOCAL_DATES = {"mm-dd-yy": "yyyy-mm-dd", "m/d/yy h:mm": "yyyy-mm-dd hh:mm"}


def sheets_of(path: Path, reading: Reading) -> Splits:
    """Sheets with a header that we know are the splits. Covers and notes are not."""
    require_extra("train", "Reading a workbook", "python_calamine", "openpyxl")
    from python_calamine import CalamineError, CalamineWorkbook, SheetTypeEnum, SheetVisibleEnum

    try:
        with path.open("rb") as file, CalamineWorkbook.from_filelike(file) as book:
            sheets = [
                book.get_sheet_by_name(sheet.name)
                for sheet in book.sheets_metadata
                if sheet.typ == SheetTypeEnum.WorkSheet
                and (sheet.visible == SheetVisibleEnum.Visible or sheet.name == reading.split)
            ]
    except CalamineError as error:
        raise InputError(f"Cannot read {path} as a workbook: {error}") from error

    def fit(sheet: Any) -> int:
        top = islice(filter(any, sheet.iter_rows()), HEADER_WITHIN)
        return min(2, max((known_names(row, reading) for row in top), default=0))

    def read(sheet: Any) -> Iterator[Record | BadRow]:
        name = str(path) if len(fits) == 1 else f"{path}, sheet {sheet.name!r}"
        if others := [other.name for other in fits if other is not sheet]:
            reading.tell(f"Sheets of {path}: read: {sheet.name}; not read: {', '.join(others)}")
        return read_grid(lines_of(sheet, path), name, path.parent, reading)

    fits = {sheet: fit(sheet) for sheet in sheets if sheet.start is not None}
    tables = [sheet for sheet in fits if fits[sheet] == max(fits.values()) or sheet.name == reading.split]
    return {sheet.name: partial(read, sheet) for sheet in tables} or {"train": tuple}


def lines_of(sheet: Any, path: Path) -> Iterator[GridLine]:
    formats = number_formats(path, sheet.name)
    rows = [
        [shown(value, formats and formats.get((line, column), "General")) for column, value in enumerate(row, 1)]
        for line, row in enumerate(sheet.to_python(skip_empty_area=False), 1)
    ]
    for (top, left), (bottom, _) in sheet.merged_cell_ranges or []:  # one picture for several questions, say
        for row in rows[top + 1 : bottom + 1]:
            row[left : left + 1] = rows[top][left : left + 1]
    return (GridLine(number, row) for number, row in enumerate(rows, 1))


def number_formats(path: Path, sheet: str) -> dict[tuple[int, int], str] | None:
    """By line and column. calamine does not give them, and openpyxl opens only Excel's present formats."""
    if path.suffix.lower() not in (".xlsx", ".xlsm"):
        return None
    from openpyxl import load_workbook

    with path.open("rb") as file, closing(load_workbook(file, read_only=True)) as book:
        book[sheet].reset_dimensions()  # some writers state them wrongly
        cells = (cell for row in book[sheet].iter_rows() for cell in row if cell.value is not None)
        return {(cell.row, cell.column): cell.number_format for cell in cells}


def shown(value: Any, number_format: Any) -> str | UnknownFormat:
    if isinstance(value, str | bool):
        return str(value).upper() if isinstance(value, bool) else value.strip()
    stored = f"{value:.15g}" if isinstance(value, float) else str(value)  # Excel keeps 15 digits
    if not number_format:
        return UnknownFormat(stored, "Save it as .xlsx or as CSV.")
    if number_format.lower() in ("general", "@"):
        return stored
    text = None
    if isinstance(value, int | float):
        text = shown_number(Decimal(stored), number_format.split(";"))
    elif isinstance(value, datetime.date | datetime.time):
        text = shown_date(value, LOCAL_DATES.get(number_format, number_format).partition(";")[0])
    return text or UnknownFormat(stored, f"Its format is {number_format!r}. Save the sheet as CSV.")


def shown_number(value: Decimal, sections: list[str]) -> str | None:
    """The sections are for positive numbers, negative ones and zero."""
    section = 1 if value < 0 and len(sections) > 1 else 2 if value == 0 and len(sections) > 2 else 0
    if not (match := NUMBER_FORMAT.fullmatch(sections[section])) or "[>" in sections[0] or "[<" in sections[0]:
        return None
    before, whole, fixed, optional, after = match.groups("")
    scaled = abs(value) * 100 ** re.findall(LITERAL, before + after).count("%")
    with localcontext(rounding=ROUND_HALF_UP):
        digits, _, decimals = f"{scaled:.{len(fixed + optional)}f}".partition(".")
    digits = digits.lstrip("0").zfill(whole.count("0"))
    digits = re.sub(r"(?<=\d)(?=(\d{3})+$)", ",", digits) if "," in whole else digits
    if match[3] is not None:
        digits += "." + decimals.rstrip("0").ljust(len(fixed), "0")
    sign = "-" if value < 0 and section == 0 and digits.strip("0.,") else ""
    return f"{sign}{literal_text(before)}{digits}{literal_text(after)}".strip()


def shown_date(value: datetime.date | datetime.time, number_format: str) -> str | None:
    parts = DATE_PART.findall(number_format)
    codes = [part.lower() for part in parts if part[0].isalpha() and part.isascii()]
    if re.search(r"\[\$-(?!(?:[48]09|en-\w+)\])", number_format) and any(code[:3] in ("mmm", "ddd") for code in codes):
        return None  # the names are another language's
    text = ""
    index = 0  # among the codes
    for part in parts:
        if re.fullmatch(rf"{LITERAL}|[/.,]", part):
            text += literal_text(part) if part not in "/.," else part
            continue
        code = part.lower()
        pattern = DATE_CODES.get(code * 2 if len(code) == 1 else code)
        before, after = "".join(codes[max(index - 1, 0) : index]), "".join(codes[index + 1 : index + 2])
        if pattern is None:
            return None
        if pattern == "%m" and (before.startswith("h") or after.startswith("s")):
            pattern = "%M"
        written = value.strftime("%I" if pattern == "%H" and "am/pm" in codes else pattern)
        text += written.removeprefix("0") if len(code) == 1 else written
        index += 1
    return text.strip()


def literal_text(literals: str) -> str:
    """Of [$€-407] the currency shows. Colours, spacers and fillers show nothing."""
    return re.sub(r'"([^"]*)"|\\(.)|\[\$([^]-]*)[^]]*\]|\[\w+\]|[_*].', r"\1\2\3", literals)
