"""What a model can do, how large it is and what fits this machine, told without its weights."""

from collections.abc import Iterator
from dataclasses import dataclass

from ..errors import printable
from .estimate import Job, Precision
from .loading import Checkpoint, can_draw
from .machine import Download, Fit, best_device, gibibytes

JOB_COLUMN, SIZE_COLUMN = 23, 12  # characters


@dataclass(frozen=True)
class Description:
    checkpoint: Checkpoint
    fits: dict[Job, Fit]  # of the jobs that the model can do

    @classmethod
    def of(cls, model: str, revision: str | None = None, device: str | None = None) -> "Description":
        checkpoint = Checkpoint.find(model, revision)
        whole = checkpoint.fit(checkpoint.needed_config(draws=True), device or best_device())
        lean = checkpoint.fit(checkpoint.needed_config(draws=False), device or best_device())
        fits = {Job.ANSWER: lean, Job.DRAW: whole, Job.LORA: lean, Job.FULL: whole}
        if not can_draw(whole.estimate.skeleton):
            del fits[Job.DRAW]
        return cls(checkpoint, fits)

    def fitting(self, job: Job) -> list[Precision]:
        return [precision for precision in self.fits[job].precisions(job) if self.fits[job].fits(job, precision)]

    def lines(self) -> Iterator[str]:
        whole = self.fits[Job.FULL]
        total, missing = Download.of(self.checkpoint.source.base())
        yield f"{printable(self.checkpoint.name)}: {self.checkpoint.family.processor.family}"
        yield f"Size: {whole.estimate.numbers / 1e9:.2f} billion parameters"
        yield f"Context: {whole.estimate.skeleton.config.context_length:,} tokens"
        yield f"Can: {', '.join(self.abilities())}"
        state = f"{gibibytes(missing)} of it not yet here" if missing else "already here"
        yield f"Download: {gibibytes(total)}, {state}" if total else "Download: no weights were found"
        yield f"This machine: {whole.memory}\n"
        yield from self.memory_table(mapped=total if whole.estimate.on_cpu else 0)

    def abilities(self) -> Iterator[str]:
        processor = self.checkpoint.family.processor
        yield "answer about pictures"
        if processor.can_point:
            yield "point"
        if processor.can_think:
            yield "think first"
        if Job.DRAW in self.fits:
            yield "draw and edit" if processor.can_edit else "draw"
        elif processor.can_draw:
            yield "not draw as it is published"
        yield "be fine-tuned"

    def memory_table(self, mapped: int) -> Iterator[str]:
        yield "Estimated memory, for one large photo or one drawn picture. * does not fit here."
        columns = self.fits[Job.ANSWER].precisions(Job.ANSWER)
        yield " " * JOB_COLUMN + "".join(f"{column} ".rjust(SIZE_COLUMN) for column in columns)
        for job, fit in self.fits.items():
            cells = (
                gibibytes(fit.estimate.peak(job, precision, mapped)) + (" " if fit.fits(job, precision) else "*")
                for precision in fit.precisions(job)
            )
            yield job.ljust(JOB_COLUMN) + "".join(cell.rjust(SIZE_COLUMN) for cell in cells)
        yield ""
        if mapped:
            yield f"Up to {gibibytes(mapped)} of each is the weights' files, which the system can drop when short."
