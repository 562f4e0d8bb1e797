"""Several pictures for each row that asks for one, with their scores and their variety."""

from base64 import b64encode
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from io import BytesIO
from pathlib import Path
from typing import Any

import numpy as np
import torch
from PIL import Image
from transformers.utils.logging import tqdm

from ..data.collator import Processor
from ..engine.engine import Engine
from ..errors import InputError
from ..generation.drawing import DrawingOutput, check_options
from ..generation.drawing_request import DrawingRequest
from ..processing.images import read_picture
from .examples import Example
from .picture_metrics import Drawn, Scorer, batches, checked_scores
from .predictions import Predictions

PICTURES_PER_PROMPT = 4
AT_ONCE = 64  # pictures
THUMBNAIL = (192, 192)
SKETCH = (32, 32)  # variety is measured at this size, so that it is of layout and colour and not of grain


def draw_all(
    model: Any, processor: Processor, wanted: Iterable[tuple[Example, int]], settings: Mapping[str, Any]
) -> Generator[DrawingOutput, None, None]:
    """A picture for each row and seed. Batches are the same in every run, and so is their rounding."""
    with Engine(model, processor, AT_ONCE) as engine:
        for some in batches(wanted, AT_ONCE):
            with engine.arriving_together():
                futures = [engine.draw(example.prompt, seed=seed, **settings) for example, seed in some]
            yield from [future.result() for future in futures]


def check_drawing(
    skeleton: Any, processor: Processor, settings: Mapping[str, Any], rows: Iterable[Example] = ()
) -> None:
    """Raises unless the model can draw these rows with these options. It needs no weights."""
    DrawingRequest("A", settings=settings).check(skeleton, processor)
    check_options({}, {name: settings.get(name) for name in ("guidance_scale", "image_guidance_scale")})
    for row in (row for row in rows if row.wants_image and row.prompt):
        try:
            DrawingRequest(row.prompt, settings=settings).check(skeleton, processor)
        except InputError as error:
            raise InputError(f"Row {row.number}: {error}") from None


def sketch(image: Image.Image) -> np.ndarray:
    return np.asarray(image.convert("RGB").resize(SKETCH, Image.Resampling.BOX)).flatten()


def variety(sketches: Sequence[np.ndarray]) -> float:
    """The root mean square difference in levels of 255, averaged over all pairs. A collapse takes it to 0."""
    levels = torch.from_numpy(np.stack(sketches)).double()
    return float(torch.pdist(levels).mean()) / levels.shape[1] ** 0.5


def as_jpeg(image: Image.Image, size: tuple[int, int]) -> str:
    """In base64."""
    small, file = image.copy(), BytesIO()
    small.thumbnail(size)
    small.save(file, "JPEG", quality=90)
    return b64encode(file.getvalue()).decode()


class Gallery:
    """One model's pictures. They wait in a folder, so that the judge can be loaded after the model is gone."""

    def __init__(self, examples: Sequence[Example], count: int, folder: Path, progress_bar: bool) -> None:
        self.examples, self.folder, self.progress_bar = examples, folder, progress_bar
        self.rows = {example.number: example for example in examples if example.wants_image and example.prompt}
        self.seeds = {number: range((number - 1) * count, number * count) for number in self.rows}
        self.wanted = [(self.rows[number], seed) for number, seeds in self.seeds.items() for seed in seeds]
        self.scores: dict[int, dict[str, float]] = {seed: {} for _, seed in self.wanted}

    def file(self, seed: int) -> Path:
        return self.folder / f"{seed}.png"

    def with_bar(self, activity: str) -> Iterable[tuple[Example, int]]:
        return tqdm(self.wanted, desc=activity, leave=False, disable=not self.progress_bar)

    def draw(self, model: Any, processor: Processor, settings: Mapping[str, Any]) -> None:
        self.folder.mkdir(exist_ok=True)
        with closing(draw_all(model, processor, self.wanted, settings)) as outputs:
            for (_, seed), output in zip(self.with_bar("Drawing"), outputs, strict=True):
                output.images[0].save(self.file(seed), compress_level=1)

    def score(self, name: str, scorer: Scorer) -> None:
        for some in batches(self.with_bar("Scoring"), AT_ONCE):
            drawn = [Drawn(read_picture(self.file(seed)), example) for example, seed in some]
            for (_, seed), score in zip(some, checked_scores(name, scorer, drawn), strict=True):
                self.scores[seed][name] = score

    def added_to(self, predictions: Predictions) -> Predictions:
        rows = [
            row._replace(**self.of_row(example.number)) if example.number in self.rows else row
            for row, example in zip(predictions.rows, self.examples, strict=True)
        ]
        return predictions._replace(rows=rows)

    def of_row(self, number: int) -> dict[str, Any]:
        images = {seed: read_picture(self.file(seed)) for seed in self.seeds[number]}
        pictures = [
            {"seed": seed, "scores": self.scores[seed], "thumbnail": as_jpeg(image, THUMBNAIL)}
            for seed, image in images.items()
        ]
        return {"pictures": pictures, "variety": variety([*map(sketch, images.values())]) if len(images) > 1 else None}
