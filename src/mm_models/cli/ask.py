"""`ask`, `chat` and `point`."""

import os
import shlex
import sys
from contextlib import closing
from itertools import chain, count
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL, DEFAULT_POINTING_MODEL
from . import options
from .reporting import is_first_rank, logger

if TYPE_CHECKING:
    from ..engine.chat import Chat

Pictures = Annotated[list[str] | None, typer.Argument(help="Paths or URLs of pictures, documents and videos.")]


def ask(
    question: str,
    pictures: Pictures = None,
    model: options.Model = DEFAULT_MODEL,
    revision: options.Revision = None,
    system: options.System = None,
    think: options.Think = False,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    tensor_parallel: options.TensorParallel = 1,
    json_schema: options.JsonSchema = None,
    choices: options.Choices = None,
    pages: Annotated[str | None, typer.Option(help="Of each document, such as 1,4-6.", show_default="all")] = None,
) -> None:
    """Answer one question, about any number of pictures or videos."""
    from ..engine.chat import Chat
    from ..engine.engine import Engine
    from ..engine.prompt import read_prompt
    from ..engine.scoring import checked_choices, refuse_beside_choices
    from ..generation.structured import plain_schema
    from ..hub.loading import Checkpoint
    from ..parallel.sharding import sharded_model
    from ..processing.messages import user_message
    from ..processing.pages import read_chosen_pages

    if folders := [name for name in pictures or [] if os.path.isdir(os.path.expanduser(name))]:  # noqa: PTH111, PTH112
        command = shlex.join(["mm-models", "batch", folders[0], "--prompt", question, "--output", "answers.csv"])
        raise InputError(f"{folders[0]} is a folder. To ask about each of its pictures, run: {command}")
    sources = read_chosen_pages(pictures or [], pages)
    schema = plain_schema(json_schema)
    answering = {"max_new_tokens": max_new_tokens, "temperature": temperature, "json_schema": schema}
    if choices is not None:
        labels = checked_choices(options.listed_choices(choices))
        refuse_beside_choices(think=think, **answering)
    checkpoint = Checkpoint.find(model, revision)
    processor = checkpoint.processor(longest_edge=longest_edge, num_frames=num_frames, fps=fps)
    images = processor.read_images(sources)
    opening = [{"role": "system", "content": system}] if system else []
    messages = [*opening, user_message(question, images)]
    read_prompt(processor, messages, think)  # refused before the weights load
    loaded = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=False)
    if choices is None:
        show_answer(Chat(loaded, processor, system, think, **answering), question, images)
        return
    with Engine(loaded, processor, max_batch_size=1) as engine:
        choice = engine.choose(messages, labels).result()
    print(f"{choice.text}\t{choice.probability:.4f}")


def chat(
    pictures: Pictures = None,
    model: options.Model = DEFAULT_MODEL,
    revision: options.Revision = None,
    system: options.System = None,
    think: options.Think = False,
    max_new_tokens: options.MaxNewTokens = None,
    temperature: options.Temperature = None,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    drawing_weights: Annotated[bool, typer.Option(help="BAGEL needs them for /draw, and twice the memory.")] = False,
) -> None:
    """Talk with a model. Pictures may join at any turn, and some models draw them."""
    from ..engine.chat import Chat
    from ..hub.loading import Checkpoint

    checkpoint = Checkpoint.find(model, revision)
    processor = checkpoint.processor(longest_edge=longest_edge, num_frames=num_frames, fps=fps)
    pending = processor.read_images(pictures or [])
    loaded = checkpoint.inference_model(device, dtype, bits, draws=drawing_weights)
    conversation = Chat(loaded, processor, system, think, max_new_tokens=max_new_tokens, temperature=temperature)
    print("/image PATH... adds pictures to your next message, /reset starts again, /exit leaves.", file=sys.stderr)
    if processor.can_draw:
        print("/draw TEXT answers with a picture, and saves it in this folder.", file=sys.stderr)
    while (line := read_line()) not in ("/exit", "/quit"):
        command, _, rest = line.partition(" ")
        known = len(conversation.messages)
        try:
            if command == "/image":
                whole_name = Path(rest).expanduser().is_file()  # as typed, spaces and all
                pending += processor.read_images([rest] if whole_name else shlex.split(rest))
            elif command == "/draw":
                show_drawing(conversation, rest, pending)
            elif line == "/reset":
                conversation.reset()
                pending = []
            elif line:
                show_answer(conversation, line, pending)
        except (ValueError, OSError) as error:
            logger.error(error)
        except KeyboardInterrupt:  # ends the answer, not the chat
            print()
        if len(conversation.messages) > known:  # after a turn that failed, its pictures still wait
            pending = []


def point(
    what: Annotated[str, typer.Argument(help='For example "the cups".')],
    picture: str,
    output: Annotated[Path | None, typer.Option(help="Save the picture with the points marked.")] = None,
    model: options.Model = DEFAULT_POINTING_MODEL,
    revision: options.Revision = None,
    overwrite: options.Overwrite = False,
    max_new_tokens: options.MaxNewTokens = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
) -> None:
    """Find things in a picture, and print each as x and y in pixels."""
    from ..engine.chat import Chat
    from ..generation.png_record import check_image_output
    from ..hub.loading import Checkpoint
    from ..processing.images import read_picture
    from ..processing.points import draw_points, parse_points

    image = read_picture(picture)
    if output is not None:
        check_image_output(output, overwrite)
    checkpoint = Checkpoint.find(model, revision)
    processor = checkpoint.processor()
    conversation = Chat(checkpoint.inference_model(device, dtype, bits, draws=False), processor)
    answer = conversation.ask(f"Point to {what}", image, max_new_tokens=max_new_tokens)
    points = parse_points(answer, image.size)
    for found in points:
        print(f"{found.x:.1f}\t{found.y:.1f}\t{found.label}")
    if not points:
        logger.info(f"No points. The model said: {answer!r}")
    say_if_cut(conversation)
    if output is not None:
        draw_points(image, points).save(output)


def read_line() -> str:
    try:
        return input("> " if sys.stdin.isatty() else "").strip()
    except EOFError:
        return "/exit"


def show_answer(conversation: "Chat", text: str, images: Any) -> None:
    with closing(conversation.stream(text, images)) as pieces:
        with Console(stderr=True, quiet=not is_first_rank()).status("Reading the prompt"):
            first = next(pieces, "")
        for piece in chain([first], pieces):
            print(piece, end="", flush=True)
    print()
    say_if_cut(conversation)


def show_drawing(conversation: "Chat", text: str, images: Any) -> None:
    from ..generation.answers import unwrapped
    from ..generation.png_record import check_image_output

    if not text.strip():
        raise InputError("Say what to draw, as in: /draw a pear")
    config = unwrapped(conversation.model).config
    if any(getattr(config, name) == value for name, value in config.without_drawing.items()):
        raise InputError("This model was loaded without the half that draws. Start again with --drawing-weights.")
    path = next(path for number in count(1) if not (path := Path(f"drawn-{number}.png")).exists())
    check_image_output(path, overwrite=False)
    conversation.draw(text, images, progress_bar=sys.stderr.isatty()).save(path)
    for thought in (conversation.last_drawing and conversation.last_drawing.thoughts) or []:
        print(thought, file=sys.stderr)
    print(path)


def say_if_cut(conversation: "Chat") -> None:
    from ..generation.answers import unwrapped

    if (answer := conversation.last_answer) and answer.finish_reason == "length":
        has_room = answer.prompt_tokens + answer.completion_tokens < unwrapped(conversation.model).config.context_length
        remedy = "Raise `max_new_tokens`." if has_room else "The model's context is full: ask with less."
        logger.info(f"The answer was cut after {answer.completion_tokens} tokens. {remedy}")
