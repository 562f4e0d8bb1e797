"""A row of a data set as a question and the answer that is expected."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from PIL import Image

from ...processing.images import read_picture
from ...processing.messages import read_conversation

NUMBER = "number"  # the column that counts rows from 1, as error messages do

Messages = list[dict[str, Any]]


@dataclass(frozen=True)
class Example:
    number: int
    prompt: Messages
    reference: Messages  # the row's last message if that is the assistant's, else nothing
    rejected: Messages  # in a preference row, the worse answer
    boxes: list[list[float]]  # in a pointing row: left, top, right and bottom, in percent of the picture
    columns: dict[str, Any]  # as the user's file has them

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
        )

    @property
    def wants_image(self) -> bool:
        return bool(self.reference and read_conversation(self.reference)[0].images)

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
        return [read_picture(part.source) for message in read_conversation(self.prompt) for part in message.images]


def text_of(messages: Messages) -> str:
    return "".join(text for message in read_conversation(messages) for text in message.texts)
