"""Evaluations side by side, as one self-contained HTML page."""

import json
from base64 import b64encode
from collections.abc import Iterable, Mapping, Sequence
from decimal import Decimal
from html import escape
from io import BytesIO
from pathlib import Path

from PIL import Image, ImageDraw

from ..processing.images import read_picture
from ..processing.messages import read_conversation
from ..processing.points import draw_points, parse_points
from .examples import Example, Messages
from .json_metric import Fields, JsonMetric, field_name, read_fields, wrong_fields
from .judgement import Judgement
from .point_metric import PointMetric
from .scores import SCORES_SUFFIX, Evaluation, label, write_scores

ROWS_SHOWN, THUMBNAIL = 200, (320, 320)
STYLE = """
body { font-family: sans-serif; margin: 2em }
table { border-collapse: collapse; margin-bottom: 2em }
th, td { border-bottom: 1px solid #ccc; padding: .5em; text-align: left; vertical-align: top }
p { margin: .2em 0; max-width: 32em; white-space: pre-wrap; overflow-wrap: anywhere }
small { color: #555 }
img { min-width: 84px }
mark { background: #f6a9a0 }
td.right { background: #e4f5e4 }
td.wrong { background: #fbe6e4 }
"""
VERDICTS = {True: "right", False: "wrong", None: ""}

Drawings = Mapping[int, Image.Image]  # one model's pictures, by the index of their row


def write_reports(
    sheet: Path,
    data_name: str,
    examples: Sequence[Example],
    evaluations: Sequence[Evaluation],
    drawings: Sequence[Drawings] = (),
) -> None:
    """The sheet, and beside it every prediction and score as JSON."""
    write_scores(sheet.with_suffix(SCORES_SUFFIX), data_name, examples, evaluations)
    page = answer_sheet(data_name, examples, evaluations, drawings or [{}] * len(evaluations))
    sheet.write_text(page, encoding="utf-8", errors="backslashreplace")


def answer_sheet(
    data_name: str, examples: Sequence[Example], evaluations: Sequence[Evaluation], drawings: Sequence[Drawings]
) -> str:
    """The last model's worst rows come first."""
    judgements = evaluations[-1].judgements
    order = sorted(range(len(examples)), key=lambda index: rank(judgements[index]))
    shown = list(dict.fromkeys([*order[:ROWS_SHOWN], *(index for drawn in drawings for index in drawn)]))
    names = [evaluation.name for evaluation in evaluations]
    figures = [evaluation.figures() for evaluation in evaluations]
    summary = [
        table_row([label(figure), *(own.get(figure, "") for own in figures)])
        for figure in dict.fromkeys(figure for own in figures for figure in own)
    ]
    rows = [example_row(examples[index], index, evaluations, drawings) for index in shown]
    title = escape(f"{' and '.join(names)} on {data_name}")
    return "\n".join(
        [
            f'<!doctype html>\n<meta charset="utf-8">\n<title>{title}</title>\n<style>{STYLE}</style>',
            f"<h1>{title}</h1>",
            *("<table>", table_row(["", *names], "th"), *summary, "</table>"),
            paragraph(f"Rows shown: {len(rows)} of {len(examples)}, the worst first."),
            *("<table>", table_row(["Row", "Prompt", "Expected", *names], "th"), *rows, "</table>\n"),
        ]
    )


def rank(judgements: Mapping[str, Judgement]) -> tuple[bool, list[float]]:
    """Rows that no metric judged come last."""
    return not judgements, [judgement.score for judgement in judgements.values()]


def verdict(judgements: Mapping[str, Judgement]) -> str:
    return VERDICTS[next((judgement.is_right for judgement in judgements.values()), None)]


def table_row(texts: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"


def example_row(example: Example, index: int, evaluations: Sequence[Evaluation], drawings: Sequence[Drawings]) -> str:
    judged_by = evaluations[-1].judgements[index]
    expected = message_tags(example.reference)
    if example.expected is not None:
        expected = answer_tags(example.expected, example, judged_by)
    if example.rejected:
        expected += f"<small>Rejected:</small>{message_tags(example.rejected)}"
    cells = [f"<td>{cell}</td>" for cell in (example.number, message_tags(example.prompt), expected)]
    for evaluation, drawn in zip(evaluations, drawings, strict=True):
        content = image_tag(drawn[index]) if index in drawn else prediction_tags(example, index, evaluation)
        cells.append(f'<td class="{verdict(evaluation.judgements[index])}">{content}</td>')
    return f'<tr class="{verdict(judged_by)}">{"".join(cells)}</tr>'


def prediction_tags(example: Example, index: int, evaluation: Evaluation) -> str:
    prediction, judgements = evaluation.predictions.rows[index], evaluation.judgements[index]
    notes = [f"{name} {judgement.score:.2f}" for name, judgement in judgements.items()]
    if prediction.is_cut:
        notes.append("cut at its limit")
    if prediction.prefers_chosen is not None:
        notes.append(f"prefers the {'chosen' if prediction.prefers_chosen else 'rejected'} answer")
    return f"{answer_tags(prediction.answer or '', example, judgements)}<small>{escape(', '.join(notes))}</small>"


def answer_tags(answer: str, example: Example, judgements: Mapping[str, Judgement]) -> str:
    if PointMetric.name in judgements:
        return image_tag(marked_picture(answer, example)) + paragraph(answer)
    given, expected = read_fields(answer), read_fields(example.expected or "")
    if JsonMetric.name in judgements and given is not None and expected is not None:
        return field_tags(given, expected)
    return paragraph(answer)


def field_tags(given: Fields, expected: Fields) -> str:
    """A line for each field. Those that are wrong, missing or not asked for are marked."""
    wrong, lines = wrong_fields(given, expected), []
    for path in expected | given:
        line = escape(f"{field_name(path)}: {value_text(given[path]) if path in given else 'missing'}")
        lines.append(f"<mark>{line}</mark>" if path in wrong else line)
    return "<p>" + "\n".join(lines) + "</p>"


def value_text(value: object) -> str:
    return str(value) if isinstance(value, Decimal) else json.dumps(value, ensure_ascii=False)


def marked_picture(answer: str, example: Example) -> Image.Image:
    """The row's picture with its boxes and the answer's points."""
    image = example.images()[-1]
    image.thumbnail(THUMBNAIL)
    for box in example.boxes:
        corners = [percent / 100 * side for percent, side in zip(box, image.size * 2, strict=True)]
        ImageDraw.Draw(image).rectangle(corners, outline="lime", width=2)
    return draw_points(image, parse_points(answer, image.size))


def message_tags(messages: Messages) -> str:
    parts = [part for message in read_conversation(messages) for part in message.parts] if messages else []
    return "".join(paragraph(part) if isinstance(part, str) else image_tag(read_picture(part.source)) for part in parts)


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def image_tag(image: Image.Image) -> str:
    small, file = image.copy(), BytesIO()
    small.thumbnail(THUMBNAIL)
    small.save(file, "JPEG", quality=90)
    return f'<img alt="" src="data:image/jpeg;base64,{b64encode(file.getvalue()).decode()}">'
