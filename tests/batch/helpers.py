import csv
import json
from concurrent.futures import Future
from pathlib import Path

from pyarrow import parquet

from mm_models import Answer, read_picture
from tests.conversations import SMALL, TALL, WIDE

PICTURES = {"a.png": WIDE, "b é.png": TALL, "more/c.png": SMALL}


def table(name):
    """The rows of an output, as another program would read them."""
    path = Path(name)
    if path.suffix == ".parquet":
        return parquet.read_table(path).to_pylist()
    with path.open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file) if path.suffix == ".csv" else map(json.loads, file))


def column(name, key="answer"):
    return [row[key] for row in table(name)]


def write_pdf(name, pictures):
    """With a palette, so that no pixel changes, and at the resolution at which pages are read."""
    first, *others = (picture.quantize() for picture in pictures)
    first.save(name, save_all=True, append_images=others, resolution=144)


def questions(count):
    """Rows whose answers differ."""
    names = list(PICTURES)
    return [{"id": n, "image": f"photos/{names[n % 3]}", "question": f"What is {n * 37}?"} for n in range(count)]


def counts(result):
    return result.new, result.kept, result.failed


def files():
    return {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}


class Echo:
    """An engine whose answer is its call's number, once for each token."""

    max_batch_size = 2

    def __init__(self):
        self.calls = 0
        self.lengths = {}  # by seed, where an answer has more than one token
        self.hooks = {}  # by call: what happens then, and a future to return in place of the answer

    def submit(self, messages, seed=0, max_new_tokens=512, **_):
        for part in messages[-1]["content"]:
            if "image" in part:
                read_picture(part["image"])
        self.calls += 1
        if self.calls in self.hooks and isinstance(future := self.hooks.pop(self.calls)(), Future):
            return future
        length = self.lengths.get(seed, 1)
        tokens = min(length, max_new_tokens)
        future = Future()
        future.set_result(Answer(str(self.calls) * tokens, "stop" if tokens == length else "length", 1, tokens))
        return future

    def close(self, cancel):
        pass


def interrupt():
    raise KeyboardInterrupt
