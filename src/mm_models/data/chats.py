"""Rows that hold a whole conversation: messages with markers or typed parts, LLaVA and ShareGPT."""

import re
from collections.abc import Mapping
from typing import Any, NamedTuple

from ..errors import InputError
from ..processing.messages import Message, empty_places, read_message
from ..processing.pieces import ImagePart
from .fields import Fields, ImageFile
from .records import FieldError, blame

MARKER = re.compile(r"(?:\r?\n)?<image>(?:\r?\n)?")  # LLaVA's line break belongs to the marker
SHAREGPT_KEYS = {"from": "role", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant", "user": "user", "assistant": "assistant", "system": "system"}


class Turn(NamedTuple):
    role: str
    parts: list[str | ImageFile]


def read_chat(fields: Fields, name: str) -> list[Turn]:
    with blame(fields.column(name)):
        messages = read_messages(fields.nested(name))
    images = fields.images("image") if fields.has("image") else []
    if (places := empty_places(messages)) != len(images):
        hint = ' Text that only mentions <image> goes in a {"type": "text"} part.' if places > len(images) else ""
        raise FieldError(
            fields.column("image" if "image" in fields.columns else name),
            f"The conversation has {places} <image> marker(s) or empty image part(s), "
            f"but the row has {len(images)} picture(s).{hint}",
        )
    remaining = iter(images)

    def filled(part: str | ImagePart) -> str | ImageFile:
        if isinstance(part, str):
            return part
        return next(remaining) if part.source is None else fields.image(part.source)

    with blame(fields.column(name)):
        return [Turn(message.role, [filled(part) for part in message.parts]) for message in messages]


def read_messages(written: Any) -> list[Message]:
    if isinstance(written, Mapping) and all(isinstance(column, list) for column in written.values()):
        # How many Hub data sets store a list of dicts.
        written = [dict(zip(written, values, strict=True)) for values in zip(*written.values(), strict=True)]
    if not isinstance(written, list | tuple):
        raise InputError(f"Expected a list of messages, but got {written!r:.60}.")
    messages = [read_message(as_typed(message), f"message {number}") for number, message in enumerate(written, 1)]
    for number, message in enumerate(messages, 1):
        if message.role != "system" and not (message.images or "".join(message.texts).strip()):
            raise InputError(f"Message {number}, the {'answer' if message.is_answer else 'prompt'}, is empty.")
    if not messages or not messages[-1].is_answer:
        raise InputError("There is no answer to learn: the last message must be the assistant's.")
    if not any(message.role == "user" for message in messages):
        raise InputError("There is no user message before the answer.")
    return messages


def as_typed(message: Any) -> Any:
    """The message with ShareGPT's names replaced, and with an image part for each marker in plain content."""
    if not isinstance(message, Mapping):
        return message
    typed = {SHAREGPT_KEYS.get(key, key): value for key, value in message.items() if value is not None}
    role, content = typed.get("role"), typed.get("content")
    if isinstance(role, str):
        typed["role"] = ROLES.get(role.strip().lower(), role)
    if isinstance(content, str):
        first, *rest = MARKER.split(content)
        parts = [first, *(part for text in rest for part in ({"type": "image"}, text))]
        typed["content"] = [part for part in parts if not isinstance(part, str) or part.strip()]
    return typed
