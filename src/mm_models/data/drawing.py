"""What rows ask to have drawn: edits, the prompts of pairs of pictures, and prompts for rewards."""

from .chats import Turn, read_prompt
from .fields import RowFields, alternatives
from .pictures import looks_like_picture
from .preferences import is_pair_of_pictures, is_published_pair, wants_pictures
from .values import FieldError

# A `question` comes last: beside a prompt, it is what a judge asks about the drawing.
DRAWING_PROMPTS = ("instruction", "prompt", "query", "text", "question")
CONVERSATIONS = ("messages", "conversations", "texts", "instruction_list")
PROMPT_FIELDS = ("image", "video", "system", "history", "input", "tools")


def prompt_to_draw(fields: RowFields) -> str | None:
    """The field that holds it. None for a row of another kind, such as a captioned picture."""
    name = fields.first_of(DRAWING_PROMPTS)
    if any(map(fields.has, CONVERSATIONS)) and name not in fields.reading.mapped:
        return None
    if is_pair_of_pictures(fields):
        return name if name in fields.columns else "prompt"
    if not (wants_pictures(fields) and fields.has(name)) or fields.reading.answers == "required":
        return None
    return None if (name == "text" and fields.has("image")) or has_text_answer(fields, name) else name


def has_text_answer(fields: RowFields, name: str) -> bool:
    """One file may mix drawing with questions. A `question` beside a prompt takes the `answer` for itself."""
    is_asked = name == "question" or not fields.has("question")
    answers = ("completion", "response", "output", *(("answer", "answers") if is_asked else ()))
    return name != "text" and any(map(fields.has, answers))


def pass_over_notes(fields: RowFields, name: str) -> None:
    """Columns such as `choices` or `objects` describe the drawing for a reward function, and are no part of the prompt.

    A stray picture stays, to be refused: it may be the one to edit. Published pairs have no such picture.
    """
    kept = {name, *PROMPT_FIELDS}
    if name == "instruction" and not fields.has("image"):
        kept |= {"source", "target"}
    if not is_published_pair(fields):
        kept |= {other for other in fields.filled if looks_like_picture(fields.cells[fields.column(other)])}
    answers = {"chosen", "rejected"}
    kept = kept - answers if fields.reading.answers == "ignored" else kept | answers
    fields.filled = {other: columns for other, columns in fields.filled.items() if other in kept}


def read_drawing(fields: RowFields, name: str) -> list[Turn]:
    """The prompt, and the row's own picture for it if it has one besides `chosen`."""
    has_source = fields.has("source") and (name == "instruction" or not fields.has("image"))
    if has_source or (name == "instruction" and fields.has("target")):
        return read_edit(fields, name, fields.has("target") and fields.wants("target"))
    if name in ("prompt", "query", "instruction"):
        return read_prompt(fields, name)
    if name == "text" and fields.has("image") and "chosen" not in fields.columns:
        return [Turn("user", [fields.text(name)]), Turn("assistant", [fields.one_image("image")])]
    return [Turn("user", [*fields.any_images, fields.text(name)])]


def read_edit(fields: RowFields, name: str, with_target: bool) -> list[Turn]:
    prompt = Turn("user", [*fields.some_images("source"), fields.text(name)])
    return [prompt, Turn("assistant", [fields.one_image("target")])] if with_target else [prompt]


def read_edits(fields: RowFields) -> list[Turn]:
    """BAGEL's chain of pictures, with the wordings of the edit that leads from each to the next."""
    images = fields.images("image")
    steps = fields.nested("instruction_list")
    column = fields.column("instruction_list")
    if not isinstance(steps, list) or not steps or len(images) != len(steps) + 1:
        raise FieldError(column, f"Expected a list with one edit fewer than the row's {len(images)} picture(s).")
    turns: list[Turn] = []
    for wordings, result in zip(steps, images[1:], strict=True):
        prompt = Turn("user", [*([] if turns else images[:1]), alternatives(wordings, column)[0]])
        turns += [prompt, Turn("assistant", [result])]
    return turns
