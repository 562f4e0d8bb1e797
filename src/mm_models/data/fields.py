"""The fields of one row, found under the user's column names, and the columns that must not go unread."""

import logging
import re
import string
from collections.abc import Iterable, Mapping
from functools import cached_property
from typing import Any

from ..errors import InputError, printable
from ..processing.messages import MESSAGE_KEYS, as_list, checked_text
from ..processing.video import VideoPart
from .options import ANSWERS, PROMPTS, STAND_INS, Reading, field_named, folded
from .pictures import ImageFile, Pictures, looks_like_picture
from .values import FieldError, Record, as_json, as_text, blame, is_blank, is_structure, parsed

UNSUPPORTED = {
    "video": "This form of row has no place for a video beside its pictures.",
    **dict.fromkeys(("audio", "audios"), "These models take no sound."),
    "functions": 'To offer them as tools, pass columns={"tools": "functions"}.',
    **dict.fromkeys(("rejected_messages", "rejected_images"), "Only the last answer of a preference may differ."),
}
# The values that mark an answer as bad, in KTO's data and the like.
VERDICTS = {"label": "false", "kto_tag": "false", "rejected": "true"}
PROMPT_PARTS = ("input", "history", "context", "hint", "choices", "objects", "documents")
OPTION = re.compile(r"(?:(?:option|choice)_?)?([a-j])|(?:option|choice)_?([1-9])")
PICTURE_COLUMN = re.compile(r"(?:image|img|photo|picture|pic)s?(?:_?(?:id|name|file|path|url|\d+))?")
QUESTION_COLUMN = re.compile(
    r"(?:^|_)(?:questions?|prompts?|query|queries|instructions?|problem|q)\d*(?:$|_(?!id|type))"
)
# Keys of a message with which other trainers leave it out of the loss, and the values that leave it in.
LEARNT_IF = {
    **dict.fromkeys(("weight", "loss", "loss_scale", "train", "training"), ("1", "1.0", "true")),
    **dict.fromkeys(("mask", "masked"), ("0", "false")),
}
LETTERS = string.ascii_uppercase
MESSAGE_PARTS = (
    *("image", "images", "videos", "tools", "function_call", "function_calls", "reasoning_content", *UNSUPPORTED),
)
READ_KEYS = (*MESSAGE_KEYS, "tool_calls", "tool_call_id")


def columns_by_field(
    columns: Iterable[str], published: Iterable[tuple[str, str]], reading: Reading
) -> dict[str, list[str]]:
    """For each of our names, the columns that may hold it. Any other column goes by its own name.

    The user's mapping comes before the `published` one of a benchmark.
    """
    found: dict[str, list[str]] = {}
    taken = reading.unread.union(map(folded, reading.mapped.values()))
    mapped = {name: column for name, column in published if folded(column) not in taken} | reading.mapped
    taken.update(map(folded, mapped.values()))
    for column in columns:
        if folded(column) not in taken:
            found.setdefault(field_named(column), []).append(column)
    for name, theirs in mapped.items():
        if matches := [column for column in columns if folded(column) == folded(theirs)]:
            found[name] = [theirs] if theirs in matches else matches
    return found


def with_document(columns: dict[str, list[str]], cells: Mapping[str, Any]) -> dict[str, list[str]]:
    """A `document` or `pdf` column stands in for `image` where it holds a file. It may as well hold text."""
    for name in () if "image" in columns else ("document", "pdf"):
        if name in columns and looks_like_picture(cells[columns[name][0]]):
            return {"image" if key == name else key: found for key, found in columns.items()}
    return columns


def with_video(columns: dict[str, list[str]], cells: Mapping[str, Any]) -> dict[str, list[str]]:
    """In a row without pictures, the videos take their place in every form."""

    def is_filled(name: str) -> bool:
        return any(not (is_blank(cells[column]) or is_nothing(cells[column])) for column in columns.get(name, []))

    if not is_filled("video") or is_filled("image"):
        return columns
    return {"image" if key == "video" else key: found for key, found in columns.items() if key != "image"}


class RowFields:
    def __init__(self, record: Record, columns: dict[str, list[str]], reading: Reading, pictures: Pictures):
        self.record = record
        self.cells = record.cells | (record.meant or {})
        self.video_columns = columns.get("video", [])
        self.columns = columns = with_video(with_document(columns, record.cells), record.cells)
        self.reading = reading
        self.pictures = pictures
        self.filled = {
            name: filled
            for name, candidates in columns.items()
            if (filled := [column for column in candidates if not is_blank(self.cells[column])])
        }
        self.used: set[str] = set()
        self.asked_choices: dict[str, str] = {}  # those that the prompt lists
        self.accepted: list[str] = []  # the answers that count as right, if the row has several

    def has(self, name: str) -> bool:
        return name in self.filled

    def wants(self, name: str) -> bool:
        """Whether to read this part of the answer."""
        return self.reading.answers == "required" or (self.reading.answers == "optional" and self.has(name))

    def first_of(self, names: tuple[str, ...]) -> str:
        """Of fields that play one part, the one that the user mapped, else one that is filled, else one that exists."""
        return max(names, key=lambda name: (name in self.reading.mapped, self.has(name), name in self.columns))

    def unused(self) -> dict[str, Any]:
        return {name: self.cells[columns[0]] for name, columns in self.filled.items() if name not in self.used}

    def candidates(self, name: str) -> list[str]:
        filled = self.filled.get(name, [])
        return [column for column in filled if folded(column) not in STAND_INS] or filled[:1]

    def column(self, name: str) -> str:
        """The user's name for the field."""
        return (self.candidates(name) or self.columns.get(name) or [name])[0]

    def value(self, name: str) -> Any:
        if name not in self.columns:
            raise FieldError(name, f"The row has no such column, only {list(self.cells)}. {mapping_hint(name)}")
        filled = self.candidates(name)
        if not filled:
            raise FieldError(self.column(name), "It is empty.")
        if len(filled) > 1:
            raise FieldError(filled[0], f"The row also has {filled[1]!r}. {mapping_hint(name)}")
        self.used.add(name)
        return self.cells[filled[0]]

    def text(self, name: str) -> str:
        value = self.value(name)
        with blame(self.column(name)):
            return checked_text(as_text(value), "this field")

    def answer(self, name: str) -> str:
        """Text, or a JSON object written out."""
        value = self.value(name)
        if self.reading.task == "draw" and looks_like_picture(value):
            raise FieldError(
                self.column(name),
                "It names a picture, but would be learnt as text. Drawing is learnt from captions "
                f'(columns={{"image": "{self.column(name)}", "text": ...}}) or from pairs of pictures.',
            )
        with blame(self.column(name)):
            return checked_text(as_json(value) if is_structure(value) else as_text(value), "this field")

    def listed_answers(self, name: str) -> list[str]:
        """The accepted answers, with their repeats. Nothing, if the field holds one answer, as JSON's text is."""
        column = self.column(name)
        items = parsed(written := self.value(name))
        if name == "answers" and isinstance(items, list | Mapping):
            # VQAv2 and VizWiz keep each answer in an object, with its author's confidence.
            texts = [item.get("answer", item) if isinstance(item, Mapping) else item for item in as_list(items)]
            return alternatives([text for listed in texts for text in as_list(listed)], column)
        # Python writes a list in its own way, so such a cell was a list before pandas saved it.
        is_list = not isinstance(written, str) or written.startswith("['") or written == repr(items)
        if not (name == "answer" and is_list and is_list_of_texts(items)):
            return []
        is_learnt = self.reading.answers == "required" and not self.reading.evaluating
        if is_learnt and len(set(items)) > 1 and "index" not in self.columns:  # VLMEvalKit's tables leave no doubt
            raise FieldError(
                column,
                f'Expected text, but got list. If each item is a right answer, pass columns={{"answers": "{column}"}}. '
                "To teach the list itself, write it as JSON inside a text.",
            )
        return alternatives(items, column)

    def nested(self, name: str) -> Any:
        value = parsed(self.value(name))
        if isinstance(value, str):
            raise FieldError(self.column(name), f"Expected a list, but got the text {value[:60]!r}.")
        return value

    def images(self, name: str) -> list[ImageFile]:
        value = self.value(name)
        if isinstance(value, str) and value.startswith("[") and value.endswith("]"):
            value = self.nested(name)
        are_videos = self.column(name) in self.video_columns
        with blame(self.column(name)):
            return [self.image(VideoPart(source) if are_videos else source) for source in as_list(value)]

    @cached_property
    def any_images(self) -> list[ImageFile]:
        beside = self.images("video") if self.has("video") and not is_nothing(self.unused().get("video")) else []
        return (self.images("image") if self.has("image") else []) + beside

    @property
    def has_videos(self) -> bool:
        return any(file.kind == "video" for file in self.any_images)

    def some_images(self, name: str) -> list[ImageFile]:
        if not (images := self.images(name)):
            raise FieldError(self.column(name), "It is empty.")
        return images

    def one_image(self, name: str) -> ImageFile:
        images = [page for image in self.images(name) for page in image.pages or [image]]
        if len(images) != 1:
            raise FieldError(self.column(name), f"Expected one picture, but got {len(images)}.")
        if images[0].kind == "video":
            raise FieldError(self.column(name), "Expected a picture, but got a video.")
        return images[0]

    def choices(self) -> dict[str, str]:
        """The options of a multiple-choice question by their letters: from one column, or from a column for each."""
        if self.has("choices"):
            written = self.nested("choices")
            with blame(self.column("choices")):
                if isinstance(written, Mapping) and written.keys() == {"label", "text"}:  # ARC's
                    written = dict(zip(as_list(written["label"]), as_list(written["text"]), strict=True))
                lettered = zip(LETTERS, as_list(written), strict=False)
                pairs = list(written.items() if isinstance(written, Mapping) else lettered)
                if len(as_list(written)) > len(LETTERS) or any(len(str(letter)) > 1 for letter, _ in pairs):
                    hint = unread_hint(self.column("choices"))
                    raise InputError(f"Expected up to 26 options, in a list or by their letters. {hint}")
                return {
                    str(letter): checked_text(as_text(text), "an option") for letter, text in pairs if text is not None
                }
        found = {
            match[1] or LETTERS[int(match[2]) - 1]: name for name in self.columns if (match := OPTION.fullmatch(name))
        }
        columns = {letter.upper(): name for letter, name in sorted(found.items())}
        # Columns a, b and c may as well be the numbers of a sum.
        if not ({"A", "B"} <= columns.keys() and (self.column(columns["A"]) != "a" or "D" in columns)):
            return {}
        return {letter: self.text(name) for letter, name in columns.items() if self.has(name)}

    def image(self, source: Any) -> ImageFile:
        return self.pictures.read(source, self.record.folder)


def is_list_of_texts(value: Any) -> bool:
    """A list of numbers is more likely a point or a box than several answers."""
    return isinstance(value, list) and bool(value) and all(type(item) is str for item in value)


def alternatives(written: Any, column: str) -> list[str]:
    with blame(column):
        texts = [checked_text(as_text(text), "this field") for text in as_list(written) if not is_blank(text)]
    if not texts:
        raise FieldError(column, "It is empty.")
    return texts


def mapping_hint(name: str) -> str:
    return f'Say which column to use with columns={{"{name}": ...}}.'


def unread_hint(column: str) -> str:
    return f'If the column means nothing, pass columns={{"{column}": None}}.'


def check_unused(fields: RowFields, has_picture: bool) -> None:
    has_prompt = not fields.used.isdisjoint((*PROMPTS, "messages", "conversations", "texts"))
    for name, value in fields.unused().items():
        column = fields.column(name)
        if name in UNSUPPORTED and not is_nothing(value):
            raise FieldError(column, f"{UNSUPPORTED[name]} {unread_hint(column)}")
        if fields.reading.answers != "ignored" and marks_as_bad(fields, name, value):
            raise FieldError(column, f"It marks the answer as bad, so take the row out. {unread_hint(column)}")
        is_picture = looks_like_picture(value) or (PICTURE_COLUMN.fullmatch(name) and not is_nothing(value))
        if is_picture and not has_picture and name not in ("image", "target", "chosen", "rejected", *ANSWERS):
            cause = f"The row has no such column, but {column!r} seems to hold a picture. {mapping_hint('image')}"
            raise FieldError("image", f"{cause} {unread_hint(column)}")
        is_part = name in PROMPT_PARTS or (OPTION.fullmatch(name) and not fields.asked_choices and fields.choices())
        if has_prompt and is_part and not is_nothing(value):
            remedy = f'Write it into the prompt, or have it follow a question with columns={{"input": "{column}"}}.'
            remedy = "Write its boxes and labels into the messages." if name == "objects" else remedy
            raise FieldError(column, f"The model would not see it. {remedy} {unread_hint(column)}")


def refuse_unasked_question(fields: RowFields) -> None:
    """Before a row's picture gets the default prompt. A batch run stops, since all its answers would mislead."""
    is_batch = fields.reading.answers == "ignored"
    for name, value in fields.unused().items():
        column = fields.column(name)
        # Beside a caption to learn, a `prompt` only says how the caption was made.
        is_question = QUESTION_COLUMN.search(name) and (is_batch or "question" in name)
        is_question = is_question or (is_batch and folded(column) in ("text", "input") and not fields.reading.task)
        if is_question or (is_batch and isinstance(value, str) and value.rstrip().endswith(("?", "\uff1f"))):
            remedy = f'To ask it, pass columns={{"question": "{column}"}}.'
            if is_batch:
                remedy += " To ask another, pass `prompt`."
            cause = f"{column!r} may hold a question, which would not be asked. {remedy} {unread_hint(column)}"
            raise InputError(printable(f"{fields.record.where}: {cause}")) if is_batch else FieldError(column, cause)


def without_notes(message: Any, fields: RowFields) -> Any:
    """The message without keys such as `id` or `timestamp`. A key that changes its meaning is refused."""
    if not isinstance(message, Mapping) or message.keys() <= set(MESSAGE_KEYS):
        return message
    reading = fields.reading
    is_learnt = message.get("role") == "assistant" and reading.answers != "ignored"
    for key, value in message.items():
        name = folded(str(key))
        if key in READ_KEYS or name in reading.unread or is_nothing(value):
            continue
        if name in MESSAGE_PARTS or looks_like_picture(value):
            raise InputError(f"A message's {key!r} cannot be read: all of it belongs in 'content'. {unread_hint(key)}")
        if name not in LEARNT_IF:
            reading.tell(f"The key {key!r} of messages is not read. {unread_hint(key)}", logging.WARNING)
        elif is_learnt and str(value).lower() not in LEARNT_IF[name]:
            raise InputError(f"An answer has {key!r} {value!s:.20}, but all are learnt alike. {unread_hint(key)}")
    return {
        key: message[key] for key in READ_KEYS if key in message and (key in MESSAGE_KEYS or key not in reading.unread)
    }


def is_nothing(value: Any) -> bool:
    return isinstance(value := parsed(value), list | dict) and not value


def marks_as_bad(fields: RowFields, name: str, value: Any) -> bool:
    if name not in VERDICTS:
        return False
    # Beside other answers, a `label` often repeats the answer or numbers a class.
    written = str(value).strip().lower()
    if written == "0":
        return name == "kto_tag" or (name == "label" and "completion" in fields.used)
    answers = (str(fields.value(answer)).strip().lower() for answer in ANSWERS if answer in fields.used)
    return written == VERDICTS[name] and written not in answers
