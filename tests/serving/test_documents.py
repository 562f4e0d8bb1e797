"""PDF and TIFF files in a request's `file` parts."""

import base64
from io import BytesIO

import openai
import pytest
from PIL import Image

from mm_models import read_pages
from mm_models.serving import pictures
from tests.checkpoints import FAMILIES
from tests.conversations import SMALL, TALL, WIDE
from tests.serving.servers import url_part, user
from tests.serving.test_answers import GREEDY, texts
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def saved(kind, *pages, **options):
    first, *others = (page.quantize() for page in pages)
    first.save(file := BytesIO(), kind, save_all=True, append_images=others, **{"resolution": 144} | options)
    return file.getvalue()


def file_part(content, header="data:application/pdf;base64,"):
    return {"type": "file", "file": {"filename": "a.pdf", "file_data": header + base64.b64encode(content).decode()}}


def answer(server, *parts):
    messages = [user(*parts), {"role": "assistant", "content": "Yes."}, user(SMALL, "Total?")]
    completion = server.chat(messages=messages, logprobs=True, **GREEDY)
    logprobs = [token.logprob for token in completion.choices[0].logprobs.content]
    return texts(completion), completion.usage.prompt_tokens, pytest.approx(logprobs, abs=1e-4)


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm"))
def test_a_file_part_gives_what_its_pages_give(served, name):
    pdf, tiff = saved("PDF", WIDE, TALL), saved("TIFF", WIDE, TALL)
    text, tokens, logprobs = answer(served(name), *read_pages(pdf), "Read it.")
    as_picture = url_part(file_part(pdf)["file"]["file_data"])
    for part in (file_part(pdf), file_part(tiff, header=""), as_picture):
        assert answer(served(name), part, "Read it.") == (text, tokens, logprobs.expected)


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        (file_part(saved("PDF", *[SMALL] * 16)), "it has 16 pages, but the request has room for 15"),
        (file_part(saved("TIFF", *[SMALL] * 16)), "it has 16 pages, but there is room for 15"),
        (file_part(saved("TIFF", *[Image.new("L", (3000, 2000))] * 9, compression="tiff_lzw")), "request's limit"),
        (file_part(b"%PDF-1.4 and no more"), "Cannot read the PDF: Failed to load"),
        (file_part(b"PK\3\4 of a Word file"), "not a picture in a known format"),
        ({"type": "file", "file": {"file_id": "file-1"}}, "stores no files"),
        ({"type": "file", "file": {"file_data": "file:///scan.pdf"}}, "cannot name a local file"),
    ],
    ids=["pdf pages", "tiff pages", "pixels", "torn", "other kind", "id", "local"],
)
def test_a_bad_document_is_refused_by_its_field(served, part, complaint):
    with pytest.raises(openai.BadRequestError, match=complaint) as refusal:
        served("smolvlm").chat(part, SMALL, "Total?")
    assert refusal.value.param == "messages[0].content[0].file"


def test_responses_take_an_input_file(served):
    server, part = served("smolvlm"), file_part(saved("TIFF", WIDE, TALL))
    wanted = server.chat(part, "Total?").usage.prompt_tokens
    for file in (part["file"], {"file_url": part["file"]["file_data"]}):
        content = [{"type": "input_file", **file}, {"type": "input_text", "text": "Total?"}]
        asked = {"model": server.name, "input": [{"role": "user", "content": content}], "max_output_tokens": 1}
        assert server.client.responses.create(**asked).usage.input_tokens == wanted


def test_a_fine_scan_is_rendered_smaller_and_not_refused(served):
    scan = saved("PDF", Image.new("L", (2400, 2400)), resolution=300)
    assert served("smolvlm", max_pixels=3_100_000).chat(file_part(scan), "Total?").usage.completion_tokens


def nested_pdf(depth):
    """Each form shows the next ten times."""
    form = "<</Subtype/Form/BBox[0 0 9 9]/Resources<</XObject<</F {} 0 R>>>>/Length 60>>stream\n{}\nendstream"
    objects = [
        "<</Type/Catalog/Pages 2 0 R>>",
        "<</Type/Pages/Kids[3 0 R]/Count 1>>",
        "<</Type/Page/Parent 2 0 R/MediaBox[0 0 9 9]/Contents 4 0 R/Resources<</XObject<</F 5 0 R>>>>>>",
        *(form.format(5 + level, "/F Do " * 10) for level in range(depth)),
    ]
    body = "".join(f"{number} 0 obj\n{text}\nendobj\n" for number, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<</Root 1 0 R>>\n".encode()


def test_a_pdf_that_would_never_finish_is_given_up(served, monkeypatch):
    server = served("smolvlm")
    assert server.chat(file_part(nested_pdf(2)), "Total?").usage.completion_tokens
    monkeypatch.setattr(pictures, "DOWNLOAD_SECONDS", 0.5)
    with pytest.raises(openai.BadRequestError, match=r"took too long|needs more than"):
        server.chat(file_part(nested_pdf(12)), "Total?")
    server.wait_for(places_taken=0)
