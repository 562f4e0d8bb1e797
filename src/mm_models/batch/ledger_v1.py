"""What a batch run has done so far, in a hidden SQLite file that is whole whenever the process is killed."""

import hashlib
import json
import os
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any

from ..errors import InputError

SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;  -- one run at a time, and no shared memory, which network disks lack
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS run (settings TEXT, is_finished INTEGER);
CREATE TABLE IF NOT EXISTS answers (key TEXT PRIMARY KEY, answer TEXT, file BLOB UNIQUE);
CREATE TABLE IF NOT EXISTS tables (digest TEXT PRIMARY KEY);
COMMIT;
"""


@contextmanager
def open_ledger(path: Path) -> Iterator["Ledger"]:
    is_new_folder = not path.parent.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.executescript(SCHEMA)
            try:
                yield Ledger(database, path.parent)
            finally:
                if not database.execute("SELECT * FROM run").fetchone():  # it was refused, and leaves nothing behind
                    database.close()
                    path.unlink()
                    if is_new_folder:
                        with suppress(OSError):
                            path.parent.rmdir()
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorname == "SQLITE_BUSY":
            raise InputError(f"Another run is writing this output. It holds {path}.") from None
        raise OSError(f"Cannot keep the run's progress in {path}, or its rows in TMPDIR: {error}.") from error


class Ledger:
    def __init__(self, database: sqlite3.Connection, folder: Path) -> None:
        self.database, self.folder = database, folder
        settings, is_finished = database.execute("SELECT * FROM run").fetchone() or ("{}", False)
        self.settings: dict[str, Any] = json.loads(settings)
        self.is_finished = bool(is_finished)

    @property
    def has_answers(self) -> bool:
        return self.database.execute("SELECT 1 FROM answers").fetchone() is not None

    def begin(self, settings: Mapping[str, Any], afresh: bool) -> None:
        with self.database:
            for table in ("run", "answers", "tables") if afresh else ("run",):
                self.database.execute(f"DELETE FROM {table}")
            self.database.execute("INSERT INTO run VALUES (?, 0)", [json.dumps(settings)])

    def answer(self, key: str) -> str | None:
        found = self.database.execute("SELECT answer FROM answers WHERE key = ?", [key]).fetchone()
        return found and found[0]

    def record(self, key: str, answer: str, file: Path | None) -> None:
        """An answer with a file of its own takes the place of any other that was in that file."""
        with self.database:
            self.database.execute("REPLACE INTO answers VALUES (?, ?, ?)", [key, answer, file and self.name_of(file)])

    def has_file(self, file: Path) -> bool:
        return (
            self.database.execute("SELECT 1 FROM answers WHERE file = ?", [self.name_of(file)]).fetchone() is not None
        )

    def name_of(self, file: Path) -> bytes:
        return os.fsencode(os.path.relpath(file, self.folder))

    def record_table(self, file: Path) -> None:
        with self.database:
            self.database.execute("REPLACE INTO tables VALUES (?)", [digest(file)])

    def wrote(self, file: Path) -> bool:
        """Whether the file is a table of this run, with no edits."""
        return self.database.execute("SELECT 1 FROM tables WHERE digest = ?", [digest(file)]).fetchone() is not None

    def finish(self) -> None:
        with self.database:
            self.database.execute("UPDATE run SET is_finished = 1")


def digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()
