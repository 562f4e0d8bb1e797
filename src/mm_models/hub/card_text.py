"""The Markdown of a model card."""

import re
from collections.abc import Mapping
from typing import Any

# A card cannot know where it will be read. `push_to_hub` puts the repository's name in its place.
CHECKPOINT_LINE = 'checkpoint = "."  # this folder, or its name on the Hub'

ASKING = """\
describe = pipeline("image-to-text", model=checkpoint{trust})
print(describe("photo.jpg", prompt="What is this?", max_new_tokens=64)[0]["generated_text"])"""
DRAWING = """\
draw = pipeline("text-to-image", model=describe.model, processor=describe.processor)
draw("A pear on a wooden table").save("pear.png")"""
DRAWING_WITH_REMOTE_CODE = """\
draw = pipeline("text-to-image", model=checkpoint, trust_remote_code=True)
draw("A pear on a wooden table").save("pear.png")"""


def usage(is_export: bool, is_adapter: bool, draws: bool) -> str:
    if is_export:
        needs = "The folder holds its own code. It needs `torch`, `transformers` 5.17 or later, `einops` and `pillow`."
        lines = [
            "from transformers import pipeline",
            "",
            CHECKPOINT_LINE,
            ASKING.format(trust=", trust_remote_code=True"),
        ]
    else:
        needs = "It needs the `mm_models` library" + (
            " with its `train` extra, and the base model." if is_adapter else "."
        )
        lines = ["import mm_models", "from transformers import pipeline", "", CHECKPOINT_LINE, ASKING.format(trust="")]
    if draws:
        lines += ["", DRAWING_WITH_REMOTE_CODE if is_export else DRAWING]
    return "\n".join(["## Usage", "", needs, "", "```python", *lines, "```"])


def literal(value: Any) -> str:
    """Inline code on one line, in which nothing is read as Markdown, HTML or a link."""
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split()) or "''"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def listing(entries: Mapping[str, Any], depth: int = 0) -> list[str]:
    """A nested list. In a table, a bar inside the text would end its cell."""
    lines = []
    for name, value in entries.items():
        item = f"{'  ' * depth}- {literal(name)}:"
        if isinstance(value, Mapping):
            lines += [item, *listing(value, depth + 1)]
        else:
            lines.append(f"{item} {', '.join(map(literal, value if isinstance(value, list) else [value]))}")
    return lines


def section(title: str, lines: list[str]) -> str:
    return "\n".join([f"## {title}", "", *lines]) if lines else ""
