"""An image request, handed to the engine."""

import asyncio
import inspect
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import asdict
from io import BytesIO
from typing import Any, NamedTuple

from PIL import Image
from starlette.concurrency import run_in_threadpool

from ..errors import InputError, cannot_draw
from ..generation.drawing import DrawingForCausalLM, DrawingOutput, OnProgress
from ..generation.drawing_request import DrawingRequest, drawn_pictures
from ..generation.png_record import DrawingRecord, save_png
from ..processing.image_batch import Purpose
from .refusals import Refusal
from .requests import DrawingSettings, ImageRequest
from .service import Service, Visit

SIZE = re.compile(" *([1-9][0-9]{0,5}) *[xX] *([1-9][0-9]{0,5}) *")


class DrawnImage(NamedTuple):
    png: bytes
    seed: int
    score: float | None
    thought: str | None


async def draw(
    visit: Visit,
    request: ImageRequest,
    history: Callable[[list[Image.Image]], list[dict[str, Any]]] | None = None,
    on_progress: OnProgress | None = None,
) -> list[DrawnImage]:
    """If the admitted request came with pictures, it is an edit. `history` makes whole messages of them instead."""
    service = visit.service
    settings = requested_settings(service, request)
    seed = secrets.randbelow(2**31) if request.seed is None else request.seed

    def submit(images: list[Image.Image]) -> tuple[DrawingRecord | None, list[Future[DrawingOutput]]]:
        prompt = history(images) if history else request.prompt
        drawing = DrawingRequest(prompt, images, seed, request.n, settings, request.best_of)
        dtype = str(service.engine.model.dtype).removeprefix("torch.")
        origin = service.models[request.model or service.name]
        record = None if history else drawing.record(**asdict(origin), dtype=dtype)  # it holds only one prompt
        futures = drawing.submit(service.engine, adapter=service.adapter(request.model), on_progress=on_progress)
        for future in futures:
            visit.keep(future)
        return record, futures

    record, futures = await visit.with_pictures(submit)
    outputs = await asyncio.gather(*map(asyncio.wrap_future, futures))
    service.metrics.images.inc(request.places)
    return await run_in_threadpool(encode, outputs, seed, record)


def encode(outputs: Sequence[DrawingOutput], seed: int, record: DrawingRecord | None) -> list[DrawnImage]:
    encoded = []
    for picture in drawn_pictures(outputs, seed):
        file = BytesIO()
        save_png(picture.image, file, record and record.of_picture(picture.seed))
        encoded.append(DrawnImage(file.getvalue(), picture.seed, picture.score, picture.thought))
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


def requested_settings(service: Service, request: ImageRequest) -> dict[str, Any]:
    known = known_settings(service)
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
    if request.places * width * height > (limit := service.settings.max_pixels):
        raise Refusal(f"{request.places} x {request.size} is over a request's limit of {limit:,} pixels.", "size")
    # Training would have resized a picture of any other size, and the model draws those poorly.
    trained = service.engine.processor.plan_image((width, height), Purpose.TARGET)
    if (width, height) != (trained.width, trained.height):
        raise Refusal(f"The nearest size that this model draws well is {trained.width}x{trained.height}.", "size")
    return settings | {"width": width, "height": height}
