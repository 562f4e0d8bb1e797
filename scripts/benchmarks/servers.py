"""Server processes on loopback, and the photos that their clients send."""

import base64
import io
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager
from dataclasses import dataclass
from urllib.request import urlopen

import openai
import psutil
import torch
from PIL import Image
from skimage import data

from mm_models.hub.defaults import DEFAULT_MODEL
from mm_models.hub.loading import Checkpoint

TILE = 512
PHOTOS = (data.astronaut, data.chelsea, data.coffee, data.rocket)
OURS = [sys.executable, "-m", "mm_models", "serve", "--model", DEFAULT_MODEL, "--longest-edge", str(TILE)]


@dataclass
class Server:
    model: str
    port: int
    process: psutil.Popen
    client: openai.OpenAI

    def chat(self, messages, **fields):
        return self.client.chat.completions.create(model=self.model, messages=messages, **fields)

    def get(self, path):
        with urlopen(f"http://127.0.0.1:{self.port}{path}") as response:
            return response.read().decode()

    def is_up(self):
        try:
            return bool(self.get("/health"))
        except OSError:
            return False


@contextmanager
def started(command, model):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    client = openai.OpenAI(base_url=f"http://127.0.0.1:{port}/v1", api_key="none", max_retries=0)
    with tempfile.TemporaryFile("w+") as log:
        address = ["--host", "127.0.0.1", "--port", str(port)]
        server = Server(model, port, psutil.Popen([*command, *address], stdout=log, stderr=subprocess.STDOUT), client)
        try:
            while not server.is_up():
                if server.process.poll() is not None:
                    raise SystemExit("A server did not start.")
                time.sleep(0.5)
            yield server
        finally:
            if server.process.poll() is None:  # else its log says why
                server.process.terminate()
            server.process.wait()
            log.seek(0)
            if "Traceback" in (printed := log.read()) or "Error:" in printed:
                print(printed, file=sys.stderr)


def tiny_checkpoint(folder):
    """SmolVLM's processor, on small seeded weights."""
    checkpoint = Checkpoint.find(DEFAULT_MODEL)
    config = checkpoint.config()
    sizes = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 1, "num_attention_heads": 1}
    config.vision_config.update(sizes)
    config.text_config.update(sizes | {"num_key_value_heads": 1, "head_dim": 64})
    torch.manual_seed(0)
    checkpoint.family.model(config).save_pretrained(folder)
    checkpoint.processor().save_pretrained(folder)
    return folder


def photo_url(number):
    """One tile. Each number gives another crop, so a server cannot reuse what it computed for an earlier one."""
    crop, photo = divmod(number, len(PHOTOS))
    whole = Image.fromarray(PHOTOS[photo]())
    image = whole.crop((crop % 32, crop // 32, *whole.size)).resize((TILE, TILE * whole.height // whole.width))
    image.save(file := io.BytesIO(), "JPEG", quality=90)
    return f"data:image/jpeg;base64,{base64.b64encode(file.getvalue()).decode()}"


def question(text, url=None):
    pictures = [{"type": "image_url", "image_url": {"url": url}}] if url else []
    return [{"role": "user", "content": [*pictures, {"type": "text", "text": text}]}]
