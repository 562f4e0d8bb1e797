"""Rendering PDF pages with PDFium. It imports no torch, so that a process of its own starts at once."""

import math
from collections.abc import Iterator
from contextlib import closing, contextmanager
from importlib import import_module
from pathlib import Path
from threading import Lock
from typing import Any

from PIL import Image

from ..errors import InputError, require_extra

PIXELS_PER_POINT = 2  # 144 dpi
LONGEST_EDGE = 2400  # of a page without a scan: plotters declare pages of any size
MAX_SCAN_PIXELS = 80_000_000  # A3 at 600 dpi, and within Pillow's limit
PDFIUM = Lock()  # it must not be called from two threads at once


def pdfium() -> Any:
    """Not an import statement, for which transformers would demand the package of everyone who loads an export."""
    require_extra("pdf", "Reading a PDF", "pypdfium2")
    return import_module("pypdfium2")


@contextmanager
def open_pdf(file: Path | bytes) -> Iterator[Any]:
    library = pdfium()
    try:
        with PDFIUM, closing(library.PdfDocument(file)) as document:
            document.init_forms()  # or what was typed into a form would be missing
            yield document
    except library.PdfiumError as error:
        raise InputError(str(error)) from error


def rendered(page: Any, max_pixels: int = MAX_SCAN_PIXELS) -> Image.Image:
    width, height = page.get_size()
    usual = min(PIXELS_PER_POINT, LONGEST_EDGE / max(width, height))
    scale = min(max(usual, scan_scale(page)), math.sqrt(max_pixels / (width * height)))
    # PDFium rounds the size up, which would add a pixel to a scan.
    with closing(page), closing(page.render(scale=scale * (1 - 1e-6))) as bitmap:
        return bitmap.to_pil().convert("RGB")


def scan_scale(page: Any) -> float:
    """The pixels to a point of the finest picture that is long enough to be a scan, or a strip of one."""
    scales = [0.0]
    image_class = pdfium().PdfImage
    for image in (item for item in page.get_objects() if isinstance(item, image_class)):
        matrix = image.get_matrix()
        form = image
        while (form := form.container) is not None:
            matrix = matrix.multiply(form.get_matrix())
        sides = math.hypot(matrix.a, matrix.b), math.hypot(matrix.c, matrix.d)  # in points
        if max(sides) >= min(page.get_size()) / 3 and min(sides) > 1:
            scales += [pixels / side for pixels, side in zip(image.get_px_size(), sides, strict=True)]
    return max(scales)
