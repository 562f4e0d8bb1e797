"""`export`."""

from pathlib import Path
from typing import Annotated, Literal

import typer

from ..errors import InputError
from .options import Overwrite, Private, Push


def export(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, or an adapter's folder.")],
    folder: Path,
    format: Annotated[
        Literal["model", "peft"], typer.Option(help="peft keeps an adapter, under the published model's names.")
    ] = "model",
    push: Push = None,
    private: Private = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a folder that loads without mm_models. An adapter is merged into its base model."""
    from ..checkpoints.source import Source
    from ..hub.export import export as write_export
    from ..hub.export import export_for_peft, exportable
    from ..hub.folders import check_destination
    from ..hub.loading import Checkpoint, load_as_stored
    from ..hub.merging import merged
    from ..hub.push import check_push, push_to_hub
    from ..hub.registration import register

    register()  # the command starts without it, but saving needs its patches
    check_destination(folder, overwrite)
    if push is not None:
        check_push(push, private=private)
    checkpoint = Checkpoint.find(model)
    for read in (model, Source.of(model).base().name):
        if Path(read).is_dir() and Path(read).resolve().is_relative_to(folder.resolve()):
            raise InputError(f"The export would delete {read}, which it is made from. Choose another folder.")
    if format == "peft":
        export_for_peft(checkpoint, folder, overwrite)
    else:
        exportable(checkpoint.family)
        processor, plain = checkpoint.processor(), merged(load_as_stored(checkpoint), reuse_weights=True)
        write_export(plain, processor, folder, overwrite=overwrite, card_from=model)
    print(f"Exported to {folder}")
    if push is not None:
        print(f"Pushed to {push_to_hub(folder, push, private=private)}")
