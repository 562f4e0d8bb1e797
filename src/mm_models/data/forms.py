"""The forms that a row can have, and the conversations that each stands for."""

import logging
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from ..errors import InputError
from ..processing.points import format_points
from .chats import (
    Turn,
    option_lines,
    read_answer,
    read_chat,
    read_prompt,
    read_texts,
    with_input,
    with_row_tools,
)
from .drawing import pass_over_notes, prompt_to_draw, read_drawing, read_edit, read_edits
from .fields import RowFields, alternatives, is_list_of_texts, mapping_hint, refuse_unasked_question
from .options import ANSWERS, POINT_UNITS, PROMPTS, folded
from .pictures import ImageFile
from .preferences import holds_prompt, is_preference, read_preference
from .values import FieldError, as_rows, blame, parsed

CAPTION_PROMPT = "Describe this image."
PIXMO_POINTS = {"image_sha256", "points", "collection_method"}  # its columns; it counts in percent

# Each form is named after the field that gives it away. Of several, the first wins.
FORMS = {
    "messages": ("messages",),
    "conversations": ("conversations",),
    "question": ("question", "answer", "image"),
    "instruction": ("instruction", "source", "target"),
    "points": ("points", "label", "image"),
    "prompt": ("prompt", "completion"),
    "query": ("query", "response"),
    "text": ("text", "image"),
    "texts": ("texts", "image"),
    "instruction_list": ("instruction_list", "image"),
    "boxes": ("boxes", "label", "image"),
    "chosen": ("chosen", "rejected"),
}


class Sample(NamedTuple):
    turns: list[Turn]
    rejected: Turn | None = None  # a worse answer than the last turn
    boxes: list[list[float]] | None = None  # in percent
    columns: str | None = None  # the row's cells as JSON, for a reward function
    accepted: list[str] | None = None  # all the right answers, with their repeats, if there are several
    option_lines: list[str] | None = None  # as a multiple-choice question lists them: "A. a fig"


def read_samples(fields: RowFields) -> list[Sample]:
    """One for each caption of the row, and otherwise just one."""
    if to_draw := prompt_to_draw(fields):
        pass_over_notes(fields, to_draw)
    form = to_draw or form_of(fields)
    if is_preference(fields) and fields.reading.answers != "ignored":
        samples = [Sample(*read_preference(fields, partial(read_drawing if to_draw else read_opening, fields, form)))]
    elif form == "text" and not (to_draw and fields.has("source")):
        samples = [Sample(turns) for turns in read_captions(fields)]
    elif to_draw:
        samples = [Sample(read_drawing(fields, form))]
    elif form in ("points", "boxes"):
        samples = [read_pointing(fields)]
    else:
        turns = read_turns(fields, form)
        sample = Sample(
            turns, accepted=fields.accepted or None, option_lines=option_lines(fields.asked_choices) or None
        )
        samples = [with_kept_columns(sample, fields) if form == "messages" else sample]
    return [sample._replace(turns=finished(sample.turns, fields, form)) for sample in samples]


def form_of(fields: RowFields) -> str:
    reading = fields.reading
    telling = [form for form in FORMS if fields.has(form)]
    # Preferences go with a prompt of any form, so a name for `chosen` says nothing about which.
    if mapped := [form for form in telling if form in reading.mapped and form != "chosen"]:
        return mapped[0]
    if "text" in telling and reading.answers == "required" and not any(map(fields.has, (*ANSWERS, "chosen"))):
        telling = [form for form in telling if form not in ("prompt", "query")]  # it only says how the caption was made
    if telling:
        return telling[0]
    if reading.answers != "required" and fields.has("image") and not fields.columns.keys() & {*PROMPTS, "messages"}:
        return "points" if "points" in fields.columns else "text"

    # The row is bad. The nearest form will say which field it lacks.
    def nearness(form: str) -> tuple[int, int]:
        names = [name for name in FORMS[form] if name != "image"]
        return sum(map(fields.has, names)), sum(name in fields.columns for name in names)

    if reading.task and not any(form in fields.columns for form in FORMS):
        return "text"
    if any(nearness(nearest := max(FORMS, key=nearness))):
        return nearest
    known = "; ".join(", ".join(FORMS[form]) for form in ("messages", "question", "prompt", "text"))
    raise FieldError(
        "", f"The columns {list(fields.cells)} fit none of the forms ({known}; ...). Map other names with `columns`."
    )


def read_turns(fields: RowFields, form: str) -> list[Turn]:
    if form == "instruction" and is_edit(fields):
        return read_edit(fields, form, fields.wants("target"))
    if form == "instruction_list":
        return read_edits(fields)
    turns = read_opening(fields, form)
    return turns + read_answer(fields) if form in PROMPTS else turns


def read_opening(fields: RowFields, form: str) -> list[Turn]:
    """The row's prompt or, in the forms that keep them together, its whole conversation."""
    if form == "question":
        return read_question(fields)
    if form in PROMPTS:
        return read_prompt(fields, form)
    if form == "texts":
        return read_texts(fields)
    if form in ("messages", "conversations") or holds_prompt(fields, form):
        return read_chat(fields, form)
    raise FieldError("prompt", f"The row has no such column, and a preference needs a prompt. {mapping_hint('prompt')}")


def read_question(fields: RowFields) -> list[Turn]:
    if fields.has("history") or folded(fields.column("question")) in ("instruction", "query"):
        return read_prompt(fields, "question")  # Alpaca's or ms-swift's row, mapped by hand
    column = fields.column("question")
    # A picture that is missing by mistake must not turn the row into text alone.
    name = "video" if "image" not in fields.columns and not fields.has("video") else "image"
    if name in fields.columns and not fields.any_images:
        hint = f'If rows without a picture are meant, pass columns={{"prompt": "{column}"}}.'
        raise FieldError(fields.column(name), f"It is empty. {hint}")
    if fields.any_images and "<image>" in fields.text("question"):
        hint = f'If it marks the picture\'s place, pass columns={{"prompt": "{column}"}}.'
        fields.reading.tell(
            f"{fields.record.where}: <image> in a question stays text. {hint}", logging.WARNING, "marker"
        )
    return [Turn("user", [*fields.any_images, with_input(fields, "question")])]


def with_kept_columns(sample: Sample, fields: RowFields) -> Sample:
    """Those of a result of `load_conversations` that is read again."""
    if not fields.cells.keys() <= {"messages", *Sample._fields}:
        return sample
    if fields.has("boxes"):
        with blame(fields.column("boxes")):
            sample = sample._replace(boxes=as_numbers(fields.nested("boxes"), 4))
    for name in ("accepted", "option_lines"):
        if is_list_of_texts(parsed(fields.cells.get(name))):
            sample = sample._replace(**{name: fields.nested(name)})
    return sample


def is_edit(fields: RowFields) -> bool:
    """Alpaca's rows have an `instruction` too, and often a `source` that says where they came from."""
    return not any(map(fields.has, (*ANSWERS, "chosen"))) and (fields.has("target") or fields.has("source"))


def read_captions(fields: RowFields) -> list[list[Turn]]:
    task = fields.reading.task
    if fields.reading.answers != "required":
        if task == "draw" or "image" not in fields.columns:
            if not (fields.has("image") and fields.wants("image")):
                return [[Turn("user", [text])] for text in captions(fields)]
        elif not fields.wants("text"):
            refuse_unasked_question(fields)
            return [[Turn("user", [*fields.some_images("image"), CAPTION_PROMPT])]]
    texts = captions(fields)
    if task is None:
        raise FieldError(
            fields.column("text"), "Captions can teach describing or drawing. Set `task` to 'caption' or 'draw'."
        )
    if task == "draw":
        return [exchange([text], fields.one_image("image")) for text in texts]
    if "text" not in fields.reading.mapped:
        refuse_unasked_question(fields)
    return [exchange([*fields.some_images("image"), CAPTION_PROMPT], text) for text in texts]


def captions(fields: RowFields) -> list[str]:
    """Several come as a list, or as BAGEL's dict from who wrote them to what they wrote."""
    column = fields.column("text")
    value = parsed(fields.value("text"))
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if (folded(column) == "captions" and isinstance(value, Mapping)) or (is_list and "caption" in folded(column)):
        return alternatives(list(value.values()) if isinstance(value, Mapping) else value, column)
    return [fields.text("text") if fields.reading.task == "draw" else fields.answer("text")]


def read_pointing(fields: RowFields) -> Sample:
    label = fields.text("label")
    image = fields.one_image("image")
    prompt: list[str | ImageFile] = [image, f"Point to {label}"]
    if not (fields.wants("points") or fields.wants("boxes")):
        return Sample([Turn("user", prompt)])
    answer, boxes = read_marks(fields, label, image.size)
    return Sample(exchange(prompt, answer), boxes=boxes)


def exchange(prompt: list[str | ImageFile], answer: str | ImageFile) -> list[Turn]:
    return [Turn("user", prompt), Turn("assistant", [answer])]


def finished(turns: list[Turn], fields: RowFields, form: str) -> list[Turn]:
    """With the row's system text, each page of its documents, and an answer at the end or none, as the reading asks."""
    answered = bool(turns) and turns[-1].role == "assistant"
    if not answered and fields.reading.answers == "required":
        raise FieldError(fields.column(form), "There is no answer to learn: the last message must be the assistant's.")
    if not any(turn.role == "user" for turn in turns):
        raise FieldError(fields.column(form), "There is no user message before the answer.")
    if answered and fields.reading.answers == "ignored":
        turns = turns[:-1]
    turns = [
        Turn(turn.role, [page for part in turn.parts for page in getattr(part, "pages", ()) or [part]])
        for turn in turns
    ]
    if fields.has("system"):
        system = Turn("system", [fields.text("system")])
        if turns[0].role == "system" and turns[0] != system:
            raise FieldError(fields.column("system"), "The conversation starts with another system message. Keep one.")
        turns = turns if turns[0] == system else [system, *turns]
    return with_row_tools(turns, fields)


def read_marks(fields: RowFields, label: str, size: tuple[int, int]) -> tuple[str, list[list[float]] | None]:
    """The answer, and the boxes as left, top, right and bottom in percent."""
    name = "points" if fields.has("points") or not fields.has("boxes") else "boxes"
    boxes = None
    if fields.has("boxes"):
        with blame(fields.column("boxes")):
            boxes = [checked_box(box) for box in as_numbers(fields.nested("boxes"), 4)]
    with blame(fields.column(name)):
        centres = [[(left + right) / 2, (top + bottom) / 2] for left, top, right, bottom in boxes or []]
        points = centres if name == "boxes" else as_numbers(fields.nested("points"), 2)
        unit = unit_of(fields) if points or boxes else "pixels"
        side = POINT_UNITS[unit]
        width, height = frame = stated_frame(fields, size) or ((side, side) if side else size)
        for x, y in points + centres:  # the edges of boxes often reach over a little
            if not (0 <= x <= width and 0 <= y <= height):
                raise InputError(
                    f"The point ({x:g}, {y:g}) is outside the picture, which is {width:g}x{height:g} in {unit}. "
                    "If the points count in another unit, set `point_unit`."
                )
        answer = format_points(points, label, frame)  # type: ignore[arg-type]
    return answer, boxes and [[100 * value / frame[index % 2] for index, value in enumerate(box)] for box in boxes]


def unit_of(fields: RowFields) -> str:
    given = fields.reading.point_unit
    fixed = fields.record.unit or ("percent" if fields.cells.keys() >= PIXMO_POINTS else None)
    if fixed and given not in (None, fixed):
        raise InputError(f"This format counts in {fixed}. Leave `point_unit` out.")
    if unit := fixed or given:
        return unit
    raise InputError(
        f"The numbers do not say what they count in. Set `point_unit` to one of: {', '.join(POINT_UNITS)}."
    )


def stated_frame(fields: RowFields, size: tuple[int, int]) -> tuple[float, float] | None:
    """It still holds for a picture that was resized since, but not for one that was turned or cut."""
    frame = fields.record.frame
    if frame and not math.isclose(frame[0] * size[1], frame[1] * size[0], rel_tol=0.02):
        raise InputError(
            f"They were drawn on a picture of {frame[0]:g}x{frame[1]:g}, but upright it is {size[0]}x{size[1]}."
        )
    return frame


def as_numbers(written: Any, count: int) -> list[list[float]]:
    """Points (of two numbers) or boxes (of four), from a list of them or from just one."""
    written = as_rows(written)
    is_many = isinstance(written, list | tuple) and all(isinstance(item, list | tuple | Mapping) for item in written)
    return [numbers_of(item, count) for item in (written if is_many else [written])]


def numbers_of(item: Any, count: int) -> list[float]:
    values = (item.get("x"), item.get("y")) if isinstance(item, Mapping) else item
    if isinstance(values, list | tuple) and len(values) == count:
        with suppress(ValueError):
            return [float(str(value)) for value in values]  # through str, so that None and True are refused
    example = "points such as [[12, 34], [56, 78]]" if count == 2 else "boxes such as [[left, top, right, bottom]]"
    raise InputError(f"Expected {example}, but got {item!r:.60}.")


def checked_box(box: list[float]) -> list[float]:
    left, top, right, bottom = box
    if not (left <= right and top <= bottom):
        raise InputError(f"A box is [left, top, right, bottom], not a corner and a size, but got {box}.")
    return box
