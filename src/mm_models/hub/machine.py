"""This machine's devices and disk, whether a job fits them, and what to try if it does not."""

import shutil
import warnings
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import psutil
import torch
from huggingface_hub import constants

from ..checkpoints.placement import free_on_gpu
from ..checkpoints.source import WEIGHT_FORMATS, Source
from .estimate import Estimate, Job, Precision

LONG_DOWNLOAD = 2 * 2**30  # bytes


class FreeMemory(NamedTuple):
    """In bytes. Only `device="auto"` spreads a model, and so has more than one part."""

    name: str
    parts: list[int]

    @classmethod
    def on(cls, device: str) -> "FreeMemory":
        if device == "auto" and torch.cuda.is_available():
            gpus = list(range(torch.cuda.device_count()))
        elif device.startswith("cuda"):
            gpus = [torch.device(device).index or 0]
        else:  # Apple's GPU shares the host's memory
            return cls("the CPU" if device in ("cpu", "auto") else device, [psutil.virtual_memory().available])
        return cls(" + ".join(map(torch.cuda.get_device_name, gpus)), list(map(free_on_gpu, gpus)))

    def __str__(self) -> str:
        return f"{self.name} with {' + '.join(map(gibibytes, self.parts))} free"


class Download(NamedTuple):
    """The bytes of a checkpoint's weights, and how many of them are still to be fetched."""

    total: int
    missing: int

    @classmethod
    def of(cls, source: Source) -> "Download":
        """Repositories often hold the same weights in several formats, of which one is loaded."""
        files = source.weight_files(WEIGHT_FORMATS)
        files = files or [file for file in source.files_in("") if file.endswith(".safetensors")]
        present = sum(path.stat().st_size for path in map(source.on_disk, files) if path)
        missing = sum((source.listing or {}).get(file, 0) for file in files if not source.on_disk(file))
        return cls(present + missing, missing)


@dataclass(frozen=True)
class Fit:
    estimate: Estimate
    memory: FreeMemory

    def precisions(self, job: Job) -> list[Precision]:
        """Those that the job can take, the most exact first."""
        is_old_gpu = not self.estimate.on_cpu and emulates_bfloat16()
        half = torch.float16 if is_old_gpu else torch.bfloat16
        if bits := self.estimate.stored_bits:
            return [] if job == Job.FULL else [Precision(half, bits)]
        plain = [Precision(torch.float32), Precision(half)]
        return plain if job == Job.FULL else [*plain, Precision(half, 8), Precision(half, 4)]

    def fits_one_device(self, job: Job, precision: Precision) -> bool:
        return self.estimate.peak(job, precision) <= self.memory.parts[0]

    def fits(self, job: Job, precision: Precision) -> bool:
        """Answering and drawing may spread the weights. Each device then needs its own working memory."""
        if job in (Job.LORA, Job.FULL):
            return self.fits_one_device(job, precision)
        weights = self.estimate.weights(precision)
        working = self.estimate.peak(job, precision) - weights
        return weights <= sum(max(free - working, 0) for free in self.memory.parts)

    def remedy(self, job: Job) -> str:
        for precision in self.precisions(job):
            if self.fits(job, precision):
                return f"With {precision.keyword} it takes about {gibibytes(self.estimate.peak(job, precision))}."
        if job == Job.FULL and any(self.fits(Job.LORA, precision) for precision in self.precisions(Job.LORA)):
            return "Without `full` it would fit."
        return "No precision fits, so free some memory or choose a smaller model."

    def warn(self, source: Source, job: Job, precision: Precision) -> None:
        """Before the weights are fetched, while there is still time to stop."""
        missing = Download.of(source).missing
        fits = self.fits(job, precision)
        disk = free_in_the_cache()
        if fits and missing < min(LONG_DOWNLOAD, disk):
            return
        needed = gibibytes(self.estimate.peak(job, precision))
        sentences = [f"To {job}, {source.name} needs about {needed} in {precision}, on {self.memory}."]
        if not fits:
            sentences.append(f"That does not fit, so expect it to be very slow or to fail. {self.remedy(job)}")
        if missing:
            sentences.append(f"It will now download {gibibytes(missing)}.")
        if missing > disk:
            sentences.append(f"The disk has only {gibibytes(disk)} free: make room, or point HF_HOME to another.")
        warnings.warn(" ".join(sentences), stacklevel=3)


def best_device() -> str:
    if torch.cuda.is_available():
        return "auto"
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    return accelerator.type if accelerator else "cpu"


def emulates_bfloat16() -> bool:
    return torch.cuda.is_available() and not torch.cuda.is_bf16_supported(including_emulation=False)


def free_in_the_cache() -> int:
    cache = Path(constants.HF_HUB_CACHE)
    return shutil.disk_usage(next(folder for folder in (cache, *cache.absolute().parents) if folder.exists())).free


def gibibytes(size: float) -> str:
    return f"{size / 2**30:.1f} GiB"
