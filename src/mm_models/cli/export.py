"""`export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from . import options

FORMAT_HELP = "peft keeps an adapter, under the published model's names."


def export(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, or an adapter's folder.")],
    folder: Path,
    revision: options.Revision = None,
    format: Annotated[Literal["model", "peft"], typer.Option(help=FORMAT_HELP)] = "model",
    push: options.Push = None,
    private: options.Private = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a folder that loads without mm_models. An adapter is merged into its base model."""
    from ..hub.export import export_checkpoint

    address = export_checkpoint(model, folder, revision, format, overwrite=overwrite, push=push, private=private)
    print(f"Exported to {folder}" + (f"\nPushed to {address}" if address else ""))
