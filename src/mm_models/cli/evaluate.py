"""`evaluate`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ..hub.defaults import DEFAULT_MODEL
from .data_options import Columns, Data, Encoding, ImageRoot, MaxLength, PointUnit, Split, Task, data_keywords
from .options import (
    Bits,
    Device,
    Dtype,
    Fps,
    Guidance,
    LongestEdge,
    Model,
    NumFrames,
    Overwrite,
    Revision,
    Size,
    Steps,
)

METRIC_NAMES = (
    "exact_match, json, points, anls, cer, vqa_accuracy, relaxed_accuracy, pope, or FILE.py:FUNCTION. "
    "For drawings also judge, judge:MODEL, or the name of a scorer like CLIP. May be repeated."
)
Metrics = Annotated[list[str] | None, typer.Option(help=METRIC_NAMES, show_default="what suits each row")]
AnswerTokens = Annotated[int | None, typer.Option(min=1, show_default="512, or twice the expected answer's")]


def evaluate(
    data: Data,
    model: Model = DEFAULT_MODEL,
    compare: Annotated[str | None, typer.Option(help="Another model, to show beside it.")] = None,
    metric: Metrics = None,
    task: Task = None,
    output: Annotated[Path | None, typer.Option(help="The report.", show_default="a new evaluation.html")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first rows.")] = None,
    drawings: Annotated[
        int | None, typer.Option(min=0, help="Unscored ones, for the report.", show_default="4")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Pictures to score a prompt.", show_default="4")] = None,
    size: Size = None,
    guidance: Guidance = None,
    image_guidance: Guidance = None,
    steps: Steps = None,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="4, fewer for long rows")] = None,
    max_new_tokens: AnswerTokens = None,
    split: Split = None,
    image_root: ImageRoot = None,
    column: Columns = None,
    point_unit: PointUnit = None,
    encoding: Encoding = None,
    longest_edge: LongestEdge = None,
    num_frames: NumFrames = None,
    fps: Fps = None,
    max_length: MaxLength = None,
    overwrite: Overwrite = False,
    revision: Revision = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
) -> None:
    """Score a model's answers or drawings, and write them as a report with the pictures and as JSON."""
    flags = data_keywords(locals())
    from ..evaluation.job import evaluate

    flags["output"] = output = output or free_name(overwrite)
    report = evaluate(metrics=flags.pop("metric"), **flags)
    print(str(report).replace("`max_new_tokens`", "--max-new-tokens"))
    print(f"Scores: {output.with_suffix('.scores.json')}\nReport: {output}")


def free_name(overwrite: bool) -> Path:
    stems = ("evaluation" if number == 1 else f"evaluation-{number}" for number in itertools.count(1))
    files = ((Path(f"{stem}.html"), Path(f"{stem}.scores.json")) for stem in stems)
    return next(page for page, scores in files if overwrite or not (page.exists() or scores.exists()))
