"""The input as rows to answer: one for each row of the source, or for each page of its PDF."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from ..data.options import folded
from ..data.prompts import PromptRow
from ..data.values import json_safe
from ..processing.pdf import Page, is_pdf, page_count

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Row:
    where: str
    cells: dict[str, Any]  # the source's
    image: str | list[str] | None  # as the output names it
    messages: Messages
    error: str | None = None
    page: int | None = None
    number: int = 0  # from 1, with each page counted
    file: Path | None = None  # where the answer goes, if it has a file of its own
    answer: str | None = None

    @property
    def pictures(self) -> list[Any]:
        return [part["image"] for message in self.messages for part in message["content"] if "image" in part]

    def digest(self, home: Path) -> str:
        """Of all that the row brings to its answer. An edited row or picture has another, but a moved `home` not."""
        asked = with_pictures(self.messages, lambda source: [stamp(source, home)])
        return hashlib.sha256(json.dumps([asked, self.file and self.file.name]).encode()).hexdigest()[:32]


def with_pictures(messages: Messages, pictures_for: Callable[[Any], Iterable[Any]]) -> Messages:
    """The messages with any number of pictures in the place of each."""

    def parts(part: dict[str, Any]) -> list[dict[str, Any]]:
        return [part | {"image": picture} for picture in pictures_for(part["image"])] if "image" in part else [part]

    return [message | {"content": [new for old in message["content"] for new in parts(old)]} for message in messages]


def stamp(source: str | bytes | Page, home: Path) -> Any:
    if isinstance(source, Page):
        return stamp(source.pdf, home), source.number
    if isinstance(source, bytes):
        return hashlib.sha256(source).hexdigest()
    with suppress(OSError, ValueError):  # a URL, or a file whose absence is the row's error
        status = os.stat(source)  # noqa: PTH116
        return os.path.relpath(source, home), status.st_size, status.st_mtime_ns
    return source


def rows_of(prompts: Iterable[PromptRow], home: Path, system: str | None) -> Iterator[Row]:
    """`home` is where the names of pictures start, for a source that has no `image` column to name them."""
    rows = (page for prompt in prompts for page in by_page(with_system(as_row(prompt, home), system)))
    return (replace(row, number=number) for number, row in enumerate(rows, 1))


def as_row(prompt: PromptRow, home: Path) -> Row:
    cells = dict(prompt.columns)
    own = next((column for column in cells if folded(column) == "image"), None)
    if own is None:
        names = [name_from(home, image) for image in prompt.images if isinstance(image, str)]
        image = json_safe(names if len(names) > 1 else next(iter(names), None))
    elif isinstance(image := cells.pop(own), dict):  # an embedded picture
        image = image.get("path") or image.get("url")
    return Row(prompt.where, cells, image, prompt.messages or [], prompt.error)


def name_from(home: Path, address: str) -> str:
    return address.removeprefix(f"{home.absolute()}{os.sep}")


def with_system(row: Row, system: str | None) -> Row:
    if not system or row.error:
        return row
    if row.messages[0]["role"] == "system":
        return replace(row, error="The row has a system message of its own. Leave out --system.")
    return replace(row, messages=[{"role": "system", "content": [{"type": "text", "text": system}]}, *row.messages])


def by_page(row: Row) -> Iterator[Row]:
    """A PDF beside other pictures is not split: all its pages join them in the message."""
    if row.error or len(row.pictures) != 1 or not is_pdf(row.pictures[0]):
        yield row
        return
    try:
        count = page_count(row.pictures[0])
    except (ValueError, OSError) as error:
        yield replace(row, error=str(error))
        return
    yield from (page_of(row, number) for number in range(1, count + 1))


def page_of(row: Row, number: int) -> Row:
    messages = with_pictures(row.messages, lambda pdf: [Page(pdf, number)])
    return replace(row, where=f"{row.where}, page {number}", messages=messages, page=number)
