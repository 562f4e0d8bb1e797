"""A row as it was found, and the report on the rows that cannot be used."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from ..errors import printable

MOST_BAD_ROWS = 20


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
    frame: tuple[float, float] | None = None  # the width and height that its points count in, if its file says


class FieldError(Exception):
    def __init__(self, field: str, cause: str):
        super().__init__(field, cause)
        self.field, self.cause = field, cause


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
    if len(bad_rows) >= MOST_BAD_ROWS:
        lines.append(f"Stopped checking after {MOST_BAD_ROWS} bad rows.")
    return printable("\n".join(lines))
