"""The `mm-models` command."""

import os
import sys
from contextlib import redirect_stdout
from io import StringIO
from pickle import UnpicklingError
from typing import Any

import typer
from safetensors import SafetensorError
from typer.core import TyperCommand

from ..errors import CheckpointError, InputError
from .ask import ask, chat, point
from .draw import draw
from .evaluate import evaluate
from .export import export
from .finetune import finetune

# What a wrong name, file, option or installation raises. Anything else is our fault, and keeps its traceback.
MISTAKES = (InputError, OSError, ImportError, CheckpointError, SafetensorError, UnpicklingError)


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # or the help would show a flag as if it took a value


app = typer.Typer(
    help="Ask, draw and fine-tune with Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (ask, chat, draw, point, finetune, evaluate, export):
    app.command(cls=Command)(command)


def main() -> None:
    # The deepspeed launcher puts this before the command.
    arguments = sys.argv[2:] if "".join(sys.argv[1:2]).startswith("--local_rank=") else sys.argv[1:]
    try:
        with redirect_stdout(sys.stdout if os.environ.get("RANK", "0") == "0" else StringIO()):
            app(arguments, prog_name="mm-models")
    except MISTAKES as error:
        if os.environ.get("MM_MODELS_TRACEBACK"):
            raise
        sys.exit(one_line(error))


def one_line(error: BaseException) -> str:
    return f"Error: {' '.join(str(error).split())}"
