"""The input as rows to answer, one for each row of the data or for each page of its document, and their outcomes."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from PIL import Image

from ..data.options import folded
from ..data.rows import PromptRow
from ..data.values import json_safe
from ..generation.png_record import DrawingRecord
from ..processing.images import local_path
from ..processing.pages import MAX_PAGES, Document, Page, page_count, pages_of

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class BatchRow:
    where: str
    cells: dict[str, Any]  # the input's, with `image` as the output names it
    messages: Messages
    error: str | None = None
    page: int | None = None
    stamp: str | None = None  # changes when a picture is edited. None if one is absent
    number: int = 0  # from 1. It chooses the seed and a drawing's name, and stays the row's in every rerun
    file: Path | None = None  # where the answer goes, if it has a file of its own

    @property
    def pictures(self) -> list[Any]:
        parts = (part for message in self.messages for part in message["content"])
        return [part["image"] for part in parts if "image" in part]

    @property
    def has_video(self) -> bool:
        return any(part["type"] == "video" for message in self.messages for part in message["content"])


class Outcome(NamedTuple):
    answer: str | None = None  # for a drawing empty, or with `best_of` its seed and score as JSON
    finish_reason: str | None = None
    error: str | None = None
    token_limit: int = 0  # an answer that was cut needs more than this
    drawing: tuple[Image.Image, DrawingRecord] | None = None


def with_pictures(messages: Messages, pictures_for: Callable[[Any], Iterable[Any]]) -> Messages:
    """The messages with any number of pictures in the place of each."""

    def parts(part: dict[str, Any]) -> list[dict[str, Any]]:
        if part["type"] != "image":
            return [part]
        return [part | {"image": picture} for picture in pictures_for(part["image"])]

    return [message | {"content": [new for old in message["content"] for new in parts(old)]} for message in messages]


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]


def file_of(picture: Any) -> Any:
    return picture.file if isinstance(picture, Page | Document) else picture


def picture_name(picture: str | bytes | Page | Document, home: Path) -> str:
    """The same whether or not the file is there, and wherever `home` is moved."""
    if isinstance(source := file_of(picture), bytes):
        return hashlib.sha256(source).hexdigest()
    address = os.path.normpath(source) if Path(source).is_absolute() else source
    return address.removeprefix(os.path.normpath(home.absolute()) + os.sep)


def stamp_of(pictures: list[Any]) -> str | None:
    sources = map(file_of, pictures)
    try:
        files = [local_path(source) for source in sources if isinstance(source, str)]
        statuses = [file.stat() for file in files if file]
    except (OSError, ValueError):
        return None
    return digest([(status.st_size, status.st_mtime_ns) for status in statuses])


def rows_of(prompts: Iterable[PromptRow], home: Path, system: str | None, per: str) -> Iterator[BatchRow]:
    """`home` is where the names of pictures start, for data that has no `image` column to name them."""
    for prompt in prompts:
        row = BatchRow(prompt.where, cells_of(prompt, home), prompt.messages or [], prompt.error)
        row = with_system(replace(row, stamp=stamp_of(row.pictures)), system)
        yield from by_page(row) if per == "page" else [by_document(row)]


def cells_of(prompt: PromptRow, home: Path) -> dict[str, Any]:
    cells = dict(prompt.columns)
    own = next((column for column in cells if folded(column) == "image"), None)
    if own is None:
        names = [picture_name(image, home) for image in prompt.images if isinstance(image, str)]
        image = json_safe(names if len(names) > 1 else next(iter(names), None))
    elif isinstance(image := cells.pop(own), dict):  # an embedded picture
        image = image.get("path") or image.get("url")
    return {"image": image, **cells}


def with_system(row: BatchRow, system: str | None) -> BatchRow:
    if not system or row.error:
        return row
    if row.messages[0]["role"] == "system":
        return replace(row, error="The row has a system message of its own. Leave out `system`.")
    return replace(row, messages=[{"role": "system", "content": [{"type": "text", "text": system}]}, *row.messages])


def by_document(row: BatchRow) -> BatchRow:
    for picture in row.pictures:
        with suppress(ValueError, OSError):  # if the row still needs an answer, its worker names the fault
            if (count := page_count(picture)) > MAX_PAGES:
                cause = f"The document has {count} pages, but one prompt takes {MAX_PAGES}"
                return replace(row, error=f"{cause}. Split the file, or set `per` to page.")
    return replace(row, messages=with_pictures(row.messages, lambda picture: [Document(picture)]))


def by_page(row: BatchRow) -> Iterator[BatchRow]:
    """A document beside other pictures is not split: all its pages join them in the message."""
    if row.error or len(row.pictures) != 1 or row.has_video:
        yield row
        return
    try:
        pages = pages_of(row.pictures[0])
    except (ValueError, OSError) as error:
        yield replace(row, error=str(error))
        return
    yield from [page_of(row, page) for page in pages] or [row]


def page_of(row: BatchRow, page: Page) -> BatchRow:
    messages = with_pictures(row.messages, lambda _: [page])
    return replace(row, where=f"{row.where}, page {page.number}", messages=messages, page=page.number)
