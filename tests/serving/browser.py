"""The page in headless Chromium."""

import base64
import io
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving.servers import png

PATIENCE = 60  # seconds
# Chromium itself then looks nothing up, and calls nobody.
OFFLINE = ["--disable-background-networking", "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1"]
HAND_OVER = """(target, [kind, content]) => {
    const files = new DataTransfer();
    const bytes = Uint8Array.from(atob(content), letter => letter.charCodeAt(0));
    files.items.add(new File([bytes], "my photo.png", {type: "image/png"}));
    const options = {bubbles: true, cancelable: true, clipboardData: files, dataTransfer: files};
    target.dispatchEvent(kind == "paste" ? new ClipboardEvent(kind, options) : new DragEvent(kind, options));
}"""


@contextmanager
def chromium():
    path = shutil.which("chromium") or shutil.which("chromium-browser")
    if path is None:
        pytest.skip("needs chromium on PATH")
    expect.set_options(timeout=PATIENCE * 1000)
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=path, args=OFFLINE) as browser:
        yield browser


@contextmanager
def opened(browser, server, **options):
    """At its end, the page must have raised nothing, and asked no other host for anything, nor tried to."""
    login = {"username": "anyone", "password": server.key} if server.key else None
    with browser.new_context(http_credentials=login, **options) as context:
        page, asked, complaints, errors = context.new_page(), [], [], []
        page.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.on("pageerror", lambda error: errors.append(error))
        page.goto(server.url)
        expect(page.get_by_label("Message", exact=True)).to_be_visible()
        yield page
        assert [url for url in asked if not url.startswith((f"{server.url}/", "data:", "blob:"))] == []
        assert [text for text in complaints if "Content Security Policy" in text] == []
        assert errors == []
    server.wait_for(places_taken=0)


class Tab:
    """Opens one of the page's tabs, and finds things in it by the words that a visitor sees."""

    def __init__(self, page, name="Chat"):
        if name != "Chat" or page.get_by_role("tab").count():
            page.get_by_role("tab", name=name).click()
        self.page, self.find = page, page.locator(f"#{name.lower()}").locator
        self.box, self.alert = self.find("[name=text]"), self.find(".alert")
        self.questions, self.answers, self.notes = map(self.find, (".question .text", ".answer", ".reply .note"))
        self.pictures, self.waiting_files = self.find(".pictures img"), self.find("form .file")
        self.progress = self.find(".progress:visible")

    def button(self, label):
        return self.find(f"button:text-is({label!r}):visible")

    def set(self, **fields):
        if self.find("form details:not([open])").count():
            self.find("form summary").click()
        for name, value in fields.items():
            field = self.find(f"[name={name}]")
            field.set_checked(value) if isinstance(value, bool) else field.fill(str(value))

    def answer_with(self, kind):
        self.find("[name=wanted]").select_option(label=kind)

    def start(self, text):
        self.box.fill(text)
        self.find("form .start").click()

    def wait(self):
        expect(self.find("form .start")).to_be_enabled()

    def send(self, text):
        self.start(text)
        self.wait()

    def choose(self, content, name="my photo.png"):
        self.find("[type=file]").set_input_files({"name": name, "mimeType": "image/png", "buffer": content})

    def attach(self, content, name="my photo.png"):
        self.choose(content, name)
        expect(self.find(f"form img[alt={name!r}]")).to_be_visible()

    def hand_over(self, kind, image):
        """`kind` is paste or drop."""
        self.box.evaluate(HAND_OVER, [kind, base64.b64encode(png(image)).decode()])


def file_shown(picture):
    expect(picture).to_be_visible()
    read = "async image => (await (await fetch(image.src)).bytes()).join()"
    return io.BytesIO(bytes(map(int, picture.evaluate(read).split(","))))


def expect_size(picture, size):
    expect(picture).to_have_js_property("naturalWidth", size[0])
    expect(picture).to_have_js_property("naturalHeight", size[1])
