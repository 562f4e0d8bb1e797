"""Rows made of messages or of a prompt and its answers: LLaVA's, ShareGPT's, TRL's, Alpaca's, ms-swift's."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, NamedTuple

from ..errors import InputError
from ..processing.messages import KEYS_PART, PART_KEYS, TOOL_ROLES, Message, as_list, read_message
from ..processing.pieces import ImagePart
from ..processing.tools import functions_of, tool_schemas
from ..processing.video import VideoPart
from .fields import RowFields, is_nothing, without_notes
from .options import ANSWERS, STAND_INS, folded
from .pictures import ImageFile
from .values import FieldError, as_json, as_rows, as_text, blame, is_blank, is_structure, parsed

MARKER = r"(?:\r?\n)?<({})>(?:\r?\n)?"  # LLaVA's line break belongs to the marker
SHAREGPT_KEYS = {"from": "role", "value": "content"}
ROLES = {"human": "user", "gpt": "assistant", "user": "user", "assistant": "assistant", "system": "system"}
ROLES |= dict.fromkeys(("tool", "observation", "tool_response", "function_response"), "tool")
CALL_ROLES = ("function_call", "tool_call")  # LLaMA-Factory's and ms-swift's: the content is the call
CHOICE_PROMPT = "Answer with the option's letter."
ANSWER_PARTS = ("text", "image", "image_url")  # so {"type": "document", "pages": 3} is an answer in JSON
ANSWER_PART_KEYS = {key for kind in ANSWER_PARTS for key in PART_KEYS[kind]}


class MessageKeys(str):
    """A turn's tools, calls or `tool_call_id`, as JSON. It is stored as one of the turn's parts."""


def text_part(text: str) -> dict[str, Any]:
    return {"type": KEYS_PART if isinstance(text, MessageKeys) else "text", "text": str(text)}


class Turn(NamedTuple):
    role: str
    parts: list[str | ImageFile]


def read_chat(fields: RowFields, name: str) -> list[Turn]:
    with blame(fields.column(name)):
        messages = read_messages(fields.nested(name), fields)
    is_trls = name in ("chosen", "rejected")  # TRL needs no markers
    return with_pictures(pictures_first(messages, fields) if is_trls else messages, fields, name)


def read_texts(fields: RowFields) -> list[Turn]:
    """the_cauldron's rows: exchanges about all of the row's pictures."""
    with blame(fields.column("texts")):
        messages = exchanges(fields.nested("texts"))
    return with_pictures(pictures_first(messages, fields), fields, "texts")


def read_prompt(fields: RowFields, name: str) -> list[Turn]:
    """The turns before the answer, from a text or a list of messages."""
    if written := as_messages(fields.value(name)):
        with blame(fields.column(name)):
            messages = read_messages(written, fields)
    else:
        text = with_input(fields, name)
        content = text if fields.has("image") else [text]  # with no picture to stand for, a marker is text
        messages = [read_message(as_typed({"role": "user", "content": content}, fields), "the prompt")]
    return with_pictures(pictures_first(history(fields) + messages, fields), fields, name)


def with_input(fields: RowFields, name: str) -> str:
    """The prompt with its other parts: Alpaca's `input`, or the hint and the options of a multiple-choice question."""
    lines = [fields.text(name)]
    if fields.has("input") and (folded(fields.column(name)) == "instruction" or "input" in fields.reading.mapped):
        lines.append(fields.text("input"))
    return with_choices(lines, fields)


def with_choices(lines: list[str], fields: RowFields) -> str:
    if choices := fields.choices():
        fields.asked_choices = choices
        hint = [fields.text("hint")] if fields.has("hint") else []
        lines = [*hint, *lines, *option_lines(choices), CHOICE_PROMPT]
    return "\n".join(lines)


def option_lines(choices: Mapping[str, str]) -> list[str]:
    return [f"{letter}. {text}" for letter, text in choices.items()]


def answer_text(fields: RowFields, name: str) -> str:
    """Of several accepted answers, the most common one."""
    answers = fields.listed_answers(name) or [fields.answer(name)]
    if name in ANSWERS and fields.asked_choices:
        answers = [letter_of(answer, fields, name) for answer in answers]
    if len(answers) > 1:
        fields.accepted = answers
    return max(answers, key=answers.count)


def letter_of(answer: str, fields: RowFields, name: str) -> str:
    """A multiple-choice question is answered by a letter. An option's number is refused: some count from 0."""
    choices = fields.asked_choices
    by_text = [letter for letter, text in choices.items() if answer.strip() in (text.strip(), f"{letter}. {text}")]
    by_letter = [letter for letter in choices if letter.upper() == answer.strip("(). ").upper()]
    # Where the options have letters of their own, a letter is meant as one.
    found = by_letter if by_letter and not fields.has("choices") else sorted({*by_text, *by_letter})
    if len(found) != 1:
        cause = f"{answer!r:.60} is not the letter or the text of just one option. Write one of {', '.join(choices)}."
        raise FieldError(fields.column(name), cause)
    return found[0]


def history(fields: RowFields) -> list[Message]:
    if not fields.has("history"):
        return []
    with blame(fields.column("history")):
        written = fields.nested("history")
        return read_messages(written, fields) if as_messages(written) else exchanges(written)


def exchanges(written: Any) -> list[Message]:
    """From [prompt, answer] pairs, or from {"user", "assistant"} dicts."""
    messages = []
    for item in written if isinstance(written := as_rows(written), list | tuple) else [written]:
        pair = (item.get("user"), item.get("assistant")) if isinstance(item, Mapping) else item
        if not isinstance(pair, list | tuple) or len(pair) != 2 or any(map(is_blank, pair)):
            raise InputError(f"Expected pairs of a user's and an assistant's text, but got {item!r:.60}.")
        for role, text in zip(("user", "assistant"), pair, strict=True):
            messages.append(read_message(as_typed({"role": role, "content": as_text(text)}), "an exchange"))
    return messages


def read_answer(fields: RowFields, name: str | None = None) -> list[Turn]:
    """The turns that follow the prompt, from a text, a JSON object or messages. None, if they are not wanted."""
    name = name or fields.first_of(ANSWERS)
    if not fields.wants(name):
        return []
    if name in ("completion", "chosen", "rejected") and (written := as_messages(fields.value(name))):
        with blame(fields.column(name)):
            messages = read_messages(written, fields)
            if open_places(messages):
                raise InputError("A picture here must name its own file, as the row's pictures go to the prompt.")
            return filled(messages, [], fields)
    return [Turn("assistant", [answer_text(fields, name)])]


def as_messages(value: Any) -> list[Any]:
    """The messages that the value holds, or none if it is something else."""
    value = parsed(value)
    if isinstance(value, Mapping):
        value = as_rows(value) if isinstance(value.get("role", value.get("from")), list) else [value]
    if not isinstance(value, list) or not all(isinstance(item, Mapping) for item in value):
        return []
    layouts = ({"role", "content"}, {"role", "tool_calls"}, {"from", "value"})
    are_messages = all(any(keys <= item.keys() for keys in layouts) for item in value)
    return value if are_messages else []


def read_messages(written: Any, fields: RowFields) -> list[Message]:
    written = as_rows(written)
    if not isinstance(written, list | tuple):
        raise InputError(f"Expected a list of messages, but got {written!r:.60}.")
    typed = [without_notes(as_typed(message, fields), fields) for message in written]
    if fields.reading.answers != "required" and len(typed) > 1 and is_answer_left_open(typed[-1]):
        typed.pop()
    messages = [read_message(message, f"message {number}") for number, message in enumerate(typed, 1)]
    for number, message in enumerate(messages, 1):
        if message.role != "system" and not (message.uses_tools or message.images or "".join(message.texts).strip()):
            raise InputError(f"Message {number}, the {'answer' if message.is_answer else 'prompt'}, is empty.")
    return with_calls_joined(messages)


def with_calls_joined(messages: list[Message]) -> list[Message]:
    """Some formats give each call of one answer a message of its own."""
    turns: list[Message] = []
    for message in messages:
        if turns and turns[-1].is_answer and "tool_calls" in message.extras and not any(message.parts):
            calls = [*turns[-1].extras.get("tool_calls", ()), *message.extras["tool_calls"]]
            turns.append(Message("assistant", turns.pop().parts, {"tool_calls": calls}))
        else:
            turns.append(message)
    return turns


def row_tools(fields: RowFields) -> list[dict[str, Any]]:
    if not fields.has("tools") or is_nothing(fields.value("tools")):
        return []
    with blame(fields.column("tools")):
        tools = tool_schemas([without_padding(parsed(tool)) for tool in as_list(as_rows(fields.nested("tools")))])
        functions_of(tools)
    return [tool if "function" in tool else {"type": "function", "function": tool} for tool in tools]


def without_padding(value: Any) -> Any:
    """Arrow gives each tool the parameters of all others, as None."""
    if isinstance(value, Mapping):
        return {key: without_padding(item) for key, item in value.items() if item is not None}
    return list(map(without_padding, value)) if isinstance(value, list) else value


def with_row_tools(turns: list[Turn], fields: RowFields) -> list[Turn]:
    if not (tools := row_tools(fields)):
        return turns
    return [Turn(turns[0].role, [*turns[0].parts, MessageKeys(as_json({"tools": tools}))]), *turns[1:]]


def checked_call(call: dict[str, Any], fields: RowFields) -> dict[str, Any]:
    """A model would learn a broken call as it is."""
    name, arguments = call["function"]["name"], call["function"].get("arguments", {})
    functions = functions_of(row_tools(fields))
    if functions and name not in functions:
        raise InputError(f"The answer calls {name!r}, which is not among the row's tools.")
    if not isinstance(arguments, Mapping):
        raise InputError(f"The arguments of {name!r} are not a JSON object: {arguments!r:.60}.")
    listed = functions.get(name, {}).get("parameters", {}).get("properties", {})
    kept = {key: value for key, value in arguments.items() if value is not None or key in listed}  # Arrow pads these
    return call | {"function": {"name": name, "arguments": kept}}


def is_answer_left_open(message: Any) -> bool:
    is_answer = isinstance(message, Mapping) and message.get("role") == "assistant"
    return is_answer and not message.get("content") and not message.get("tool_calls")


def as_typed(message: Any, fields: RowFields | None = None) -> Any:
    """The message with ShareGPT's names replaced, and an empty part for each marker in plain content.

    <video> is a marker only in a row that has videos.
    """
    if not isinstance(message, Mapping):
        return message
    typed = {SHAREGPT_KEYS.get(key, key): value for key, value in message.items() if value is not None}
    role, content = typed.get("role"), typed.get("content")
    if isinstance(role, str):
        typed["role"] = ROLES.get(role.strip().lower(), role)
    if role in CALL_ROLES:
        return {"role": "assistant", "tool_calls": parsed(content) or [content]}
    if "tool_calls" in typed:
        typed["tool_calls"] = parsed(typed["tool_calls"])
    if typed.get("role") in TOOL_ROLES and not isinstance(content, str):
        typed["content"] = as_json(content) if isinstance(content, Mapping) or is_json_answer(content) else content
    elif isinstance(content, str):
        kinds = "image|video" if "<video>" in content and fields and fields.has_videos else "image"
        chunks = re.split(MARKER.format(kinds), content)
        parts = [{"type": chunk} if index % 2 else chunk for index, chunk in enumerate(chunks)]
        typed["content"] = [part for part in parts if not isinstance(part, str) or part.strip()]
    elif typed.get("role") == "assistant" and is_json_answer(content):
        typed["content"] = [as_json(content)]
    return typed


def is_json_answer(content: Any) -> bool:
    """As opposed to parts, misspelt ones included."""
    if not (content and is_structure(content)):
        return False
    items = content if isinstance(content, list) else [content]
    if any(item.get("type") == kind and kind in item for item in items for kind in PART_KEYS):
        return False
    return not any(item.get("type") in ANSWER_PARTS or item.keys() <= ANSWER_PART_KEYS for item in items)


def pictures_first(messages: list[Message], fields: RowFields) -> list[Message]:
    """If no message has a place for a picture, the row's pictures open the first user message."""
    first = next((index for index, message in enumerate(messages) if message.role == "user"), None)
    if first is None or any(message.images for message in messages):
        return messages
    opening = replace(messages[first], parts=(*[ImagePart() for _ in fields.any_images], *messages[first].parts))
    return [*messages[:first], opening, *messages[first + 1 :]]


def with_pictures(messages: list[Message], fields: RowFields, name: str) -> list[Turn]:
    places = len(open_places(messages))
    only_provenance = not places and folded(fields.column("image")) in STAND_INS and any(m.images for m in messages)
    images = [] if only_provenance else fields.any_images
    if places != len(images):
        hint = ' Text that only mentions <image> goes in a {"type": "text"} part.'
        hint = hint if places > len(images) else " Put <image> where each picture belongs."
        raise FieldError(
            fields.column("image" if "image" in fields.columns else name),
            f"The conversation has {places} <image> marker(s) or empty image part(s), "
            f"but the row has {len(images)} picture(s).{hint}",
        )
    with blame(fields.column(name)):
        return filled(messages, images, fields)


def open_places(messages: list[Message]) -> list[ImagePart]:
    return [part for message in messages for part in message.images if part.source is None]


def filled(messages: list[Message], images: list[ImageFile], fields: RowFields) -> list[Turn]:
    """<image> may stand for a video, as in LLaVA's data, unless the row marks some place as a video's."""
    by_kind = any(isinstance(part, VideoPart) for part in open_places(messages))
    videos = iter([file for file in images if by_kind and file.kind == "video"])
    others = iter([file for file in images if not (by_kind and file.kind == "video")])

    def found(part: str | ImagePart) -> str | ImageFile:
        if isinstance(part, str):
            return part
        if part.source is not None:
            return fields.image(part if isinstance(part, VideoPart) else part.source)
        if (file := next(videos if isinstance(part, VideoPart) else others, None)) is None:
            raise InputError("The <image> and <video> markers do not match the row's pictures and videos.")
        return file

    def turn(message: Message) -> Turn:
        if not message.uses_tools:
            return Turn(message.role, list(map(found, message.parts)))
        keys = dict(message.extras)
        if message.is_answer and "tool_calls" in keys:
            keys["tool_calls"] = [checked_call(call, fields) for call in keys["tool_calls"]]
        return Turn(message.role, [*map(found, filter(None, message.parts)), MessageKeys(as_json(keys))])

    return list(map(turn, messages))
