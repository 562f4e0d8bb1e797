"""Every row turned into a conversation, or else into a line of the error."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache
from itertools import islice
from pathlib import Path
from typing import TypeVar

from ..errors import InputError
from .chats import Turn
from .fields import FIELDS, SYNONYMS, Fields, check_image, field_named, folded
from .forms import TASKS, read_turns
from .records import MOST_BAD_ROWS, BadRow, FieldError, Record, report

THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without the GIL
ROWS_IN_FLIGHT = 64
IMAGES_REMEMBERED = 256  # the rows about one picture tend to be neighbours

T = TypeVar("T")
R = TypeVar("R")


class RowChecker:
    def __init__(self, task: str | None, image_root: str | os.PathLike[str] | None, columns: Mapping[str, str]):
        if task is not None and task not in TASKS:
            raise InputError(f"Unknown task {task!r}. Use one of {', '.join(TASKS)}.")
        if unknown := [name for name in columns if field_named(name) not in FIELDS]:
            raise InputError(
                f"Unknown name {unknown[0]!r} in `columns`, which maps our names to yours, as in "
                f'{{"image": "photo"}}. Ours are {", ".join([*FIELDS, *SYNONYMS])}.'
            )
        self.task = task
        self.columns = {field_named(name): theirs for name, theirs in columns.items()}
        self.image_root = None if image_root is None else Path(image_root).expanduser()
        if self.image_root and not self.image_root.is_dir():
            raise FileNotFoundError(f"The image_root {self.image_root} is not a folder.")
        self.check_file = lru_cache(IMAGES_REMEMBERED)(check_image)

    def check(self, record: Record | BadRow) -> list[Turn] | BadRow:
        if isinstance(record, BadRow):
            return record
        fields = Fields(record._replace(folder=self.image_root or record.folder), self.columns, self.check_file)
        try:
            return read_turns(fields, self.task, self.columns)
        except FieldError as error:
            return BadRow(record.where, error.cause, error.field)

    def conversations(self, records: Iterable[Record | BadRow], name: str) -> Iterator[list[Turn]]:
        """Raises ValueError, after the good rows, if there were bad ones or none at all."""
        bad_rows: list[BadRow] = []
        seen: dict[str, None] = {}  # the columns, in order
        for record, result in in_threads(self.check, records):
            if isinstance(record, Record):
                seen |= dict.fromkeys(record.cells)
            if not isinstance(result, BadRow):
                yield result
                continue
            bad_rows.append(result)
            if len(bad_rows) == MOST_BAD_ROWS:
                break
        if not seen and not bad_rows:
            raise InputError(f"{name} has no rows.")
        absent = [column for column in self.columns.values() if seen and folded(column) not in map(folded, seen)]
        faults = [f"`columns` names {column!r}, but {name} has only {list(seen)}." for column in absent]
        if faults or bad_rows:
            raise InputError("\n".join([*faults, report(bad_rows)]).strip())


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order. Unlike `Executor.map`, it never holds all the items."""
    remaining = iter(items)
    with ThreadPoolExecutor(THREADS) as pool:
        while chunk := list(islice(remaining, ROWS_IN_FLIGHT)):
            yield from zip(chunk, pool.map(function, chunk), strict=True)
