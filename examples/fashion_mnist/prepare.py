"""Write some of Fashion-MNIST as pictures with a question and an answer: train.jsonl and test.jsonl."""

import argparse
import gzip
import json
from collections.abc import Iterator
from itertools import islice
from pathlib import Path

import numpy as np
from datasets import load_dataset
from PIL import Image

QUESTION = "Which item is this?"
CLASSES = ["T-shirt", "Trouser", "Pullover", "Dress", "Coat", "Sandal", "Shirt", "Sneaker", "Bag", "Ankle boot"]


def from_hub(split: str) -> Iterator[tuple[Image.Image, int]]:
    return ((row["image"], row["label"]) for row in load_dataset("zalando-datasets/fashion_mnist", split=split))


def from_idx_files(split: str, folder: Path) -> Iterator[tuple[Image.Image, int]]:
    def values(kind: str, header: int) -> np.ndarray:
        path = folder / f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    pictures = map(Image.fromarray, values("images-idx3", 16).reshape(-1, 28, 28))
    return zip(pictures, values("labels-idx1", 8), strict=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=250, help="pictures from the start of the training set")
    parser.add_argument("--test", type=int, default=200, help="pictures from the start of the test set")
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    (options.output / "pictures").mkdir(parents=True)
    for split, count in (("train", options.train), ("test", options.test)):
        source = from_idx_files(split, options.idx) if options.idx else from_hub(split)
        with (options.output / f"{split}.jsonl").open("w") as rows:
            for number, (picture, label) in enumerate(islice(source, count)):
                name = f"pictures/{split}-{number}.png"
                picture.save(options.output / name)
                print(json.dumps({"image": name, "question": QUESTION, "answer": CLASSES[label]}), file=rows)


if __name__ == "__main__":
    main()
