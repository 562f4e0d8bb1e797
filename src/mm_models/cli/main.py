"""The `mm-models` command."""

import os
import sys
from typing import Any

import typer
from typer.core import TyperCommand

from ..errors import InputError
from .ask import ask, chat, point
from .batch import batch
from .draw import draw
from .evaluate import evaluate
from .export import export
from .finetune import finetune
from .info import info
from .reporting import explanation, one_line, plain_warnings, printed_log
from .serve import serve


class Command(TyperCommand):
    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        super().__init__(*arguments, **keywords)
        for parameter in self.params:
            if getattr(parameter, "is_flag", False):
                parameter.metavar = ""  # or the help would show a flag as if it took a value

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        """Refuse an option that is given twice, of which typer would drop the first."""
        *_, given = self.make_parser(ctx).parse_args(list(args))
        for option in given:
            is_plain_flag = getattr(option, "is_flag", False) and not option.secondary_opts
            if given.count(option) > 1 and not option.multiple and not is_plain_flag:
                raise InputError(f"{'/'.join(option.opts + option.secondary_opts)} can be given only once.")
        return super().parse_args(ctx, args)

    def invoke(self, ctx: Any) -> Any:
        with printed_log(flags_of(str(self.name))):
            return super().invoke(ctx)


app = typer.Typer(
    help="Ask, draw and fine-tune with Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
)
for command in (ask, chat, draw, point, batch, finetune, evaluate, export, serve, info):
    app.command(cls=Command)(command)


def main() -> None:
    # The deepspeed launcher puts this before the command.
    arguments = sys.argv[2:] if "".join(sys.argv[1:2]).startswith("--local_rank=") else sys.argv[1:]
    flags = flags_of("".join(arguments[:1]))
    try:
        with plain_warnings(flags):
            app(arguments, prog_name="mm-models")
    except Exception as error:
        if os.environ.get("MM_MODELS_TRACEBACK") or (message := explanation(error, flags)) is None:
            raise
        sys.exit(f"Error: {one_line(message, flags)}")


def flags_of(name: str) -> dict[str, str]:
    """The flag of each of the command's options."""
    command = typer.main.get_group(app).commands.get(name)
    parameters = command.params if command else []
    return {str(parameter.name): parameter.opts[0] for parameter in parameters if parameter.opts[0].startswith("--")}
