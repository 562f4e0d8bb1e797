"""The forms that a row can have, and the conversations that each stands for."""

from collections.abc import Mapping
from typing import Any, NamedTuple

from ..processing.messages import as_list, checked_text
from .chats import Turn, read_answer, read_chat, read_prompt, read_texts, with_input
from .fields import Fields, mapping_hint
from .options import ANSWERS, PROMPTS, folded
from .pictures import ImageFile
from .pointing import Marks, read_marks
from .preferences import holds_prompt, is_preference, read_preference
from .records import FieldError, blame
from .values import as_text, is_blank, parsed

CAPTION_PROMPT = "Describe this image."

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


class Example(NamedTuple):
    turns: list[Turn]
    rejected: Turn | None = None  # a worse answer than the last turn
    marks: Marks | None = None
    columns: str | None = None  # the row's cells as JSON, for a reward function


def read_examples(fields: Fields) -> list[Example]:
    """One for each caption of the row, and otherwise just one."""
    form = form_of(fields)
    if is_preference(fields) and fields.reading.answers != "ignored":
        examples = [Example(*read_preference(fields, lambda: read_opening(fields, form)))]
    elif form == "text":
        examples = [Example(turns) for turns in read_captions(fields)]
    elif form in ("points", "boxes"):
        examples = [read_pointing(fields)]
    else:
        examples = [Example(read_turns(fields, form))]
    return [example._replace(turns=finished(example.turns, fields, form)) for example in examples]


def form_of(fields: Fields) -> str:
    reading = fields.reading
    telling = [form for form in FORMS if fields.has(form)]
    if mapped := [form for form in telling if form in reading.mapped]:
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


def read_turns(fields: Fields, form: str) -> list[Turn]:
    if form == "instruction" and is_edit(fields):
        prompt = Turn("user", [*fields.some_images("source"), fields.text("instruction")])
        return [prompt, Turn("assistant", [fields.one_image("target")])] if fields.wants("target") else [prompt]
    if form == "instruction_list":
        return read_edits(fields)
    turns = read_opening(fields, form)
    return turns + read_answer(fields) if form in PROMPTS else turns


def read_opening(fields: Fields, form: str) -> list[Turn]:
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


def read_question(fields: Fields) -> list[Turn]:
    if fields.has("history") or folded(fields.column("question")) in ("instruction", "query"):
        return read_prompt(fields, "question")  # Alpaca's or ms-swift's row, mapped by hand
    # A picture that is missing by mistake must not turn the row into text alone.
    images = fields.some_images("image") if "image" in fields.columns else []
    question = with_input(fields, "question")
    if images and "<image>" in question:
        fields.reading.warn(
            "marker",
            f"{fields.record.where}: <image> in a question stays text. If it marks the picture's place, "
            f'pass columns={{"prompt": "{fields.column("question")}"}}.',
        )
    return [Turn("user", [*images, question])]


def is_edit(fields: Fields) -> bool:
    """Alpaca's rows have an `instruction` too, and often a `source` that says where they came from."""
    return not any(map(fields.has, (*ANSWERS, "chosen"))) and (fields.has("target") or fields.has("source"))


def read_captions(fields: Fields) -> list[list[Turn]]:
    task = fields.reading.task
    if fields.reading.answers != "required":
        if task == "draw" or "image" not in fields.columns:
            if not (fields.has("image") and fields.wants("image")):
                return [[Turn("user", [text])] for text in captions(fields)]
        elif not fields.wants("text"):
            return [[Turn("user", [*fields.some_images("image"), CAPTION_PROMPT])]]
    texts, image = captions(fields), fields.one_image("image")
    if task is None:
        raise FieldError(
            fields.column("text"), "Captions can teach describing or drawing. Set `task` to 'caption' or 'draw'."
        )
    return [exchange([image, CAPTION_PROMPT], text) if task == "caption" else exchange([text], image) for text in texts]


def captions(fields: Fields) -> list[str]:
    """Several come as a list, or as BAGEL's dict from who wrote them to what they wrote."""
    column, value = fields.column("text"), parsed(fields.value("text"))
    is_list = isinstance(value, list) and all(isinstance(item, str) for item in value)
    if (folded(column) == "captions" and isinstance(value, Mapping)) or (is_list and "caption" in folded(column)):
        return alternatives(list(value.values()) if isinstance(value, Mapping) else value, column)
    return [fields.text("text") if fields.reading.task == "draw" else fields.answer("text")]


def alternatives(written: Any, column: str) -> list[str]:
    with blame(column):
        texts = [checked_text(as_text(text), "this field") for text in as_list(written) if not is_blank(text)]
    if not texts:
        raise FieldError(column, "It is empty.")
    return texts


def read_edits(fields: Fields) -> list[Turn]:
    """BAGEL's chain of pictures, with the wordings of the edit that leads from each to the next."""
    images, steps, column = fields.images("image"), fields.nested("instruction_list"), fields.column("instruction_list")
    if not isinstance(steps, list) or not steps or len(images) != len(steps) + 1:
        raise FieldError(column, f"Expected a list with one edit fewer than the row's {len(images)} picture(s).")
    turns: list[Turn] = []
    for wordings, result in zip(steps, images[1:], strict=True):
        turns += exchange([*([] if turns else images[:1]), alternatives(wordings, column)[0]], result)
    return turns


def read_pointing(fields: Fields) -> Example:
    label, image = fields.text("label"), fields.one_image("image")
    prompt: list[str | ImageFile] = [image, f"Point to {label}"]
    if not (fields.wants("points") or fields.wants("boxes")):
        return Example([Turn("user", prompt)])
    marks = read_marks(fields, label, image.size)
    return Example(exchange(prompt, marks.answer), marks=marks)


def exchange(prompt: list[str | ImageFile], answer: str | ImageFile) -> list[Turn]:
    return [Turn("user", prompt), Turn("assistant", [answer])]


def finished(turns: list[Turn], fields: Fields, form: str) -> list[Turn]:
    """With the row's system text, and with an answer at the end or none, as the reading asks."""
    answered = bool(turns) and turns[-1].role == "assistant"
    if not answered and fields.reading.answers == "required":
        raise FieldError(fields.column(form), "There is no answer to learn: the last message must be the assistant's.")
    if not any(turn.role == "user" for turn in turns):
        raise FieldError(fields.column(form), "There is no user message before the answer.")
    if answered and fields.reading.answers == "ignored":
        turns = turns[:-1]
    if not fields.has("system"):
        return turns
    system = Turn("system", [fields.text("system")])
    if turns[0].role != "system":
        return [system, *turns]
    if turns[0] != system:
        raise FieldError(fields.column("system"), "The conversation starts with another system message. Keep one.")
    return turns
