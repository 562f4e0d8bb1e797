"""What turns rows into outcomes. A job only describes the work, so that it can be sent to other machines."""

from collections.abc import Generator, Iterable, Iterator
from contextlib import closing
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, Protocol

import torch

from ..core.causal_lm import MultimodalForCausalLM
from ..hub.loading import Checkpoint
from .rows_v1 import Row

# What one row can cause. Anything else ends the run.
ROW_FAULTS = (ValueError, OSError, FloatingPointError, torch.OutOfMemoryError)
WEIGHT_SUFFIXES = (".safetensors", ".bin")


class Outcome(NamedTuple):
    answer: str | None = None
    error: str | None = None
    png: bytes | None = None
    was_cut: bool = False


class Worker(Protocol):
    def __call__(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        """An outcome for each row, in order."""

    def close(self) -> None: ...


class Job(Protocol):
    @property
    def rows_per_block(self) -> int:
        """How many rows keep a worker busy for a while."""

    def check(self) -> None:
        """Shows mistakes before the weights load."""

    def settings(self) -> dict[str, Any]:
        """All that decides an outcome, besides its row."""

    def start(self) -> Worker: ...


@dataclass(frozen=True)
class Loading:
    model: str
    device: str | None
    dtype: str | None
    bits: int | None
    compile: bool

    def checkpoint(self) -> Checkpoint:
        return Checkpoint.find(self.model)

    def load(self, draws: bool) -> MultimodalForCausalLM:
        return self.checkpoint().inference_model(self.device, self.dtype, self.bits, draws)

    def settings(self) -> dict[str, Any]:
        """With the date of a folder's weights, since a model that was trained again keeps its name."""
        times = [file.stat().st_mtime for file in Path(self.model).glob("*") if file.suffix in WEIGHT_SUFFIXES]
        saved = f", saved {datetime.fromtimestamp(max(times), UTC):%Y-%m-%d %H:%M:%S} UTC" if times else ""
        return {"model": self.model + saved, "dtype": self.dtype, "bits": self.bits}


def in_this_process(job: Job, rows: Iterable[Row], count: int) -> Generator[Outcome, None, None]:
    with closing(job.start()) as worker:
        yield from worker(rows)
