"""Drawing with a model that is given by name, or that a PNG's record names."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from transformers.utils.logging import tqdm

from ..core.ranks import is_main_rank
from ..engine.engine import Engine
from ..errors import InputError
from ..generation.drawing_request import DrawingRequest, DrawnPicture, drawing_settings, drawn_pictures
from ..generation.png_record import LOCAL_NAME, DrawingRecord, read_record
from ..parallel.sharding import sharded_model
from .defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL
from .loading import Checkpoint


def plan_drawing(
    like: Path | None,
    prompt: str | None,
    images: Sequence[str] | None,
    seed: int | None,
    count: int | None,
    best_of: int | None,
    settings: Mapping[str, Any],
    **loading: Any,
) -> tuple[DrawingRequest, DrawingRecord]:
    """What is None comes from the PNG `like`, or is the default. `loading` is that of `DrawingRequest.record`."""
    if like:
        earlier = read_record(like)
    elif prompt is None:
        raise InputError("Say what to draw, or pass `like`.")
    else:
        model = DEFAULT_EDITING_MODEL if images else DEFAULT_DRAWING_MODEL
        earlier = DrawingRecord(model, prompt, DrawingRequest(prompt).seed)
    earlier = replace(earlier, **given({"prompt": prompt, "seed": seed, "count": count, "best_of": best_of}))
    images = images or [source.found() for source in earlier.sources]
    settings = drawing_settings(**{**earlier.settings, **given(settings)})
    request = DrawingRequest(earlier.prompt, images, earlier.seed, earlier.count, settings, earlier.best_of)

    if not loading["dtype"] and loading["bits"] is None:  # together they are the precision, so one undoes the other
        loading |= {"dtype": earlier.dtype, "bits": earlier.bits}
    if not loading["model"] and LOCAL_NAME.fullmatch(earlier.model):
        raise InputError(f"This was drawn elsewhere, with a folder named {Path(earlier.model).name}. Pass `model`.")
    loading["model"] = loading["model"] or earlier.model
    if loading["revision"] is None and loading["model"] == earlier.model:
        loading["revision"] = earlier.revision
    loading["vq_decoder"] = loading["vq_decoder"] or recorded_decoder(earlier)
    return request, request.record(**loading)


def given(options: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in options.items() if value is not None}


def recorded_decoder(record: DrawingRecord) -> str | None:
    """Only a checkpoint of our families. A pickled file is opened when the user names it, not when a PNG does."""
    try:
        return record.vq_decoder and Checkpoint.find(record.vq_decoder).name
    except (InputError, OSError) as error:
        raise InputError(f"This was drawn with `vq_decoder` {record.vq_decoder}. Pass that option again.") from error


def draw_recorded(
    request: DrawingRequest, record: DrawingRecord, device: str | None, ranks: int
) -> tuple[list[DrawnPicture], DrawingRecord]:
    """The record comes back with the commit that drew, since a branch moves on."""
    checkpoint = Checkpoint.find(record.model, record.revision)
    processor = checkpoint.processor()
    skeleton = checkpoint.skeleton()
    if record.vq_decoder:
        if not hasattr(skeleton, "attach_vq_decoder"):
            raise InputError(f"{processor.family} has its own decoder; `vq_decoder` is for Chameleon.")
        skeleton.attach_vq_decoder(record.vq_decoder)
    request.check(skeleton, processor)
    model = sharded_model(checkpoint, ranks, device, record.dtype, record.bits, draws=True)
    if record.vq_decoder:
        model.attach_vq_decoder(record.vq_decoder)

    def show(done: int, total: int) -> None:
        bar.total = total
        bar.update()

    with tqdm(desc="Drawing", leave=False, disable=not is_main_rank()) as bar, Engine(model, processor) as engine:
        outputs = [future.result() for future in request.submit(engine, on_progress=show)]
    return drawn_pictures(outputs, request.seed), replace(record, revision=checkpoint.commit)
