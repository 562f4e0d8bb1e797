"""The page, as a visitor uses it. Each test also shows that nothing is fetched from outside."""

import itertools
import json
import re
from dataclasses import replace

import pytest
import torch
from PIL import Image
from playwright.sync_api import expect

from mm_models import Chat, draw_points
from mm_models.generation.png_record import read_record
from mm_models.serving import chat
from tests.conversations import SMALL, TALL, WIDE
from tests.processes import until
from tests.serving.browser import Tab, chromium, expect_size, file_shown, opened
from tests.serving.servers import Server, cases, png, url_part, user
from tests.serving.test_adapters import save_adapters
from tests.serving.test_documents import file_part, saved
from tests.serving.test_images import difference, file_of
from tests.serving.test_videos import as_url
from tests.videos import write_video

pytestmark = pytest.mark.slow
exhaustive = pytest.mark.exhaustive
MARKUP = '<b>Is</b> 1 &lt; 2?  $$x$$ *so* <img src="http://pictures.test/a.png">'
POINTS = '<points x1="10.0" y1="50.0" x2="80.0" y2="20.0" alt="cups">cups</points>'
SHORT, ENDLESS = {"temperature": 0, "max_tokens": 6}, {"temperature": 0, "max_tokens": 1500}
QUICK = {"seed": 7, "num_inference_steps": 2}
PHONE = {"viewport": {"width": 360, "height": 640}, "is_mobile": True, "has_touch": True}


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture(scope="module")
def server(served):
    return served("bagel", page=True, point=True, api_key="secret", max_body_mib=1, max_tokens=1500)


@pytest.fixture
def page(browser, server):
    with opened(browser, server) as page:
        yield page


@pytest.fixture
def asked(server, monkeypatch):
    """Of each conversation that reaches the engine, the texts."""
    conversations, submit = [], server.service.engine.submit

    def watch(messages, **options):
        conversations.append([part for turn in messages for part in turn["content"] if isinstance(part, str)])
        return submit(messages, **options)

    monkeypatch.setattr(server.service.engine, "submit", watch)
    return conversations


def dictate(monkeypatch, server, text):
    """Seeded weights say nothing sensible, so each answer is steered to this text."""
    usual, tokenizer = chat.engine_options, server.service.engine.processor.tokenizer
    end = server.service.engine.model.config.eos_token_id

    def options(*arguments):
        left = iter([*tokenizer.encode(text, add_special_tokens=False), end])

        def steer(_, scores):
            return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(left)), 0)

        return usual(*arguments) | {"logits_processor": [steer]}

    monkeypatch.setattr(chat, "engine_options", options)


def noise(side):
    """Its PNG has three bytes a pixel."""
    values = torch.randint(256, (side, side, 3), dtype=torch.uint8, generator=torch.Generator().manual_seed(side))
    return Image.fromarray(values.numpy())


def test_a_chat_about_pasted_and_dropped_pictures_gets_the_apis_answers(page, server):
    messages, tab = [], Tab(page)
    tab.set(**SHORT)
    for turn, (kind, image, text) in enumerate([("paste", WIDE, MARKUP), ("drop", TALL, "And this?")]):
        tab.hand_over(kind, image)
        expect_size(tab.waiting_files.locator("img"), image.size)
        before = server.metric("tokens_total", kind="prompt")
        tab.send(text)
        prompt_tokens = server.metric("tokens_total", kind="prompt") - before
        messages.append(user(image, text))
        wanted = server.chat(messages=messages, **SHORT)
        messages.append({"role": "assistant", "content": wanted.choices[0].message.content})
        assert prompt_tokens == wanted.usage.prompt_tokens
        assert tab.answers.last.text_content() == messages[-1]["content"]
        assert tab.questions.last.inner_text() == text
        expect(tab.notes).to_have_text(["The answer was cut at 6 tokens."] * (turn + 1))
    expect(tab.find(".log img")).to_have_count(2)


def test_a_conversation_reads_draws_and_edits_as_chat_does(page, tiny):
    tab, conversation = Tab(page), Chat(*tiny("bagel"), temperature=0, max_new_tokens=6)
    tab.set(**SHORT)
    tab.attach(png(WIDE))
    tab.send("What is this?")
    assert tab.answers.last.text_content() == conversation.ask("What is this?", WIDE)
    tab.answer_with("Draw a picture")
    tab.set(**QUICK)
    for text in ("Draw one like it", "make it red"):
        tab.send(text)
        assert difference(Image.open(file_shown(tab.pictures.last)), conversation.draw(text, **QUICK)) <= 1
    assert difference(Image.open(file_shown(tab.pictures.first)), conversation.last_drawing.images[0]) > 1
    tab.answer_with("Answer in text")
    tab.send("Which colour is it?")
    assert tab.answers.last.text_content() == conversation.ask("Which colour is it?")
    expect(tab.answers.last).to_be_in_viewport()
    expect(tab.questions.first).not_to_be_in_viewport()
    page.reload()
    expect(tab.pictures.last).to_be_visible()
    expect(tab.answers.last).to_be_in_viewport()


def test_clearing_while_an_answer_streams_empties_the_chat_and_the_models_memory(page, server, asked):
    tab = Tab(page)
    tab.set(**ENDLESS)
    with server.braked():
        tab.start("My word is PELICAN. Write a story.")
        expect(tab.answers).to_be_visible()
        tab.button("Clear chat").click()
        server.wait_for(places_taken=0)
    expect(tab.find("article")).to_have_count(0)
    tab.set(**SHORT)
    tab.send("What is my word?")
    assert asked[-1] == ["What is my word?"]
    page.reload()
    expect(tab.questions).to_have_text(["What is my word?"])


@exhaustive
def test_a_turn_can_be_stopped_retried_copied_edited_and_undone(page, server, asked):
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    tab, abandoned = Tab(page), server.metric("abandoned_total")
    tab.set(**ENDLESS)
    with server.braked():
        tab.box.fill("Helo")
        tab.button("Send").dblclick()
        expect(tab.answers).to_be_visible()
        tab.button("Stop").click()
        server.wait_for(places_taken=0, abandoned_total=abandoned + 1)
    expect(tab.notes).to_have_text("Stopped.")
    tab.set(**SHORT)
    tab.button("Retry").click()
    expect(tab.notes).to_have_text("The answer was cut at 6 tokens.")
    assert asked == [["Helo"], ["Helo"]]
    tab.button("Copy").click()
    expect(tab.button("Copied")).to_be_visible()
    assert page.evaluate("navigator.clipboard.readText()") == tab.answers.text_content() != ""

    tab.send("Go on")
    tab.button("Edit").first.click()
    page.get_by_label("Edited message").fill("Hello")
    page.keyboard.press("Enter")
    expect(tab.questions).to_have_text(["Hello"])
    tab.wait()
    assert asked[-1] == ["Hello"]

    tab.attach(png(SMALL))
    tab.send("And this?")
    tab.button("Undo").click()
    expect(tab.questions).to_have_text(["Hello"])
    expect(tab.box).to_have_value("And this?")
    expect_size(tab.waiting_files.locator("img"), SMALL.size)


@exhaustive
def test_going_offline_or_reloading_loses_no_work(page, server, asked):
    drawing = Tab(page, "Draw")
    drawing.set(**QUICK)
    drawing.send("a pear")
    drawn = file_shown(drawing.pictures).read()
    tab = Tab(page)
    tab.set(**SHORT)
    tab.attach(png(WIDE))
    tab.send("What is this?")
    answer = tab.answers.text_content()

    page.context.set_offline(True)
    tab.choose(png(TALL), "later.png")
    tab.send("And this?")
    expect(tab.notes.last).to_contain_text("The server cannot be reached")
    page.context.set_offline(False)
    tab.attach(png(SMALL))
    tab.box.fill("half a thou")
    page.reload()
    expect(tab.questions).to_have_text(["What is this?", "And this?"])
    expect_size(tab.find(".question img").first, WIDE.size)
    expect(tab.box).to_have_value("half a thou")
    expect_size(tab.waiting_files.locator("img"), SMALL.size)
    tab.button("Retry").click()
    expect(tab.notes.last).to_have_text("The answer was cut at 6 tokens.")
    assert asked[-1] == ["What is this?", answer, "And this?"]
    assert file_shown(Tab(page, "Draw").pictures).read() == drawn

    Tab(page).set(**ENDLESS)
    with server.braked():
        tab.start("Go on")
        expect(tab.answers.nth(2)).to_be_visible()
        shown = tab.answers.last.text_content()
        page.reload()
        server.wait_for(places_taken=0)
    expect(tab.notes.last).to_have_text("Stopped.")
    assert tab.answers.last.text_content().startswith(shown)


@exhaustive
def test_two_windows_share_the_work_and_clearing_deletes_its_files(page, server):
    stored = """async () => {
        const [{name}] = await indexedDB.databases();
        const done = request => new Promise(resolve => request.onsuccess = () => resolve(request.result));
        return done((await done(indexedDB.open(name))).transaction("files").objectStore("files").count());
    }"""
    (second := page.context.new_page()).goto(server.url)
    expect(second.get_by_label("Message", exact=True)).to_be_visible()
    tab, other = Tab(page), Tab(second)
    tab.set(**SHORT)
    tab.attach(png(WIDE))
    tab.send("What is this?")
    expect_size(other.find(".question img"), WIDE.size)
    assert page.evaluate(stored) == 2  # the file and its copy
    other.button("Clear chat").click()
    expect(tab.questions).to_have_count(0)
    until(lambda: page.evaluate(stored) == 0)


@exhaustive
@pytest.mark.parametrize(
    ("name", "words"), [("Draw", r"Drawing, [1-9]\d?%"), ("Chat", "Reading"), ("Point", "Looking")]
)
def test_a_wait_shows_its_progress_and_can_be_stopped(page, server, name, words):
    tab = Tab(page, name)
    if name == "Draw":
        tab.set(num_inference_steps=200)
    else:
        tab.attach(png(WIDE))
    steps = itertools.count()
    with server.held(unless=lambda: name == "Draw" and next(steps) < 5):
        tab.start("the cups")
        expect(tab.progress).to_have_text(re.compile(rf"{words}… \d+ s"))
        tab.button("Stop").click()
        server.wait_for(places_taken=0)
    expect(tab.notes).to_have_text("Stopped.")
    expect(tab.progress).to_have_count(0)


@exhaustive
def test_an_empty_message_gets_words_beside_the_chat_that_cover_nothing(page):
    tab = Tab(page)
    tab.box.press("Enter")
    expect(tab.alert).to_have_text("Write a message, or attach a picture.")
    alert, log, box = (part.bounding_box() for part in (tab.alert, tab.find(".log"), tab.box))
    assert log["y"] + log["height"] <= alert["y"] + 1 < alert["y"] + alert["height"] <= box["y"]
    expect(tab.find("article")).to_have_count(0)


@exhaustive
def test_what_is_typed_straight_after_sending_a_large_photo_stays(page):
    tab, held = Tab(page), []
    tab.set(**SHORT)
    page.route("**/page/*", lambda route: held.append(route))  # as on a slow line
    tab.choose(png(noise(500)))
    tab.box.fill("What is this?")
    tab.box.press("Enter")
    page.keyboard.type("And the ")
    until(lambda: page.evaluate("1") and len(held) == 2)
    for route in held:
        route.continue_()
    page.keyboard.type("rest?", delay=20)
    expect(tab.notes).to_have_text("The answer was cut at 6 tokens.")
    expect_size(tab.find(".question img"), (500, 500))
    expect(tab.box).to_have_value("And the rest?")


@exhaustive
def test_draw_is_disabled_during_a_drawing_and_a_picture_stays_with_its_prompt(page, server):
    tab = Tab(page, "Draw")
    tab.set(**QUICK)
    with server.held():
        tab.start("a pear")
        expect(tab.button("Draw")).to_be_disabled()
        tab.box.fill("a plum")
        tab.box.press("Enter")
        expect(tab.alert).to_have_text("Wait for the model to finish, or press Stop.")
    tab.wait()
    tab.send("a plum")
    expect(tab.find("h2")).to_have_text(["a plum", "a pear"])
    assert [read_record(file_shown(shown)).prompt for shown in tab.pictures.all()] == ["a plum", "a pear"]


@exhaustive
def test_mistakes_are_told_with_the_files_name_and_in_the_pages_words(page):
    tab = Tab(page)
    tab.choose(b"Dear Sir", "notes.png")
    expect(tab.alert).to_have_text(re.compile(r"^notes.png: Cannot read the picture: it is not a picture in a known"))
    tab.choose(png(noise(700)), "large.png")
    expect(tab.alert).to_have_text("large.png is too large: it has 1.4 MiB, and this server's limit is 1.")
    tab.choose(png(WIDE)[:400], "cut.png")
    expect(tab.alert).to_have_text(re.compile(r"^cut.png: Cannot read the picture"))
    expect(tab.waiting_files).to_have_count(0)
    tab.set(max_tokens="many")
    tab.send("Hello")
    expect(tab.notes).to_have_text(re.compile("^Tokens of an answer: .* integer"))

    tab = Tab(page, "Draw")
    tab.start(" ")
    expect(tab.alert).to_have_text("Write what to draw.")
    tab.set(num_inference_steps=201)
    tab.send("a pear")
    expect(tab.notes).to_have_text(re.compile("^Steps: .* 200"))
    tab = Tab(page, "Edit")
    tab.start("redder")
    expect(tab.alert).to_have_text("Add a picture first.")


@exhaustive
def test_a_conversation_goes_on_when_its_photos_together_pass_the_limit(page):
    tab = Tab(page)
    tab.set(**SHORT)
    for side in (450, 451):
        tab.attach(png(noise(side)))
        tab.send("What is this?")
    expect(tab.notes).to_have_text(["The answer was cut at 6 tokens."] * 2)


@exhaustive
def test_a_thought_is_shown_whole_and_the_models_markup_stays_text(page, server, monkeypatch):
    tab = Tab(page)
    dictate(monkeypatch, server, f"<think>{MARKUP}</think>{MARKUP}")
    tab.send("Think.")
    assert tab.find(".thought p").inner_text() == tab.answers.inner_text() == MARKUP

    fields = {"think": True, **QUICK}
    monkeypatch.setattr(server.service, "settings", replace(server.service.settings, max_tokens=80))
    (wanted,) = server.client.images.generate(prompt="a pear", extra_body=fields).data
    tab = Tab(page, "Draw")
    tab.set(**fields)
    tab.send("a pear")
    thought = tab.find("figure .thought p")
    assert thought.text_content() == wanted.thought.strip() and len(wanted.thought) > 100
    assert thought.evaluate("p => p.scrollWidth <= p.clientWidth && p.scrollHeight <= p.clientHeight + 1")
    assert thought.bounding_box()["height"] > 40


@exhaustive
def test_sizes_are_read_as_people_write_them_and_a_tiff_is_shown(page):
    tab = Tab(page, "Draw")
    for count, size in enumerate(["128 x 128", "128\N{MULTIPLICATION SIGN}128", " 128 "], 1):
        tab.set(size=size, **QUICK)
        tab.send("a pear")
        expect(tab.pictures).to_have_count(count)
        expect_size(tab.pictures.first, (128, 128))
    for name in ("Chat", "Edit", "Point"):
        (tab := Tab(page, name)).attach(saved("TIFF", WIDE), "scan.tif")
        expect_size(tab.waiting_files.locator("img"), WIDE.size)


@exhaustive
def test_a_document_is_read_whole_and_shown_by_its_first_page(page, server):
    tab, pdf = Tab(page), saved("PDF", WIDE, TALL)
    tab.set(**SHORT)
    tab.attach(pdf, "report.pdf")
    expect(tab.waiting_files).to_contain_text("2 pages: report.pdf")
    before = server.metric("tokens_total", kind="prompt")
    tab.send("Read it.")
    read = server.metric("tokens_total", kind="prompt") - before
    assert read == server.chat(file_part(pdf), "Read it.").usage.prompt_tokens
    (tab := Tab(page, "Edit")).choose(saved("TIFF", WIDE, TALL), "fax.tif")
    expect(tab.alert).to_have_text("fax.tif has 2 pages, but this tab takes one picture.")
    expect(tab.waiting_files).to_have_count(0)


@exhaustive
def test_a_video_is_answered_as_by_the_api_or_refused_by_its_name(browser, page, served, tmp_path):
    clip = write_video(tmp_path / "clip.mp4").read_bytes()
    (tab := Tab(page)).choose(clip, "clip.mp4")
    expect(tab.alert).to_have_text("clip.mp4 is a video, but this model takes none.")
    with opened(browser, server := served("smolvlm2", page=True)) as other:
        (tab := Tab(other)).set(**SHORT)
        tab.choose(b"no video", "notes.mp4")
        expect(tab.alert).to_have_text(re.compile("^notes.mp4: Cannot read the video"))
        tab.attach(clip, "clip.mp4")
        tab.send("What happens?")
        read = server.metric("tokens_total", kind="prompt")
        wanted = server.chat({"type": "video_url", "video_url": as_url(clip)}, "What happens?", **SHORT)
        assert (tab.answers.text_content(), read) == (wanted.choices[0].message.content, wanted.usage.prompt_tokens)


@exhaustive
def test_drawings_are_the_apis_and_go_to_edit_with_one_click(page, server):
    tab = Tab(page, "Draw")
    tab.set(n=2, **QUICK)
    tab.send("a pear")
    wanted = [file_of(own).read() for own in server.client.images.generate(prompt="a pear", n=2, extra_body=QUICK).data]
    assert [file_shown(shown).read() for shown in tab.pictures.all()] == wanted
    tab.set(seed=20, n=1, step_cache=True)
    tab.send("a pear")
    with page.expect_download() as download:
        tab.find("text=Download").first.click()
    assert download.value.suggested_filename == "seed-20.png"
    assert read_record(download.value.path()).settings["step_cache"]

    tab.button("Edit picture").last.click()
    expect(page.get_by_role("tab", selected=True)).to_have_text("Edit")
    tab = Tab(page, "Edit")
    tab.set(**QUICK)
    tab.send("redder")
    (edited,) = server.client.images.edit(image=wanted[1], prompt="redder", extra_body=QUICK).data
    assert file_shown(tab.pictures).read() == file_of(edited).read()


@exhaustive
def test_points_are_marked_on_the_picture(page, server, monkeypatch):
    dictate(monkeypatch, server, POINTS)
    tab = Tab(page, "Point")
    tab.attach(png(WIDE))
    tab.send("the cups")
    assert tab.answers.inner_text() == "13.0, 35.0: cups\n104.0, 14.0: cups"
    assert difference(Image.open(file_shown(tab.pictures)), draw_points(WIDE, [(13, 35), (104, 14)])) == 0
    monkeypatch.undo()
    dictate(monkeypatch, server, "a " * 600)
    tab.send("the cups")
    expect(tab.notes.first).to_have_text("The answer was cut at 512 tokens. Points may be missing.")


@exhaustive
def test_the_served_adapters_can_be_chosen(browser, load, checkpoint, tmp_path):
    adapters = save_adapters(load, "smolvlm", tmp_path)
    with Server(checkpoint("smolvlm"), page=True, adapters=adapters) as server, opened(browser, server) as page:
        tab, said = Tab(page), set()
        tab.set(**SHORT)
        tab.send("Hello")
        for name in (*adapters, server.name):
            page.get_by_label("Model or adapter").select_option(name)
            tab.button("Retry").click()
            tab.wait()
            assert tab.answers.text_content() == server.chat(model=name, **SHORT).choices[0].message.content
            said.add(tab.answers.text_content())
        assert len(said) == 3
        expect(page.get_by_role("tab")).to_have_count(0)


@exhaustive
def test_a_model_that_cannot_edit_draws_from_the_words_and_says_so(browser, served, tiny):
    conversation = Chat(*tiny("janus_pro_hf"), temperature=0, max_new_tokens=6)
    with opened(browser, served("janus_pro_hf", page=True), **PHONE) as page:
        assert page.get_by_role("tab").all_inner_texts() == ["Chat", "Draw"]
        tab = Tab(page)
        tab.set(**SHORT)
        tab.attach(png(WIDE))
        tab.send("What is this?")
        conversation.ask("What is this?", WIDE)
        tab.answer_with("Draw a picture")
        tab.set(seed=7)
        tab.send("Draw it")
        assert difference(Image.open(file_shown(tab.pictures)), conversation.draw("Draw it", seed=7)) <= 1
        expect(tab.notes.last).to_contain_text("cannot edit pictures")
        tab.answer_with("Answer in text")
        tab.send("What did you draw?")
        assert tab.answers.last.text_content() == conversation.ask("What did you draw?")
        assert page.evaluate("document.documentElement.scrollWidth") == PHONE["viewport"]["width"]


@pytest.mark.parametrize(
    ("name", "keywords", "abilities"),
    cases(
        ("bagel", {"drawing_weights": False, "point": True}, {"think", "point"}),
        ("chameleon_anole", {}, {"draw", "edit"}),
        ("molmo_o", {}, {"point"}),
        ("chameleon", {}, set()),  # Meta published no decoder
    ),
)
def test_the_page_offers_only_what_the_model_can_do(checkpoint, name, keywords, abilities):
    with Server(checkpoint(name), page=True, **keywords) as server:
        offered = json.loads(server.fetch("/page/model")[1])["abilities"]
    assert set(offered) & {"draw", "edit", "think", "point"} == abilities


@pytest.mark.parametrize("route", ["read", "answer", "draw", "point"])
def test_a_malformed_form_is_refused(server, route):
    for fields in ([1], None, {}, {"messages": [{"role": "user"}]}, {"messages": [user(url_part("absent"), "Hi")]}):
        assert server.post_form(route, fields)[0] == 400
    assert server.fetch(f"/page/{route}", {})[0] == 400
    assert server.fetch(f"/page/{route}", {}, {"Sec-Fetch-Site": "cross-site"})[0] == 403
    server.wait_for(places_taken=0)
