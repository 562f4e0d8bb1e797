"""`info`."""

from typing import Annotated

import typer

from ..hub.defaults import DEFAULT_MODEL
from . import options


def info(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, or an adapter's folder.")] = DEFAULT_MODEL,
    revision: options.Revision = None,
    device: options.Device = None,
) -> None:
    """Say what a model can do, how large it is and what fits this machine, without downloading its weights."""
    from ..hub.info import Description

    description = Description.of(model, revision, device)
    print(*description.lines(), sep="\n")
    for job in description.fits:
        flags = [f"--bits {fit.bits}" if fit.bits else f"--dtype {fit}" for fit in description.fitting(job)]
        print(f"To {job} here: {', '.join(flags) or 'nothing fits'}")
