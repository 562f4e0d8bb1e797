"""Every row turned into conversations or prompts, or else into a line of the error."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain, islice
from typing import TypeVar

from ..errors import InputError, printable
from .fields import Fields, check_unused, columns_by_field
from .forms import Sample, read_samples
from .options import Reading, folded
from .pictures import ImageFile, Pictures
from .values import MAX_BAD_ROWS, TOO_DEEP, BadRow, FieldError, Record, json_safe, report

THREADS = min(8, os.cpu_count() or 1)  # Pillow decodes without the GIL
ROWS_IN_FLIGHT = 64
QUICK_ROW = 0.001  # seconds. On quicker rows, threads lose more to the GIL than they gain

T = TypeVar("T")
R = TypeVar("R")


class RowChecker:
    def __init__(self, reading: Reading, pictures: Pictures):
        self.reading = reading
        self.pictures = pictures
        self.columns_by_field = lru_cache(64)(partial(columns_by_field, reading=reading))
        self.used_columns: set[str] = set()

    def check(
        self, record: Record | BadRow, read: Callable[[Fields], list[Sample]] = read_samples
    ) -> list[Sample] | BadRow:
        if isinstance(record, BadRow):
            return record
        fields = Fields(record, self.columns_by_field(tuple(record.cells)), self.reading, self.pictures)
        try:
            samples = read(fields)
            check_unused(fields, any(isinstance(part, ImageFile) for turn in samples[0].turns for part in turn.parts))
        except FieldError as error:
            return BadRow(record.where, error.cause, error.field)
        except RecursionError:
            return BadRow(record.where, TOO_DEEP)
        self.used_columns.update([fields.column(name) for name in fields.used])
        if self.reading.answers == "optional":
            columns = json.dumps(json_safe(record.cells))
            return [sample._replace(columns=columns) for sample in samples]
        return samples

    def samples(self, records: Iterable[Record | BadRow], name: str) -> Iterator[Sample]:
        """Raises ValueError, after the good rows, if there were bad ones or none at all."""
        bad_rows: list[BadRow] = []
        seen: dict[str, None] = {}  # the columns, in order
        first_rows: dict[bool, str] = {}  # the first that has a rejected answer, and the first that has none
        for record, result in in_threads(self.check, records):
            if isinstance(record, Record):
                seen |= dict.fromkeys(record.cells)
            if isinstance(result, BadRow):
                bad_rows.append(result)
                if len(bad_rows) == MAX_BAD_ROWS:
                    break
                continue
            for sample in result:
                first_rows.setdefault(sample.rejected is not None, record.where)
                yield sample
        if not seen and not bad_rows:
            raise InputError(f"{name} has no rows.")
        if len(first_rows) > 1:
            cause = f"It has no rejected answer, but {first_rows[True]} has one. Keep preferences in their own file."
            bad_rows.append(BadRow(first_rows[False], cause))
        faults = self.absent_columns(list(seen), name)
        if faults or bad_rows:
            raise InputError("\n".join([*faults, report(bad_rows)]).strip())
        unused = [column for column in seen if column not in self.used_columns and folded(column) != "split"]
        if unused and self.reading.answers == "required":
            self.reading.tell(f"Columns of {name} that are not used: {', '.join(unused[:20])}.")

    def absent_columns(self, seen: list[str], name: str) -> list[str]:
        absent = [column for column in self.reading.mapped.values() if seen and folded(column) not in map(folded, seen)]
        return [printable(f"`columns` names {column!r}, but {name} has only {seen}.") for column in absent]


def in_threads(function: Callable[[T], R], items: Iterable[T]) -> Iterator[tuple[T, R]]:
    """Each item with its result, in order. Unlike `Executor.map`, it never holds all the items."""

    def run(share: list[T]) -> list[tuple[T, R]]:
        return [(item, function(item)) for item in share]

    remaining = iter(items)
    size = ROWS_IN_FLIGHT // THREADS
    threads = THREADS
    with ThreadPoolExecutor(THREADS) as pool:
        while chunk := list(islice(remaining, ROWS_IN_FLIGHT)):
            shares = [chunk[start : start + size] for start in range(0, len(chunk), size)]
            started = time.perf_counter()
            done = list(pool.map(run, shares) if threads > 1 else map(run, shares))
            seconds_a_row = (time.perf_counter() - started) * threads / len(chunk)
            threads = 1 if seconds_a_row < QUICK_ROW else THREADS
            yield from chain.from_iterable(done)
