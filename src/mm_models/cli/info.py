"""`info`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL
from .options import Device

if TYPE_CHECKING:
    from ..hub.estimate import Job
    from ..hub.fit import Fit
    from ..hub.loading import Checkpoint

JOB_COLUMN, SIZE_COLUMN = 23, 12  # characters


def info(
    model: Annotated[str, typer.Argument(help="A Hub name, a folder, or an adapter's folder.")] = DEFAULT_MODEL,
    device: Device = None,
) -> None:
    """Say what a model can do, how large it is and what fits this machine, without downloading its weights."""
    from ..errors import printable
    from ..hub.download import Download
    from ..hub.estimate import Job
    from ..hub.loading import Checkpoint
    from ..hub.machine import best_device, gibibytes

    checkpoint, download = Checkpoint.find(model), Download.of(model)
    whole, lean = (checkpoint.fit(checkpoint.needed_config(draws), device or best_device()) for draws in (True, False))
    skeleton = whole.estimate.skeleton
    fits = {Job.ANSWER: lean, **({Job.DRAW: whole} if can_draw(whole) else {}), Job.LORA: lean, Job.FULL: whole}

    print(f"{printable(checkpoint.name)}: {checkpoint.family.processor.family}")
    print(f"Size: {whole.estimate.numbers / 1e9:.2f} billion parameters")
    print(f"Context: {skeleton.config.context_length:,} tokens")
    print(f"Can: {', '.join(abilities(checkpoint, Job.DRAW in fits))}")
    state = f"{gibibytes(download.missing)} of it not yet here" if download.missing else "already here"
    print(f"Download: {gibibytes(download.total)}, {state}" if download.total else "Download: no weights were found")
    print(f"This machine: {whole.room}\n")
    print("Estimated memory, for one large photo or one drawn picture. * does not fit here.")
    mapped = download.total if whole.estimate.on_cpu else 0
    print(*memory_table(fits, mapped), sep="\n", end="\n\n")
    if mapped:
        print(f"Up to {gibibytes(mapped)} of each is the weights' files, which the system can drop when short.")
    for job, fit in fits.items():
        flags = [precision.flag for precision in fit.precisions(job) if fit.fits(job, precision)]
        print(f"To {job} here: {', '.join(flags) or 'nothing fits'}")


def can_draw(fit: "Fit") -> bool:
    """Some checkpoints of a family that draws lack the decoder for it."""
    model = fit.estimate.skeleton
    if "image" not in model.output_modalities:
        return False
    try:
        model.require_autoencoder(decoding=True)
    except InputError:
        return False
    return True


def abilities(checkpoint: "Checkpoint", draws: bool) -> Iterator[str]:
    processor = checkpoint.family.processor
    yield "answer about pictures"
    if processor.can_point:
        yield "point"
    if processor.can_think:
        yield "think first"
    if draws:
        yield "draw and edit" if processor.can_edit else "draw"
    elif processor.can_draw:
        yield "not draw as it is published"
    yield "be fine-tuned"


def memory_table(fits: "dict[Job, Fit]", mapped: int) -> Iterator[str]:
    from ..hub.machine import gibibytes

    first_job, first_fit = next(iter(fits.items()))
    yield " " * JOB_COLUMN + "".join(f"{column} ".rjust(SIZE_COLUMN) for column in first_fit.precisions(first_job))
    for job, fit in fits.items():
        cells = (
            gibibytes(fit.estimate.peak(job, precision, mapped)) + (" " if fit.fits(job, precision) else "*")
            for precision in fit.precisions(job)
        )
        yield job.ljust(JOB_COLUMN) + "".join(cell.rjust(SIZE_COLUMN) for cell in cells)
