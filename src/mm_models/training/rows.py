"""A data set as one model sees it: checked against its processor, measured and split."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from random import Random
from typing import Any

from ..errors import InputError
from ..processing.batching import BatchOptions
from ..processing.images import read_picture
from ..processing.messages import read_conversation
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request, has_image_answer

NUMBER = "number"  # the column that counts rows from 1, as error messages do
FAULTS_SHOWN = 5
ROWS_PER_STEP, TOKENS_PER_BATCH = 4, 2048
MOST_HELD_OUT = 100
SMALLEST_CHOSEN_EDGE = 512


@dataclass(frozen=True)
class Rows:
    data: Any  # a datasets.Dataset with the columns "messages" and NUMBER
    fingerprint: str  # of the texts and pictures
    longest: int  # in tokens
    draws: bool  # whether any answer is a picture

    @property
    def batch_size(self) -> int:
        """Activations take most of the memory, so long rows are taken fewer at a time."""
        return next(size for size in (ROWS_PER_STEP, 2, 1) if size == 1 or size * self.longest <= TOKENS_PER_BATCH)


def checked_rows(data: Any, name: str, processor: MultimodalProcessor[Any], max_length: int | None = None) -> Rows:
    """The result of `load_conversations`, or a ValueError that names the rows which this model cannot take."""
    longest, draws, faults = 0, False, []
    for number, row in enumerate(data, 1):
        try:
            conversation = read_conversation(row["messages"])
            pieces = processor.write(conversation, Request())
            longest = max(longest, len(processor.fitted_row(pieces, number, BatchOptions(max_length=max_length)).ids))
            draws |= has_image_answer(conversation)
        except ValueError as error:
            faults.append(str(error) if str(error).startswith(f"Row {number}") else f"Row {number}: {error}")
            if len(faults) == FAULTS_SHOWN:
                break
    if faults:
        raise InputError("\n".join([f"{name} does not suit {processor.family}.", *faults]))
    fingerprint = Path(data.cache_files[0]["filename"]).stem
    return Rows(data.add_column(NUMBER, range(1, len(data) + 1)), fingerprint, longest, draws)


def hold_out(data: Any, count: int | None, seed: int) -> tuple[Any, Any | None]:
    """The rows to train on, and those to evaluate on: by default a tenth, so none of fewer than ten."""
    count = min(len(data) // 10, MOST_HELD_OUT) if count is None else count
    if count >= len(data):
        raise InputError(f"Holding out {count} of {len(data)} rows leaves none to train on.")
    if not count:
        return data, None
    chosen = set(Random(seed).sample(range(len(data)), count))
    return data.select([index for index in range(len(data)) if index not in chosen]), data.select(sorted(chosen))


def sufficient_edge(edge: int, *data_sets: Any) -> int:
    """`edge`, halved as long as every picture still fits. Enlarging a picture costs tiles and adds nothing."""
    needed = SMALLEST_CHOSEN_EDGE
    for image in (image for data in data_sets for row in data for image in images_of(row)):
        needed = max(needed, *read_picture(image).size)
        if needed > edge // 2:
            break
    while edge // 2 >= needed:
        edge //= 2
    return edge


def images_of(row: Mapping[str, Any]) -> Iterator[Any]:
    return (part.source for message in read_conversation(row["messages"]) for part in message.images)
