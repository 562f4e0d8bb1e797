"""All rows of a run, on the disk. The input is read once, and may change while its rows are answered."""

import pickle
import sqlite3
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

from .ledger_v1 import Ledger
from .rows_v1 import Row
from .writers import kind_of


class Plan:
    def __init__(self, home: Path, earlier: Ledger | None, overwrite: bool) -> None:
        """`earlier` has the answers of the run that this one continues, and `home` is its folder."""
        self.home, self.earlier, self.overwrite = home, earlier, overwrite
        self.database = sqlite3.connect("")  # a temporary file, which goes with the process
        self.database.execute("CREATE TABLE rows (digest, copy, is_pending, row, UNIQUE (digest, copy))")
        self.total = self.pending = self.faulty = 0
        self.columns: dict[str, set[str]] = {}  # the source's, with the kinds of their values
        self.has_pages = False

    def add(self, row: Row) -> None:
        """Equal rows are told apart by their order, since sampling gives each its own answer."""
        digest = row.digest(self.home)
        (copy,) = self.database.execute(
            "SELECT ifnull(max(copy), 0) + 1 FROM rows WHERE digest = ?", [digest]
        ).fetchone()
        if self.earlier and is_pending(row) and (row.file is None or row.file.exists()):
            row = replace(row, answer=self.earlier.answer(f"{digest}-{copy}"))
            if is_pending(row) and row.file and self.earlier.has_file(row.file) and not self.overwrite:
                row = replace(
                    row, error=f"The row has changed since {row.file.name} was made. Delete or move that file."
                )
        self.database.execute(
            "INSERT INTO rows VALUES (?, ?, ?, ?)", [digest, copy, is_pending(row), pickle.dumps(row)]
        )
        self.total += 1
        self.pending += is_pending(row)
        self.faulty += row.error is not None
        self.has_pages |= row.page is not None
        for column, value in row.cells.items():
            self.columns.setdefault(column, set()).add(kind_of(value))

    def rows(self) -> Iterator[tuple[str, Row]]:
        """Each with its key in the ledger."""
        for digest, copy, row in self.database.execute("SELECT digest, copy, row FROM rows ORDER BY rowid"):
            yield f"{digest}-{copy}", pickle.loads(row)

    def pending_rows(self) -> Iterator[Row]:
        return (
            pickle.loads(row)
            for (row,) in self.database.execute("SELECT row FROM rows WHERE is_pending ORDER BY rowid")
        )

    def close(self) -> None:
        self.database.close()


def is_pending(row: Row) -> bool:
    return row.answer is None and row.error is None
