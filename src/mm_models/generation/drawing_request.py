"""The one way from a prompt, a seed and settings to pictures, so that a seed means the same on every route."""

import inspect
import os
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

import torch
from PIL import Image

from ..errors import InputError
from ..processing.images import ImageSource, read_picture
from ..processing.messages import user_message
from ..processing.processor import MultimodalProcessor
from .answers import MODEL_INPUTS
from .drawing import DrawingOutput
from .png_record import DrawingRecord, SourceImage


@dataclass(frozen=True)
class DrawingRequest:
    """Picture i has the seed `seed + i`, and is what a request for it alone would give."""

    prompt: str | list[dict[str, Any]]  # a text, or whole messages
    images: Sequence[ImageSource] = ()  # the pictures that the text says how to edit
    seed: int = field(default_factory=lambda: secrets.randbelow(2**31))
    count: int = 1
    settings: Mapping[str, Any] = field(default_factory=dict)  # keywords of `generate_images`

    @property
    def seeds(self) -> range:
        return range(self.seed, self.seed + self.count)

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
        self.inputs(processor)
        if foreign := self.settings.keys() - inspect.signature(model.generate_images).parameters.keys():
            raise InputError(f"{processor.family} has no `{min(foreign)}` to set.")
        model.require_autoencoder(decoding=True)
        if {"height", "width"} <= self.settings.keys():
            model.check_size(self.settings["height"], self.settings["width"])

    def submit(self, engine: Any, **options: Any) -> list[Future[DrawingOutput]]:
        """A future for each picture: those of one call would share a random encoding of the source pictures."""
        return [engine.draw(self.messages, seed=seed, **self.settings, **options) for seed in self.seeds]

    def run(self, model: Any, processor: MultimodalProcessor[Any], **options: Any) -> DrawingOutput:
        """The same pictures without an engine, for a model that is being trained."""
        if self.settings.get("think"):
            options["processor"] = processor
        generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        inputs = self.inputs(processor, self.count).to(model.device)
        return model.generate_images(**inputs, **self.settings, **options, generator=generators)

    def record(self, model: str, **loading: Any) -> DrawingRecord:
        """It holds no pixels, so the request need not be kept. `loading` has further fields of the record."""
        assert isinstance(self.prompt, str), "only a text can be recorded"
        # A URL is left out: it may hold a secret.
        files = [str(name) if is_file(name) else None for name in self.images]
        sources = tuple(map(SourceImage.of, self.pictures, files))
        return DrawingRecord(model, self.prompt, self.seed, dict(self.settings), sources, self.count, **loading)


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
