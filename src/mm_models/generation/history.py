"""A conversation in which the model both reads and draws, as the context of its next turn."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from typing import Any

from ..processing.messages import as_list
from ..processing.prompt_format import PromptFormat


def as_context(messages: Sequence[dict[str, Any]], processor: PromptFormat[Any], draws: bool) -> list[dict[str, Any]]:
    """The whole conversation, in the form that the family can read.

    One that draws but cannot edit has learnt to see only the user's pictures, and only when it answers in words.
    So its own pictures are shown to it as the user's, and it draws from the words alone, with requests that follow
    one another as one. The last message keeps its pictures, so that an edit is still refused.
    """
    if processor.can_edit or not processor.can_draw:
        return list(messages)
    turns = []
    for message in messages[:-1]:
        parts = as_list(message.get("content"))
        words = list(filter(is_text, parts))
        if len(words) == len(parts):
            turns.append(message)
        elif not draws:
            turns.append({"role": "user", "content": parts})
        elif words:
            turns.append(message | {"content": words})
    return [joined(list(same)) for _, same in groupby([*turns, messages[-1]], key=lambda turn: turn["role"])]


def is_text(part: Any) -> bool:
    return isinstance(part, str) or (isinstance(part, Mapping) and part.get("type") == "text")


def joined(messages: list[dict[str, Any]]) -> dict[str, Any]:
    return messages[0] | {"content": [part for message in messages for part in as_list(message.get("content"))]}
