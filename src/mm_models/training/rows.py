"""A data set as one model sees it: checked against its processor, measured and split."""

from collections.abc import Iterator, Mapping
from random import Random
from typing import Any

from datasets import Dataset

from ..errors import InputError
from ..evaluation.examples import with_bar
from ..processing.images import ImageSource, read_picture
from ..processing.messages import read_conversation

MOST_HELD_OUT = 100
SMALLEST_CHOSEN_EDGE = 512


def hold_out(data: Dataset, count: int | None, seed: int) -> tuple[Dataset, Dataset | None]:
    """The rows to train on, and those to evaluate on: by default a tenth, so none of fewer than ten."""
    count = min(len(data) // 10, MOST_HELD_OUT) if count is None else count
    if count >= len(data):
        raise InputError(f"Holding out {count} of {len(data)} rows leaves none to train on.")
    if not count:
        return data, None
    chosen = set(Random(seed).sample(range(len(data)), count))
    return data.select([index for index in range(len(data)) if index not in chosen]), data.select(sorted(chosen))


def sufficient_edge(edge: int, *data_sets: Dataset) -> int:
    """`edge`, halved as long as every picture still fits. Enlarging a picture costs tiles and adds nothing."""
    needed = SMALLEST_CHOSEN_EDGE
    for image in (
        image for data in data_sets for row in with_bar(data, "Measuring pictures") for image in images_of(row)
    ):
        needed = max(needed, *read_picture(image).size)
        if needed > edge // 2:
            break
    while edge // 2 >= needed:
        edge //= 2
    return edge


def images_of(row: Mapping[str, Any]) -> Iterator[ImageSource]:
    return (part.source for message in read_conversation(row["messages"]) for part in message.images)
