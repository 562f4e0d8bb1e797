"""A data set as one model sees it: checked against its processor, measured and split."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from random import Random
from typing import Any

from datasets import Dataset
from transformers.utils.logging import tqdm

from ..core.ranks import is_main_rank
from ..errors import InputError
from ..processing.batching import BatchOptions
from ..processing.images import ImageSource, read_picture
from ..processing.messages import read_conversation
from ..processing.prompt_format import Request, has_image_answer
from .aliases import Processor
from .evaluation.examples import NUMBER, Example

FAULTS_SHOWN = 5
ROWS_PER_STEP, TOKENS_PER_BATCH = 4, 2048
MOST_HELD_OUT = 100
SMALLEST_CHOSEN_EDGE = 512
QUIET_SECONDS = 1  # a pass over the rows that ends sooner shows no bar


@dataclass(frozen=True)
class Rows:
    data: Dataset  # with the column NUMBER
    longest: int  # in tokens
    draws: bool  # whether any answer is a picture


def batch_size_for(tokens: int) -> int:
    """Activations take most of the memory, so long rows are taken fewer at a time."""
    return next(size for size in (ROWS_PER_STEP, 2, 1) if size == 1 or size * tokens <= TOKENS_PER_BATCH)


def checked_rows(
    data: Dataset,
    name: str,
    processor: Processor,
    max_length: int | None = None,
    check: Callable[[Example], None] = lambda _: None,
) -> Rows:
    """The result of `load_conversations`, or an error that names the rows which this model or `check` cannot take."""
    data, options = data.add_column(NUMBER, range(1, len(data) + 1)), BatchOptions(max_length=max_length)
    longest, draws, faults = 0, False, []
    for example in map(Example.of, with_bar(data, "Checking rows")):
        try:
            check(example)
            for answer in [example.reference, example.rejected] if example.rejected else [example.reference]:
                conversation = read_conversation(example.prompt + answer)
                pieces = processor.write(conversation, Request(add_generation_prompt=not answer))
                longest = max(longest, len(processor.fitted_row(pieces, example.number, options).ids))
                draws |= has_image_answer(conversation)
        except InputError as error:
            where = f"Row {example.number}"
            faults.append(str(error) if str(error).startswith(where) else f"{where}: {error}")
            if len(faults) == FAULTS_SHOWN:
                break
    if faults:
        raise InputError("\n".join([f"{name} does not suit this use of {processor.family}.", *faults]))
    return Rows(data, longest, draws)


def with_bar(data: Dataset, activity: str) -> Iterable[Mapping[str, Any]]:
    return tqdm(data, desc=activity, unit="row", leave=False, delay=QUIET_SECONDS, disable=not is_main_rank())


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
