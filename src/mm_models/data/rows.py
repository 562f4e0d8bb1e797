"""Rows checked one by one: into conversations to learn, or into a stream of prompts to answer."""

import json
import os
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import lru_cache, partial
from itertools import chain, islice
from typing import Any, NamedTuple, TypeVar

from ..errors import InputError, printable
from .chats import Turn, text_part, with_choices
from .fields import RowFields, check_unused, columns_by_field
from .forms import Sample, finished, read_samples
from .options import PROMPTS, Reading, folded
from .pictures import Pictures
from .preferences import has_picture
from .sources import home_of, name_of, read_source
from .store import images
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
        self, record: Record | BadRow, read: Callable[[RowFields], list[Sample]] = read_samples
    ) -> list[Sample] | BadRow:
        if isinstance(record, BadRow):
            return record
        by_field = self.columns_by_field(tuple(record.cells), record.names)
        fields = RowFields(record, by_field, self.reading, self.pictures)
        try:
            samples = read(fields)
            turns = samples[0].turns[:-1] if samples[0].rejected else samples[0].turns  # a pair may lack its source
            check_unused(fields, any(map(has_picture, turns)))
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


class PromptRow(NamedTuple):
    number: int  # from 1
    where: str
    columns: dict[str, Any]  # as the source has them, in types that JSON has
    messages: list[dict[str, Any]] | None  # ends with the user's; None if there is an error
    error: str | None

    @property
    def images(self) -> list[str | bytes]:
        return [part["image"] for message in self.messages or [] for part in message["content"] if "image" in part]


def read_prompts(
    source: Any, prompt: str | None = None, check_pictures: bool = True, **options: Any
) -> Iterator[PromptRow]:
    """Every row, good or bad, in an order that depends only on the source. Few are held at a time.

    Args:
        source: What `load_conversations` takes, a picture, a folder of them, or a text file with a prompt on each line.
        prompt: Asked of each row's pictures, in place of the row's own prompt.
        check_pictures: Whether to decode each picture, so that a bad one becomes the row's error.
        **options: The fields of `Reading`.
    """
    reading = Reading(answers="ignored", **options)
    records = read_source(source, reading)
    checker = RowChecker(reading, Pictures(reading, source, home_of(source), check_pictures))
    check = partial(checker.check, read=read_samples if prompt is None else partial(asked, prompt=prompt))
    for number, (record, result) in enumerate(in_threads(check, records), 1):
        cells = record.cells if isinstance(record, Record) else {}
        if number == 1 and (faults := checker.absent_columns(list(cells), name_of(source))):
            raise InputError(faults[0])
        if isinstance(result, BadRow):
            yield PromptRow(number, record.where, json_safe(cells), None, result.fault)
        else:
            yield PromptRow(number, record.where, json_safe(cells), list(map(as_message, result[0].turns)), None)


def asked(fields: RowFields, prompt: str) -> list[Sample]:
    own = next(filter(fields.has, ("messages", "conversations", *PROMPTS)), None)
    if own and fields.choices():
        raise FieldError(
            fields.column(own),
            "`prompt` would replace it, but the row's options may belong to it. To ask `prompt` with them, pass "
            f'columns={{"{fields.column(own)}": None}}. To ask it alone, map their columns to None.',
        )
    if fields.has("image") or not (own or fields.has("text")):
        found = fields.any_images or fields.some_images("image")
    else:
        found = list(images(read_samples(fields)[0].turns))
    if not found:
        raise FieldError("", "The row has no picture to ask `prompt` about.")
    return [Sample(finished([Turn("user", [*found, with_choices([prompt], fields)])], fields, "image"))]


def as_message(turn: Turn) -> dict[str, Any]:
    parts = [
        text_part(part)
        if isinstance(part, str)
        else {"type": part.kind, "image": part.path if part.content is None else part.content}
        for part in turn.parts
    ]
    return {"role": turn.role, "content": parts}
