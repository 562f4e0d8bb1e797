"""From a model to its ASGI app."""

import logging
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from ..engine.engine import Engine
from ..engine.limits import Limits
from ..errors import InputError
from ..hub.defaults import DEFAULT_MODEL
from ..hub.loading import Checkpoint, ModelSource
from ..parallel.sharding import sharded_model
from .settings import ServerSettings, chosen_key, require_packages

if TYPE_CHECKING:
    from fastapi import FastAPI

logger = logging.getLogger(__name__)


def create_app(
    model: ModelSource = DEFAULT_MODEL,
    *,
    revision: str | None = None,
    name: str | None = None,
    adapters: Mapping[str, str | os.PathLike[str]] | None = None,
    api_key: str | None = None,
    allow_unauthenticated: bool = False,
    allow_origins: Sequence[str] = (),
    image_hosts: Sequence[str] = (),
    page: bool = True,
    point: bool = False,
    longest_edge: int | None = None,
    num_frames: int | None = None,
    fps: float | None = None,
    device: str | None = None,
    dtype: str | None = None,
    bits: int | str | None = None,
    tensor_parallel: int = 1,
    drawing_weights: bool = True,
    vq_decoder: str | None = None,
    max_batch_size: int | None = None,
    max_num_batched_tokens: int | None = None,
    kv_memory: int | None = None,
    kv_cache_dtype: str | None = None,
    max_queue: int = ServerSettings.max_queue,
    max_body_mib: int = ServerSettings.max_body_mib,
    max_images: int = ServerSettings.max_images,
    max_pixels: int = ServerSettings.max_pixels,
    max_tokens: int = ServerSettings.max_tokens,
) -> "FastAPI":
    """Put a model behind OpenAI's API, with a page for the browser.

    Args:
        model: A Hub name, a folder, an adapter's folder, or a loaded `(model, processor)`.
        revision: A branch, tag or commit of a Hub repository.
        name: What clients call the model. By default its Hub name, or its folder's last name.
        adapters: LoRA adapters of that model, by the names that clients choose them with. All share one batch.
        api_key: Guards all but `/health`. By default it is read from `MM_MODELS_API_KEY`.
        allow_unauthenticated: Answer other machines without a key. Otherwise only this machine is answered then.
        allow_origins: Web apps that may call the API from a browser, such as `http://localhost:3000`.
        image_hosts: `HOST` or `HOST:PORT`, from which picture URLs are downloaded.
        page: Show the page at `/`.
        point: Offer pointing on the page, for a family other than Molmo.
        longest_edge: As in `load`.
        num_frames: As in `load`. No request may ask for more.
        fps: As in `load`.
        device: As in `load`.
        dtype: As in `load`.
        bits: As in `load`.
        tensor_parallel: The ranks to split the model between. The first serves, and the others follow it.
        drawing_weights: Without them BAGEL needs half the memory.
        vq_decoder: Lets Meta's Chameleon draw: `vqgan.ckpt`, or Anole.
        max_batch_size: As in `Engine`. None suits the device.
        max_num_batched_tokens: As in `Engine`.
        kv_memory: As in `Engine`.
        kv_cache_dtype: As in `Engine`.
        max_queue: The answers and drawings that may wait, beyond `max_batch_size`.
        max_body_mib: The size of a request, and of a download.
        max_images: The pictures in a request.
        max_pixels: The pixels of a request's pictures together, and of all that are being decoded at one time.
        max_tokens: The ceiling on an answer's tokens.

    Returns:
        An ASGI app. When it shuts down it closes its engine.

    Example:
        ```python
        app = mm_models.create_app(model="HuggingFaceTB/SmolVLM-256M-Instruct", api_key="secret")
        uvicorn.run(app, port=8000)
        ```
    """
    require_packages()
    from .api import api_app
    from .page import mount_page
    from .service import Origin, Service

    settings = ServerSettings(
        api_key=chosen_key(api_key),
        allow_unauthenticated=allow_unauthenticated,
        allow_origins=allow_origins or (),
        image_hosts=image_hosts or (),
        max_queue=max_queue,
        max_body_mib=max_body_mib,
        max_images=max_images,
        max_pixels=max_pixels,
        max_tokens=max_tokens,
    )
    Limits(max_batch_size, max_num_batched_tokens, kv_memory, kv_cache_dtype=kv_cache_dtype)  # before the weights load
    checkpoint = Checkpoint.find(model, revision)
    if point and not page:
        raise InputError("`point` adds a tab to the page, which is switched off.")
    if vq_decoder and not hasattr(checkpoint.family.model, "attach_vq_decoder"):
        raise InputError(f"{checkpoint.family.processor.family} takes no `vq_decoder`. It is for Chameleon.")
    if checkpoint.loaded and not drawing_weights:
        raise InputError("`drawing_weights` cannot apply to a model that is loaded already.")
    seeing = {"longest_edge": longest_edge, "num_frames": num_frames, "fps": fps}
    processor = checkpoint.processor(**seeing)
    origin = Origin(
        public_name(checkpoint.name) or "model", bits, vq_decoder and public_name(vq_decoder), checkpoint.commit
    )
    name = name or origin.model
    tuned = {own: find_adapter(own, folder, checkpoint, name) for own, folder in (adapters or {}).items()}
    if tuned and (checkpoint.is_adapter or tensor_parallel > 1):
        raise InputError("`adapters` needs their base model as `model`, without `tensor_parallel`.")
    processors = {own: adapter.processor(**seeing) for own, adapter in tuned.items()}
    loaded = sharded_model(checkpoint, tensor_parallel, device, dtype, bits, draws=drawing_weights)
    if vq_decoder:
        loaded.attach_vq_decoder(vq_decoder)
    engine = Engine(
        loaded,
        processor,
        max_batch_size,
        max_num_batched_tokens=max_num_batched_tokens,
        kv_memory=kv_memory,
        kv_cache_dtype=kv_cache_dtype,
        adapters={own: adapter.name for own, adapter in tuned.items()},
        processors=processors,
    )
    origins = {own: replace(origin, model=public_name(it.name), revision=it.commit) for own, it in tuned.items()}
    app = api_app(Service(engine, {name: origin} | origins, settings))
    if page:
        mount_page(app, points=point or processor.can_point)
    return app


def find_adapter(name: str, folder: str | os.PathLike[str], base: Checkpoint, base_name: str) -> Checkpoint:
    """Mistakes show here, before the base model's weights load."""
    if not isinstance(name, str) or not name.strip() or name == base_name:
        raise InputError(f"Each of `adapters` needs a name of its own, which {name!r} is not.")
    adapter = Checkpoint.find(folder)
    if not adapter.is_adapter:
        raise InputError(f"{adapter.name} is a whole model, not an adapter. Serve it as `model`.")
    trained_on = adapter.base().name
    mismatch = f"The adapter {name!r} was trained on {trained_on}, but `model` is {base.name}."
    if adapter.family.model is not base.family.model:
        raise InputError(mismatch)
    if Path(trained_on).name != Path(base.name).name:  # it may still be a copy, or the same in fewer bits
        logger.warning(mismatch)
    return adapter


def public_name(name: str) -> str:
    """Clients see the name of a folder or a file, but not where it lies."""
    path = Path(name).expanduser()
    return path.resolve().name if name and (path.is_absolute() or path.exists()) else name
