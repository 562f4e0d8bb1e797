"""A prompt as `Chat` and `Engine` hold it: ids, and pictures that are read but not yet resized."""

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..processing.batching import BatchOptions
from ..processing.messages import read_conversation
from ..processing.pieces import PlacedImage, Row
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    images: list[PlacedImage]
    image_keys: list[int]  # negative, so that none is a token's id

    @classmethod
    def of(cls, row: Row) -> "Prompt":
        return cls(row.ids, row.images, [image_key(placed) for placed in row.images])

    def keys(self, answer: Sequence[int] = ()) -> np.ndarray:
        """The ids, with each picture's key in place of its tokens: equal placeholders do not make equal pictures."""
        keys = np.array([*self.ids, *answer], dtype=np.int64)
        for placed, key in zip(self.images, self.image_keys, strict=True):
            keys[placed.start : placed.stop] = key
        return keys

    def outside_images(self, length: int) -> int:
        """`length` or, if that would cut a picture, the start of that picture."""
        return next((placed.start for placed in self.images if placed.start < length < placed.stop), length)


def image_key(placed: PlacedImage) -> int:
    digest = hashlib.sha256(repr((placed.image.size, placed.geometry)).encode() + placed.image.tobytes()).digest()
    return -1 - int.from_bytes(digest[:8]) // 2


def read_prompt(processor: MultimodalProcessor[Any], messages: Any, think: bool = False) -> Prompt:
    """The prompt for an answer to these messages. It needs no model, and resizes no picture."""
    pieces = processor.write(read_conversation(messages), Request(add_generation_prompt=True, think=think))
    return Prompt.of(processor.fitted_row(pieces, 0, BatchOptions()))
