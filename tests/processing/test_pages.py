import base64
import io
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pypdfium2
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, TiffImagePlugin

from mm_models import read_pages, read_picture
from mm_models.processing.images import decode_data_url, pixel_count
from mm_models.processing.pages import pages_of
from tests.conversations import SMALL, TALL, WIDE

PAGES = [WIDE, TALL, SMALL]
SUBFILE_TYPE, ORIENTATION, DNG_VERSION = 254, 274, 50706


def tiff(*frames):
    """Of (image, tags) pairs."""
    with TiffImagePlugin.AppendingTiffWriter(file := io.BytesIO()) as writer:
        for image, tags in frames:
            image.save(writer, "TIFF", tiffinfo=tags)
            writer.newFrame()
        return file.getvalue()


def pixels(images):
    return [(image.size, image.tobytes()) for image in images]


def test_a_tiff_of_several_pages_is_never_taken_for_its_first(tmp_path):
    (file := tmp_path / "scan.TIF").write_bytes(content := tiff(*((page, {}) for page in PAGES)))
    for source in (file, str(file), content, Image.open(file)):
        with pytest.raises(ValueError, match=r"it has 3 pages.*read_pages"):
            read_picture(source)
        assert pixels(read_pages(source)) == pixels(PAGES)
        assert pixels(image for page in pages_of(source) for image in read_pages(page)) == pixels(PAGES)
    assert pixels(read_pages(file, [3, 1])) == pixels([SMALL, WIDE])
    with pytest.raises(ValueError, match="no page 4"):
        read_pages(file, [4])
    (opened := Image.open(file)).seek(1)
    assert pixels([read_picture(opened)]) == pixels([TALL])


def test_a_thumbnail_is_no_page():
    content = tiff((SMALL, {SUBFILE_TYPE: 1}), (WIDE, {}))
    assert pages_of(content) == pages_of("photo.png") == []
    assert pixels([read_picture(content)]) == pixels(read_pages(content)) == pixels([WIDE])


@pytest.mark.parametrize("tags", [{DNG_VERSION: b"\1\4\0\0"}, {SUBFILE_TYPE: 1}], ids=["dng", "nef"])
def test_a_raw_file_is_not_answered_from_its_thumbnail(tags):
    with pytest.raises(ValueError, match="Convert it to JPEG or PNG"):
        read_picture(tiff((SMALL, tags)))


@pytest.mark.parametrize(
    ("kind", "options", "size"),
    [
        ("TIFF", {"dpi": (204, 98), "compression": "group4"}, (204, 204)),
        ("TIFF", {"dpi": (204, 98), "tiffinfo": {ORIENTATION: 6}}, (204, 204)),
        ("TIFF", {"dpi": (100, 200)}, (408, 98)),
        ("PNG", {"dpi": (204, 98)}, (204, 204)),
        ("JPEG", {"dpi": (300, 299)}, (204, 98)),
        ("JPEG", {"dpi": (72, 1)}, (204, 98)),
    ],
    ids=str,
)
def test_pixels_are_made_square_once(kind, options, size):
    Image.new("1" if "compression" in options else "L", (204, 98)).save(file := io.BytesIO(), kind, **options)
    for source in (file.getvalue(), Image.open(file)):
        assert pixel_count(source) == pytest.approx(size[0] * size[1], rel=0.001)
        assert read_picture(source).size == read_picture(read_picture(source)).size == size


def test_pixels_are_counted_without_decoding():
    WIDE.save(file := io.BytesIO(), "PNG")
    assert pixel_count(file.getvalue()[:200]) == WIDE.width * WIDE.height


@pytest.mark.parametrize("is_nested", [False, True])
@pytest.mark.parametrize("dpi", [200, 600])
def test_a_scan_in_a_pdf_keeps_its_finest_lines(dpi, is_nested):
    scan = Image.fromarray(np.tile([True, False], (333, 1275)))
    scan.save(file := io.BytesIO(), "PDF", resolution=dpi)
    if is_nested:  # as tools that stamp or merge pages leave it
        source, document = pypdfium2.PdfDocument(file.getvalue()), pypdfium2.PdfDocument.new()
        form = source.page_as_xobject(0, document).as_pageobject()
        form.transform(pypdfium2.PdfMatrix().scale(0.5, 0.5))
        page = document.new_page(*(side / 2 for side in source[0].get_size()))
        page.insert_obj(form)
        page.gen_content()
        document.save(file := io.BytesIO())
    with ThreadPoolExecutor(4) as threads:
        for pages in threads.map(read_pages, [file.getvalue()] * 4):
            assert np.array_equal(np.asarray(pages[0].convert("L")) > 127, scan)


@settings(derandomize=True, deadline=None, max_examples=50)
@given(st.binary(max_size=200), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]))
def test_a_data_url_is_decoded_however_it_was_encoded(content, encode):
    letters = encode(content).decode()
    assert {decode_data_url(f"data:;BASE64,{text}") for text in (letters, letters.rstrip("=\n"))} == {content}
    with pytest.raises(ValueError, match="valid base64"):
        decode_data_url(f"data:;base64,{letters}*")
