"""A document in a message gives what its pages give as pictures."""

import base64
import copy
import io
from pathlib import Path

import datasets
import pytest
from PIL import Image
from torch.testing import assert_close

from mm_models import Chat, ConversationCollator, Engine, evaluate, load_conversations, read_pages
from mm_models.errors import InputError
from mm_models.processing import images, pages
from tests.batch.helpers import write_pdf
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, SMALL, TALL, WIDE, assistant, user
from tests.sweeps import sweep

PAGES = [picture.quantize().convert("RGB") for picture in (WIDE, TALL, SMALL)]
BRIEFLY = {"max_new_tokens": 4, "temperature": 0}


@pytest.fixture(autouse=True)
def documents(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_pdf("scan.pdf", [WIDE, TALL, SMALL])
    PAGES[0].save("scan.tif", save_all=True, append_images=PAGES[1:])


def about(**part):
    return [{"role": "user", "content": [part, {"type": "text", "text": "Total?"}]}]


def assert_same_inputs(processor, messages, pictures, **keywords):
    wanted = processor.apply_chat_template([user(*pictures, "Total?")], **ENCODE)
    assert_close(dict(processor.apply_chat_template(messages, **ENCODE, **keywords)), dict(wanted), rtol=0, atol=0)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_document_part_stands_for_its_pages(tiny, name):
    assert_same_inputs(tiny(name)[1], about(type="document", document="scan.pdf"), PAGES)


@pytest.mark.parametrize("file", ["scan.pdf", "scan.tif"])
def test_a_document_is_known_by_its_content_in_any_part(tiny, file):
    processor, content = tiny("smolvlm")[1], Path(file).read_bytes()
    Path("download").write_bytes(content)
    sources = [Path(file), "download", content, io.BytesIO(content), {"bytes": content, "path": None}]
    sources.append(Image.open(file) if file.endswith("tif") else b"\r\n" + content)
    for source in sources:
        assert_same_inputs(processor, about(type="document", document=source), PAGES)
        assert_same_inputs(processor, about(type="image", image=source), PAGES)
        assert_same_inputs(processor, about(type="image"), PAGES, images=[source])
    url = f"data:;base64,{base64.b64encode(content).decode()}"
    assert_same_inputs(processor, about(type="document", url=url), PAGES)


@pytest.mark.parametrize("chosen", ["3,1", [3, 1]])
def test_pages_can_be_chosen(tiny, chosen):
    assert_same_inputs(tiny("smolvlm")[1], about(type="document", path="scan.pdf", pages=chosen), [PAGES[2], PAGES[0]])


def test_a_plain_picture_is_a_document_of_one_page(tiny):
    assert_same_inputs(tiny("smolvlm")[1], about(type="document", document=WIDE, pages=1), [WIDE])


@pytest.mark.parametrize("kind", ["PNG", "TIFF", "GIF", "WEBP"])
def test_a_copy_of_an_opened_picture_is_that_picture(tiny, kind):
    SMALL.save(file := io.BytesIO(), kind)
    processor, opened = tiny("smolvlm")[1], Image.open(file)
    found, wanted = (
        processor.apply_chat_template([user(own, "What?")], **ENCODE) for own in (copy.deepcopy(opened), opened)
    )
    assert_close(dict(found), dict(wanted))


def test_a_document_is_downloaded_once(tiny, monkeypatch):
    asked = []
    monkeypatch.setattr(images, "download", lambda url: asked.append(url) or Path("scan.pdf").read_bytes())
    assert_same_inputs(tiny("smolvlm")[1], about(type="document", url="https://example.com/2301.1"), PAGES)
    assert len(asked) == 1


@pytest.mark.parametrize(
    ("part", "complaint"),
    [
        ({"document": "book.pdf"}, "book.pdf: 21 pages are too many for one message, which takes 20"),
        ({"document": "scan.pdf", "pages": [4]}, "scan.pdf: it has 3 page.* no page 4"),
        ({"document": "scan.pdf", "pages": []}, "must look like"),
        ({"document": "scan.pdf", "pages": [0]}, "count from 1"),
        ({"document": b"%PDF-1.4 and no more"}, "Cannot read the PDF"),
        ({"document": "scan.pdf", "page": 1}, "Unknown key 'page'"),
        ({}, "needs one path"),
        ({"document": "scan.pdf"}, "3 pictures, but the limit is 2"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_any_page_is_rendered(tiny, monkeypatch, part, complaint):
    write_pdf("book.pdf", [Image.new("RGB", (8, 8))] * 21)
    monkeypatch.delattr(pages, "rendered")
    with pytest.raises(InputError, match=complaint):
        tiny("smolvlm")[1].apply_chat_template(about(type="document", **part), max_images=2, **ENCODE)


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm"))
def test_the_engine_and_a_chat_read_documents(tiny, name):
    with Engine(*tiny(name)) as engine:
        wanted = engine.submit([user(*read_pages("scan.pdf"), "Total?")], **BRIEFLY).result()
        assert engine.submit(about(type="document", document="scan.pdf"), **BRIEFLY).result() == wanted
    chat = Chat(*tiny(name), **BRIEFLY)
    assert (chat.ask("Total?", "scan.tif"), chat.last_answer.prompt_tokens) == (wanted.text, wanted.prompt_tokens)


def test_data_sets_hold_documents(tiny):
    collate = ConversationCollator(tiny("smolvlm")[1])
    exchange = {"question": "Total?", "answer": "9"}

    def chat(**part):
        return {"messages": [*about(type="document", **part), assistant("9")]}

    stored = datasets.Dataset.from_list([{"pdf": {"path": None, "bytes": Path("scan.pdf").read_bytes()}, **exchange}])
    for data, pictures in [
        ([{"document": "scan.pdf", **exchange}], PAGES),
        ([{"image": Image.open("scan.tif"), **exchange}], PAGES),
        (stored.cast_column("pdf", datasets.Pdf()), PAGES),
        ([chat(document="scan.tif")], PAGES),
        ([chat(document="scan.pdf", pages="2-3")], PAGES[1:]),
    ]:
        wanted = collate([{"messages": [user(*pictures, "Total?"), assistant("9")]}])
        assert_close(collate(list(load_conversations(data))), wanted, rtol=0, atol=0)


def test_documents_are_evaluated_as_their_pages(tiny):
    exchange = {"question": "Total?", "answer": "9"}
    found, wanted = (
        evaluate([pictures | exchange], model=tiny("smolvlm"), max_new_tokens=3).results
        for pictures in ({"pdf": "scan.pdf"}, {"image": PAGES})
    )
    assert found == wanted and found["loss"] > 0


def test_a_data_file_cannot_name_a_document_outside_its_folder():
    Path("data").mkdir()
    part = '{"type": "document", "document": "../scan.pdf", "pages": "1"}'
    chat = f'[{{"role": "user", "content": [{part}]}}, {{"role": "assistant", "content": "9"}}]'
    Path("data/rows.jsonl").write_text(f'{{"messages": {chat}}}')
    with pytest.raises(InputError, match="outside the data's folder"):
        load_conversations("data/rows.jsonl")


def test_words_about_documents_stay_words():
    answered = {"role": "assistant", "content": {"type": "document", "pages": 3}}
    (row,) = load_conversations([{"messages": [user("Kind?"), answered], "document": "Annual report"}])
    assert row["messages"][1]["content"][0]["text"] == '{"type": "document", "pages": 3}'
