"""The page, as a visitor uses it. Each test also shows that nothing is fetched from outside."""

import json
import sys
from functools import partial

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from mm_models import draw_points
from mm_models.generation.png_record import read_record
from mm_models.serving import chat
from tests.conversations import TALL, WIDE
from tests.serving.browser import chromium, file_shown, hand_over, opened, upload
from tests.serving.servers import Server, png, user
from tests.serving.test_images import difference, file_of

pytestmark = pytest.mark.slow
MARKUP = '<b>Is</b> 1 &lt; 2?  $$x$$ *so* <img src="http://pictures.test/a.png">'
POINTS = '<points x1="10.0" y1="50.0" x2="80.0" y2="20.0" alt="cups">cups</points>'


def forbid_connections():
    """In the server's process, where Gradio would send its analytics."""

    def audit(event, arguments):
        if event in ("socket.connect", "socket.getaddrinfo"):
            print("Reached out:", arguments, flush=True)
            raise OSError("This server may reach nobody.")

    sys.addaudithook(audit)


def dictate(tokens):
    """In the server's process. Seeded weights cannot point, so each answer is steered to these tokens."""

    def penalties(*_):
        left = iter(tokens)
        return [lambda _, scores: torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(left)), 0)]

    chat.penalties = penalties


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
def server(served):
    server = served("bagel", "--api-key", "secret", key="secret", page=True, prepare=forbid_connections)
    yield server
    assert "Reached out" not in server.log
    assert "Traceback" not in server.log


def tabs_of(page):
    return page.get_by_role("tab").all_inner_texts()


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
            expect(page.get_by_test_id("bot")).to_have_count(turn + 1)
            server.wait_for(places_taken=0)
            prompt_tokens = server.metric("tokens_total", kind="prompt") - before
            messages.append(user(image, text))
            wanted = server.chat(messages=messages, temperature=0, max_tokens=6)
            messages.append({"role": "assistant", "content": wanted.choices[0].message.content})
            assert prompt_tokens == wanted.usage.prompt_tokens
            expect(page.get_by_test_id("bot").last).to_have_text(messages[-1]["content"])
            assert page.locator(".user .md").last.inner_text() == text
        expect(page.locator("#conversation img")).to_have_count(2)
        expect(page.get_by_role("button", name="Share")).to_have_count(0)


def test_an_answer_streams_and_stopping_or_leaving_frees_its_place(browser, server):
    abandoned = server.metric("abandoned_total")
    with server.braked(), opened(browser, server) as page:
        set_answers(page, tokens=1500)
        send(page, "Hello")
        expect(answer := page.get_by_test_id("bot")).to_be_visible()
        expect(answer).not_to_have_text(answer.inner_text())
        page.locator("#message .stop-button").click()
        server.wait_for(places_taken=0, abandoned_total=abandoned + 1)
        send(page, "Go on")
        expect(answer).to_have_count(2)
        page.close()
        server.wait_for(places_taken=0, abandoned_total=abandoned + 2)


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


def test_points_are_marked_on_the_picture(browser, checkpoint, tiny, tmp_path):
    tokenizer = tiny("molmo_o")[1].tokenizer
    prepare = partial(dictate, [*tokenizer.encode(POINTS, add_special_tokens=False), tokenizer.eos_token_id])
    with Server(tmp_path, checkpoint("molmo_o"), prepare=prepare) as server, opened(browser, server) as page:
        assert tabs_of(page) == ["Chat", "Point"]
        page.get_by_role("tab", name="Point").click()
        upload(page.locator("#point"), png(WIDE))
        page.get_by_label("Point to").fill("the cups")
        page.get_by_role("button", name="Point", exact=True).click()
        expect(page.locator("#points textarea")).to_have_value("13.0, 35.0: cups\n104.0, 14.0: cups")
        marked = Image.open(file_shown(page.locator("#marks img")))
        assert difference(marked, draw_points(WIDE, [(13, 35), (104, 14)])) == 0


@pytest.mark.parametrize(
    ("name", "options", "tabs"),
    [
        ("smolvlm", [], ["Chat"]),
        ("janus_pro_hf", [], ["Chat", "Draw"]),
        ("chameleon", [], ["Chat"]),  # Meta published no decoder
        ("bagel", ["--no-drawing-weights", "--point"], ["Chat", "Point"]),
    ],
)
def test_the_page_offers_only_what_the_model_can_do(checkpoint, tmp_path, name, options, tabs):
    with Server(tmp_path, checkpoint(name), *options) as server:
        config = json.loads(server.fetch("/config")[1])
    assert [part["props"]["label"] for part in config["components"] if part["type"] == "tabitem"] == tabs
    assert not config["analytics_enabled"]
