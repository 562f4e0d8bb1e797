"""The forms that a row can have, and the conversation that each stands for."""

from collections.abc import Collection, Mapping
from contextlib import suppress
from typing import Any

from ..errors import InputError
from ..processing.points import format_points
from .chats import Turn, read_chat
from .fields import Fields, ImageFile
from .records import FieldError, blame

TASKS = ("caption", "draw")
CAPTION_PROMPT = "Describe this image."

# Each form is named after the field that gives it away. Of several, the first wins.
FORMS = {
    "messages": ("messages",),
    "conversations": ("conversations",),
    "question": ("question", "answer", "image"),
    "instruction": ("instruction", "source", "target"),
    "points": ("points", "label", "image"),
    "text": ("text", "image"),
}


def read_turns(fields: Fields, task: str | None, mapped: Collection[str]) -> list[Turn]:
    match form := form_of(fields, task, mapped):
        case "question":
            turns = exchange([*some_images(fields, "image"), fields.text("question")], fields.text("answer"))
        case "instruction":
            prompt = [*some_images(fields, "source"), fields.text("instruction")]
            turns = exchange(prompt, one_picture(fields, "target"))
        case "points":
            turns = read_pointing(fields)
        case "text":
            turns = read_caption(fields, task)
        case _:
            turns = read_chat(fields, form)
    return with_system(turns, fields)


def form_of(fields: Fields, task: str | None, mapped: Collection[str]) -> str:
    if telling := [form for form in FORMS if fields.has(form)]:
        return next((form for form in telling if form in mapped), telling[0])

    # The row is bad. The nearest form will say which field it lacks.
    def nearness(form: str) -> tuple[int, int]:
        names = [name for name in FORMS[form] if name != "image"]
        return sum(map(fields.has, names)), sum(name in fields.columns for name in names)

    if task and not any(form in fields.columns for form in FORMS):
        return "text"
    if any(nearness(nearest := max(FORMS, key=nearness))):
        return nearest
    known = "; ".join(", ".join(names) for names in FORMS.values())
    raise FieldError(
        "", f"The columns {list(fields.cells)} fit none of the forms ({known}). Map other names with `columns`."
    )


def exchange(prompt: list[Any], answer: str | ImageFile) -> list[Turn]:
    return [Turn("user", prompt), Turn("assistant", [answer])]


def read_caption(fields: Fields, task: str | None) -> list[Turn]:
    text, image = fields.text("text"), one_picture(fields, "image")
    if task is None:
        raise FieldError(
            fields.column("text"), "Captions can teach describing or drawing. Set the task to 'caption' or 'draw'."
        )
    return exchange([image, CAPTION_PROMPT], text) if task == "caption" else exchange([text], image)


def read_pointing(fields: Fields) -> list[Turn]:
    points, label, image = fields.nested("points"), fields.text("label"), one_picture(fields, "image")
    with blame(fields.column("points")):
        return exchange([image, f"Point to {label}"], format_points(as_pairs(points), label, image.size))


def as_pairs(points: Any) -> list[tuple[float, float]]:
    """From a list of [x, y] or of {"x", "y"}, or from one such point."""
    if isinstance(points, Mapping) and isinstance(points.get("x"), list) and isinstance(points.get("y"), list):
        points = list(zip(points["x"], points["y"], strict=True))  # how many Hub data sets store a list of dicts
    if isinstance(points, list | tuple) and all(isinstance(point, list | tuple | Mapping) for point in points):
        return [as_pair(point) for point in points]
    return [as_pair(points)]


def as_pair(point: Any) -> tuple[float, float]:
    values = (point.get("x"), point.get("y")) if isinstance(point, Mapping) else point
    if isinstance(values, list | tuple) and len(values) == 2:
        with suppress(ValueError):
            return float(str(values[0])), float(str(values[1]))  # through str, so that None and True are refused
    raise InputError(f"Expected points in pixels such as [[12, 34], [56, 78]], but got {point!r:.60}.")


def some_images(fields: Fields, name: str) -> list[ImageFile]:
    if not (images := fields.images(name)):
        raise FieldError(fields.column(name), "It is empty.")
    return images


def one_picture(fields: Fields, name: str) -> ImageFile:
    images = fields.images(name)
    if len(images) != 1:
        raise FieldError(fields.column(name), f"Expected one picture, but got {len(images)}.")
    return images[0]


def with_system(turns: list[Turn], fields: Fields) -> list[Turn]:
    if not fields.has("system"):
        return turns
    system = Turn("system", [fields.text("system")])
    if turns[0].role != "system":
        return [system, *turns]
    if turns[0] != system:
        raise FieldError(fields.column("system"), "The conversation starts with another system message. Keep one.")
    return turns
