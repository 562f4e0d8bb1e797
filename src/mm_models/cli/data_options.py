"""The options that say how to read a data set."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError


class CaptionTask(StrEnum):
    caption = "caption"
    draw = "draw"


class Unit(StrEnum):
    pixels = "pixels"
    percent = "percent"
    fraction = "fraction"
    thousandths = "thousandths"


Data = Annotated[str, typer.Argument(help="A JSON(L), CSV, TSV, Excel or Parquet file, a folder, or a Hub name.")]
Task = Annotated[CaptionTask | None, typer.Option(help="What captions teach. Other rows do not need it.")]
Split = Annotated[str | None, typer.Option(show_default="train, or the only one")]
ImageRoot = Annotated[Path | None, typer.Option(help="Where picture paths start.", show_default="the data's folder")]
Columns = Annotated[
    list[str] | None,
    typer.Option(help="OURS=YOURS, such as image=photo, or YOURS= to leave it unread. May be repeated."),
]
PointUnit = Annotated[Unit | None, typer.Option(help="What points and boxes count in.", show_default="pixels")]
Encoding = Annotated[str | None, typer.Option(help="Of text files that are not Unicode.", show_default="guessed")]
MaxLength = Annotated[int | None, typer.Option(min=1, help="Cut longer rows to this many tokens.")]


def reading_options(
    task: CaptionTask | None,
    split: str | None,
    image_root: Path | None,
    columns: list[str] | None,
    point_unit: Unit | None = None,
    encoding: str | None = None,
) -> dict[str, Any]:
    """The keywords of `load_conversations`."""
    if malformed := [column for column in columns or [] if "=" not in column]:
        raise InputError(f"--column must look like image=photo, not {malformed[0]!r}.")
    renames = {ours: theirs or None for ours, theirs in (column.split("=", 1) for column in columns or [])}
    return {
        "task": task and task.value,
        "split": split,
        "image_root": image_root,
        "columns": renames,
        "point_unit": point_unit and point_unit.value,
        "encoding": encoding,
    }
