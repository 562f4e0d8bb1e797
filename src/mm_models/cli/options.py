"""The options that several commands share."""

import csv
from pathlib import Path
from typing import Annotated, Any, Literal

from typer import Argument, Option

from ..errors import InputError, checked_device

AUTHORS = "the authors'"
BEST_OF_HELP = "Draw this many, and keep what the model itself judges best."
METRIC_NAMES = (
    "exact_match, json, points, anls, cer, vqa_accuracy, relaxed_accuracy, pope, or FILE.py:FUNCTION. "
    "For drawings also judge, judge:MODEL, or the name of a scorer like CLIP. May be repeated."
)

Model = Annotated[str, Option(help="A Hub name, a folder, or an adapter's folder.")]
Revision = Annotated[str | None, Option(help="A branch, tag or commit of the model's Hub repository.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda, cuda:1, mps...", show_default="the best", callback=checked_device)
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None, Option(show_default="bfloat16 on a GPU, float32 on a CPU")
]
Bits = Annotated[
    Any,
    Option(
        parser=lambda text: int(text) if text.isdecimal() else text,
        metavar="8|4|fp8",
        help="Load the weights with fewer bits; fp8 also multiplies in them. This approximates.",
    ),
]
JsonSchema = Annotated[str | None, Option(help="A JSON schema, or its file, that the answer must follow.")]
CHOICES_HELP = "Give the likeliest of these answers, and its probability. One that holds a comma goes in double quotes."
Choices = Annotated[str | None, Option(metavar="A,B,...", help=CHOICES_HELP)]
LongestEdge = Annotated[int | None, Option(min=1, help="Lower pictures to this many pixels, for speed.")]
NumFrames = Annotated[
    int | None, Option(min=1, help="Frames of a video, at most. With it, any model sees them as pictures.")
]
Fps = Annotated[float | None, Option(help="Frames for each second of a video, up to --num-frames.")]
Size = Annotated[str | None, Option(help="Of drawings: WIDTHxHEIGHT, or one number for a square.")]
Guidance = Annotated[float | None, Option(min=0, help="Of drawings.", show_default=AUTHORS)]
Steps = Annotated[int | None, Option(min=1, help="Of BAGEL's flow.", show_default=AUTHORS)]
MaxNewTokens = Annotated[int | None, Option(min=1, show_default="512")]
System = Annotated[str | None, Option(help="A system message.")]
Temperature = Annotated[float | None, Option(min=0, help="0 is greedy.", show_default=AUTHORS)]
Metrics = Annotated[list[str] | None, Option(help=METRIC_NAMES, show_default="what suits each row")]
AnswerTokens = Annotated[int | None, Option(min=1, show_default="512, or twice the expected answer's")]
VqDecoder = Annotated[str | None, Option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")]
Think = Annotated[bool, Option("--think", help="Let BAGEL think first.")]
TensorParallel = Annotated[
    int, Option(min=1, help="Split the model between this many GPUs. Start it with torchrun or deepspeed.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the output if it exists.")]
Push = Annotated[str | None, Option(metavar="REPOSITORY", help="Then upload the folder to this Hub repository.")]
Private = Annotated[
    bool | None, Option("--private/--public", help="Who sees a new repository.", show_default="private")
]

# How to read a data set.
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


def listed_choices(value: str | None) -> list[str] | None:
    """The value of --choices is one line of CSV."""
    try:
        return None if value is None else [text.strip() for text in next(csv.reader([value], skipinitialspace=True))]
    except csv.Error:
        raise InputError("--choices takes one line, such as cat,dog.") from None
