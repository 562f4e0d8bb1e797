"""`evaluate`, from the names of the data and the model to the report."""

import gc
import os
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

from ..data.load import read_data
from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_MODEL
from ..hub.estimate import batch_size_for
from ..hub.loading import Checkpoint, ModelSource
from .examples import Example, checked_rows
from .metrics import check_each_applies, named_metrics, needed_answers
from .predictions import Predictor
from .report import Report, check_report_path
from .scores import Evaluation


def evaluate(
    data: Any,
    *,
    model: ModelSource = DEFAULT_MODEL,
    compare: ModelSource | None = None,
    metrics: Iterable[str | Callable[..., object]] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    limit: int | None = None,
    drawings: int = 4,
    batch_size: int | None = None,
    max_new_tokens: int | None = None,
    max_length: int | None = None,
    longest_edge: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    revision: str | None = None,
    device: str | None = None,
    dtype: str | None = None,
    bits: int | str | None = None,
    **data_options: Any,
) -> Report:
    """Answer every row greedily, and score the answers.

    Args:
        data: Whatever `load_conversations` takes. If it has a test split, that is the one scored.
        model: A Hub name, a folder, an adapter's folder, or a loaded `(model, processor)`.
        compare: A second model, to show beside it. They are loaded one at a time.
        metrics: `"exact_match"`, `"json"`, `"points"`, `"anls"`, `"cer"`, `"vqa_accuracy"`,
            `"relaxed_accuracy"`, `"pope"`, or functions that take `answer` and any of `expected`, `accepted`,
            `prompt`, `images` and `row`. By default, those that suit the expected answers.
        output: An HTML file to save the report to.
        overwrite: Replace a report that exists.
        limit: Use only so many rows, from the first.
        drawings: How many picture answers to draw for the report.
        batch_size: The rows in one pass for the loss. By default 4, and fewer for long rows.
        max_new_tokens: By default 512, or twice the expected answer's length if that is more.
        max_length: Cut longer rows to this many tokens for the loss.
        longest_edge: Lowers pictures to this many pixels, for speed.
        num_frames: As in `load`.
        fps: As in `load`.
        revision: A branch, tag or commit of `model` on the Hub.
        device: As in `load`.
        dtype: As in `load`.
        bits: As in `load`.
        **data_options: The keywords of `load_conversations`, such as `split` and `columns`.

    Returns:
        A `Report`, with the figures in `results` and the answers in `rows`.

    Example:
        ```python
        report = mm_models.evaluate("test.jsonl", model="my-adapter", metrics=["anls"])
        report.results["anls"]
        ```
    """
    require_extra("train", "Evaluation", "datasets", "rapidfuzz", "scipy")
    counts = {"limit": limit, "batch_size": batch_size, "max_new_tokens": max_new_tokens, "drawings": drawings or None}
    if wrong := [name for name, count in counts.items() if count is not None and count < 1]:
        raise InputError(f"`{wrong[0]}` cannot be {counts[wrong[0]]}.")
    if output is not None:
        check_report_path(Path(output).expanduser(), overwrite)
    chosen = named_metrics(metrics or [])
    checkpoints = [*([] if compare is None else [Checkpoint.find(compare)]), Checkpoint.find(model, revision)]
    settings = {"longest_edge": longest_edge, "num_frames": num_frames, "fps": fps}
    processors = [checkpoint.processor(**settings) for checkpoint in checkpoints]

    data_name = str(data) if isinstance(data, str | os.PathLike) else "the data set"
    rows = read_data(data, answers=needed_answers(chosen), evaluating=True, **data_options).rows
    rows = rows.take(min(limit or len(rows), len(rows)))
    checked = [checked_rows(rows, data_name, processor, max_length) for processor in processors]
    examples = [Example.of(row) for row in checked[0].data]
    check_each_applies(chosen, examples, data_name)

    evaluations, drawn = [], []
    for checkpoint, processor, fit in zip(checkpoints, processors, checked, strict=True):
        load = checkpoint.model if checkpoint.loaded else checkpoint.inference_model  # as for `ask` and batch runs
        loaded = load(device, dtype, bits, draws=fit.draws)
        predictor = Predictor(loaded, processor, batch_size or batch_size_for(fit.max_tokens), max_length, True)
        predictions = predictor.predict(examples, max_new_tokens)
        evaluations.append(Evaluation.of(checkpoint.name or "the model", predictions, examples, chosen))
        drawn.append(predictor.drawings(examples, drawings))
        del loaded, predictor
        gc.collect()  # one model at a time, and a model refers to itself
    report = Report(data_name, examples, evaluations, drawn)
    if output is not None:
        report.save(output, overwrite)
    return report
