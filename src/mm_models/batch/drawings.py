"""Rows drawn, or their pictures edited. Each PNG has the record with which `draw --like` repeats it."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from io import BytesIO
from itertools import islice
from typing import Any

import torch

from ..cli.drawing_job import DrawingJob, local_path
from ..errors import InputError
from ..generation.answers import MODEL_INPUTS
from ..generation.png_record import DrawingRecord, SourceImage, save_png
from ..processing.messages import user_message
from ..processing.pdf import pictures_in
from .jobs import ROW_FAULTS, Loading, Outcome
from .rows_v1 import Row


@dataclass(frozen=True)
class DrawJob:
    loading: Loading
    batch_size: int
    record: DrawingRecord  # what all drawings share, and the first one's seed

    @property
    def rows_per_block(self) -> int:
        return self.batch_size

    @property
    def think(self) -> bool:
        return self.record.settings.get("think", False)

    def check(self) -> None:
        checkpoint = self.loading.checkpoint()
        checkpoint.processor().apply_chat_template([user_message("A pear")], generation_mode="image", think=self.think)
        DrawingJob(self.record, []).check(checkpoint)

    def settings(self) -> dict[str, Any]:
        own = {"seed": self.record.seed, "vq_decoder": self.record.vq_decoder}
        return self.loading.settings() | own | dict(self.record.settings)

    def start(self) -> "Drawer":
        return Drawer(self)


class Drawer:
    def __init__(self, job: DrawJob) -> None:
        self.job, self.processor, self.model = job, job.loading.checkpoint().processor(), job.loading.load(draws=True)
        if job.record.vq_decoder:
            self.model.attach_vq_decoder(job.record.vq_decoder)

    def __call__(self, rows: Iterable[Row]) -> Iterator[Outcome]:
        remaining = iter(rows)
        while batch := list(islice(remaining, self.job.batch_size)):
            yield from self.outcomes(batch)

    def outcomes(self, rows: list[Row]) -> list[Outcome]:
        """A batch that fails is drawn again row by row, so that a bad row spoils no other."""
        try:
            return [Outcome("", png=png) for png in self.draw(rows)]
        except ROW_FAULTS as error:
            if len(rows) == 1:
                return [Outcome(error=str(error))]
        return [outcome for row in rows for outcome in self.outcomes([row])]

    def draw(self, rows: list[Row]) -> list[bytes]:
        records, messages = zip(*map(self.read, rows), strict=True)
        inputs = self.processor.apply_chat_template(
            [[message] for message in messages], generation_mode="image", think=self.job.think, **MODEL_INPUTS
        )
        drawn = self.model.generate_images(
            **inputs,
            **self.job.record.settings,
            **({"processor": self.processor} if self.job.think else {}),
            generator=[torch.Generator().manual_seed(record.seed) for record in records],
        )
        files = [BytesIO() for _ in rows]
        for image, file, record in zip(drawn.images, files, records, strict=True):
            save_png(image, file, record)
        return [file.getvalue() for file in files]

    def read(self, row: Row) -> tuple[DrawingRecord, dict[str, Any]]:
        *others, last = row.messages[0]["content"]
        if len(row.messages) > 1 or "text" not in last or len(others) != len(row.pictures):
            raise InputError("A row to draw has one message: any pictures to edit, and then one text.")
        given = [picture for source in row.pictures for picture in pictures_in(source)]
        images = self.processor.read_images(given)
        paths = [local_path(source) if isinstance(source, str) else None for source in given]
        sources = list(map(SourceImage.of, images, paths))
        shared = self.job.record
        record = replace(shared, prompt=last["text"], seed=shared.seed + row.number - 1, sources=sources)
        return record, user_message(record.prompt, images)

    def close(self) -> None:
        """Nothing runs in the background."""
