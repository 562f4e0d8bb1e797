"""Columns and keys that the row's form does not read, but that may change what the row means."""

from collections.abc import Mapping
from typing import Any

from ..errors import InputError
from ..processing.messages import MESSAGE_KEYS
from .fields import Fields, mapping_hint, unread_hint
from .options import ANSWERS, PROMPTS, folded
from .pictures import looks_like_picture
from .records import FieldError
from .splits import split_named
from .values import parsed

UNSUPPORTED = {
    **dict.fromkeys(("video", "videos"), "These models take no video."),
    **dict.fromkeys(("audio", "audios"), "These models take no sound."),
    **dict.fromkeys(("tools", "functions"), "These models' prompts have no place for tools."),
    **dict.fromkeys(("rejected_messages", "rejected_images"), "Only the last answer of a preference may differ."),
}
# The values that mark an answer as bad, in KTO's data and the like.
VERDICTS = {"label": "false", "kto_tag": "false", "rejected": "true"}
PROMPT_PARTS = ("input", "history", "context", "hint", "choices", "options", "objects")
# Keys of a message with which other trainers leave it out of the loss, and the values that leave it in.
LEARNT_IF = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "train", "training"), ("1", "1.0", "true")),
    **dict.fromkeys(("mask", "masked"), ("0", "false")),
}
MESSAGE_PARTS = ("image", "images", "tool_calls", "function_call", "function_calls", *UNSUPPORTED)


def check_unused(fields: Fields, has_picture: bool) -> None:
    for name, value in fields.unused().items():
        column = fields.column(name)
        if name in UNSUPPORTED and not is_nothing(value):
            raise FieldError(column, f"{UNSUPPORTED[name]} {unread_hint(column)}")
        if fields.reading.answers != "ignored" and marks_as_bad(fields, name, value):
            raise FieldError(column, f"It marks the answer as bad, so take the row out. {unread_hint(column)}")
        if not has_picture and name != "image" and name not in (*ANSWERS, "target") and looks_like_picture(value):
            cause = f"The row has no such column, but {column!r} seems to hold a picture. {mapping_hint('image')}"
            raise FieldError("image", f"{cause} {unread_hint(column)}")
        if name in PROMPT_PARTS and not is_nothing(value) and not fields.used.isdisjoint((*PROMPTS, "messages")):
            fields.reading.warn(
                name,
                f"{fields.record.where}: The model will not see {column!r}. If the answer depends on it, make it a "
                f"part of the prompt. {unread_hint(column)}",
            )
        if name == "split" and fields.reading.split is None and split_named(str(value)) not in (None, "train"):
            fields.reading.warn(
                name, f"{fields.record.where} belongs to the split {value!r}, but all rows are read. Choose a `split`."
            )


def without_notes(message: Any, fields: Fields) -> Any:
    """The message without keys such as `id` or `timestamp`. A key that changes its meaning is refused."""
    if not isinstance(message, Mapping) or message.keys() <= set(MESSAGE_KEYS):
        return message
    reading = fields.reading
    is_learnt = message.get("role") == "assistant" and reading.answers != "ignored"
    for key, value in message.items():
        name = folded(str(key))
        if key in MESSAGE_KEYS or name in reading.unread or is_nothing(value):
            continue
        if name in MESSAGE_PARTS or looks_like_picture(value):
            raise InputError(f"A message's {key!r} cannot be read: all of it belongs in 'content'. {unread_hint(key)}")
        if name not in LEARNT_IF:
            reading.warn(f"key {name}", f"{fields.record.where}: A message's {key!r} is not read. {unread_hint(key)}")
        elif is_learnt and str(value).lower() not in LEARNT_IF[name]:
            raise InputError(f"An answer has {key!r} {value!s:.20}, but all are learnt alike. {unread_hint(key)}")
    return {key: value for key, value in message.items() if key in MESSAGE_KEYS}


def is_nothing(value: Any) -> bool:
    return isinstance(value := parsed(value), list | dict) and not value


def marks_as_bad(fields: Fields, name: str, value: Any) -> bool:
    if name not in VERDICTS:
        return False
    # Beside other answers, a `label` often repeats the answer or numbers a class.
    written = str(value).strip().lower()
    if written == "0":
        return name == "kto_tag" or (name == "label" and "completion" in fields.used)
    answers = (str(fields.value(answer)).strip().lower() for answer in ANSWERS if answer in fields.used)
    return written == VERDICTS[name] and written not in answers
