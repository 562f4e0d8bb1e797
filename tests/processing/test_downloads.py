import asyncio
import io
import threading
import time
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from mm_models import read_picture
from mm_models.errors import InputError
from mm_models.processing.downloads import download
from tests.conversations import WIDE

WIDE.save(PICTURE := io.BytesIO(), "PNG")
OK = b"HTTP/1.0 200 OK\r\n"
# For each path, what the server sends first, and what it then repeats for as long as the client listens.
REPLIES = {
    "/caf%C3%A9%20noir.png": (OK + b"\r\n" + PICTURE.getvalue(), b""),
    "/small": (OK + b"\r\npear", b""),
    "/cut": (OK + b"Content-Length: 99\r\n\r\npear", b""),
    "/gone": (b"HTTP/1.0 404 Not Found\r\n\r\n", b""),
    "/endless": (OK + b"\r\n", bytes(2**16)),
    "/drip": (OK + b"\r\n", b"x"),
    "/drip-header": (OK + b"X-Slow: ", b"x"),
    "/moved": (b"HTTP/1.0 302 Found\r\nLocation: /small\r\n\r\n", bytes(2**16)),
    "/loop": (b"HTTP/1.0 302 Found\r\nLocation: /loop\r\n\r\n", b""),
    "/to-file": (b"HTTP/1.0 302 Found\r\nLocation: file:///absent.png\r\n\r\n", b""),
}


@pytest.fixture
def server():
    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            server.asked.append(self.path)
            first, repeated = REPLIES[self.path]
            with suppress(OSError):
                self.wfile.write(first)
                while repeated:
                    self.wfile.write(repeated)
                    time.sleep(0.01)

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, kwargs={"poll_interval": 0.01}, daemon=True).start()
        yield server
        server.shutdown()


@pytest.mark.parametrize("name", ["café noir.png", "caf%C3%A9%20noir.png"])
def test_a_url_with_a_space_and_an_accent(server, name):
    assert read_picture(f"{server.url}/{name}").size == WIDE.size


def test_a_redirects_body_is_never_read(server):
    assert download(f"{server.url}/moved", max_bytes=4) == b"pear"


def test_the_predicate_sees_each_url_before_it_is_fetched(server):
    with pytest.raises(InputError, match="/small is not allowed"):
        download(f"{server.url}/moved", lambda url: url == f"{server.url}/moved")
    with pytest.raises(InputError, match="not allowed"):
        download(f"{server.url}/small", lambda url: False)
    assert server.asked == ["/moved"]


@pytest.mark.parametrize(
    ("path", "limits", "cause"),
    [
        ("/endless", {"max_bytes": 2**17}, "over the limit of 0.125 MiB"),
        ("/cut", {"max_bytes": 50}, "over the limit"),
        ("/drip", {"seconds": 0.2}, "longer than the limit"),
        ("/drip-header", {"seconds": 0.2}, "longer than the limit"),
        ("/cut", {}, "download failed"),
        ("/gone", {}, "404 Not Found"),
        ("/loop", {}, "redirected more than"),
        ("/to-file", {}, "not allowed"),
    ],
)
def test_a_download_that_goes_wrong_gives_its_cause(server, path, limits, cause):
    with pytest.raises(InputError, match=cause):
        download(server.url + path, **limits)


def test_it_works_inside_an_event_loop(server):
    async def in_a_notebook():
        return download(f"{server.url}/small")

    assert asyncio.run(in_a_notebook()) == b"pear"
