"""Any source as a stream of prompts, for runs that answer its rows and do not learn them."""

from collections.abc import Iterator
from functools import partial
from typing import Any, NamedTuple

from ..errors import InputError
from .chats import Turn
from .checking import RowChecker, in_threads
from .fields import Fields
from .forms import Sample, finished, read_samples
from .options import PROMPTS, Reading
from .pictures import Pictures
from .sources import home_of, name_of, read_source
from .store import images
from .values import BadRow, FieldError, Record, json_safe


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


def asked(fields: Fields, prompt: str) -> list[Sample]:
    if fields.has("image") or not fields.filled.keys() & {"messages", "conversations", *PROMPTS, "text"}:
        found = fields.some_images("image")
    else:
        found = list(images(read_samples(fields)[0].turns))
    if not found:
        raise FieldError("", "The row has no picture to ask `prompt` about.")
    return [Sample(finished([Turn("user", [*found, prompt])], fields, "image"))]


def as_message(turn: Turn) -> dict[str, Any]:
    parts = [
        {"type": "text", "text": str(part)}
        if isinstance(part, str)
        else {"type": "image", "image": part.path if part.content is None else part.content}
        for part in turn.parts
    ]
    return {"role": turn.role, "content": parts}
