"""The key, the limits, and what a request may not ask for."""

import base64
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import httpx
import openai
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import mm_models
from mm_models.errors import InputError
from mm_models.serving.pictures import content_at
from mm_models.serving.refusals import Refusal
from mm_models.serving.requests import ChatRequest
from mm_models.serving.settings import ServerSettings
from tests.conversations import SMALL, WIDE
from tests.serving.servers import CHAT, data_url, favouring, png, url_part, user

pytestmark = pytest.mark.slow
KEY = "open sesame"
HELLO = {"messages": [user("Hello")], "max_tokens": 2}


class PictureHost(ThreadingHTTPServer):
    """`/to/URL` redirects, `/large` is over 1 MiB, and anything else is a picture."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.server.asked.append(self.path)
            self.send_response(302 if self.path.startswith("/to/") else 200)
            self.send_header("Location", self.path.removeprefix("/to/"))
            self.send_header("Content-Length", str(2**21 if self.path == "/large" else len(png(WIDE))))
            self.end_headers()
            self.wfile.write(png(WIDE))

    def __init__(self):
        super().__init__(("127.0.0.1", 0), self.Handler)
        self.asked, self.address = [], f"127.0.0.1:{self.server_port}"
        threading.Thread(target=self.serve_forever, daemon=True).start()


@pytest.fixture(scope="module")
def hosts():
    """One that the server allows, and another."""
    with PictureHost() as allowed, PictureHost() as other:
        yield allowed, other
        allowed.shutdown()
        other.shutdown()


@pytest.fixture(scope="module")
def server(served, hosts):
    limits = {"max_body_mib": 1, "max_images": 2, "max_pixels": 15_000, "max_batch_size": 1, "max_queue": 1}
    return served("smolvlm", api_key=KEY, image_hosts=(hosts[0].address,), page=True, **limits)


@pytest.fixture
def endless(tiny):
    return HELLO | {"max_tokens": 1000, "logit_bias": favouring(tiny("smolvlm")[1], "a")}


def refusal_of(server, *parts, **fields):
    with pytest.raises(openai.APIStatusError) as refusal:
        server.chat(*parts, **fields)
    return refusal.value


@pytest.mark.parametrize("path", ["/v1/models", "/metrics", "/", "/page/model", "/page/page.js"])
def test_the_key_guards_the_api_the_metrics_and_the_page(server, path):
    for wrong in ("", "Bearer open", "Bearer sésame", "Basic !!!", f"Token {KEY}"):
        assert server.fetch(path, headers={"Authorization": wrong})[0] == 401
    password = base64.b64encode(f"anyone:{KEY}".encode()).decode()
    assert server.fetch(path)[0] == server.fetch(path, headers={"Authorization": f"Basic {password}"})[0] == 200


def test_without_the_key_only_health_answers(server):
    with pytest.raises(openai.AuthenticationError):
        server.client.with_options(api_key="wrong").chat.completions.create(model=server.name, **HELLO)
    assert server.fetch("/page/answer", {}, {"Authorization": ""})[0] == 401
    assert server.fetch("/health", headers={"Authorization": ""})[0] == 200
    assert server.send("/", headers={"Authorization": ""}).getresponse().headers["WWW-Authenticate"].startswith("Basic")


def test_other_sites_cannot_use_a_server_on_loopback(served):
    server = served("smolvlm")
    assert urlsplit(server.url).hostname == "127.0.0.1"
    for headers in ({"Origin": "http://site.test"}, {"Sec-Fetch-Site": "cross-site"}, {"Host": "site.test"}):
        assert server.fetch(CHAT, HELLO, headers)[0] == 403
    for headers in ({"Origin": server.url}, {"Host": "localhost:8000"}):
        assert server.fetch(CHAT, HELLO, headers)[0] == 200


def test_a_named_web_app_may_call_the_api_and_read_its_errors(served):
    server = served("smolvlm", api_key="secret", allow_origins=("HTTPS://App.test:443/",))

    def answer(origin, path=CHAT, method="POST", **headers):
        headers = {"Origin": origin, "Sec-Fetch-Site": "cross-site", "Authorization": "Bearer secret"} | headers
        response = httpx.request(method, server.url + path, json=HELLO, headers=headers, trust_env=False)
        allowed = (response.headers.get(f"access-control-allow-{name}") for name in ("origin", "headers"))
        return response.status_code, *allowed

    app, asking = "https://app.test", {"Authorization": "", "Access-Control-Request-Headers": "authorization, x-os"}
    assert answer(app, method="OPTIONS", **asking) == (204, app, "authorization, x-os")
    assert answer(app) == (200, app, None)
    assert answer(app, Authorization="Bearer wrong") == (401, app, None)
    assert answer(app, "/metrics", "GET") == (200, None, None)
    for other in ("http://app.test", "https://app.test:8443", "https://app.test.site.test", "null"):
        assert answer(other) == (403, None, None)
    for wrong in (["*"], ["app.test"], ["https://app.test/chat"], app):
        with pytest.raises(ValueError, match="allow_origins"):
            mm_models.create_app("unread", allow_origins=wrong)


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"tools": [{"type": "custom", "custom": {"name": "f"}}]}, "tools[0].type"),
        ({"functions": [{"name": "f"}]}, "functions"),
        ({"extra_body": {"add_generation_prompt": False}}, "add_generation_prompt"),
        ({"reasoning_effort": "high"}, "reasoning_effort"),
        ({"messages": [{"role": "user", "content": None}]}, "messages[0]"),
        ({"messages": [{"role": "judge", "content": "Hi"}]}, "messages[0].role"),
        ({"messages": [user({"type": "input_audio"})]}, "messages[0].content[0].type"),
        ({"messages": []}, "messages"),
        ({"temperature": "hot"}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"logit_bias": {"999999": 1}}, "logit_bias"),
        ({"max_completion_tokens": 9}, "max_tokens"),
        ({"n": 3}, "n"),
        ({"stop": "}", "response_format": {"type": "json_object"}}, "stop"),
    ],
)
def test_a_field_that_cannot_be_honoured_is_refused_by_name(server, fields, param):
    refusal = refusal_of(server, **fields)
    assert (refusal.status_code, refusal.type, refusal.param) == (400, "invalid_request_error", param)
    assert param in refusal.body["message"]


def test_another_model_or_route_is_not_found(server):
    assert refusal_of(server, model="gpt-4o").code == "model_not_found"
    with pytest.raises(openai.NotFoundError, match="/v1/chat/completions"):
        server.client.embeddings.create(model=server.name, input="pear")


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff", b"[" * 10**5, b'{"messages": [{"role": "user", "content": "\\ud800"}]}'],
    ids=["empty", "cut", "list", "binary", "deep", "surrogate"],
)
def test_a_malformed_body_is_refused_in_openais_form(server, body):
    status, text = server.fetch(CHAT, body)
    assert (status, json.loads(text)["error"]["type"]) == (400, "invalid_request_error")


def test_a_request_cannot_name_a_local_file(server, tmp_path):
    WIDE.save(path := tmp_path / "photo.png")
    for url in (str(path), path.as_uri(), f" {path}", "~/photo.png"):
        assert "cannot name a local file" in refusal_of(server, url_part(url), "Hi").message
    assert refusal_of(server, {"type": "image", "path": str(path)}).status_code == 400


def test_pictures_come_only_from_allowed_hosts_even_by_redirect(served, server, hosts):
    allowed, other = (f"http://{host.address}" for host in hosts)
    assert "`image_hosts`" in refusal_of(served("smolvlm"), url_part(f"{other}/a.png"), "Hi").message
    wanted = server.chat(WIDE, "Hi").choices
    for url in (f"{allowed}/a.png", f"{allowed}/to/{allowed}/a.png"):
        assert server.chat(url_part(url), "Hi").choices == wanted
    for url in (f"{other}/a.png", f"{allowed}/to/{other}/a.png", f"{allowed}@{hosts[1].address}/a.png"):
        assert "not allowed" in refusal_of(server, url_part(url), "Hi").message
    assert "limit of 1 MiB" in refusal_of(server, url_part(f"{allowed}/large"), "Hi").message
    assert hosts[1].asked == []


def test_the_page_neither_downloads_nor_reads_other_files(server, hosts, tmp_path):
    WIDE.save(path := tmp_path / "photo.png")
    assert server.post_form("read", {"messages": [user(url_part("own"))]}, own=png(WIDE))[0] == 200
    for named in (str(path), f"http://{hosts[1].address}/a.png"):
        status, text = server.post_form("read", {"messages": [user(url_part(named))]})
        assert status == 400 and "The form has no file" in text
    assert server.fetch("/page/..%2Fpage.py")[0] == server.fetch("/page/page.py")[0] == 404
    assert hosts[1].asked == []


@pytest.mark.parametrize("path", [CHAT, "/page/read"])
def test_a_large_body_is_refused_before_it_is_sent_or_as_it_comes(server, path):
    assert server.fetch(path, b"", {"Content-Length": str(2**20 + 1)})[0] == 413
    head = b'--x\r\nContent-Disposition: form-data; name="a"; filename="a.png"\r\n\r\n'
    form = {"Content-Type": "multipart/form-data; boundary=x"}
    assert server.fetch(path, iter([head, *[b" " * 2**19] * 3]), form)[0] == 413


def test_the_limits_on_pictures_pixels_and_the_prompt(server):
    assert server.chat(WIDE, SMALL, "Hi").choices
    assert "3 pictures, but the limit is 2" in refusal_of(server, SMALL, SMALL, SMALL, "Hi").message
    assert "15,000" in refusal_of(server, WIDE, WIDE, "Hi").message
    header_only = base64.b64encode(png(Image.new("1", (9000, 9000)))[:100]).decode()  # so it cannot have been decoded
    assert "81,000,000 pixels" in refusal_of(server, url_part(f"data:;base64,{header_only}"), "Hi").message
    for words in (500, 10**5):
        refusal = refusal_of(server, "pear " * words)
        assert "context is 2048" in refusal.message and refusal.code == "context_length_exceeded"


@pytest.mark.parametrize("url", ["data:image/png;base64,cGVhcg==", "data:image/png;base64,é", data_url(WIDE)[:400]])
def test_a_broken_picture_is_named(server, url):
    refusal = refusal_of(server, "Hi", url_part(url))
    assert (refusal.code, refusal.param) == ("invalid_image", "messages[0].content[1].image_url")


@pytest.mark.parametrize("stream", [False, True])
def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(server, endless, stream):
    with server.braked():
        running = server.send(CHAT, endless | {"stream": stream})
        server.wait_for(running=1)
        waiting = server.send(CHAT, endless | {"stream": stream})
        server.wait_for(waiting=1)
        refusal = refusal_of(server)
        assert isinstance(refusal, openai.RateLimitError) and refusal.response.headers["Retry-After"]
        waiting.close()
        server.wait_for(places_taken=1, running=1, waiting=0)
        running.close()
        server.wait_for(places_taken=0, running=0)
    assert server.chat().choices


@pytest.mark.parametrize(
    "settings",
    [
        {"api_key": ""},
        {"api_key": "clé"},
        {"api_key": KEY, "allow_unauthenticated": True},
        {"image_hosts": ["https://a.test"]},
        {"image_hosts": ["*.a.test"]},
    ],
)
def test_settings_that_would_not_work_are_refused(settings):
    with pytest.raises(InputError):
        ServerSettings(**settings)


def test_a_host_is_matched_whole():
    settings = ServerSettings(image_hosts=["A.test", "b.test:443"])
    assert all(map(settings.allows_url, ["http://a.test:81/x", "https://b.test/x"]))
    assert not any(map(settings.allows_url, ["http://a.test.c.test", "http://c.test/a.test", "http://b.test"]))


@given(st.binary(), st.sampled_from([base64.b64encode, base64.urlsafe_b64encode, base64.encodebytes]))
def test_every_spelling_of_base64_is_read(content, encode):
    assert content_at(f"data:;base64,{encode(content).decode()}", ServerSettings(), 0) == content


SCALARS = st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3)
KEYS = st.sampled_from(["type", "text", "role", "content", "image_url", "url", "json_schema"])
VALUES = st.recursive(SCALARS, lambda inner: st.lists(inner, max_size=2) | st.dictionaries(KEYS, inner), max_leaves=4)


@given(st.sampled_from(sorted(ChatRequest.model_fields)), VALUES)
def test_any_value_of_a_field_is_read_or_refused_by_its_name(name, value):
    try:
        assert ChatRequest.read(HELLO | {name: value}).messages
    except Refusal as refusal:
        assert name in refusal.detail
