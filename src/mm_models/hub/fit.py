"""Whether a job fits this machine, and what to try if it does not."""

import warnings
from dataclasses import dataclass

import torch

from .download import Download, free_in_the_cache
from .estimate import Estimate, Job, Precision
from .machine import Room, gibibytes

LONG_DOWNLOAD = 2 * 2**30  # bytes


@dataclass(frozen=True)
class Fit:
    estimate: Estimate
    room: Room

    def precisions(self, job: Job) -> list[Precision]:
        """Those that the job can take, the most exact first."""
        is_old_gpu = not self.estimate.on_cpu and emulates_bfloat16()
        half = torch.float16 if is_old_gpu else torch.bfloat16
        if bits := self.estimate.stored_bits:
            return [] if job == Job.FULL else [Precision(half, bits)]
        plain = [Precision(torch.float32), Precision(half)]
        return plain if job == Job.FULL else [*plain, Precision(half, 8), Precision(half, 4)]

    def fits_one_device(self, job: Job, precision: Precision) -> bool:
        return self.estimate.peak(job, precision) <= self.room.parts[0]

    def fits(self, job: Job, precision: Precision) -> bool:
        """Answering and drawing may spread the weights. Each device then needs its own working memory."""
        if job in (Job.LORA, Job.FULL):
            return self.fits_one_device(job, precision)
        weights = self.estimate.weights(precision)
        working = self.estimate.peak(job, precision) - weights
        return weights <= sum(max(free - working, 0) for free in self.room.parts)

    def remedy(self, job: Job) -> str:
        for precision in self.precisions(job):
            if self.fits(job, precision):
                return f"With {precision.flag} it takes about {gibibytes(self.estimate.peak(job, precision))}."
        if job == Job.FULL and any(self.fits(Job.LORA, precision) for precision in self.precisions(Job.LORA)):
            return "Without --full it would fit."
        return "No precision fits, so free some memory or choose a smaller model."

    def warn(self, name: str, job: Job, precision: Precision) -> None:
        """Before the weights are fetched, while there is still time to stop."""
        missing = Download.of(name).missing
        fits, disk = self.fits(job, precision), free_in_the_cache()
        if fits and missing < min(LONG_DOWNLOAD, disk):
            return
        needed = gibibytes(self.estimate.peak(job, precision))
        sentences = [f"To {job}, {name} needs about {needed} in {precision}, on {self.room}."]
        if not fits:
            sentences.append(f"That does not fit, so expect it to be very slow or to fail. {self.remedy(job)}")
        if missing:
            sentences.append(f"It will now download {gibibytes(missing)}.")
        if missing > disk:
            sentences.append(f"The disk has only {gibibytes(disk)} free: make room, or point HF_HOME to another.")
        warnings.warn(" ".join(sentences), stacklevel=3)


def emulates_bfloat16() -> bool:
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)
