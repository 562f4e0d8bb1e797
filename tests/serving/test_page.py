"""The page, as a visitor uses it. Each test also shows that nothing is fetched from outside."""

import json
import os
import re
import stat
import sys
import tempfile
from functools import partial
from pathlib import Path

import gradio as gr
import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from mm_models import draw_points
from mm_models.generation.png_record import read_record
from mm_models.serving import chat, page_files
from tests.conversations import TALL, WIDE
from tests.processes import until
from tests.serving.browser import chromium, file_shown, hand_over, opened, upload
from tests.serving.servers import Server, ServerProcess, cases, png, user
from tests.serving.test_images import difference, file_of

pytestmark = pytest.mark.slow
MARKUP = '<b>Is</b> 1 &lt; 2?  $$x$$ *so* <img src="http://pictures.test/a.png">'
POINTS = '<points x1="10.0" y1="50.0" x2="80.0" y2="20.0" alt="cups">cups</points>'


def forbid_connections():
    """In the server's process, where Gradio would send its analytics."""
    tempfile.tempdir = None  # the fork server has its own

    def audit(event, arguments):
        if event == "socket.connect" or (event == "socket.getaddrinfo" and arguments[0] != "127.0.0.1"):
            print("Reached out:", arguments, flush=True)
            raise OSError("This server may reach nobody.")

    sys.addaudithook(audit)


def dictate(monkeypatch, tokens):
    """Seeded weights cannot point, so each answer is steered to these tokens."""
    usual = chat.engine_options

    def options(*arguments):
        left = iter(tokens)

        def steer(_, scores):
            return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(left)), 0)

        return usual(*arguments) | {"logits_processor": [steer]}

    monkeypatch.setattr(chat, "engine_options", options)


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(checkpoint, tmp_path_factory):
    env = {"TMPDIR": (uploads := tmp_path_factory.mktemp("uploads"))}
    options = [checkpoint("bagel"), "--api-key", "secret"]
    with ServerProcess(*options, key="secret", env=env, prepare=forbid_connections) as server:
        assert len(list(uploads.glob("mm-models-*"))) == 1
        yield server
        server.terminate()
        assert server.process.wait().returncode == 0
    assert [*uploads.glob("mm-models-*"), *uploads.glob("gradio")] == []
    assert "Reached out" not in server.log
    assert "Traceback" not in server.log


def tabs_of(page):
    return page.get_by_role("tab").all_inner_texts()


def answers(page):
    return page.get_by_test_id("bot").filter(has_not_text="was cut at")


def set_answers(page, tokens):
    page.get_by_role("button", name="Settings").click()
    page.get_by_label("Temperature").fill("0")
    page.get_by_label("Tokens of an answer").fill(str(tokens))


def send(page, text):
    page.locator("#message textarea").fill(text)
    page.locator("#message").get_by_role("button", name="Submit").click()


def test_a_chat_about_pasted_and_dropped_pictures_gets_the_apis_answers(browser, server):
    messages = []
    with opened(browser, server) as page:
        set_answers(page, tokens=6)
        for turn, (kind, image, text) in enumerate([("paste", WIDE, MARKUP), ("drop", TALL, "And this?")]):
            hand_over(page.locator("#message textarea"), kind, image)
            expect(page.locator("#message img")).to_be_visible()
            before = server.metric("tokens_total", kind="prompt")
            send(page, text)
            expect(answers(page)).to_have_count(turn + 1)
            server.wait_for(places_taken=0)
            prompt_tokens = server.metric("tokens_total", kind="prompt") - before
            messages.append(user(image, text))
            wanted = server.chat(messages=messages, temperature=0, max_tokens=6)
            messages.append({"role": "assistant", "content": wanted.choices[0].message.content})
            assert prompt_tokens == wanted.usage.prompt_tokens
            expect(answers(page).last).to_have_text(messages[-1]["content"])
            assert page.locator(".user .md").last.inner_text() == text
            expect(page.locator("#conversation").get_by_text("was cut at 6 tokens")).to_have_count(turn + 1)
        expect(page.locator("#conversation img")).to_have_count(2)
        expect(page.get_by_role("button", name="Share")).to_have_count(0)


@pytest.mark.exhaustive
def test_an_answer_streams_and_stopping_or_leaving_frees_its_place(browser, server):
    abandoned = server.metric("abandoned_total")
    with server.braked(), opened(browser, server) as page:
        set_answers(page, tokens=1500)
        send(page, "Hello")
        expect(answer := answers(page)).to_be_visible()
        expect(answer).not_to_have_text(answer.inner_text())
        page.locator("#message .stop-button").click()
        server.wait_for(places_taken=0, abandoned_total=abandoned + 1)
        send(page, "Go on")
        expect(answer).to_have_count(2)
        page.close()
        server.wait_for(places_taken=0, abandoned_total=abandoned + 2)


@pytest.mark.exhaustive
def test_drawings_and_edits_are_the_apis_with_their_seeds_and_records(browser, server):
    settings = {"seed": 7, "num_inference_steps": 2}
    with opened(browser, server) as page:
        assert tabs_of(page) == ["Chat", "Draw", "Edit"]
        page.get_by_role("tab", name="Draw").click()
        tab = page.locator("#draw")
        for label, value in {"What to draw": "a pear", "Seed": "7", "Pictures": "2", "Steps": "2"}.items():
            tab.get_by_label(label).fill(value)
        tab.get_by_role("button", name="Draw", exact=True).click()
        wanted = server.client.images.generate(prompt="a pear", n=2, extra_body=settings).data
        assert file_shown(tab.get_by_alt_text("seed 8")).read() == file_of(wanted[1]).read()

        tab.get_by_label("Seed").fill("20")
        tab.get_by_label("Step cache").check()
        tab.get_by_role("button", name="Draw", exact=True).click()
        assert read_record(file_shown(tab.get_by_alt_text("seed 20"))).settings["step_cache"]
        expect(tab.locator(".caption-label")).to_have_text(["seed 20", "seed 21", "seed 7", "seed 8"])

        page.get_by_role("tab", name="Edit").click()
        tab = page.locator("#edit")
        for label, value in {"What to change": "redder", "Seed": "7", "Steps": "2"}.items():
            tab.get_by_label(label).fill(value)
        upload(tab, b"not a picture")
        tab.get_by_role("button", name="Edit", exact=True).click()
        expect(page.get_by_text("not a picture in a known format")).to_be_visible()
        tab.get_by_label("Remove Image").click()
        upload(tab, png(WIDE))
        tab.get_by_role("button", name="Edit", exact=True).click()
        [wanted] = server.client.images.edit(image=png(WIDE), prompt="redder", extra_body=settings).data
        assert file_shown(tab.get_by_alt_text("seed 7")).read() == file_of(wanted).read()


@pytest.mark.exhaustive
def test_points_are_marked_on_the_picture(browser, tiny, checkpoint, monkeypatch):
    tokenizer = tiny("molmo_o")[1].tokenizer
    dictate(monkeypatch, [*tokenizer.encode(POINTS, add_special_tokens=False), tokenizer.eos_token_id])
    with Server(checkpoint("molmo_o"), page=True) as server, opened(browser, server) as page:
        assert tabs_of(page) == ["Chat", "Point"]
        page.get_by_role("tab", name="Point").click()
        upload(page.locator("#point"), png(WIDE))
        page.get_by_label("Point to").fill("the cups")
        page.get_by_role("button", name="Point", exact=True).click()
        expect(page.locator("#points textarea")).to_have_value("13.0, 35.0: cups\n104.0, 14.0: cups")
        marked = Image.open(file_shown(page.locator("#marks img")))
        assert difference(marked, draw_points(WIDE, [(13, 35), (104, 14)])) == 0
        dictate(monkeypatch, tokenizer.encode("a " * 600, add_special_tokens=False))
        page.get_by_role("button", name="Point", exact=True).click()
        expect(page.locator("#points textarea")).to_have_value(re.compile("cut at 512 tokens. Points may be missing"))


def test_each_page_has_a_private_bounded_folder_that_goes_with_it(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setenv("GRADIO_TEMP_DIR", str(tmp_path))
    monkeypatch.setattr(page_files, "MAX_FOLDER_BYTES", 3 * page_files.MIN_FILE_BYTES)
    WIDE.save(foreign := tmp_path / "of-another-app.png")
    start = partial(Server, checkpoint("smolvlm"), page=True, max_body_mib=1)
    with start() as server, start() as other:
        assert str(tmp_path) == gr.Image(render=False).GRADIO_CACHE  # the program's own apps are as they were
        first = server.upload(b"first")
        folder = Path(first).parents[1]
        assert folder.parent == tmp_path and stat.S_IMODE(folder.stat().st_mode) == 0o700
        assert server.fetch(f"/gradio_api/file={first}") == (200, "first")
        assert other.fetch(f"/gradio_api/file={first}")[0] == server.fetch(f"/gradio_api/file={foreign}")[0] == 403
        os.utime(first, (0, 0))
        later = {Path(server.upload(b"%d" % number)) for number in range(3)}
        until(lambda: not Path(first).parent.exists())
        assert set(folder.glob("*/*")) == later
        head = b'--x\r\nContent-Disposition: form-data; name="files"; filename="a.png"\r\n\r\n'
        for _ in range(2):  # Gradio keeps what came of an upload that was cut off
            body = iter([head, *[b"a" * 2**16] * 17])
            assert (
                server.fetch("/gradio_api/upload", body, {"Content-Type": "multipart/form-data; boundary=x"})[0] == 413
            )
        until(lambda: len(list(folder.glob("tmp*"))) < 2)
    assert list(tmp_path.iterdir()) == [foreign]


@pytest.mark.parametrize(
    ("name", "keywords", "tabs"),
    cases(
        ("bagel", {"drawing_weights": False, "point": True}, ["Chat", "Point"]),
        ("bagel", {}, ["Chat", "Draw", "Edit"]),
        ("smolvlm", {}, ["Chat"]),
        ("janus_pro_hf", {}, ["Chat", "Draw"]),
        ("chameleon", {}, ["Chat"]),  # Meta published no decoder
    ),
)
def test_the_page_offers_only_what_the_model_can_do(checkpoint, name, keywords, tabs):
    with Server(checkpoint(name), page=True, **keywords) as server:
        config = json.loads(server.fetch("/config")[1])
    assert [part["props"]["label"] for part in config["components"] if part["type"] == "tabitem"] == tabs
    assert not config["analytics_enabled"]
