"""`evaluate`."""

import sys
from itertools import count
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL
from .data_options import Columns, Data, Encoding, ImageRoot, MaxLength, PointUnit, Split, Task, reading_options
from .options import Bits, Device, Dtype, LongestEdge, Model, Overwrite


def evaluate(
    data: Data,
    model: Model = DEFAULT_MODEL,
    task: Task = None,
    output: Annotated[Path | None, typer.Option(help="The sheet.", show_default="a new evaluation.html")] = None,
    limit: Annotated[int | None, typer.Option(min=1, help="Use only the first rows.")] = None,
    drawings: Annotated[int, typer.Option(min=0, help="How many picture answers to draw for the sheet.")] = 4,
    batch_size: Annotated[int | None, typer.Option(min=1, show_default="4, fewer for long rows")] = None,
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
    """Measure loss and exact match, and write a sheet of the pictures with their answers."""
    from ..data.load import load_conversations
    from ..hub.loading import Checkpoint
    from ..training.evaluation import drawn_answers, evaluate_rows
    from ..training.features import LastImages
    from ..training.rows import checked_rows
    from ..training.sheet import answer_sheet

    sheet = sheet_path(output, overwrite)
    checkpoint = Checkpoint.find(model)
    processor = checkpoint.processor(longest_edge=longest_edge)
    conversations = load_conversations(data, **reading_options(task, split, image_root, column, point_unit, encoding))
    rows = checked_rows(conversations.take(min(limit or sys.maxsize, len(conversations))), data, processor, max_length)
    sheet.parent.mkdir(parents=True, exist_ok=True)
    loaded = checkpoint.model(device, dtype, bits, draws=rows.draws)
    loaded.model.feature_store = LastImages()
    size = batch_size or rows.batch_size
    evaluation = evaluate_rows(loaded, processor, rows.data, size, max_length, progress_bar=True)
    print(f"{len(rows.data)} rows: {evaluation}", flush=True)
    try:
        drawn = drawn_answers(loaded, processor, rows.data, drawings)
    except ValueError as error:
        drawn = {}
        print(f"The sheet has no drawings. {error}", file=sys.stderr)
    sheet.write_text(answer_sheet(f"{model} on {data}", rows.data, evaluation, drawn), encoding="utf-8")
    print(f"Sheet: {sheet}")


def sheet_path(output: Path | None, overwrite: bool) -> Path:
    if output is None:
        names = (Path("evaluation.html" if number == 1 else f"evaluation-{number}.html") for number in count(1))
        return next(path for path in names if (overwrite and path.is_file()) or not path.exists())
    if output.suffix.lower() not in (".html", ".htm"):
        raise InputError(f"The sheet is a web page, so {output} should end in .html.")
    if output.is_dir() or (output.exists() and not overwrite):
        raise InputError(f"{output} exists. Choose another --output, or pass --overwrite.")
    return output
