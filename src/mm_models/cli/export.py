"""`export`."""

from pathlib import Path
from typing import Annotated, Any

import typer

from ..core.errors import require_extra
from ..core.source import Source
from ..hub.export import export as write_export
from ..hub.folders import check_destination
from ..hub.loading import Checkpoint
from ..hub.merging import merged
from ..hub.push import check_push, push_to_hub
from .options import Overwrite, Private, Push


def export(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, or an adapter's folder.")],
    folder: Path,
    push: Push = None,
    private: Private = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a folder that loads without mm_models. An adapter is merged into its base model."""
    check_destination(folder, overwrite)
    if push is not None:
        check_push(push, private=private)
    checkpoint = Checkpoint.find(model)
    for read in (model, Source.of(model).base().name):
        if Path(read).is_dir() and Path(read).resolve().is_relative_to(folder.resolve()):
            raise ValueError(f"The export would delete {read}, which it is made from. Choose another folder.")
    processor = checkpoint.processor()
    write_export(
        merged(load_as_stored(checkpoint), reuse_weights=True), processor, folder, overwrite=overwrite, card_from=model
    )
    print(f"Exported to {folder}")
    if push is not None:
        print(f"Pushed to {push_to_hub(folder, push, private=private)}")


def load_as_stored(checkpoint: Checkpoint) -> Any:
    """On the CPU, in the precision of the weights. Where that is not known beforehand, transformers finds it."""
    source = Source.of(checkpoint.name)
    if source.json("adapter_config.json"):
        require_extra("train", "Merging an adapter", "peft")
    dtype = next(iter(source.base().stored_dtypes()), "auto")
    return checkpoint.family.model.from_pretrained(checkpoint.name, config=checkpoint.config(dtype=None), dtype=dtype)
