"""Servers on loopback: `create_app` on a thread of the test's process, and `mm-models serve` in a process."""

import base64
import http.client
import io
import json
import re
import signal
import socket
import time
from contextlib import contextmanager
from threading import Thread
from unittest.mock import patch
from urllib.parse import urlsplit

import openai
import pytest
import uvicorn
from prometheus_client.parser import text_string_to_metric_families
from torch import nn
from torch.nn.modules.module import register_module_forward_pre_hook

from mm_models import create_app
from mm_models.layers.decoder import Decoder
from tests.processes import PATIENCE, Process, command, context, until
from tests.tools import saying

CHAT = "/v1/chat/completions"


def crawl(module, _):
    """As a hook it slows each step, so that requests stay unfinished."""
    if isinstance(module, nn.Embedding | Decoder):
        time.sleep(0.1)


class Client:
    def connect(self, name, url, key):
        self.name, self.url, self.key = name, url, key
        self.client = openai.OpenAI(base_url=f"{url}/v1", api_key=key or "-", max_retries=0, timeout=PATIENCE)

    def chat(self, *parts, **fields):
        fields = {"model": self.name, "messages": [user(*parts or ["Hello"])], "max_tokens": 8} | fields
        return self.client.chat.completions.create(**fields)

    def send(self, path, body=None, headers=None):
        """The connection, with its request sent. Without a `body` it is a GET."""
        connection = http.client.HTTPConnection(urlsplit(self.url).netloc, timeout=PATIENCE)
        usual = {"Content-Type": "application/json"} | ({"Authorization": f"Bearer {self.key}"} if self.key else {})
        content = json.dumps(body).encode() if isinstance(body, dict) else body
        connection.request("GET" if body is None else "POST", path, content, usual | (headers or {}))
        return connection

    def fetch(self, path, body=None, headers=None):
        """The status and the text."""
        response = self.send(path, body, headers).getresponse()
        return response.status, response.read().decode()

    def post_form(self, route, fields, **files):
        """As the page posts. The status and the text."""
        head = b'--x\r\nContent-Disposition: form-data; name="%b"; filename="a.png"\r\n\r\n%b\r\n'
        contents = {"request": json.dumps(fields).encode(), **files}
        form = b"".join(head % (name.encode(), content) for name, content in contents.items()) + b"--x--\r\n"
        return self.fetch(f"/page/{route}", form, {"Content-Type": "multipart/form-data; boundary=x"})

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"mm_models_{name}" and s.labels == labels)

    def wait_for(self, **metrics):
        until(lambda: all(self.metric(name) == value for name, value in metrics.items()))


class Server(Client):
    def __init__(self, model, page=False, **keywords):
        self.app = create_app(model, page=page, **keywords)
        self.service = self.app.state.service
        listener = socket.create_server(("127.0.0.1", 0))
        listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        self.server = uvicorn.Server(uvicorn.Config(self.app, log_config=None, ws="none", timeout_graceful_shutdown=5))
        self.thread = Thread(target=self.server.run, args=([listener],), daemon=True)
        self.connect(self.service.name, f"http://127.0.0.1:{listener.getsockname()[1]}", keywords.get("api_key"))

    def __enter__(self):
        self.thread.start()
        return self

    def __exit__(self, *_):
        self.server.should_exit = True
        self.thread.join()

    @contextmanager
    def scripted(self, script):
        """The model tends to say what `script` makes of a request's messages and options."""
        engine = self.service.engine

        def submit(messages, **options):
            favour = saying(engine.processor, script(messages, options))
            return type(engine).submit(engine, messages, logits_processor=[favour], **options)

        with patch.object(engine, "submit", submit):
            yield

    def braked(self):
        return register_module_forward_pre_hook(crawl)

    def held(self, unless=lambda: False):
        """The engine takes requests and cancellations, but no steps. A short answer would outrun a brake."""
        core = self.service.engine.core
        return patch.object(core, "step", lambda step=core.step: step() if unless() else time.sleep(0.01))


def serve(words, brake, prepare):
    """In the server's process."""
    register_module_forward_pre_hook(lambda *arguments: crawl(*arguments) if brake.value else None)
    if prepare:
        prepare()
    command("serve", *words)


class ServerProcess(Client):
    def __init__(self, model, *options, env=None, prepare=None, key=None):
        self.key, self.brake = key, context().RawValue("b", 0)
        self.process = Process(serve, ["--model", model, "--port", 0, *options], self.brake, prepare, env=env)

    def __enter__(self):
        try:
            until(lambda: self.process.stdout.endswith("\n") or self.process.returncode is not None)
            announced = re.search(r"Serving (.*) at (http://\S+)", self.process.stdout)
            assert announced, self.log
        except BaseException:
            self.process.kill()
            raise
        self.connect(*announced.groups(), self.key)
        return self

    def __exit__(self, *_):
        self.process.kill()

    @property
    def log(self):
        return self.process.stdout + self.process.stderr

    def terminate(self):
        self.process.send_signal(signal.SIGTERM)

    @contextmanager
    def braked(self):
        self.brake.value = 1
        try:
            yield
        finally:
            self.brake.value = 0


def cases(first, *others):
    """Parameters, of which the default run has only the first."""
    further = [case if isinstance(case, tuple) else (case,) for case in others]
    return [first, *(pytest.param(*case, marks=pytest.mark.exhaustive) for case in further)]


def png(image):
    image.save(file := io.BytesIO(), "PNG")
    return file.getvalue()


def url_part(url, **more):
    return {"type": "image_url", "image_url": {"url": url, **more}}


def data_url(image):
    return f"data:image/png;base64,{base64.b64encode(png(image)).decode()}"


def api_part(part):
    if isinstance(part, str):
        return {"type": "text", "text": part}
    return part if isinstance(part, dict) else url_part(data_url(part))


def user(*parts):
    return {"role": "user", "content": list(map(api_part, parts))}


def favouring(processor, *letters, bias=100):
    """A `logit_bias` with which a model says these letters, and never ends."""
    return {str(processor.tokenizer.convert_tokens_to_ids(letter)): bias for letter in letters}
