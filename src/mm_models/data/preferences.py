"""Rows with a chosen and a rejected answer: two texts, or two pictures."""

import logging
import os
from collections.abc import Callable, Mapping
from typing import Any

from .chats import Turn, as_messages, read_answer, read_chat
from .fields import RowFields
from .options import ANSWERS
from .pictures import ImageFile, looks_like_picture
from .values import FieldError, blame

PAIR = ("chosen", "rejected")
URL_SCHEMES = ("http://", "https://", "file:/", "data:")


def is_preference(fields: RowFields) -> bool:
    if isinstance(fields.unused().get("rejected"), bool):  # an annotator's verdict on the row, and no answer
        return False
    return fields.has("rejected") or (fields.has("chosen") and "rejected" in fields.columns)


def is_published_pair(fields: RowFields) -> bool:
    """Pick-a-Pic's columns and verl-omni's leave no doubt that they hold pictures."""
    return "chosen" in dict(fields.record.names)


def wants_pictures(fields: RowFields) -> bool:
    return fields.reading.task == "draw" or is_published_pair(fields)


def is_pair_of_pictures(fields: RowFields) -> bool:
    """One picture is enough, so that the other answer is found at fault."""
    answers = (fields.cells[fields.column(name)] for name in PAIR if fields.has(name))
    return is_preference(fields) and any(is_picture(it, fields) or ends_in_picture(it) for it in answers)


def is_picture(answer: Any, fields: RowFields) -> bool:
    """Without the task, a sentence or a JSON object that only mentions a picture's name is text."""
    if is_published_pair(fields):
        return True
    draws = wants_pictures(fields)
    if not isinstance(answer, str):
        is_json = isinstance(answer, list) or (isinstance(answer, Mapping) and answer.keys() - {"bytes", "path", "url"})
        return looks_like_picture(answer) and (draws or not is_json)
    folder = next(iter(fields.reading.roots), fields.record.folder)
    if looks_like_picture(answer):
        return draws or " " not in answer or os.path.isfile(folder / answer)  # noqa: PTH113 (this one never raises)
    return draws and (answer.startswith(URL_SCHEMES) or os.path.isfile(folder / answer))  # noqa: PTH113


def ends_in_picture(answer: Any) -> bool:
    try:
        content = [message.get("content") for message in as_messages(answer)[-1:]]
    except ValueError:  # reading the messages will name the fault
        return False
    parts = [part for parts in content if isinstance(parts, list) for part in parts if isinstance(part, Mapping)]
    return any(part.get("type") in ("image", "image_url") for part in parts)


def read_preference(fields: RowFields, read_opening: Callable[[], list[Turn]]) -> tuple[list[Turn], Turn]:
    """The conversation that ends in the chosen answer, and the rejected answer."""
    turns = read_chat(fields, "chosen") if holds_prompt(fields, "chosen") else with_chosen(read_opening(), fields)
    if holds_prompt(fields, "rejected"):
        *prompt, rejected = read_chat(fields, "rejected")
        if prompt != turns[:-1] or rejected.role != "assistant":
            raise FieldError(fields.column("rejected"), "It must differ from the chosen one only in the last answer.")
    else:
        rejected = one_answer(fields, "rejected")
    if turns[-1].role != "assistant":
        raise FieldError(fields.column("chosen"), "The last message must be the assistant's.")
    if has_picture(turns[-1]) != has_picture(rejected):
        text, picture = PAIR if has_picture(rejected) else reversed(PAIR)
        cause = (
            f"It is text, but {fields.column(picture)!r} is a picture. A preference is of two texts or two pictures."
        )
        raise FieldError(fields.column(text), cause)
    if as_seen(rejected) == as_seen(turns[-1]):
        tie = f"{fields.record.where}: The chosen and the rejected answer are the same, which teaches nothing."
        fields.reading.tell(tie, logging.WARNING, kind="tie")
    return turns, rejected


def has_picture(turn: Turn) -> bool:
    return any(isinstance(part, ImageFile) for part in turn.parts)


def as_seen(turn: Turn) -> tuple[str, list[object]]:
    """With its pictures known by their pixels, wherever they lie."""
    return turn.role, [part if isinstance(part, str) else (part.size, part.checksum) for part in turn.parts]


def holds_prompt(fields: RowFields, name: str) -> bool:
    with blame(fields.column(name)):
        return fields.has(name) and len(as_messages(fields.value(name))) > 1


def with_chosen(opening: list[Turn], fields: RowFields) -> list[Turn]:
    """Without a `chosen` column, the row's usual answer is the chosen one."""
    answered = bool(opening) and opening[-1].role == "assistant"
    if answered and not fields.has("chosen"):
        return opening
    return [*(opening[:-1] if answered else opening), one_answer(fields, fields.first_of(("chosen", *ANSWERS)))]


def one_answer(fields: RowFields, name: str) -> Turn:
    answer = fields.value(name)  # a preference needs both answers, even where answers are optional
    if is_picture(answer, fields):
        if not wants_pictures(fields):
            cause = "It is a picture. To learn drawing from pairs of pictures, set `task` to 'draw'."
            raise FieldError(fields.column(name), cause)
        return Turn("assistant", [fields.one_image(name)])
    turns = read_answer(fields, name)
    if [turn.role for turn in turns] != ["assistant"]:
        raise FieldError(fields.column(name), "Expected one answer of the assistant's.")
    return turns[0]
