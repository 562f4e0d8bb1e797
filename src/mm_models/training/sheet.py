"""An evaluation as one self-contained HTML page."""

from base64 import b64encode
from collections.abc import Iterable, Mapping
from html import escape
from io import BytesIO
from typing import Any

from PIL import Image

from ..processing.images import read_picture
from ..processing.messages import Message, read_conversation
from .evaluation import Evaluation
from .rows import NUMBER

ROWS_SHOWN, THUMBNAIL = 200, (256, 256)
STYLE = """
body { font-family: sans-serif; margin: 2em }
table { border-collapse: collapse }
th, td { border-bottom: 1px solid #ccc; padding: .5em; text-align: left; vertical-align: top }
p { margin: .2em 0; max-width: 32em; white-space: pre-wrap; overflow-wrap: anywhere }
img { min-width: 84px }
.right { background: #e4f5e4 }
.wrong { background: #fbe6e4 }
"""
VERDICTS = {True: "right", False: "wrong", None: ""}


def answer_sheet(title: str, data: Any, evaluation: Evaluation, drawn: Mapping[int, Image.Image]) -> str:
    """`drawn` holds the model's pictures, by the index of their row."""
    lines = []
    for index in sorted({*range(min(len(data), ROWS_SHOWN)), *drawn}):
        row, verdict = data[index], VERDICTS[evaluation.matches[index]]
        *prompt, expected = read_conversation(row["messages"])
        answer = image_tag(drawn[index]) if index in drawn else paragraph(evaluation.answers[index] or "")
        cells = [row[NUMBER], message_tags(prompt), message_tags([expected]), answer, verdict]
        lines.append(f'<tr class="{verdict}">{"".join(f"<td>{cell}</td>" for cell in cells)}</tr>')
    header = "".join(f"<th>{name}</th>" for name in ("Row", "Prompt", "Expected", "Model", "Match"))
    return "\n".join(
        [
            f'<!doctype html>\n<meta charset="utf-8">\n<title>{escape(title)}</title>\n<style>{STYLE}</style>',
            f"<h1>{escape(title)}</h1>",
            paragraph(f"{evaluation}. Rows shown: {len(lines)} of {len(data)}."),
            *(f"<table>\n<tr>{header}</tr>", *lines, "</table>\n"),
        ]
    )


def message_tags(messages: Iterable[Message]) -> str:
    parts = (part for message in messages for part in message.parts)
    return "".join(paragraph(p) if isinstance(p, str) else image_tag(read_picture(p.source)) for p in parts)


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def image_tag(image: Image.Image) -> str:
    small, file = image.copy(), BytesIO()
    small.thumbnail(THUMBNAIL)
    small.save(file, "JPEG", quality=90)
    return f'<img alt="" src="data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}">'
