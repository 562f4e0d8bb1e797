"""`ask`, `chat` and `point`."""

import shlex
import sys
from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

import typer

from ..hub.defaults import DEFAULT_MODEL, DEFAULT_POINTING_MODEL
from .options import (
    Bits,
    Compile,
    Device,
    Dtype,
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
    tensor_parallel: TensorParallel = 1,
) -> None:
    """Answer one question, about any number of pictures."""
    from ..generation.chat import Chat
    from ..hub.loading import Checkpoint
    from ..parallel.commands import sharded_model
    from ..processing.images import read_picture

    images = [read_picture(picture) for picture in pictures or []]
    checkpoint = Checkpoint.find(model)
    conversation = Chat(None, checkpoint.processor(longest_edge=longest_edge), system, think)
    conversation.encode(question, images)  # a prompt that cannot work is refused before the weights load
    conversation.model = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=False, compile=compile)
    show(conversation.stream(question, images, **answer_options(max_new_tokens, temperature)))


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
    from ..processing.images import read_picture

    pending = [read_picture(picture) for picture in pictures or []]
    checkpoint = Checkpoint.find(model)
    processor = checkpoint.processor(longest_edge=longest_edge)
    loaded = checkpoint.model(device, dtype, bits, draws=False, compile=compile)
    conversation = Chat(loaded, processor, system, think, **answer_options(max_new_tokens, temperature))
    print(CHAT_HELP, file=sys.stderr)
    while (line := read_line()) not in ("/exit", "/quit"):
        command, _, rest = line.partition(" ")
        try:
            if command == "/image":
                whole_name = Path(rest).expanduser().is_file()  # as typed, spaces and all
                pending += [read_picture(name) for name in ([rest] if whole_name else shlex.split(rest))]
            elif line == "/reset":
                conversation.reset()
                pending = []
            elif line:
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

    image = read_picture(picture)
    if output is not None:
        check_image_output(output, overwrite)
    checkpoint = Checkpoint.find(model)
    conversation = Chat(checkpoint.model(device, dtype, bits, draws=False, compile=compile), checkpoint.processor())
    answer = conversation.ask(f"Point to {what}", image, **answer_options(max_new_tokens, None))
    points = parse_points(answer, image.size)
    for found in points:
        print(f"{found.x:.1f}\t{found.y:.1f}\t{found.label}")
    if not points:
        print(f"No points. The model said: {answer}", file=sys.stderr)
    if output is not None:
        draw_points(image, points).save(output)


def answer_options(max_new_tokens: int | None, temperature: float | None) -> dict[str, Any]:
    length = {} if max_new_tokens is None else {"max_new_tokens": max_new_tokens}
    if temperature is None:
        return length
    return length | ({"do_sample": True, "temperature": temperature} if temperature else {"do_sample": False})


def read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def show(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)
    print()
