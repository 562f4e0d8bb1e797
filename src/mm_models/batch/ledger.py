"""Every row of a run and its answer, in a hidden SQLite file that is whole whenever the process is killed.

A run commits nothing before its first answer, so one that is refused or fails at once leaves the ledger as it was.
"""

import hashlib
import json
import os
import pickle
import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any
from weakref import WeakSet

from ..errors import InputError
from ..processing.pages import Page
from .rows import BatchRow, Outcome, digest, picture_name, with_pictures

VERSION = 2  # version 1 left SQLite's user_version at 0
SCHEMA = """
PRAGMA locking_mode = EXCLUSIVE;  -- one run at a time, and no shared memory, which network disks lack
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS run (settings TEXT, is_finished INTEGER);
CREATE TABLE IF NOT EXISTS tables (digest TEXT PRIMARY KEY);  -- of those that the run wrote
CREATE TABLE IF NOT EXISTS v1_answers (key TEXT PRIMARY KEY, answer TEXT, token_limit INTEGER);
CREATE TABLE IF NOT EXISTS rows (
    number INTEGER PRIMARY KEY, key TEXT, page INTEGER, cells TEXT,
    position INTEGER,  -- in the present input, or NULL
    slot TEXT,  -- its last position and its pictures, which an edit of its text leaves alone
    is_listed INTEGER DEFAULT 0,  -- in the output table
    stamp TEXT, answer TEXT, finish_reason TEXT, token_limit INTEGER, error TEXT
);
CREATE INDEX IF NOT EXISTS rows_by_key ON rows (key, page, position);
CREATE TEMP TABLE pending (number INTEGER PRIMARY KEY, row BLOB);  -- the input is read once, and may then change
"""
Entry = sqlite3.Row  # of the table `rows`


@contextmanager
def open_ledger(path: Path) -> Iterator["Ledger"]:
    is_new_folder = not path.parent.exists()
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        with closing(sqlite3.connect(path, timeout=0)) as database:
            database.row_factory = sqlite3.Row
            database.executescript(SCHEMA)
            ledger = Ledger(database, path)
            try:
                yield ledger
            finally:
                for cursor in list(ledger.cursors):  # one in a notebook's last traceback would keep the lock
                    cursor.close()
                database.rollback()
                if not database.execute("SELECT 1 FROM sqlite_master").fetchall():  # a refused run leaves nothing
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
    def __init__(self, database: sqlite3.Connection, path: Path) -> None:
        self.database = database
        self.folder = path.parent
        self.cursors: WeakSet[sqlite3.Cursor] = WeakSet()
        settings, is_finished = self.first("SELECT * FROM run") or ("{}", False)
        self.is_finished = bool(is_finished)
        self.settings: dict[str, Any] = json.loads(settings)
        if self.settings:
            self.settings.setdefault("per", "page")  # as every run did that does not say
        (version,) = self.first("PRAGMA user_version")
        if version > VERSION:
            raise InputError(f"A later mm_models wrote {path}. Upgrade, or choose another `output`.")
        self.was_v1 = version == 0 and bool(self.settings)
        if self.was_v1:
            self.migrate()
        self.sql(f"PRAGMA user_version = {VERSION}")

    def sql(self, statement: str, *values: Any) -> sqlite3.Cursor:
        cursor = self.database.execute(statement, values)
        self.cursors.add(cursor)
        return cursor

    def first(self, query: str, *values: Any) -> Any:
        return self.sql(query, *values).fetchone()

    def migrate(self) -> None:
        """Version 1 kept answers but not their rows, so each waits in `v1_answers` until its row is read."""
        limit = self.settings.pop("max_new_tokens", 512)
        self.sql("INSERT INTO v1_answers SELECT key, answer, ? FROM answers", limit)
        self.sql("DROP TABLE answers")
        renames = (column.partition("=") for column in self.settings["columns"] or [])
        self.settings["columns"] = {ours: theirs or None for ours, _, theirs in renames} or None
        self.settings.get("json_schema", {}).pop("x-guidance", None)

    def adopt_v1_answer(self, row: BatchRow) -> Entry:
        asked = with_pictures(row.messages, lambda source: [v1_stamp(source, self.folder)])
        copies = digest([asked, row.file and row.file.name]) + "-*"  # equal rows were numbered
        if old := self.first("SELECT * FROM v1_answers WHERE key GLOB ? ORDER BY rowid", copies):
            self.sql("DELETE FROM v1_answers WHERE key = ?", old["key"])
            self.record(row, Outcome(old["answer"], token_limit=old["token_limit"]))
        return self.entry(row.number)

    def has_answers(self) -> bool:
        return self.has_v1_answers() or bool(self.first("SELECT 1 FROM rows WHERE answer NOT NULL"))

    def has_v1_answers(self) -> bool:
        return bool(self.first("SELECT 1 FROM v1_answers"))

    def begin(self, settings: dict[str, Any], afresh: bool) -> None:
        for table in ("run", "rows", "v1_answers", "tables") if afresh else ("run",):
            self.sql(f"DELETE FROM {table}")
        self.sql("INSERT INTO run VALUES (?, 0)", json.dumps(settings))
        self.sql("UPDATE rows SET position = NULL, error = NULL")

    def claim(self, row: BatchRow, position: int, home: Path) -> Entry | None:
        """The row's entry, which is made if it is new. None for an absent document whose pages were answered."""
        key = digest(with_pictures(row.messages, lambda source: [picture_name(source, home)]))
        if row.stamp is None and self.first("SELECT 1 FROM rows WHERE key = ? AND page > 0 AND answer NOT NULL", key):
            return None
        cells = json.dumps(row.cells)
        # Rows that ask the same have an entry each, since sampling gives each its own answer.
        free = "SELECT number FROM rows WHERE key = ? AND page IS ? AND position IS NULL"
        found = self.first(f"{free} AND cells = ?", key, row.page, cells) or self.first(free, key, row.page)
        number = found[0] if found else self.sql("INSERT INTO rows (key, page) VALUES (?, ?)", key, row.page).lastrowid
        slot = digest([position, [picture_name(source, home) for source in row.pictures]])
        self.sql("UPDATE rows SET cells = ?, position = ?, slot = ? WHERE number = ?", cells, position, slot, number)
        return self.entry(number)

    def choose_listed(self, keep_removed: bool) -> int:
        """Answered rows that left the input stay in the table, unless they were edited in place. Returns how many."""
        self.sql("UPDATE rows SET is_listed = 0 WHERE position IS NULL AND (answer IS NULL OR NOT ?)", keep_removed)
        removed = "position IS NULL AND is_listed"
        edited = f"{removed} AND slot IN (SELECT slot FROM rows WHERE position NOT NULL AND NOT is_listed)"
        if self.count(edited) <= self.count("position NOT NULL AND is_listed"):  # or else it is other data altogether
            self.sql(f"UPDATE rows SET is_listed = 0 WHERE {edited}")
        self.sql("UPDATE rows SET is_listed = 1 WHERE position NOT NULL")
        return self.count(removed)

    def count(self, condition: str) -> int:
        return self.first(f"SELECT count(*) FROM rows WHERE {condition}")[0]

    def entry(self, number: int | None) -> Entry:
        return self.first("SELECT * FROM rows WHERE number = ?", number)

    def listed(self) -> Iterator[Entry]:
        """In the table's order, each as it is when its turn comes."""
        order = self.sql("SELECT number FROM rows WHERE is_listed ORDER BY position IS NULL, position, number")
        return (self.entry(number) for (number,) in order)

    def add_pending(self, row: BatchRow) -> None:
        self.sql("INSERT INTO pending VALUES (?, ?)", row.number, pickle.dumps(row))

    def pending_rows(self) -> Iterator[BatchRow]:
        return (pickle.loads(row) for (row,) in self.sql("SELECT row FROM pending"))

    def is_pending(self, number: int) -> bool:
        return bool(self.first("SELECT 1 FROM pending WHERE number = ?", number))

    def take_pending(self, number: int) -> BatchRow:
        (row,) = self.first("SELECT row FROM pending WHERE number = ?", number)
        self.sql("DELETE FROM pending WHERE number = ?", number)
        return pickle.loads(row)

    def record(self, row: BatchRow, outcome: Outcome) -> None:
        """A failure never takes the place of an answer."""
        self.sql("UPDATE rows SET error = ? WHERE number = ?", outcome.error, row.number)
        change = "UPDATE rows SET stamp = ?, answer = ?, finish_reason = ?, token_limit = ? WHERE number = ?"
        values = (row.stamp, outcome.answer, outcome.finish_reason, outcome.token_limit, row.number)
        self.sql(f"{change} AND answer IS NULL" if outcome.error else change, *values)

    def record_table(self, file: Path) -> None:
        self.sql("REPLACE INTO tables VALUES (?)", file_digest(file))
        self.database.commit()

    def wrote(self, file: Path) -> bool:
        """Whether the file is a table of this run, with no edits."""
        return bool(self.first("SELECT 1 FROM tables WHERE digest = ?", file_digest(file)))

    def finish(self) -> None:
        self.sql("UPDATE run SET is_finished = 1")
        self.database.commit()


def file_digest(file: Path) -> str:
    with file.open("rb") as content:
        return hashlib.file_digest(content, "sha256").hexdigest()


def v1_stamp(source: str | bytes | Page, home: Path) -> Any:
    if isinstance(source, Page):
        return v1_stamp(source.file, home), source.number
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with suppress(OSError, ValueError):  # a URL, or an absent file
        status = Path(source).stat()
        return os.path.relpath(source, home), status.st_size, status.st_mtime_ns
    return source
