"""Tools and their calls in a prompt: in plain words for any format, or as a chat template writes them."""

import json
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from os.path import commonprefix
from typing import Any, NamedTuple

from transformers.utils import get_json_schema

from ..errors import InputError
from .messages import TOOL_ROLES, Conversation, Message, before_first_text, checked_text, joined

FUNCTION_NAME = re.compile(r"""[^\s"'\\\x00-\x1f]{1,128}""")  # so that it is spelt alike inside and outside JSON
DESCRIPTION_KEYS = ("name", "description", "parameters")
INSTRUCTION = 'To call a function, answer with {"name": its name, "parameters": an object of its arguments}.'

Tool = Mapping[str, Any] | Callable[..., Any]
Render = Callable[[Conversation, bool], str]  # a template's text, with or without the generation prompt


class CallFormat(NamedTuple):
    """An answer that calls is: opening NAME between ARGUMENTS, then joint NAME between ARGUMENTS..., and closing."""

    opening: str = '{"name": "'
    between: str = '", "parameters": '
    closing: str = "}"
    joint: str | None = '}\n{"name": "'  # None if an answer holds only one call

    @classmethod
    def of_template(cls, render: Render) -> "CallFormat | None":
        """Read off what the template makes of known calls. None unless it writes their arguments as JSON."""
        question = Message("user", ("Why?",))
        call = {"id": "123456789", "type": "function", "function": {"name": "probe", "arguments": {"probe": 1}}}

        def around(count: int) -> Sequence[str] | None:
            try:
                asked = render([question], True)
                answered = render([question, Message("assistant", ("",), {"tool_calls": [call] * count})], False)
            except InputError:
                return None
            answer = answered.removeprefix(commonprefix([asked, answered])).lstrip()  # noqa: RUF071 (no paths)
            match = re.fullmatch("(.*?)" + r'probe(.+?)\{"probe": ?1\}(.*?)' * count, answer, re.DOTALL)
            return match.groups() if match else None

        if not (one := around(1)) or not one[0]:
            return None
        two = around(2)
        return cls(one[0], one[1], one[2], two[2] if two else None)


def tool_schemas(tools: Any) -> list[dict[str, Any]]:
    """As templates take them. A Python function is described by its signature and its docstring."""
    if not isinstance(tools, list | tuple):
        raise InputError(f"`tools` must be a list, not {type(tools).__name__}.")
    schemas = [get_json_schema(tool) if callable(tool) else tool for tool in tools]
    if not all(isinstance(schema, Mapping) for schema in schemas):
        raise InputError("Each of `tools` must be a Python function or a dict that describes one.")
    as_text(schemas)  # raises unless a template could print them
    return schemas


def functions_of(tools: Sequence[Mapping[str, Any]]) -> dict[str, dict[str, Any]]:
    """Their descriptions by name. OpenAI's wrapper, {"type": "function", "function": ...}, may be left out."""
    functions: dict[str, dict[str, Any]] = {}
    for tool in tools:
        function = tool.get("function") or tool
        name = function.get("name") if isinstance(function, Mapping) else None
        if not isinstance(name, str) or not FUNCTION_NAME.fullmatch(name):
            raise InputError(f"Each of `tools` needs a name without spaces or quotes, not {name!r:.60}.")
        if name in functions:
            raise InputError(f"Two of `tools` have the name {name!r}.")
        functions[name] = {key: function[key] for key in DESCRIPTION_KEYS if function.get(key)}
    return functions


def as_text(value: Any) -> str:
    try:
        return checked_text(value if isinstance(value, str) else json.dumps(value, ensure_ascii=False), "a tool")
    except TypeError as error:
        raise InputError(f"Tools, their arguments and their results must be JSON: {error}.") from None


def described(conversation: Conversation, tools: Sequence[Mapping[str, Any]]) -> Conversation:
    """With the tools before the first user text, where they stay as the conversation grows."""
    description = "\n".join(["Functions:", *map(as_text, functions_of(tools).values()), INSTRUCTION])
    first = next((index for index, message in enumerate(conversation) if message.role != "system"), len(conversation))
    return [*conversation[:first], *before_first_text(description, conversation[first:])]


def with_calls_as_text(message: Message) -> Message:
    if not (calls := message.extras.get("tool_calls")):
        return message
    opening, between, closing, joint = CallFormat()
    functions = (call["function"] for call in calls)
    written = (function["name"] + between + as_text(function.get("arguments", {})) for function in functions)
    said = "".join(message.texts).strip()
    return Message(message.role, (f"{said}\n{opening}{str(joint).join(written)}{closing}".lstrip(), *message.images))


def in_plain_words(conversation: Conversation) -> Conversation:
    """For a format that knows no tools: calls become the assistant's text, and their results the user's."""
    names: dict[str | None, str] = {}
    plain: Conversation = []
    for index, message in enumerate(conversation):
        names |= {call.get("id"): call["function"]["name"] for call in message.extras.get("tool_calls", ())}
        if message.role not in TOOL_ROLES:
            plain.append(with_calls_as_text(message))
            continue
        name = names.get(message.extras.get("tool_call_id")) or message.extras.get("name") or "the function"
        text = as_text(message.extras.get("content", "\n".join(message.texts)))
        result = Message("user", (*message.images, f"Result of {name}: {text}"))
        plain.append(joined(plain.pop(), result) if plain and conversation[index - 1].role in TOOL_ROLES else result)
    return plain


def for_template(conversation: Conversation, one_call_a_turn: bool) -> Iterator[Message]:
    """Templates write a tool's result as one text. Some write only a turn's first call, and not its text."""
    for message in conversation:
        calls = message.extras.get("tool_calls", ())
        if message.role in TOOL_ROLES and message.parts:
            yield replace(message, parts=("\n".join(message.texts),))
            yield from [Message("user", tuple(message.images))] if message.images else []
        elif calls and one_call_a_turn:
            yield from [Message(message.role, message.parts)] if any(message.parts) else []
            yield from (Message(message.role, ("",), {**message.extras, "tool_calls": [call]}) for call in calls)
        else:
            yield message
