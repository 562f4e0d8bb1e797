"""The options that say how to read a data set."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated, Any

import typer

from ..errors import InputError


class CaptionTask(StrEnum):
    caption = "caption"
    draw = "draw"


Data = Annotated[str, typer.Argument(help="A JSON, JSON Lines, CSV, TSV or Parquet file, a folder, or a Hub name.")]
Task = Annotated[CaptionTask | None, typer.Option(help="What captions teach. Other rows do not need it.")]
Split = Annotated[str | None, typer.Option(show_default="train, or the only one")]
ImageRoot = Annotated[Path | None, typer.Option(help="Where picture paths start.", show_default="the data's folder")]
Columns = Annotated[list[str] | None, typer.Option(help="OURS=YOURS, such as image=photo. May be repeated.")]
MaxLength = Annotated[int | None, typer.Option(min=1, help="Cut longer rows to this many tokens.")]


def reading_options(
    task: CaptionTask | None, split: str | None, image_root: Path | None, columns: list[str] | None
) -> dict[str, Any]:
    """The keywords of `load_conversations`."""
    if malformed := [column for column in columns or [] if "=" not in column]:
        raise InputError(f"--column must look like image=photo, not {malformed[0]!r}.")
    renames = dict(column.split("=", 1) for column in columns or [])
    return {"task": task and task.value, "split": split, "image_root": image_root, "columns": renames}
