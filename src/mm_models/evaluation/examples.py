"""A row of a data set as a question and the answer that is expected."""

import json
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

from PIL import Image
from transformers.utils.logging import tqdm

from ..core.ranks import is_main_rank
from ..errors import InputError
from ..processing.batching import BatchOptions
from ..processing.messages import read_conversation
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request, has_image_answer
from ..processing.tools import in_plain_words

if TYPE_CHECKING:
    from datasets import Dataset

NUMBER = "number"  # the column that counts rows from 1, as error messages do
DRAWS = "draws"  # the column that marks prompts to draw
MAX_FAULTS_SHOWN = 5
QUIET_SECONDS = 1  # a pass over the rows that ends sooner shows no bar

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    number: int
    prompt: Messages
    reference: Messages  # the row's last message if that is the assistant's, else nothing
    rejected: Messages  # in a preference row, the worse answer
    boxes: list[list[float]]  # in a pointing row: left, top, right and bottom, in percent of the picture
    columns: dict[str, Any]  # as the user's file has them
    accepted: list[str]  # where several answers are right, all of them with their repeats
    option_lines: list[str]  # in a multiple-choice row: "A. a fig"
    draws: bool = False  # whether a prompt without an answer asks for a picture

    @classmethod
    def of(cls, row: Mapping[str, Any]) -> "Example":
        messages = row["messages"]
        split = len(messages) - (messages[-1]["role"] == "assistant")
        return cls(
            number=row[NUMBER],
            prompt=messages[:split],
            reference=messages[split:],
            rejected=row.get("rejected") or [],
            boxes=row.get("boxes") or [],
            columns=json.loads(row.get("columns") or "{}"),
            accepted=row.get("accepted") or [],
            option_lines=row.get("option_lines") or [],
            draws=bool(row.get(DRAWS)),
        )

    def alternatives(self) -> list["Example"]:
        """The row once for each accepted answer, as if that were the only one."""
        answers = ([{"role": "assistant", "content": text}] for text in dict.fromkeys(self.accepted))
        return [replace(self, reference=answer) for answer in answers] or [self]

    @property
    def wants_image(self) -> bool:
        return bool(read_conversation(self.reference)[0].images) if self.reference else self.draws

    @property
    def wants_text(self) -> bool:
        return bool(self.prompt) and not self.wants_image

    @property
    def expected(self) -> str | None:
        return text_of(self.reference) if self.reference and not self.wants_image else None

    @property
    def question(self) -> str:
        return text_of(self.prompt[-1:]) if self.prompt else ""

    @property
    def has_image(self) -> bool:
        return bool(self.prompt) and any(message.images for message in read_conversation(self.prompt))

    def images(self) -> list[Image.Image]:
        return [part.picture() for message in read_conversation(self.prompt) for part in message.images]


def text_of(messages: Messages) -> str:
    return "".join(text for message in in_plain_words(read_conversation(messages)) for text in message.texts)


@dataclass(frozen=True)
class Rows:
    data: "Dataset"  # with the column NUMBER
    min_tokens: int
    max_tokens: int  # of any row
    draws: bool  # whether any answer is a picture, or is to be one
    has_tools: bool = False


def checked_rows(
    data: "Dataset",
    name: str,
    processor: MultimodalProcessor[Any],
    max_length: int | None = None,
    check: Callable[[Example], None] = lambda _: None,
    task: str | None = None,
) -> Rows:
    """The result of `load_conversations`, or an error that names the rows which this model or `check` cannot take."""
    data = data.add_column(NUMBER, range(1, len(data) + 1))
    if task == "draw":
        data = data.add_column(DRAWS, [True] * len(data))
    options = BatchOptions(max_length=max_length)
    lengths = set()
    draws = has_tools = False
    faults = []
    rows = tqdm(data, desc="Checking rows", unit="row", leave=False, delay=QUIET_SECONDS, disable=not is_main_rank())
    for example in map(Example.of, rows):
        try:
            check(example)
            for answer in [example.reference, example.rejected] if example.rejected else [example.reference]:
                conversation = read_conversation(example.prompt + answer)
                asks_picture = example.draws and not answer
                pieces = processor.write(conversation, Request(not answer, asks_picture))
                lengths.add(len(processor.fitted_row(pieces, example.number, options).ids))
                draws |= asks_picture or has_image_answer(conversation)
                has_tools |= any("tools" in message.extras for message in conversation)
        except InputError as error:
            where = f"Row {example.number}"
            faults.append(str(error) if str(error).startswith(where) else f"{where}: {error}")
            if len(faults) == MAX_FAULTS_SHOWN:
                break
    if faults:
        raise InputError("\n".join([f"{name} does not suit this use of {processor.family}.", *faults]))
    return Rows(data, min(lengths, default=0), max(lengths, default=0), draws, has_tools)
