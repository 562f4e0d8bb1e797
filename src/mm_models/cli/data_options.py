"""The options that say how to read a data set."""

from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from ..errors import InputError

COLUMN_HELP = "OURS=YOURS, such as image=photo, or YOURS= to leave it unread. May be repeated."
ROOT_HELP = "Where picture paths start, or a folder outside the data's that they lead to. May be repeated."

Data = Annotated[str, Argument(help="A JSON(L), CSV, TSV, Excel or Parquet file, a folder, or a Hub name.")]
Task = Annotated[str | None, Option(metavar="caption|draw", help="What captions teach. Other rows do not need it.")]
Split = Annotated[str | None, Option(help="A split, or a workbook's sheet.", show_default="train; test to evaluate")]
ImageRoot = Annotated[list[Path] | None, Option(help=ROOT_HELP, show_default="the data's folder")]
Columns = Annotated[list[str] | None, Option(help=COLUMN_HELP)]
PointUnit = Annotated[str | None, Option(help="What points count in: pixels, percent, fraction or thousandths.")]
Encoding = Annotated[str | None, Option(help="Of text files that are not Unicode, such as cp1252.")]
MaxLength = Annotated[int | None, Option(min=1, help="Cut longer rows to this many tokens.")]


def data_keywords(flags: dict[str, Any]) -> dict[str, Any]:
    """A command's flags, with the repeated ones as `load_conversations` takes them."""
    pairs = flags["column"] or []
    if malformed := [pair for pair in pairs if "=" not in pair]:
        raise InputError(f"--column must look like image=photo, not {malformed[0]!r}.")
    columns = {ours: theirs or None for ours, theirs in (pair.split("=", 1) for pair in pairs)}
    keywords = {name: value for name, value in flags.items() if name != "column"}
    return keywords | {"columns": columns, "image_root": flags["image_root"] or None}
