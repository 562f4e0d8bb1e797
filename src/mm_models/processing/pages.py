"""The pages of PDF and TIFF files as pictures."""

import math
import os
import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from threading import Lock
from typing import Any, NamedTuple

from PIL import Image

from ..errors import InputError, require_extra
from .images import ImageSource, as_shown, as_stored, local_path, naming, open_image, read_bytes, tiff_pages

PIXELS_PER_POINT = 2  # 144 dpi
LONGEST_EDGE = 2400  # of a page without a scan: plotters declare pages of any size
MAX_SCAN_PIXELS = 80_000_000  # A3 at 600 dpi, and within Pillow's limit
MAX_PAGES = 20  # of one file in one message
SIGNATURES = {b"%PDF": "PDF", **dict.fromkeys((b"II*\0", b"MM\0*", b"II+\0", b"MM\0+"), "TIFF")}
NAME = re.compile(r"(?:\.|^data:\w+/)(?:(pdf)|tiff?)(?:$|[?;])", re.IGNORECASE)
PDFIUM = Lock()  # it must not be called from two threads at once


class Page(NamedTuple):
    file: ImageSource
    number: int  # from 1


def document_kind(source: ImageSource) -> str | None:
    """Either "PDF" or "TIFF", for the files that can have pages."""
    if isinstance(source, Image.Image):
        return "TIFF" if source.format == "TIFF" and getattr(source, "is_animated", False) else None
    if isinstance(source, bytes):
        return SIGNATURES.get(source[:4])
    named = isinstance(source, str | os.PathLike) and NAME.search(str(source))
    return ("PDF" if named[1] else "TIFF") if named else None


def pages_of(source: ImageSource) -> list[Page]:
    """The pages of a PDF, or of a TIFF that has several, not yet rendered. Any other picture has none."""
    if (kind := document_kind(source)) is None:
        return []
    if kind == "PDF":
        with open_pdf(source) as document:
            return [Page(source, index + 1) for index in range(len(document))]
    with naming(source):
        count = len(tiff_pages(open_image(source)))
    return [Page(source, index + 1) for index in range(count)] if count > 1 else []


def read_pages(source: ImageSource | Page, pages: Sequence[int] | None = None) -> list[ImageSource]:
    """Read the pages of a PDF or a TIFF, to put them into one message.

    Args:
        source: A path, a URL, the file's bytes, or a TIFF that Pillow has opened.
        pages: Their numbers, from 1. By default all, up to 20.

    Returns:
        A PIL image for each page. Any other picture comes back alone, and unread.

    Example:
        >>> chat.ask("What is the total?", images=read_pages("invoice.pdf"))
    """
    if isinstance(source, Page):
        return read_pages(source.file, [source.number])
    if (kind := document_kind(source)) is None:
        return [source]
    if kind == "PDF":
        with open_pdf(source) as document:
            return [rendered(document[index]) for index in chosen(range(len(document)), pages)]
    with naming(source):
        image = open_image(source)
        pictures = []
        for frame in chosen(tiff_pages(image) or [0], pages):
            image.seek(frame)
            pictures.append(as_shown(image))
        return pictures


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


@contextmanager
def open_pdf(source: ImageSource) -> Iterator[Any]:
    require_extra("pdf", "Reading a PDF", "pypdfium2")
    from pypdfium2 import PdfDocument, PdfiumError

    with naming(source, "PDF"):
        path = None if isinstance(source, bytes) else local_path(source)
        file = as_stored(path) if path else read_bytes(source)
        try:
            with PDFIUM, closing(PdfDocument(file)) as document:
                document.init_forms()  # or what was typed into a form would be missing
                yield document
        except PdfiumError as error:
            raise InputError(str(error)) from error


def rendered(page: Any) -> Image.Image:
    width, height = page.get_size()
    usual = min(PIXELS_PER_POINT, LONGEST_EDGE / max(width, height))
    scale = min(max(usual, scan_scale(page)), math.sqrt(MAX_SCAN_PIXELS / (width * height)))
    # PDFium rounds the size up, which would add a pixel to a scan.
    with closing(page), closing(page.render(scale=scale * (1 - 1e-6))) as bitmap:
        return bitmap.to_pil().convert("RGB")


def scan_scale(page: Any) -> float:
    """The pixels to a point of the finest picture that is long enough to be a scan, or a strip of one."""
    from pypdfium2 import PdfImage

    scales = [0.0]
    for image in (item for item in page.get_objects() if isinstance(item, PdfImage)):
        matrix = image.get_matrix()
        form = image
        while (form := form.container) is not None:
            matrix = matrix.multiply(form.get_matrix())
        sides = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)  # in points
        if max(sides) >= min(page.get_size()) / 3 and min(sides) > 1:
            scales += [pixels / side for pixels, side in zip(image.get_px_size(), sides, strict=True)]
    return max(scales)
