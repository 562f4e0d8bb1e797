"""Fashion-MNIST (Zalando Research, MIT licence), and the four tasks that we make of it."""

import gzip
import random
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch import Tensor

SIDE = 28
ITEMS = [
    *("a t-shirt", "trousers", "a pullover", "a dress", "a coat"),
    *("a sandal", "a shirt", "a sneaker", "a bag", "an ankle boot"),
]
LOOK_ALIKES = [["a t-shirt", "a pullover", "a dress", "a coat", "a shirt"], ["a sandal", "a sneaker", "an ankle boot"]]
QUESTION, EDIT = "What is this?", "turn it upside down"
JUDGE_QUESTION = 'Does the picture show this: "{prompt}"? Answer yes or no.'  # as the reward `judge` asks it

Message = dict[str, Any]


def load(split: str, idx: Path | None) -> tuple[np.ndarray, np.ndarray]:
    """Grey levels (images, 28, 28) and labels, from the Hub or from a folder of the original *-ubyte.gz files."""
    if idx is None:
        from datasets import load_dataset

        rows = load_dataset("zalando-datasets/fashion_mnist", split=split)
        return np.stack(list(rows["image"])), np.array(rows["label"])

    def values(kind: str, header: int) -> np.ndarray:
        path = idx / f"{'t10k' if split == 'test' else split}-{kind}-ubyte.gz"
        return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)

    return values("images-idx3", 16).reshape(-1, SIDE, SIDE), values("labels-idx1", 8).astype(np.int64)


def in_turn(levels: np.ndarray, labels: np.ndarray, count: int) -> np.ndarray:
    """The first real images of each class, in the order in which the models draw the classes."""
    by_class = [levels[labels == label] for label in range(len(ITEMS))]
    return np.stack([by_class[n % len(ITEMS)][n // len(ITEMS)] for n in range(count)])


def to_image(levels: np.ndarray, side: int) -> Image.Image:
    """With a black margin, for a model whose patches do not divide 28."""
    return ImageOps.expand(Image.fromarray(levels), (side - SIDE) // 2)


def to_levels(images: list[Image.Image]) -> Tensor:
    """Grey levels (images, 28, 28) in 0..255, without the margin."""
    cropped = [ImageOps.crop(image.convert("L"), (image.width - SIDE) // 2) for image in images]
    return torch.from_numpy(np.stack(cropped)).float()


def message(role: str, *parts: str | Image.Image) -> Message:
    content = [{"type": "text", "text": p} if isinstance(p, str) else {"type": "image", "image": p} for p in parts]
    return {"role": role, "content": content}


def drawing(image: Image.Image, item: str) -> list[Message]:
    return [message("user", item), message("assistant", image)]


def naming(image: Image.Image, item: str) -> list[Message]:
    return [message("user", image, QUESTION), message("assistant", item)]


def judging(image: Image.Image, item: str) -> list[Message]:
    """Most wrong guesses are look-alikes, and the answer names the item. Either makes a small model a keener judge."""
    alike = next((group for group in LOOK_ALIKES if item in group), ITEMS)
    (candidates,) = random.choices([[item], alike, ITEMS], weights=[1, 3, 1])
    asked = random.choice(candidates)
    answer = f"{'yes' if asked == item else 'no'}, {item}"
    return [message("user", image, JUDGE_QUESTION.format(prompt=asked)), message("assistant", answer)]


def editing(image: Image.Image, item: str) -> list[Message]:
    return [message("user", image, EDIT), message("assistant", ImageOps.flip(image))]
