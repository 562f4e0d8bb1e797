from pathlib import Path

import numpy as np
import pypdfium2
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mm_models import read_picture
from mm_models.engine.prompt import read_prompt
from mm_models.processing import images, pages
from mm_models.processing.pages import page_numbers, read_pages
from tests.batch.helpers import counts, table, write_pdf
from tests.checkpoints import FAMILIES
from tests.conversations import SMALL, TALL, WIDE
from tests.sweeps import sweep

PAGES = [WIDE, TALL, SMALL]


def test_pages_keep_their_pixels_and_their_rotation(tmp_path):
    write_pdf(tmp_path / "scan.pdf", PAGES)
    for source in (str(tmp_path / "scan.pdf"), (tmp_path / "scan.pdf").read_bytes()):
        for page, picture in zip(read_pages(source), PAGES, strict=True):
            np.testing.assert_array_equal(page, picture.quantize().convert("RGB"))
    document = pypdfium2.PdfDocument(tmp_path / "scan.pdf")
    document[0].set_rotation(90)
    document.new_page(14_000, 7_000)
    document.save(tmp_path / "turned.PDF")
    turned, poster = read_pages(str(tmp_path / "turned.PDF"), [1, 4])
    assert (turned.size, poster.size, poster.getpixel((5, 5))) == (WIDE.size[::-1], (2400, 1200), (255, 255, 255))


@pytest.mark.parametrize("name", sweep(FAMILIES, "mllama"))
def test_ask_reads_the_chosen_pages(command, checkpoint, monkeypatch, name):
    write_pdf("scan.pdf", PAGES)
    shown, seen = read_pages("scan.pdf"), []
    monkeypatch.setattr(
        "mm_models.engine.chat.read_prompt", lambda *given: seen.append(given[1]) or read_prompt(*given)
    )
    result = command("ask", "What?", "scan.pdf", "--pages", "3,1", "--model", checkpoint(name), "--max-new-tokens", 3)
    assert result.code == 0
    assert [part["image"] for part in seen[0][-1]["content"] if "image" in part] == [shown[2], shown[0]]


def test_batch_answers_each_page(batch, alone):
    write_pdf("photos/scan.pdf", PAGES)
    Path("photos/torn.pdf").write_bytes(b"%PDF-1.4 and no more")
    wanted = [alone(page) for page in read_pages("photos/scan.pdf")]
    assert counts(batch("photos", "out.parquet")) == (6, 0, 1)
    *_, first, second, third, torn = table("out.parquet")
    assert [(row["image"], row["page"], row["answer"]) for row in (first, second, third)] == [
        ("scan.pdf", number, answer) for number, answer in enumerate(wanted, 1)
    ]
    assert "Cannot read the PDF" in torn["error"]


@pytest.mark.parametrize("name", sweep(FAMILIES, "mllama"))
def test_batch_answers_each_document(command, checkpoint, alone, name):
    write_pdf("photos/scan.pdf", PAGES)
    write_pdf("photos/thick.pdf", [Image.new("RGB", (8, 8))] * 21)
    WIDE.save("photos/scan.tif", save_all=True, append_images=[TALL.copy()])
    briefly = ["--model", checkpoint(name), "--max-new-tokens", 5, "--temperature", 0, "--dtype", "float32"]
    assert command("batch", "photos", "--per", "document", "--output", "out.jsonl", *briefly).code == 0
    first, *_, pdf, tiff, thick = table("out.jsonl")
    wanted = [alone(pictures, model=name) for pictures in (WIDE, read_pages("photos/scan.pdf"), [WIDE, TALL])]
    assert [row["answer"] for row in (first, pdf, tiff)] == wanted
    assert (pdf["image"], "page" in pdf) == ("scan.pdf", False)
    assert "has 21 pages, but one prompt takes 20" in thick["error"]


def test_a_run_by_document_resumes_only_by_document(batch, echo):
    write_pdf("scan.pdf", PAGES)
    rows = [{"document": "scan.pdf", "question": "Total?"}]
    assert counts(batch(rows, "out.csv", per="document")) == (1, 0, 0)
    with pytest.raises(ValueError, match="had `per` 'document', not 'page'"):
        batch(rows, "out.csv")
    with pytest.raises(ValueError, match="`per` must be page or document"):
        batch(rows, "out.csv", per="file")
    write_pdf("scan.pdf", PAGES[:2])
    assert counts(batch(rows, "out.csv", per="document")) == (1, 0, 0)
    Path("scan.pdf").unlink()
    assert counts(batch(rows, "out.csv", per="document")) == (0, 1, 0) and table("out.csv")[0]["answer"] == "2"


def test_pages_are_rendered_in_turn_from_one_download(batch, echo, monkeypatch):
    write_pdf("book.pdf", [Image.new("RGB", (8, 8))] * 30)
    downloads, calls_at_rendering, render = [], [], pages.rendered
    monkeypatch.setattr(images, "download", lambda url: downloads.append(url) or Path("book.pdf").read_bytes())
    monkeypatch.setattr(pages, "rendered", lambda page: calls_at_rendering.append(echo.calls) or render(page))
    assert batch([{"image": "https://example.com/book.pdf"}], "out.csv").new == 30
    assert len(downloads) == 2  # to count the pages, and to read them
    assert calls_at_rendering == list(range(30))


def test_a_document_gets_one_caption(batch, echo):
    write_pdf("scan.pdf", PAGES)
    assert batch("scan.pdf", ".txt", per="document").new == 1
    assert Path("scan.txt").read_text() == "1\n"


def test_each_page_gets_a_caption(batch, echo):
    write_pdf("scan.pdf", PAGES)
    assert batch("scan.pdf", ".txt").new == 3
    assert Path("scan.pdf.page-2.txt").read_text() == "2\n"


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["book.pdf"], "21 pages are too many for one message, which takes 20. Choose --pages"),
        (["book.pdf", "--pages", "22"], "no page 22"),
        (["book.pdf", "--pages", "0"], "count from 1"),
        (["book.pdf", "--pages", "3-1"], "must look like"),
        (["book.pdf", "--pages", "1-999999999"], "20 at most"),
        (["photos/a.png", "--pages", "1"], "none was given"),
        (["absent.pdf"], "absent.pdf: there is no such file"),
        (["empty.pdf"], "Cannot read the PDF empty.pdf"),
    ],
    ids=str,
)
def test_a_mistake_is_named(command, arguments, complaint):
    write_pdf("book.pdf", [Image.new("RGB", (8, 8))] * 21)
    Path("empty.pdf").touch()
    assert complaint in command("ask", "What?", *arguments).code


def test_a_pdf_given_as_a_picture_is_named(tmp_path):
    write_pdf(tmp_path / "scan.pdf", PAGES)
    with pytest.raises(ValueError, match="it is a PDF"):
        read_picture(tmp_path / "scan.pdf")


@given(st.lists(st.tuples(st.integers(1, 500), st.integers(0, 3)), min_size=1, max_size=5))
def test_page_numbers_are_read_in_their_order(spans):
    written = ", ".join(f"{first}-{first + more}" if more else str(first) for first, more in spans)
    assert page_numbers(written) == [first + step for first, more in spans for step in range(more + 1)]
