"""`ask`, `chat` and `point`."""

import os
import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated

import typer

from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL, DEFAULT_POINTING_MODEL
from .options import (
    Bits,
    Compile,
    Device,
    Dtype,
    JsonSchema,
    LongestEdge,
    MaxNewTokens,
    Model,
    Overwrite,
    TensorParallel,
    Think,
    check_image_output,
)

Pictures = Annotated[list[str] | None, typer.Argument(help="Paths or URLs.")]
System = Annotated[str | None, typer.Option(help="A system message.")]
Temperature = Annotated[float | None, typer.Option(min=0, help="0 is greedy.", show_default="the authors'")]

CHAT_HELP = "/image PATH... adds pictures to your next message, /reset starts again, /exit leaves."


def ask(
    question: str,
    pictures: Annotated[list[str] | None, typer.Argument(help="Paths or URLs of pictures and PDFs.")] = None,
    model: Model = DEFAULT_MODEL,
    system: System = None,
    think: Think = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    longest_edge: LongestEdge = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
    tensor_parallel: TensorParallel = 1,
    json_schema: JsonSchema = None,
    pages: Annotated[str | None, typer.Option(help="Of each PDF, such as 1,4-6.", show_default="all")] = None,
) -> None:
    """Answer one question, about any number of pictures."""
    from ..generation.chat import Chat
    from ..generation.prompt import read_prompt
    from ..hub.loading import Checkpoint
    from ..parallel.commands import sharded_model
    from ..processing.messages import user_message
    from ..processing.pdf import is_pdf, page_numbers, pictures_in
    from .answering import answer_options, answering_processor, tower_progress

    if folders := [name for name in pictures or [] if os.path.isdir(os.path.expanduser(name))]:  # noqa: PTH111, PTH112
        command = shlex.join(["mm-models", "batch", folders[0], "--prompt", question, "--output", "answers.csv"])
        raise InputError(f"{folders[0]} is a folder. To ask about each of its pictures, run: {command}")
    if pages is not None and not any(map(is_pdf, pictures or [])):
        raise InputError("--pages is for a PDF, but none was given.")
    chosen = None if pages is None else page_numbers(pages)
    sources = [source for picture in pictures or [] for source in pictures_in(picture, chosen)]
    checkpoint = Checkpoint.find(model)
    options = answer_options(max_new_tokens, temperature, json_schema)
    processor = answering_processor(checkpoint, longest_edge, device) if sources else checkpoint.processor()
    images = processor.read_images(sources)
    opening = [{"role": "system", "content": system}] if system else []
    read_prompt(processor, [*opening, user_message(question, images)], think)  # refused before the weights load
    loaded = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=False, compile=compile)
    with tower_progress(loaded):
        show(Chat(loaded, processor, system, think).stream(question, images, **options))


def chat(
    pictures: Pictures = None,
    model: Model = DEFAULT_MODEL,
    system: System = None,
    think: Think = False,
    max_new_tokens: MaxNewTokens = None,
    temperature: Temperature = None,
    longest_edge: LongestEdge = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
) -> None:
    """Talk with a model. Pictures may join at any turn."""
    from ..generation.chat import Chat
    from ..hub.loading import Checkpoint
    from .answering import answer_options, answering_processor, tower_progress

    checkpoint = Checkpoint.find(model)
    processor = answering_processor(checkpoint, longest_edge, device)
    pending = processor.read_images(pictures or [])
    loaded = checkpoint.inference_model(device, dtype, bits, draws=False)
    conversation = Chat(loaded, processor, system, think, **answer_options(max_new_tokens, temperature))
    print(CHAT_HELP, file=sys.stderr)
    while (line := read_line()) not in ("/exit", "/quit"):
        command, _, rest = line.partition(" ")
        try:
            if command == "/image":
                whole_name = Path(rest).expanduser().is_file()  # as typed, spaces and all
                pending += processor.read_images([rest] if whole_name else shlex.split(rest))
            elif line == "/reset":
                conversation.reset()
                pending = []
            elif line:
                with tower_progress(loaded):
                    show(conversation.stream(line, pending))
                pending = []
        except (ValueError, OSError) as error:
            print(f"Error: {error}", file=sys.stderr)
        except KeyboardInterrupt:  # ends the answer, not the chat
            pending = []
            print()


def point(
    what: Annotated[str, typer.Argument(help='For example "the cups".')],
    picture: str,
    output: Annotated[Path | None, typer.Option(help="Save the picture with the points marked.")] = None,
    model: Model = DEFAULT_POINTING_MODEL,
    overwrite: Overwrite = False,
    max_new_tokens: MaxNewTokens = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
) -> None:
    """Find things in a picture, and print each as x and y in pixels."""
    from ..generation.chat import Chat
    from ..hub.loading import Checkpoint
    from ..processing.images import read_picture
    from ..processing.points import draw_points, parse_points
    from .answering import answer_options, answering_processor, tower_progress

    image = read_picture(picture)
    if output is not None:
        check_image_output(output, overwrite)
    checkpoint = Checkpoint.find(model)
    processor = answering_processor(checkpoint, None, device)
    loaded = checkpoint.inference_model(device, dtype, bits, draws=False)
    with tower_progress(loaded):
        answer = Chat(loaded, processor).ask(f"Point to {what}", image, **answer_options(max_new_tokens, None))
    points = parse_points(answer, image.size)
    for found in points:
        print(f"{found.x:.1f}\t{found.y:.1f}\t{found.label}")
    if not points:
        print(f"No points. The model said: {answer}", file=sys.stderr)
    if output is not None:
        draw_points(image, points).save(output)


def read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
