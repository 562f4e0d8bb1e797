"""Documents: the pages of PDF and TIFF files as pictures."""

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from PIL import Image

from ..errors import InputError
from .images import (
    ImageSource,
    LazyPicture,
    as_shown,
    as_stored,
    local_path,
    naming,
    open_image,
    read_bytes,
    shown_pixels,
    tiff_pages,
)
from .pdf import open_pdf, rendered

MAX_PAGES = 20  # of one file in one message
HEAD_BYTES = 64
MAX_NAME = 4096  # characters; a data: URL has millions
# Scripts that serve a PDF often leave a line break or a byte-order mark before it.
SIGNATURE = re.compile(rb"(?:\xef\xbb\xbf)?\s*(%PDF)|II[*+]\0|MM\0[*+]")
NAME = re.compile(r"(?:\.|^data:\w+/)(?:(pdf)|tiff?)(?:$|[?;])", re.IGNORECASE)


@dataclass(frozen=True)
class Document:
    """What a message's document part names."""

    file: ImageSource
    pages: tuple[int, ...] | None = None


@dataclass(frozen=True)
class Page(LazyPicture):
    file: ImageSource
    number: int  # from 1

    def picture(self) -> Image.Image:
        return read_pages(self.file, [self.number])[0]


def document_kind(source: ImageSource) -> str | None:
    """Either "PDF" or "TIFF", for the files that can have pages. Nothing is downloaded."""
    if isinstance(source, Image.Image):
        return "TIFF" if source.format == "TIFF" and getattr(source, "is_animated", False) else None
    if isinstance(source, Mapping):
        source = source.get("bytes") or source.get("path")
    name = str(source)[:MAX_NAME] if isinstance(source, str | os.PathLike) else ""
    found = SIGNATURE.match(head_of(source)) or NAME.search(name)
    return ("PDF" if found[1] else "TIFF") if found else None


def head_of(source: ImageSource) -> bytes:
    """The first bytes, where reading them takes nothing away, as it would from a pipe."""
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source[:HEAD_BYTES])
    with suppress(OSError, ValueError):  # whoever reads the whole file names the fault
        if (path := file_path(source)) and path.is_file():
            with path.open("rb") as file:
                return file.read(HEAD_BYTES)
        if hasattr(source, "seekable") and source.seekable():
            source.seek(0)
            return source.read(HEAD_BYTES)
    return b""


def file_path(source: ImageSource) -> Path | None:
    path = local_path(source) if isinstance(source, str | os.PathLike) else None
    return path and as_stored(path)


def fetched(source: ImageSource, kind: str = "document") -> ImageSource:
    """A URL or a stream as its content, so that it is read once, and not for each page."""
    with naming(source, kind):
        is_url = isinstance(source, str) and local_path(source) is None
        if not (is_url or hasattr(source, "read")):
            return source
        return {"path": source if is_url else getattr(source, "name", None), "bytes": read_bytes(source)}


def page_count(source: ImageSource) -> int:
    """Of a PDF, or of a TIFF that has several. Any other picture has none."""
    if (kind := document_kind(source)) is None:
        return 0
    with opened(source, kind) as (_, frames):
        return len(frames) if kind == "PDF" or len(frames) > 1 else 0


def pages_of(source: ImageSource) -> list[Page]:
    return [Page(source, index + 1) for index in range(page_count(source))]


def as_pictures(source: ImageSource | Document) -> list[ImageSource]:
    """What stands for it in a message, not yet rendered: a document's pages, or any other picture itself."""
    if not isinstance(source, Document):
        # A caller who went to a later page of an open file means that one.
        is_whole = document_kind(source) and not (isinstance(source, Image.Image) and source.tell())
        return as_pictures(Document(source)) if is_whole else [source]
    file = fetched(source.file)
    count = page_count(file)
    with naming(file, "document"):
        numbers = chosen(range(1, max(count, 1) + 1), source.pages)
    return [Page(file, number) for number in numbers] if count else [file]


def read_pages(source: ImageSource, pages: Sequence[int] | None = None) -> list[ImageSource]:
    """Read the pages of a PDF or a TIFF, to put them into one message.

    Args:
        source: A path, a URL, the file's bytes, a binary file, or a TIFF that Pillow has opened.
        pages: Their numbers, from 1. By default all, up to 20.

    Returns:
        A PIL image for each page. Any other picture comes back alone, and unread.

    Example:
        >>> first, last = read_pages("invoice.pdf", [1, 3])
    """
    if isinstance(source, Page):
        return [source.picture()]
    if (kind := document_kind(source)) is None:
        return [source]
    with opened(source, kind) as (document, frames):
        if kind == "PDF":
            return [rendered(document[index]) for index in chosen(frames, pages)]
        pictures = []
        for frame in chosen(frames, pages):
            document.seek(frame)
            pictures.append(as_shown(document))
        document.seek(0)  # or a caller's own image would seem to stand for its last page
        return pictures


@contextmanager
def opened(source: ImageSource, kind: str) -> Iterator[tuple[Any, Sequence[int]]]:
    """The document, and the frames that are its pages. A file on the disk is not read whole."""
    with naming(source, kind if kind == "PDF" else "picture"):
        path = file_path(source)
        if kind == "PDF":
            with open_pdf(path or read_bytes(source)) as document:
                yield document, range(len(document))
        elif path and SIGNATURE.match(head_of(path)):
            with Image.open(path) as stored:
                yield stored, tiff_pages(stored)
        else:
            image = open_image(source)
            yield image, tiff_pages(image) or [0]


def tiff_pixels(content: bytes, max_pages: int) -> list[int]:
    """How many pixels each page will have, from the headers alone."""
    with opened(content, "TIFF") as (image, frames):
        if len(frames) > max_pages:
            raise InputError(f"it has {len(frames)} pages, but there is room for {max_pages}")
        counts = []
        for frame in frames:
            image.seek(frame)
            counts.append(shown_pixels(image))
        return counts


def chosen(frames: Sequence[int], pages: Sequence[int] | None) -> list[int]:
    pages = pages or range(1, len(frames) + 1)
    if len(pages) > MAX_PAGES:
        raise InputError(
            f"{len(pages)} pages are too many for one message, which takes {MAX_PAGES}. "
            "Choose `pages`, or have a batch run answer each"
        )
    if absent := [number for number in pages if not 1 <= number <= len(frames)]:
        raise InputError(f"it has {len(frames)} page(s), and no page {absent[0]}")
    return [frames[number - 1] for number in pages]


def read_document_part(part: Mapping[str, Any], where: str) -> Document:
    files = [part[key] for key in ("document", "url", "path") if part.get(key) is not None]
    if len(files) != 1:
        raise InputError(f"A document part of {where} needs one path, URL or file's bytes as its 'document'.")
    pages = part.get("pages")
    written = ",".join(map(str, pages)) if isinstance(pages, list | tuple | range) else str(pages)
    return Document(files[0], None if pages is None else tuple(page_numbers(written)))


def read_chosen_pages(sources: Sequence[ImageSource], pages: str | None) -> list[ImageSource]:
    """`pages` applies to each document among them."""
    if pages is not None and not any(map(document_kind, sources)):
        raise InputError("`pages` is for a PDF or a TIFF, but none was given.")
    numbers = None if pages is None else page_numbers(pages)
    return [picture for source in sources for picture in read_pages(source, numbers)]


def page_numbers(written: str) -> list[int]:
    """From a printer's notation, such as "1,4-6"."""
    numbers: list[int] = []
    for piece in written.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", piece)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[0] < 1:
            raise InputError(f"`pages` must look like 2 or 1,4-6, and count from 1, not {written!r}.")
        if len(numbers) + len(span) > MAX_PAGES:
            raise InputError(f"`pages` may name {MAX_PAGES} at most. A batch run answers each page.")
        numbers += span
    return numbers
