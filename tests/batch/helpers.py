import csv
import json
from pathlib import Path

from pyarrow import parquet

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
