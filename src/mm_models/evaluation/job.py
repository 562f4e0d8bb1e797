"""`evaluate`, from the names of the data and the model to the report."""

import gc
import os
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from ..data.load import read_data
from ..errors import InputError, require_extra
from ..generation.drawing_request import drawing_settings
from ..hub.defaults import DEFAULT_MODEL
from ..hub.estimate import batch_size_for
from ..hub.loading import Checkpoint, ModelSource
from .drawings import PICTURES_PER_PROMPT, Gallery, check_drawing
from .examples import Example, checked_rows
from .picture_metrics import OwnModel
from .predictions import Predictor
from .report import Report, check_report_path
from .scores import Evaluation
from .selection import chosen_metrics

SHOWN_DRAWINGS = 4


def evaluate(
    data: Any,
    *,
    model: ModelSource = DEFAULT_MODEL,
    compare: ModelSource | None = None,
    metrics: Iterable[str | Callable[..., object]] | None = None,
    output: str | os.PathLike[str] | None = None,
    overwrite: bool = False,
    limit: int | None = None,
    drawings: int | None = None,
    count: int | None = None,
    size: str | None = None,
    guidance: float | None = None,
    image_guidance: float | None = None,
    steps: int | None = None,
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
    """Answer every row greedily and score the answers, or draw every prompt and score the pictures.

    Args:
        data: Whatever `load_conversations` takes. If it has a test split, that is the one scored.
        model: A Hub name, a folder, an adapter's folder, or a loaded `(model, processor)`.
        compare: A second model, to show beside it. They are loaded one at a time.
        metrics: `"exact_match"`, `"json"`, `"points"`, `"anls"`, `"cer"`, `"vqa_accuracy"`,
            `"relaxed_accuracy"`, `"pope"`, or functions that take `answer` and any of `expected`, `accepted`,
            `prompt`, `images` and `row`. By default, those that suit the expected answers. For drawings: `"judge"`,
            `"judge:MODEL"`, the name of a scorer like CLIP, or functions that take `image`.
        output: An HTML file to save the report to.
        overwrite: Replace a report that exists.
        limit: Use only so many rows, from the first.
        drawings: How many picture answers to draw for the report, where no metric scores them. By default 4.
        count: How many pictures to draw and score for each prompt. By default 4.
        size: Of the drawings, as `"WIDTHxHEIGHT"` or one number.
        guidance: Their `guidance_scale`. By default the authors'.
        image_guidance: Their `image_guidance_scale`.
        steps: Of BAGEL's flow.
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
    counts |= {"count": count, "steps": steps}
    if wrong := [name for name, value in counts.items() if value is not None and value < 1]:
        raise InputError(f"`{wrong[0]}` cannot be {counts[wrong[0]]}.")
    if output is not None:
        check_report_path(Path(output).expanduser(), overwrite)
    chosen = chosen_metrics(metrics or [])
    if (drawings if chosen.of_pictures else count) is not None:
        raise InputError("`count` is for metrics that score pictures, and `drawings` for a report without them.")
    scales = {"guidance_scale": guidance, "image_guidance_scale": image_guidance}
    drawing = drawing_settings(size, **scales, num_inference_steps=steps)
    checkpoints = [*([] if compare is None else [Checkpoint.find(compare)]), Checkpoint.find(model, revision)]
    settings = {"longest_edge": longest_edge, "num_frames": num_frames, "fps": fps}
    processors = [checkpoint.processor(**settings) for checkpoint in checkpoints]

    # One judge for both models, which no adapter's training has touched.
    judge = OwnModel(partial(checkpoints[0].base().model, device, dtype, bits, draws=False), processors[0])

    data_name = str(data) if isinstance(data, str | os.PathLike) else "the data set"
    options = chosen.reading(data_options)
    rows = read_data(data, evaluating=True, **options).rows
    rows = rows.take(min(limit or len(rows), len(rows)))
    check = partial(chosen.check_row, judge=judge.processor)
    checked = [checked_rows(rows, data_name, own, max_length, check, options["task"]) for own in processors]
    examples = [Example.of(row) for row in checked[0].data]
    chosen.check_each_applies(examples, data_name)
    if drawing and not (checked[0].draws and drawings != 0):
        raise InputError("`size`, `guidance`, `image_guidance` and `steps` are for drawings, and none are asked for.")
    for checkpoint, processor in zip(checkpoints, processors, strict=True) if drawing or chosen.of_pictures else ():
        check_drawing(checkpoint.skeleton(), processor, drawing, examples)

    with TemporaryDirectory() as folder:
        predictions, drawn, galleries = [], [], []
        for index, (checkpoint, processor, fit) in enumerate(zip(checkpoints, processors, checked, strict=True)):
            load = checkpoint.model if checkpoint.loaded else checkpoint.inference_model  # as for `ask` and batch runs
            loaded = load(device, dtype, bits, draws=fit.draws)
            rows_at_once = batch_size or batch_size_for(fit.max_tokens)
            predictor = Predictor(loaded, processor, rows_at_once, max_length, True, drawing)
            predictions.append(predictor.predict(examples, max_new_tokens))
            if chosen.of_pictures:
                galleries.append(Gallery(examples, count or PICTURES_PER_PROMPT, Path(folder, str(index)), True))
                galleries[-1].draw(loaded, processor, drawing)
            else:
                drawn.append(predictor.drawings(examples, SHOWN_DRAWINGS if drawings is None else drawings))
            del loaded, predictor
            gc.collect()  # one model at a time, and a model refers to itself
        for metric in chosen.of_pictures:
            scorer = metric.load(judge, device)
            for gallery in galleries:
                gallery.score(metric.name, scorer)
            del scorer
            gc.collect()
        for index, gallery in enumerate(galleries):
            predictions[index] = gallery.added_to(predictions[index])
    evaluations = [
        Evaluation.of(checkpoint.name or "the model", own, examples, chosen.of_answers)
        for checkpoint, own in zip(checkpoints, predictions, strict=True)
    ]
    report = Report(data_name, examples, evaluations, drawn)
    if output is not None:
        report.save(output, overwrite)
    return report
