"""From a model's name to its engine and its app. Unlike `serve`, this module imports torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

from fastapi import FastAPI

from ..engine.engine import Engine
from ..errors import InputError
from ..hub.loading import Checkpoint
from ..parallel.sharding import sharded_model
from ..serving.app import create_app
from ..serving.service import Origin
from ..serving.settings import ServerSettings
from .answering import answering_processor

TRAINED_TO_POINT = ("molmo",)


def load_app(model: str, settings: ServerSettings | None = None, name: str | None = None, **options: Any) -> FastAPI:
    """The app for a Hub name, a folder or an adapter. The `options` are those of `load_engine`."""
    checkpoint, settings = Checkpoint.find(model), settings or ServerSettings()
    settings = replace(settings, points=settings.points or checkpoint.family.name in TRAINED_TO_POINT)
    vq_decoder = options.get("vq_decoder")
    origin = Origin(public_name(checkpoint.name), options.get("bits"), vq_decoder and public_name(vq_decoder))
    return create_app(load_engine(checkpoint, **options), name or origin.model, origin, settings)


def load_engine(
    checkpoint: Checkpoint,
    *,
    longest_edge: int | None = None,
    device: str | None = None,
    dtype: str | None = None,
    bits: int | None = None,
    compile: bool = False,
    tensor_parallel: int = 1,
    draws: bool = True,
    vq_decoder: str | None = None,
    max_batch_size: int = 8,
) -> Engine:
    if vq_decoder and not hasattr(checkpoint.family.model, "attach_vq_decoder"):
        raise InputError(f"{checkpoint.family.processor.family} takes no --vq-decoder. It is for Chameleon.")
    processor = answering_processor(checkpoint, longest_edge, device)
    model = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=draws)
    if vq_decoder:
        model.attach_vq_decoder(vq_decoder)
    return Engine(model, processor, max_batch_size)


def public_name(name: str) -> str:
    """Clients see the name of a folder or a file, but not where it lies."""
    path = Path(name).expanduser()
    return path.resolve().name if path.exists() else name
