"""The Markdown of a model card."""

import json
import re
from collections.abc import Mapping
from typing import Any

# A card cannot know where it will be read. `push_to_hub` puts the repository's name in its place.
CHECKPOINT_LINE = 'checkpoint = "."  # this folder, or its name on the Hub'

ASKING = """\
describe = pipeline("image-to-text", model=checkpoint{trust})
print(describe("photo.jpg", prompt={prompt}, max_new_tokens={tokens})[0]["generated_text"])"""
DRAWING = """\
draw = pipeline("text-to-image", model=describe.model, processor=describe.processor)
draw({prompt}).save("{file}")"""
DRAWING_WITH_REMOTE_CODE = """\
draw = pipeline("text-to-image", model=checkpoint, trust_remote_code=True)
draw({prompt}).save("{file}")"""


def usage(is_export: bool, is_adapter: bool, draws: bool, example: Mapping[str, Any]) -> str:
    """With the prompts of `example`, where it has any."""
    prompt = example.get("prompt", "") if example.get("has_image") else "What is this?"
    asking = {"prompt": python_string(prompt), "tokens": max(64, 2 * len(str(example.get("expected", ""))))}
    if is_export:
        needs = "The folder holds its own code. It needs `torch`, `transformers` 5.17 or later, `einops` and `pillow`."
        lines = [
            "from transformers import pipeline",
            "",
            CHECKPOINT_LINE,
            ASKING.format(trust=", trust_remote_code=True", **asking),
        ]
    else:
        needs = "It needs the `mm_models` library" + (
            " with its `train` extra, and the base model." if is_adapter else "."
        )
        lines = [
            "import mm_models",
            "from transformers import pipeline",
            "",
            CHECKPOINT_LINE,
            ASKING.format(trust="", **asking),
        ]
    if draws:
        own = example.get("drawing_prompt")
        drawing = {
            "prompt": python_string(own or "A pear on a wooden table"),
            "file": "drawn.png" if own else "pear.png",
        }
        lines += ["", (DRAWING_WITH_REMOTE_CODE if is_export else DRAWING).format(**drawing)]
    return "\n".join(["## Usage", "", needs, "", "```python", *lines, "```"])


def python_string(text: object) -> str:
    """On one line, so that it cannot end the block of code."""
    return json.dumps(str(text), ensure_ascii=False) if str(text).isprintable() else repr(str(text))


def example_lines(example: Mapping[str, Any]) -> list[str]:
    titles = {"prompt": "Prompt", "expected": "Expected", "answer": "This model's answer"}
    if "prompt" not in example:
        return []
    row = "The first held-out row" if "answer" in example else "A training row"
    items = [f"- {title}: {literal(example[key])}" for key, title in titles.items() if key in example]
    return [f"{row}{', without its picture' if example.get('has_image') else ''}:", "", *items]


def results_lines(results: Mapping[str, Any], held_out: Mapping[str, Any]) -> list[str]:
    """A table of the figures "before" and "after" training. Results of any other form are listed."""
    before, after = results.get("before", {}), results.get("after")
    if not isinstance(before, Mapping) or not isinstance(after, Mapping):
        return listing(results)
    rows = [[name, before.get(name, "-"), after.get(name, "-")] for name in {**after, **before}]
    cells = [" | ".join(literal(value).replace("|", "\\|") for value in row) for row in rows]
    lines = ["| | Before training | After training |", "| --- | --- | --- |", *(f"| {row} |" for row in cells)]
    if held_out:
        return [f"On {literal(held_out.get('rows'))} held-out rows of {literal(held_out.get('source'))}:", "", *lines]
    return lines


def literal(value: Any) -> str:
    """Inline code on one line, in which nothing is read as Markdown, HTML or a link."""
    text = f"{value:.6g}" if isinstance(value, float) else " ".join(str(value).split()) or "''"
    fence = "`" * (max(map(len, re.findall("`+", text)), default=0) + 1)
    return f"{fence} {text} {fence}" if "`" in text else f"{fence}{text}{fence}"


def listing(entries: Mapping[str, Any], depth: int = 0) -> list[str]:
    """A nested list."""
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
