"""Chat messages, in the forms that users write them, checked and brought to one form."""

import json
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import takewhile
from typing import Any

from PIL import Image

from ..errors import InputError
from .images import ImageSource
from .pages import as_pictures, read_document_part
from .pieces import ImagePart
from .video import VIDEO_KEYS, VIDEO_OPTIONS, Video, VideoPart, is_video, read_video_part

ROLES = ("system", "user", "assistant")
MESSAGE_KEYS = ("role", "content", "name")
TOOL_ROLES, TOOL_KEYS = ("tool", "ipython"), ("tools", "tool_calls", "tool_call_id")
ROLE_SYNONYMS = {"developer": "system", "function": "tool"}  # OpenAI's
# A table gives all its messages one layout. So there a message's other keys are JSON, in a part of this type.
KEYS_PART = "message_keys"
IMAGE_KEYS = ("image", "url", "path", "image_url", "base64")
# OpenAI's `detail`, and the `index` of some data sets, change nothing here.
PART_KEYS = {
    "text": ("type", "text", "index"),
    "image": ("type", *IMAGE_KEYS, "detail", "index"),
    "image_url": ("type", "image_url", "url", "detail"),
    "document": ("type", "document", "url", "path", "pages"),
    "video": ("type", *VIDEO_KEYS, *VIDEO_OPTIONS, "image", "index"),
    "video_url": ("type", "video_url", "url", *VIDEO_OPTIONS),
}


@dataclass(frozen=True)
class Message:
    role: str
    parts: tuple[str | ImagePart, ...]
    extras: Mapping[str, Any] = field(default_factory=dict)  # its other keys, for chat templates

    @property
    def uses_tools(self) -> bool:
        return self.role in TOOL_ROLES or "tool_calls" in self.extras or "tools" in self.extras

    @property
    def is_answer(self) -> bool:
        return self.role == "assistant"

    @property
    def texts(self) -> list[str]:
        return [part for part in self.parts if isinstance(part, str)]

    @property
    def images(self) -> list[ImagePart]:
        return [part for part in self.parts if isinstance(part, ImagePart)]


Conversation = list[Message]


def user_message(text: str, images: Iterable[ImageSource] = ()) -> dict[str, Any]:
    parts = [{"type": "video", "video": it} if is_video(it) else {"type": "image", "image": it} for it in images]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}]}


def read_conversation(messages: Any) -> Conversation:
    """Raises ValueError for anything that would otherwise be dropped or misread. Pictures are not decoded."""
    if not isinstance(messages, list | tuple) or not messages:
        raise InputError('A conversation is a non-empty list such as [{"role": "user", "content": "Hello"}].')
    read = [read_message(message, f"message {index}") for index, message in enumerate(messages)]
    return list(map(with_pages, read))


def with_pages(message: Message) -> Message:
    parts: list[Any] = []
    for part in message.parts:
        parts += map(ImagePart, as_pictures(part.source)) if type(part) is ImagePart else [part]
    return replace(message, parts=tuple(parts))


def read_message(message: Any, where: str) -> Message:
    if not isinstance(message, Mapping):
        raise InputError(f"Expected a dict with 'role' and 'content' as {where}, but got {type(message).__name__}.")
    message = with_keys_unpacked(message)
    refuse_unknown_keys(message, MESSAGE_KEYS + TOOL_KEYS, where)
    role, content = message.get("role"), message.get("content")
    if not isinstance(role, str) or (role := ROLE_SYNONYMS.get(role, role)) not in ROLES + TOOL_ROLES:
        raise InputError(f"Unknown role {role!r} in {where}. Use one of {', '.join(ROLES + TOOL_ROLES)}.")
    extras = {key: message[key] for key in ("name", *TOOL_KEYS) if message.get(key)}
    for key in extras.keys() & {"name", "tool_call_id"}:
        extras[key] = checked_text(str(extras[key]), where)
    if "tool_calls" in extras:
        if role != "assistant":
            raise InputError(f"Only the assistant has 'tool_calls', but {where} is the {role}'s.")
        extras["tool_calls"] = [read_call(call, where) for call in as_list(extras["tool_calls"])]
        content = content or ""
    if content is None:
        if "content" not in message or role in ("system", "user"):
            raise InputError(f"There is no 'content' in {where}.")
        content = ""
    if role in TOOL_ROLES and isinstance(content, Mapping):  # a result, which the template writes as JSON
        return Message(role, (), extras | {"content": content})
    read = Message(role, tuple(read_part(part, where) for part in as_list(content)), extras)
    if role == "system" and read.images:
        raise InputError(f"A system message cannot hold a picture ({where}). Put it in a user message.")
    if role != "user" and any(isinstance(part, VideoPart) for part in read.parts):
        raise InputError(f"Only a user message can hold a video ({where}).")
    return read


def with_keys_unpacked(message: Mapping[str, Any]) -> Mapping[str, Any]:
    parts = as_list(message.get("content"))
    packed = [part for part in parts if isinstance(part, Mapping) and part.get("type") == KEYS_PART]
    keys = {key: value for part in packed for key, value in json.loads(part["text"]).items()}
    return {**message, "content": [part for part in parts if part not in packed], **keys} if packed else message


def read_call(call: Any, where: str) -> dict[str, Any]:
    """In the form that templates take. OpenAI writes the arguments as JSON text, and transformers as a dict."""
    is_wrapped = isinstance(call, Mapping) and "function" in call
    function = call["function"] if is_wrapped else call
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise InputError(f'A call in {where} must be like {{"function": {{"name": ..., "arguments": ...}}}}.')
    refuse_unknown_keys(function, ("id", "type", "name", "arguments"), f"a call in {where}")
    function = {key: function[key] for key in ("name", "arguments") if function.get(key) is not None}
    if isinstance(arguments := function.get("arguments"), str):
        with suppress(ValueError, RecursionError):  # a call that was cut short stays as it was written
            function["arguments"] = json.loads(arguments or "{}")
    checked_text(json.dumps(function, ensure_ascii=False, default=str), f"a call in {where}")
    return ({"id": str(call["id"])} if call.get("id") else {}) | {"type": "function", "function": function}


def read_part(part: Any, where: str) -> str | ImagePart:
    if isinstance(part, str):
        return checked_text(part, where)
    if isinstance(part, Image.Image):
        return ImagePart(part)
    if isinstance(part, Video):
        return VideoPart(part)
    if not isinstance(part, Mapping):
        raise InputError(f"Expected a string or a typed part in {where}, but got {type(part).__name__}.")
    kind = part.get("type")
    if not isinstance(kind, str) or kind not in PART_KEYS:
        raise InputError(f"Unknown part type {kind!r} in {where}. Use one of {', '.join(PART_KEYS)}.")
    refuse_unknown_keys(part, PART_KEYS[kind], f"the {kind} part of {where}")
    if kind == "text":
        return checked_text(part.get("text"), where)
    if kind in ("video", "video_url"):
        return read_video_part(part, where)
    if kind == "document":
        return ImagePart(read_document_part(part, where))
    given = [key for key in IMAGE_KEYS if part.get(key) is not None]
    if len(given) > 1:
        raise InputError(f"One image part of {where} has both {given[0]!r} and {given[1]!r}.")
    if not given:
        return ImagePart()
    source = part[given[0]]
    if isinstance(source, Mapping) and "url" in source:
        source = source["url"]
    if given == ["base64"] and not isinstance(source, str):
        raise InputError(f"Expected a string as the 'base64' of {where}, but got {type(source).__name__}.")
    if given == ["base64"] and not source.startswith("data:"):
        source = f"data:;base64,{source}"
    return ImagePart(source)


def checked_text(text: Any, where: str) -> str:
    if not isinstance(text, str):
        raise InputError(f"Expected a string as the 'text' of {where}, but got {type(text).__name__}.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise InputError(f"The text of {where} is not valid Unicode at character {error.start}.") from None
    return text


def refuse_unknown_keys(given: Mapping[str, Any], known: Sequence[str], where: str) -> None:
    # Tables fill the keys that only other rows use with None.
    if unknown := [key for key, value in given.items() if key not in known and value is not None]:
        raise InputError(f"Unknown key {unknown[0]!r} in {where}. Known keys: {', '.join(known)}.")


def as_list(value: Any) -> list[Any]:
    return [] if value is None else list(value) if isinstance(value, list | tuple) else [value]


def share_out(images: Any, wanted: Sequence[int]) -> list[list[ImageSource]]:
    """Give each row as many of `images` (one, a flat list, or a list for each row) as it has places for."""
    given = as_list(images)
    if any(item is None or isinstance(item, list | tuple) for item in given):
        rows = [as_list(item) for item in given]
        if len(rows) != len(wanted):
            raise InputError(f"Got {len(rows)} lists of pictures for {len(wanted)} prompts.")
        for index, (row, count) in enumerate(zip(rows, wanted, strict=True)):
            if len(row) != count:
                raise InputError(f"Row {index} has places for {count} pictures, but {len(row)} were given.")
        return rows
    if len(given) != sum(wanted):
        raise InputError(f"The prompt has places for {sum(wanted)} pictures, but {len(given)} were given.")
    remaining = iter(given)
    return [[next(remaining) for _ in range(count)] for count in wanted]


def is_empty_place(part: object) -> bool:
    return type(part) is ImagePart and part.source is None


def empty_places(conversation: Conversation) -> int:
    return sum(is_empty_place(part) for message in conversation for part in message.parts)


def with_images(conversation: Conversation, sources: Iterable[ImageSource]) -> Conversation:
    """Put the sources, in order, into the image parts that name no picture themselves."""
    remaining = iter(sources)

    def filled(part: str | ImagePart) -> str | ImagePart:
        return ImagePart(next(remaining)) if is_empty_place(part) else part

    return [with_pages(replace(message, parts=tuple(map(filled, message.parts)))) for message in conversation]


def split_system(conversation: Conversation) -> tuple[str | None, Conversation]:
    """For formats with one system text: that of the opening messages, or None. Later ones become the user's."""
    opening = list(takewhile(lambda message: message.role == "system", conversation[:-1]))
    turns = [replace(turn, role="user") if turn.role == "system" else turn for turn in conversation[len(opening) :]]
    return ("\n\n".join("\n".join(message.texts) for message in opening) if opening else None), turns


def fold_system(conversation: Conversation) -> Conversation:
    """For formats without a system role."""
    system, turns = split_system(conversation)
    return before_first_text(system, turns) if system else turns


def before_first_text(text: str, turns: Conversation) -> Conversation:
    """The text and a blank line go before the user's first text."""
    if not turns or turns[0].role != "user":
        return [Message("user", (text,)), *turns]
    first = turns[0]
    if not first.texts:
        return [replace(first, parts=(*first.parts, text)), *turns[1:]]
    at = first.parts.index(first.texts[0])
    parts = (*first.parts[:at], f"{text}\n\n{first.texts[0]}", *first.parts[at + 1 :])
    return [replace(first, parts=parts), *turns[1:]]


def joined(first: Message, second: Message) -> Message:
    """One turn of two. Where their texts meet, there is a blank line."""
    meeting = (*first.parts[-1:], *second.parts[:1])
    texts = [part for part in meeting if isinstance(part, str)]
    middle = ("\n\n".join(filter(None, texts)),) if len(texts) == 2 else meeting
    return replace(first, parts=(*first.parts[:-1], *middle, *second.parts[1:]))


def alternating(conversation: Conversation, ends_with_user: bool) -> Conversation:
    """For formats in which the user opens and the two take turns. Where the user said nothing, that turn is empty."""
    silence = Message("user", ("",))
    turns = [silence] if (folded := fold_system(conversation))[0].is_answer else []
    for turn in folded:
        repeats = turns and turns[-1].role == turn.role and not (turns[-1].uses_tools or turn.uses_tools)
        turns.append(joined(turns.pop(), turn) if repeats else turn)
    return [*turns, silence] if ends_with_user and turns[-1].is_answer else turns
