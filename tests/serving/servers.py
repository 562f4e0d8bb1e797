"""Real `mm-models serve` processes. They are forked from one that has done the imports, which take most of a start."""

import base64
import http.client
import io
import json
import multiprocessing
import os
import re
import sys
import time
from contextlib import contextmanager
from urllib.parse import urlsplit

import openai
from prometheus_client.parser import text_string_to_metric_families

from mm_models.cli.main import main
from mm_models.engine.scheduler import Scheduler

PATIENCE = 300  # seconds, after which a test stops waiting
PROCESSES = multiprocessing.get_context("forkserver")
PROCESSES.set_forkserver_preload([__name__, "mm_models.cli.serving", "mm_models.serving.page.page"])
CHAT = "/v1/chat/completions"


def serve(arguments, folder, environment, brake, prepare):
    """In the server's process. While the brake is on, the engine crawls, so that requests stay unfinished."""
    os.environ.update({"HF_HUB_OFFLINE": "1", "GRADIO_TEMP_DIR": str(folder / "uploads")} | environment)
    with (folder / "log").open("w") as log:
        for stream in (1, 2):
            os.dup2(log.fileno(), stream)
    turn = Scheduler.turn

    def slow_turn(self, wait=False):
        turn(self, wait)
        time.sleep(0.25 * brake.value)

    Scheduler.turn = slow_turn
    if prepare:
        prepare()
    sys.argv = ["mm-models", "serve", *map(str, arguments)]
    main()


class Server:
    def __init__(self, folder, model, *options, environment=None, prepare=None, key=None):
        self.folder, self.key, self.brake = folder, key, PROCESSES.RawValue("b", 0)
        (folder / "log").touch()
        arguments = ["--model", model, "--port", 0, *options]
        self.process = PROCESSES.Process(target=serve, args=(arguments, folder, environment or {}, self.brake, prepare))
        self.process.start()

    def __enter__(self):
        try:
            until(lambda: "Serving" in self.log or not self.process.is_alive())
            announced = re.search(r"Serving (.*) at (http://\S+)", self.log)
            assert announced, self.log
        except BaseException:
            self.process.kill()
            raise
        self.name, self.url = announced.groups()
        self.client = openai.OpenAI(base_url=f"{self.url}/v1", api_key=self.key or "-", max_retries=0, timeout=PATIENCE)
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.join()

    @property
    def log(self):
        return (self.folder / "log").read_text()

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

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.fetch("/metrics")[1])
        samples = [sample for family in families for sample in family.samples]
        return sum(s.value for s in samples if s.name == f"mm_models_{name}" and s.labels == labels)

    def wait_for(self, **metrics):
        until(lambda: all(self.metric(name) == value for name, value in metrics.items()))

    @contextmanager
    def braked(self):
        self.brake.value = 1
        try:
            yield
        finally:
            self.brake.value = 0


def until(condition):
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert time.monotonic() < deadline, "It never happened."
        time.sleep(0.05)
    return result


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
