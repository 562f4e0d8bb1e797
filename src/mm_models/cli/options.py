"""The options that several commands share."""

import csv
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from ..errors import InputError, checked_device

Model = Annotated[str, typer.Option(help="A Hub name, a folder, or an adapter's folder.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit of the model's Hub repository.")]
Device = Annotated[
    str | None, typer.Option(help="cpu, cuda, cuda:1, mps...", show_default="the best", callback=checked_device)
]
Dtype = Annotated[
    Literal["float32", "bfloat16", "float16"] | None, typer.Option(show_default="bfloat16 on a GPU, float32 on a CPU")
]
Bits = Annotated[
    Any,
    typer.Option(
        parser=lambda text: int(text) if text.isdecimal() else text,
        metavar="8|4|fp8",
        help="Load the weights with fewer bits; fp8 also multiplies in them. This approximates.",
    ),
]
JsonSchema = Annotated[str | None, typer.Option(help="A JSON schema, or its file, that the answer must follow.")]
CHOICES_HELP = "Give the likeliest of these answers, and its probability. One that holds a comma goes in double quotes."
Choices = Annotated[str | None, typer.Option(metavar="A,B,...", help=CHOICES_HELP)]
LongestEdge = Annotated[int | None, typer.Option(min=1, help="Lower pictures to this many pixels, for speed.")]
NumFrames = Annotated[
    int | None, typer.Option(min=1, help="Frames of a video, at most. With it, any model sees them as pictures.")
]
Fps = Annotated[float | None, typer.Option(help="Frames for each second of a video, up to --num-frames.")]
Size = Annotated[str | None, typer.Option(help="Of drawings: WIDTHxHEIGHT, or one number for a square.")]
Guidance = Annotated[float | None, typer.Option(min=0, help="Of drawings.", show_default="the authors'")]
Steps = Annotated[int | None, typer.Option(min=1, help="Of BAGEL's flow.", show_default="the authors'")]
MaxNewTokens = Annotated[int | None, typer.Option(min=1, show_default="512")]
Think = Annotated[bool, typer.Option("--think", help="Let BAGEL think first.")]
TensorParallel = Annotated[
    int, typer.Option(min=1, help="Split the model between this many GPUs. Start it with torchrun or deepspeed.")
]
Overwrite = Annotated[bool, typer.Option("--overwrite", help="Replace the output if it exists.")]
Push = Annotated[str | None, typer.Option(metavar="REPOSITORY", help="Then upload the folder to this Hub repository.")]
Private = Annotated[
    bool | None, typer.Option("--private/--public", help="Who sees a new repository.", show_default="private")
]


def schema_text(value: str) -> str | bytes:
    """The value of --json-schema is the schema itself, or its file."""
    return value if value.lstrip().startswith("{") else Path(value).expanduser().read_bytes()


def listed_choices(value: str | None) -> list[str] | None:
    """The value of --choices is one line of CSV."""
    try:
        return None if value is None else [text.strip() for text in next(csv.reader([value], skipinitialspace=True))]
    except csv.Error:
        raise InputError("--choices takes one line, such as cat,dog.") from None


def check_image_output(path: Path, overwrite: bool) -> None:
    """Fail before the slow part rather than after it."""
    from PIL import Image

    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise InputError(f"Cannot write a picture to {path}. Give it an extension such as .png or .jpg.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists. Choose another --output, or pass --overwrite.")
    path.parent.mkdir(parents=True, exist_ok=True)
