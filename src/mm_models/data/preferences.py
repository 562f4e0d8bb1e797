"""Rows with a chosen and a rejected answer."""

import logging
from collections.abc import Callable

from .chats import Turn, as_messages, read_answer, read_chat
from .fields import RowFields
from .options import ANSWERS
from .values import FieldError, blame


def is_preference(fields: RowFields) -> bool:
    if isinstance(fields.unused().get("rejected"), bool):  # an annotator's verdict on the row, and no answer
        return False
    return fields.has("rejected") or (fields.has("chosen") and "rejected" in fields.columns)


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
    if rejected == turns[-1]:
        tie = f"{fields.record.where}: The chosen and the rejected answer are the same, which teaches nothing."
        fields.reading.tell(tie, logging.WARNING, kind="tie")
    return turns, rejected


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
    fields.value(name)  # a preference needs both answers, even where answers are optional
    turns = read_answer(fields, name)
    if [turn.role for turn in turns] != ["assistant"]:
        raise FieldError(fields.column(name), "Expected one answer of the assistant's.")
    return turns[0]
