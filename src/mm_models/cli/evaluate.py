"""`evaluate`."""

import itertools
from pathlib import Path
from typing import Annotated

import typer

from ..hub.defaults import DEFAULT_MODEL
from . import options


def evaluate(
    data: options.Data,
    model: options.Model = DEFAULT_MODEL,
    compare: Annotated[str | None, typer.Option(help="Another model, to show beside it.")] = None,
    metric: options.Metrics = None,
    task: options.Task = None,
    output: Annotated[Path | None, typer.Option(help="The report.", show_default="a new evaluation.html")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first rows.")] = None,
    drawings: Annotated[
        int | None, typer.Option(min=0, help="Unscored ones, for the report.", show_default="4")
    ] = None,
    count: Annotated[int | None, typer.Option(min=1, help="Pictures to score a prompt.", show_default="4")] = None,
    size: options.Size = None,
    guidance: options.Guidance = None,
    image_guidance: options.Guidance = None,
    steps: options.Steps = None,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="4, fewer for long rows")] = None,
    max_new_tokens: options.AnswerTokens = None,
    split: options.Split = None,
    image_root: options.ImageRoot = None,
    column: options.Columns = None,
    point_unit: options.PointUnit = None,
    encoding: options.Encoding = None,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    max_length: options.MaxLength = None,
    overwrite: options.Overwrite = False,
    revision: options.Revision = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
) -> None:
    """Score a model's answers or drawings, and write them as a report with the pictures and as JSON."""
    flags = options.data_keywords(locals())
    from ..evaluation.job import evaluate

    flags["output"] = output = output or free_name(overwrite)
    report = evaluate(metrics=flags.pop("metric"), **flags)
    print(str(report).replace("`max_new_tokens`", "--max-new-tokens"))
    print(f"Scores: {output.with_suffix('.scores.json')}\nReport: {output}")


def free_name(overwrite: bool) -> Path:
    stems = ("evaluation" if number == 1 else f"evaluation-{number}" for number in itertools.count(1))
    files = ((Path(f"{stem}.html"), Path(f"{stem}.scores.json")) for stem in stems)
    return next(page for page, scores in files if overwrite or not (page.exists() or scores.exists()))
