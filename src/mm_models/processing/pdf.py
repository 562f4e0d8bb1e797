"""The pages of PDF files as pictures. PDFium must not be called from two threads at once."""

import re
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from typing import Any, NamedTuple

from PIL import Image

from ..errors import InputError, require_extra
from .images import ImageSource, as_stored, describe, local_path, read_bytes

PIXELS_PER_POINT = 2  # 144 dpi
LONGEST_EDGE = 2400  # scanners and plotters declare pages of any size
MOST_PAGES = 20  # of one file in one message


class Page(NamedTuple):
    pdf: str | bytes
    number: int  # from 1


def is_pdf(source: ImageSource) -> bool:
    if isinstance(source, bytes):
        return source.startswith(b"%PDF")
    is_name = isinstance(source, str)
    return is_name and any(name.lower().endswith(".pdf") for name in (source, source.partition("?")[0]))


def page_numbers(written: str) -> list[int]:
    """From a printer's notation, such as "1,4-6"."""
    numbers: list[int] = []
    for piece in written.split(","):
        match = re.fullmatch(r"\s*(\d{1,9})\s*(?:-\s*(\d{1,9})\s*)?", piece)
        span = range(int(match[1]), int(match[2] or match[1]) + 1) if match else range(0)
        if not span or span[0] < 1:
            raise InputError(f"`pages` must look like 2 or 1,4-6, and count from 1, not {written!r}.")
        if len(numbers) + len(span) > MOST_PAGES:
            raise InputError(f"`pages` may name {MOST_PAGES} at most. mm-models batch answers each page of a PDF.")
        numbers += span
    return numbers


def page_count(pdf: str | bytes) -> int:
    with opened(pdf) as document:
        return len(document)


def pictures_in(source: ImageSource | Page, pages: Sequence[int] | None = None) -> list[ImageSource]:
    """These pages of a PDF, or by default all. Any other source comes back alone, and unread."""
    if isinstance(source, Page):
        pages, source = [source.number], source.pdf
    elif not is_pdf(source):
        return [source]
    with opened(source) as document:
        pages = pages or range(1, len(document) + 1)
        if len(pages) > MOST_PAGES:
            raise InputError(
                f"{len(pages)} pages are too many for one message, which takes {MOST_PAGES}. "
                "Choose `pages`, or have mm-models batch answer each"
            )
        if max(pages) > len(document):
            raise InputError(f"it has {len(document)} page(s), and no page {max(pages)}")
        return [rendered(document[number - 1]) for number in pages]


@contextmanager
def opened(pdf: str | bytes) -> Iterator[Any]:
    require_extra("pdf", "Reading a PDF", "pypdfium2")
    from pypdfium2 import PdfDocument, PdfiumError

    try:
        path = local_path(pdf) if isinstance(pdf, str) else None
        with closing(PdfDocument(as_stored(path) if path else read_bytes(pdf))) as document:
            document.init_forms()  # or what was typed into a form would be missing
            yield document
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read the PDF {describe(pdf)}: there is no such file.") from None
    except (PdfiumError, InputError, OSError) as error:
        raise InputError(f"Cannot read the PDF {describe(pdf)}: {str(error).rstrip('.')}.") from error


def rendered(page: Any) -> Image.Image:
    scale = min(PIXELS_PER_POINT, LONGEST_EDGE / max(page.get_size()))
    return page.render(scale=scale).to_pil().convert("RGB")
