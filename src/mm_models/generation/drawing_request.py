"""The one way from a prompt, a seed and settings to pictures, so that a seed means the same on every route."""

import inspect
import os
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

import torch
from PIL import Image

from ..errors import InputError
from ..processing.images import ImageSource, read_picture
from ..processing.messages import user_message
from ..processing.processor import MultimodalProcessor
from .answers import MODEL_INPUTS, unwrapped
from .drawing import DrawingOutput, OnProgress, check_seeds, run_steps, summed_progress
from .judge import Question, best_drawings
from .png_record import DrawingRecord, SourceImage


@dataclass(frozen=True)
class DrawingRequest:
    """Picture i has the seed `seed + i`, and is what a request for it alone would give.

    With `best_of`, so many are drawn, and the `count` that the model judges best are kept, the best first.
    """

    prompt: str | list[dict[str, Any]]  # a text, or whole messages
    images: Sequence[ImageSource] = ()  # the pictures that the text says how to edit
    seed: int = field(default_factory=lambda: secrets.randbelow(2**31))
    count: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)  # keywords of `generate_images`
    best_of: int | None = None

    def __post_init__(self) -> None:
        check_seeds(self.seed, self.count, self.best_of)

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + (self.best_of or self.count))

    @property
    def is_judged(self) -> bool:
        return self.best_of not in (None, 1)

    @cached_property
    def pictures(self) -> list[Image.Image]:
        return [read_picture(image) for image in self.images]

    @property
    def messages(self) -> list[dict[str, Any]]:
        return [user_message(self.prompt, self.pictures)] if isinstance(self.prompt, str) else self.prompt

    def inputs(self, processor: MultimodalProcessor[Any], copies: int = 1) -> Any:
        think = self.settings.get("think", False)
        conversations = [self.messages] * copies
        return processor.apply_chat_template(conversations, generation_mode="image", think=think, **MODEL_INPUTS)

    def check(self, model: Any, processor: MultimodalProcessor[Any]) -> None:
        """Raises what drawing would. The model needs no weights, so mistakes show before they load."""
        inputs = self.inputs(processor)
        if foreign := self.settings.keys() - inspect.signature(model.generate_images).parameters.keys():
            raise InputError(f"{processor.family} has no `{min(foreign)}` to set.")
        model.require_autoencoder(decoding=True)
        if {"height", "width"} <= self.settings.keys():
            model.check_size(self.settings["height"], self.settings["width"])
        tokens = model.picture_tokens(self.settings.get("height"), self.settings.get("width"))
        model.check_room(inputs["attention_mask"], tokens)
        if self.is_judged:
            Question.of(self.messages).check(processor)

    def submit(self, engine: Any, on_progress: OnProgress | None = None, **options: Any) -> list[Future[DrawingOutput]]:
        """`drawn_pictures` reads their results. `on_progress` counts the steps of them all."""
        if self.is_judged:
            calls = [{"seed": self.seed, "best_of": self.best_of, "num_images_per_prompt": self.count}]
        else:  # the pictures of one call would share a random encoding of the source pictures
            calls = [{"seed": seed} for seed in self.seeds]
        options["on_progress"] = summed_progress(on_progress, len(calls))
        return [engine.draw(self.messages, **call, **self.settings, **options) for call in calls]

    def run(self, model: Any, processor: MultimodalProcessor[Any], **options: Any) -> DrawingOutput:
        """The same pictures without an engine, for a model that is being trained."""
        if self.settings.get("think"):
            options["processor"] = processor
        if self.is_judged:
            (question := Question.of(self.messages)).check(processor)
            options |= {**self.inputs(processor).to(model.device), **self.settings, "num_images_per_prompt": self.count}
            return run_steps(best_drawings(unwrapped(model), processor, question, self.seeds, options))
        generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        inputs = self.inputs(processor, self.count).to(model.device)
        return model.generate_images(**inputs, **self.settings, **options, generator=generators)

    def record(self, model: str, **loading: Any) -> DrawingRecord:
        """It holds no pixels, so the request need not be kept. `loading` has further fields of the record."""
        assert isinstance(self.prompt, str), "only a text can be recorded"
        # A URL is left out: it may hold a secret.
        files = [str(name) if is_file(name) else None for name in self.images]
        sources = tuple(map(SourceImage.of, self.pictures, files))
        record = DrawingRecord(model, self.prompt, self.seed, dict(self.settings), sources, self.count, **loading)
        return replace(record, best_of=self.best_of)


class DrawnPicture(NamedTuple):
    image: Image.Image
    seed: int
    score: float | None  # the judge's, with `best_of`
    thought: str | None


def drawn_pictures(outputs: Sequence[DrawingOutput], first_seed: int) -> list[DrawnPicture]:
    """From the results of `DrawingRequest.submit`."""
    pictures = []
    for seed, output in enumerate(outputs, first_seed):
        nothing = [None] * len(output.images)
        columns = output.images, output.seeds or [seed], output.scores or nothing, output.thoughts or nothing
        pictures += [DrawnPicture(*row) for row in zip(*columns, strict=True)]
    return pictures


def is_file(name: ImageSource) -> bool:
    return isinstance(name, str | os.PathLike) and os.path.isfile(os.path.expanduser(name))  # noqa: PTH111, PTH113


def drawing_settings(size: str | None = None, **settings: Any) -> dict[str, Any]:
    """Keywords of `generate_images`, without those that are unset or off. `size` is WIDTHxHEIGHT or one number."""
    if size is not None:
        sides = [side.strip() for side in size.lower().split("x")]
        if len(sides) > 2 or not all(side.isdecimal() for side in sides):
            raise InputError(f"`size` must look like 384x384 or 384, not {size!r}.")
        settings |= {"width": int(sides[0]), "height": int(sides[-1])}
    off = [switch for switch in ("step_cache", "think") if settings.get(switch) is False]  # as every family has them
    return {name: value for name, value in settings.items() if value is not None and name not in off}
