"""The result of an evaluation: its figures and rows, as Python objects, as JSON and as one HTML page."""

import json
import os
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from decimal import Decimal
from html import escape
from pathlib import Path
from typing import Any

from PIL import Image, ImageDraw

from ..errors import InputError
from ..processing.messages import read_conversation
from ..processing.points import draw_points, parse_points
from .comparing import Fields, field_name, read_fields, wrong_fields
from .drawings import as_jpeg
from .examples import Example, Messages
from .metrics import Judgement
from .scores import Evaluation, label, row_records

MAX_ROWS_SHOWN = 200
THUMBNAIL = (320, 320)
SCORES_SUFFIX = ".scores.json"  # folders of data skip such files
# Every rule names the class, since a notebook's page is not ours alone.
STYLE = """
.mm-report { font-family: sans-serif; padding: 1em; color: black; background: white }
.mm-report table { border-collapse: collapse; margin-bottom: 2em; color: inherit }
.mm-report :is(th, td) { border-bottom: 1px solid #ccc; padding: .5em; text-align: left; vertical-align: top }
.mm-report p { margin: .2em 0; max-width: 32em; white-space: pre-wrap; overflow-wrap: anywhere }
.mm-report small { color: #555 }
.mm-report img { min-width: 84px }
.mm-report figure { display: inline-block; margin: 0 .3em .3em 0 }
.mm-report mark { background: #f6a9a0 }
.mm-report td.right { background: #e4f5e4 }
.mm-report td.wrong { background: #fbe6e4 }
.mm-report td.cut { background: #fdf3d0 }
"""
VERDICTS = {True: "right", False: "wrong", None: ""}

Drawings = Mapping[int, Image.Image]  # one model's pictures, by the index of their row


@dataclass(frozen=True, repr=False)
class Report:
    """What `evaluate` returns. A notebook shows it with its pictures, and `print` gives the figures."""

    data_name: str
    examples: Sequence[Example]
    evaluations: Sequence[Evaluation]  # the model's own is the last
    drawings: Sequence[Drawings] = ()

    @property
    def results(self) -> dict[str, float | None]:
        """Each figure by its name, or None where no row gives it."""
        return self.evaluations[-1].results()

    @property
    def rows(self) -> list[dict[str, Any]]:
        """Each row's `row` (from 1), `prompt`, `expected`, `answer`, `finish_reason`, `cut` and `scores`.

        A row whose drawings were scored also has `pictures`, each with its `seed` and `scores`, and their `variety`.
        """
        return row_records(self.examples, self.evaluations[-1])

    @property
    def cut_answers(self) -> int:
        """How many answers reached the token limit."""
        return self.evaluations[-1].cut_answers

    @property
    def compared(self) -> "Report | None":
        """The report of the model that was given as `compare`."""
        others = self.evaluations[:-1]
        return replace(self, evaluations=others, drawings=self.drawings[:-1]) if others else None

    def save(self, path: str | os.PathLike[str], overwrite: bool = False) -> None:
        """Write the page to `path`, and every answer and score beside it, as `.scores.json`."""
        path = Path(path).expanduser()
        check_report_path(path, overwrite)
        models = [
            {"model": name, "results": own.results(), "rows": row_records(self.examples, own)}
            for name, own in zip(self.model_names(), self.evaluations, strict=True)
        ]
        scores = json.dumps({"data": without_folders(self.data_name), "models": models}, indent=2, ensure_ascii=False)
        path.with_suffix(SCORES_SUFFIX).write_text(scores + "\n", encoding="utf-8", errors="backslashreplace")
        page = f'<!doctype html>\n<meta charset="utf-8">\n<title>{self.title()}</title>\n{self._repr_html_()}'
        path.write_text(page, encoding="utf-8", errors="backslashreplace")

    def model_names(self) -> list[str]:
        names = [without_folders(evaluation.name) for evaluation in self.evaluations]
        return [f"{name} (compared)" if name == names[-1] else name for name in names[:-1]] + names[-1:]

    def title(self) -> str:
        return escape(f"{' and '.join(self.model_names())} on {without_folders(self.data_name)}")

    def __repr__(self) -> str:
        labels = [f"{name}, " for name in self.model_names()] if self.compared else [""]
        pairs = zip(labels, self.evaluations, strict=True)
        return "\n".join(f"{name}{len(self.examples)} rows: {evaluation}" for name, evaluation in pairs)

    def _repr_html_(self) -> str:
        """The model's worst rows come first."""
        names = self.model_names()
        drawings = self.drawings or [{}] * len(self.evaluations)
        order = sorted(range(len(self.examples)), key=lambda index: rank(self.evaluations[-1].judgements[index]))
        shown = dict.fromkeys([*order[:MAX_ROWS_SHOWN], *(index for drawn in drawings for index in drawn)])
        figures = [evaluation.figures() for evaluation in self.evaluations]
        summary = [
            table_row([label(figure), *(own.get(figure, "") for own in figures)])
            for figure in dict.fromkeys(figure for own in figures for figure in own)
        ]
        if any(example.wants_text for example in self.examples):
            cut = [str(own.cut_answers) for own in self.evaluations]
            summary.append(table_row(["answers cut at their limit", *cut]))
        rows = [example_row(self.examples[index], index, self.evaluations, drawings) for index in shown]
        return "\n".join(
            [
                # The other classes keep a notebook from reading "$5 and $6" as a formula.
                f'<style>{STYLE}</style>\n<div class="mm-report tex2jax_ignore mathjax_ignore">',
                f"<h1>{self.title()}</h1>",
                *("<table>", table_row(["", *names], "th"), *summary, "</table>"),
                paragraph(f"Rows shown: {len(rows)} of {len(self.examples)}, the worst first."),
                *("<table>", table_row(["Row", "Prompt", "Expected", *names], "th"), *rows, "</table></div>\n"),
            ]
        )


def without_folders(name: str) -> str:
    """Reports get shared, so a path that leaves the working folder keeps only its last part."""
    path = Path(name)
    return Path(os.path.normpath(name)).name if path.anchor or ".." in path.parts or name.startswith("~") else name


def check_report_path(path: Path, overwrite: bool) -> None:
    if path.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The report is a web page, so {path} should end in .html.")
    for file in (path, path.with_suffix(SCORES_SUFFIX)):
        if file.is_dir() or (file.exists() and not overwrite):
            raise InputError(f"{file} exists. Choose another name, or pass overwrite=True.")
    path.parent.mkdir(parents=True, exist_ok=True)


def rank(judgements: Mapping[str, Judgement]) -> tuple[bool, list[float]]:
    """Rows that no metric judged come last."""
    return not judgements, [judgement.score for judgement in judgements.values()]


def verdict(evaluation: Evaluation, index: int) -> str:
    is_right = next((judgement.is_right for judgement in evaluation.judgements[index].values()), None)
    return "cut" if evaluation.predictions.rows[index].is_cut and not is_right else VERDICTS[is_right]


def table_row(texts: Iterable[str], tag: str = "td") -> str:
    return f"<tr>{''.join(f'<{tag}>{escape(text)}</{tag}>' for text in texts)}</tr>"


def example_row(example: Example, index: int, evaluations: Sequence[Evaluation], drawings: Sequence[Drawings]) -> str:
    judged_by = evaluations[-1].judgements[index]
    expected = message_tags(example.reference)
    if example.expected is not None:
        expected = answer_tags(example.expected, example, judged_by)
    if others := [text for text in dict.fromkeys(example.accepted) if text != example.expected]:
        expected += f"<small>Also accepted:</small>{''.join(map(paragraph, others))}"
    if example.rejected:
        expected += f"<small>Rejected:</small>{message_tags(example.rejected)}"
    cells = [f"<td>{cell}</td>" for cell in (example.number, message_tags(example.prompt), expected)]
    for evaluation, drawn in zip(evaluations, drawings, strict=True):
        content = image_tag(drawn[index]) if index in drawn else prediction_tags(example, index, evaluation)
        cells.append(f'<td class="{verdict(evaluation, index)}">{content}</td>')
    return f'<tr class="{verdict(evaluations[-1], index)}">{"".join(cells)}</tr>'


def prediction_tags(example: Example, index: int, evaluation: Evaluation) -> str:
    prediction, judgements = evaluation.predictions.rows[index], evaluation.judgements[index]
    notes = [f"{'1 - cer' if name == 'cer' else name} {own.score:.2f}" for name, own in judgements.items()]
    if prediction.probability is not None:
        notes.append(f"probability {prediction.probability:.2f}")
    if prediction.is_cut:
        notes.append("cut at its limit")
    if prediction.prefers_chosen is not None:
        notes.append(f"prefers the {'chosen' if prediction.prefers_chosen else 'rejected'} answer")
    if prediction.variety is not None:
        notes.append(f"variety {prediction.variety:.1f}")
    made = "".join(map(figure_tag, prediction.pictures)) + answer_tags(prediction.answer or "", example, judgements)
    return f"{made}<small>{escape(', '.join(notes))}</small>"


def figure_tag(picture: Mapping[str, Any]) -> str:
    scores = ", ".join(f"{score:.2f}" for score in picture["scores"].values())
    return f"<figure>{jpeg_tag(picture['thumbnail'])}<br><small>seed {picture['seed']}: {scores}</small></figure>"


def answer_tags(answer: str, example: Example, judgements: Mapping[str, Judgement]) -> str:
    if "points" in judgements:
        return image_tag(marked_picture(answer, example)) + paragraph(answer)
    given, expected = read_fields(answer), read_fields(example.expected or "")
    if "json" in judgements and given is not None and expected is not None:
        return field_tags(given, expected)
    return paragraph(answer)


def field_tags(given: Fields, expected: Fields) -> str:
    """A line for each field. Those that are wrong, missing or not asked for are marked."""
    wrong = wrong_fields(given, expected)
    lines = []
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
    return "".join(paragraph(part) if isinstance(part, str) else image_tag(part.picture()) for part in parts)


def paragraph(text: str) -> str:
    return f"<p>{escape(text)}</p>"


def image_tag(image: Image.Image) -> str:
    return jpeg_tag(as_jpeg(image, THUMBNAIL))


def jpeg_tag(encoded: str) -> str:
    return f'<img alt="" src="data:image/jpeg;base64,{encoded}">'
