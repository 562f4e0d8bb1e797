"""The page in headless Chromium."""

import base64
import io
import shutil
from contextlib import contextmanager

import pytest
from playwright.sync_api import expect, sync_playwright

from tests.serving.servers import png

PATIENCE = 120  # seconds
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
def opened(browser, server):
    """At its end, the page must have asked no other host for anything, nor tried to."""
    login = {"username": "anyone", "password": server.key} if server.key else None
    with browser.new_context(http_credentials=login) as context:
        page, asked, complaints = context.new_page(), [], []
        page.set_default_timeout(PATIENCE * 1000)
        context.on("request", lambda request: asked.append(request.url))
        page.on("console", lambda message: complaints.append(message.text))
        page.goto(server.url)
        expect(page.locator("#message textarea")).to_be_visible()
        yield page
        assert [url for url in asked if not url.startswith((f"{server.url}/", "data:", "blob:"))] == []
        assert [text for text in complaints if "Content Security Policy" in text] == []


def hand_over(target, kind, image):
    """`kind` is paste or drop."""
    target.evaluate(HAND_OVER, [kind, base64.b64encode(png(image)).decode()])


def upload(column, content):
    column.locator("input[type=file]").first.set_input_files(
        {"name": "my photo.png", "mimeType": "image/png", "buffer": content}
    )
    expect(column.get_by_label("Remove Image").first).to_be_visible()


def file_shown(picture):
    expect(picture).to_be_visible()
    return io.BytesIO(picture.page.request.get(picture.get_attribute("src")).body())
