"""An image request, handed to the engine."""

import asyncio
import inspect
import re
import secrets
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict, dataclass, replace
from io import BytesIO
from typing import Any, NamedTuple

import torch
from starlette.concurrency import run_in_threadpool

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import InputError, cannot_draw
from ..generation.answers import MODEL_INPUTS
from ..generation.drawing import DrawingForCausalLM, DrawingOutput
from ..generation.png_record import DrawingRecord, SourceImage, save_png
from ..processing.messages import user_message
from .fields import DrawingSettings, ImageRequest
from .pictures import read_pictures
from .refusals import Refusal
from .service import Service, Visit

SIZE = re.compile("([0-9]{1,6})x([0-9]{1,6})")


class DrawnImage(NamedTuple):
    png: bytes
    seed: int
    thought: str | None


@dataclass(frozen=True)
class DrawingTask:
    """It is pickled for the other ranks of a sharded model."""

    keywords: Mapping[str, Any]
    seeds: Sequence[int]

    def __call__(self, model: MultimodalForCausalLM) -> DrawingOutput:
        generators = [torch.Generator().manual_seed(seed) for seed in self.seeds]
        return model.generate_images(**self.keywords, generator=generators)


async def draw(visit: Visit, request: ImageRequest, sources: Mapping[str, bytes | str]) -> list[DrawnImage]:
    """With `sources`, as `read_pictures` takes them, it is an edit."""
    settings = drawing_settings(visit.service, request)
    visit.admit(request)
    seed = secrets.randbelow(2**31) if request.seed is None else request.seed
    dtype = str(visit.service.engine.model.dtype).removeprefix("torch.")
    origin = asdict(visit.service.origin)
    record = DrawingRecord(prompt=request.prompt, seed=seed, settings=settings, count=request.n, dtype=dtype, **origin)
    record, future = await run_in_threadpool(submit, visit, record, sources)
    drawn = await asyncio.wrap_future(future)
    visit.service.metrics.images.inc(len(drawn.images))
    return await run_in_threadpool(encode, drawn, record)


def submit(
    visit: Visit, record: DrawingRecord, sources: Mapping[str, bytes | str]
) -> tuple[DrawingRecord, Future[DrawingOutput]]:
    engine, think = visit.service.engine, record.settings.get("think", False)
    images = list(read_pictures(sources, visit.service.settings).values())
    # The images of one prompt may share a random encoding of its sources, and then no seed repeats its image.
    prompts = record.count if images else 1
    conversations = [[user_message(record.prompt, images)]] * prompts
    inputs = engine.processor.apply_chat_template(conversations, generation_mode="image", think=think, **MODEL_INPUTS)
    keywords = {**inputs, **record.settings, "num_images_per_prompt": record.count // prompts}
    if think:
        keywords["processor"] = engine.processor
    future = engine.run(DrawingTask(keywords, range(record.seed, record.seed + record.count)))
    visit.keep(future)
    return replace(record, sources=[SourceImage.of(image) for image in images]), future


def encode(drawn: DrawingOutput, record: DrawingRecord) -> list[DrawnImage]:
    encoded = []
    for index, image in enumerate(drawn.images):
        file, seed = BytesIO(), record.seed + index
        save_png(image, file, replace(record, seed=seed, count=1))
        encoded.append(DrawnImage(file.getvalue(), seed, drawn.thoughts[index] if drawn.thoughts else None))
    return encoded


def drawing_model(service: Service) -> DrawingForCausalLM:
    """Raises if the family, or this checkpoint as it was loaded, cannot draw."""
    model = service.engine.model
    if not isinstance(model, DrawingForCausalLM):
        raise cannot_draw(service.engine.processor.family)
    model.require_autoencoder(decoding=True)
    return model


def known_settings(service: Service) -> Mapping[str, inspect.Parameter]:
    """The keywords of `generate_images`. There are none if the model cannot draw."""
    try:
        return inspect.signature(drawing_model(service).generate_images).parameters
    except InputError:
        return {}


def drawing_settings(service: Service, request: ImageRequest) -> dict[str, Any]:
    model, known = drawing_model(service), known_settings(service)
    settings = request.model_dump(include={*DrawingSettings.model_fields, "think"}, exclude_defaults=True)
    if foreign := sorted(settings.keys() - known.keys()):
        message = f"{service.engine.processor.family} has no {foreign[0]} to set."
        raise Refusal(message, foreign[0], code="unsupported_parameter")
    if request.think:
        settings["max_think_tokens"] = min(known["max_think_tokens"].default, service.settings.max_tokens)
    if request.size == "auto":
        return settings
    if not (sides := SIZE.fullmatch(request.size)):
        raise Refusal(f"size must be auto or look like 384x384, not {request.size!r}.", "size")
    width, height = int(sides[1]), int(sides[2])
    if request.n * width * height > (limit := service.settings.max_pixels):
        raise Refusal(f"{request.n} x {request.size} is over a request's limit of {limit:,} pixels.", "size")
    try:
        model.check_size(height, width)
    except InputError as error:
        raise Refusal(str(error), "size") from None
    return settings | {"width": width, "height": height}
