"""`evaluate`."""

from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_MODEL
from .data_options import Columns, Data, Encoding, ImageRoot, MaxLength, PointUnit, Split, Task, reading_options
from .options import Bits, Device, Dtype, LongestEdge, Model, Overwrite

METRIC_NAMES = "exact_match, json, points, anls, cer, or FILE.py:FUNCTION. May be repeated."
Metrics = Annotated[list[str] | None, typer.Option(help=METRIC_NAMES, show_default="what suits each row")]
AnswerTokens = Annotated[int | None, typer.Option(min=1, show_default="twice the expected answer's, and 32")]


def evaluate(
    data: Data,
    model: Model = DEFAULT_MODEL,
    compare: Annotated[str | None, typer.Option(help="Another model, to show beside it.")] = None,
    metric: Metrics = None,
    task: Task = None,
    output: Annotated[Path | None, typer.Option(help="The sheet.", show_default="a new evaluation.html")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first rows.")] = None,
    drawings: Annotated[int, typer.Option(min=0, help="How many picture answers to draw for the sheet.")] = 4,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="4, fewer for long rows")] = None,
    max_new_tokens: AnswerTokens = None,
    split: Split = None,
    image_root: ImageRoot = None,
    column: Columns = None,
    point_unit: PointUnit = None,
    encoding: Encoding = None,
    longest_edge: LongestEdge = None,
    max_length: MaxLength = None,
    overwrite: Overwrite = False,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
) -> None:
    """Score a model's answers, and write them as a sheet with the pictures and as JSON."""
    require_extra("train", "Evaluation", "datasets", "rapidfuzz", "scipy")
    from ..data.load import read_data
    from ..evaluation.examples import Example, batch_size_for, checked_rows
    from ..evaluation.metrics import check_each_applies, named_metrics, needed_answers
    from ..evaluation.predictions import Predictor, answer_limit
    from ..evaluation.scores import Evaluation
    from ..evaluation.sheet import write_reports
    from ..hub.loading import Checkpoint

    sheet, metrics = sheet_path(output, overwrite), named_metrics(metric or [])
    names = [model] if compare is None else [compare, model]
    checkpoints = [Checkpoint.find(name) for name in names]
    processors = [checkpoint.processor(longest_edge=longest_edge) for checkpoint in checkpoints]
    reading = reading_options(task, split, image_root, column, point_unit, encoding)
    rows = read_data(data, answers=needed_answers(metrics), **reading).rows
    rows = rows.take(min(limit or len(rows), len(rows)))
    checked = [checked_rows(rows, data, processor, max_length) for processor in processors]
    examples = [Example.of(row) for row in checked[0].data]
    check_each_applies(metrics, examples, data)
    sheet.parent.mkdir(parents=True, exist_ok=True)

    evaluations, drawn = [], []
    for name, checkpoint, processor, fit in zip(names, checkpoints, processors, checked, strict=True):
        loaded = checkpoint.model(device, dtype, bits, draws=fit.draws)
        predictor = Predictor(loaded, processor, batch_size or batch_size_for(fit.longest), max_length, True)
        limits = [max_new_tokens or answer_limit(example, processor, metrics) for example in examples]
        evaluations.append(Evaluation.of(name, predictor.predict(examples, limits), examples, metrics))
        print(f"{f'{name}, ' if compare else ''}{len(examples)} rows: {evaluations[-1]}", flush=True)
        drawn.append(predictor.drawings(examples, drawings))
        del loaded, predictor  # one model at a time
    write_reports(sheet, data, examples, evaluations, drawn)
    print(f"Scores: {scores_path(sheet)}\nSheet: {sheet}")


def scores_path(sheet: Path) -> Path:
    from ..evaluation.scores import SCORES_SUFFIX

    return sheet.with_suffix(SCORES_SUFFIX)


def sheet_path(output: Path | None, overwrite: bool) -> Path:
    def taken(sheet: Path) -> list[Path]:
        return [path for path in (sheet, scores_path(sheet)) if path.is_dir() or (path.exists() and not overwrite)]

    if output is None:
        names = (Path("evaluation.html" if number == 1 else f"evaluation-{number}.html") for number in count(1))
        return next(path for path in names if not taken(path))
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The sheet is a web page, so {output} should end in .html.")
    if existing := taken(output):
        raise InputError(f"{existing[0]} exists. Choose another --output, or pass --overwrite.")
    return output
