"""`serve`."""

from typing import Annotated, Any

import typer

from ..errors import InputError, require_extra
from ..hub.defaults import DEFAULT_MODEL
from ..serving.settings import ServerSettings
from .options import Bits, Compile, Device, Dtype, LongestEdge, Model, TensorParallel

PACKAGES = ("fastapi", "uvicorn", "prometheus_client", "python_multipart", "llguidance")
DEFAULTS = ServerSettings()


def limit(meaning: str, least: int = 1) -> Any:
    return typer.Option(min=least, help=meaning, rich_help_panel="Limits")


def serve(
    model: Model = DEFAULT_MODEL,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="its own")] = None,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[
        str | None, typer.Option(envvar="MM_MODELS_API_KEY", help="Guards the API, the metrics and the page.")
    ] = None,
    image_host: Annotated[
        list[str] | None, typer.Option(help="A host from which picture URLs are downloaded. May be repeated.")
    ] = None,
    page: Annotated[bool, typer.Option(help="Show a page for the browser at /.")] = True,
    point: Annotated[bool, typer.Option("--point", help="Offer pointing on the page. Molmo needs no flag.")] = False,
    longest_edge: LongestEdge = None,
    device: Device = None,
    dtype: Dtype = None,
    bits: Bits = None,
    compile: Compile = False,
    tensor_parallel: TensorParallel = 1,
    drawing_weights: Annotated[bool, typer.Option(help="Without them BAGEL needs half the memory.")] = True,
    vq_decoder: Annotated[str | None, typer.Option(help="For Meta's Chameleon: vqgan.ckpt, or Anole.")] = None,
    max_batch_size: Annotated[int, limit("Answers that are decoded together.")] = 8,
    max_queue: Annotated[int, limit("Further answers and drawings that may wait.", 0)] = DEFAULTS.max_queue,
    max_body_mib: Annotated[int, limit("The size of a request, and of a download.")] = DEFAULTS.max_body_mib,
    max_images: Annotated[int, limit("Pictures in a request.", 0)] = DEFAULTS.max_images,
    max_pixels: Annotated[int, limit("Pixels of a request's pictures together.")] = DEFAULTS.max_pixels,
    max_tokens: Annotated[int, limit("Tokens of an answer.")] = DEFAULTS.max_tokens,
) -> None:
    """Serve a model through OpenAI's API, and on a page for the browser."""
    require_extra("serve", "mm-models serve", *PACKAGES, *(["gradio"] if page else []))
    settings = ServerSettings(
        api_key=api_key,
        image_hosts=image_host or (),
        page=page,
        points=point,
        max_queue=max_queue,
        max_body_mib=max_body_mib,
        max_images=max_images,
        max_pixels=max_pixels,
        max_tokens=max_tokens,
    )
    from ..core.ranks import is_main_rank, rank_count
    from ..hub.loading import Checkpoint
    from ..serving.server import follow, listen, run, warn_if_open
    from .serving import load_app, load_engine

    if rank_count() > tensor_parallel:
        raise InputError(f"Of {rank_count()} processes, only {tensor_parallel} would work. Raise --tensor-parallel.")
    options: dict[str, Any] = {
        "longest_edge": longest_edge,
        "device": device,
        "dtype": dtype,
        "bits": bits,
        "compile": compile,
        "tensor_parallel": tensor_parallel,
        "draws": drawing_weights,
        "vq_decoder": vq_decoder,
        "max_batch_size": max_batch_size,
    }
    if not is_main_rank():
        follow(load_engine(Checkpoint.find(model), **options))
        return
    with listen(host, port) as listener:  # a port in use shows before the weights load
        warn_if_open(listener.getsockname()[0], api_key)
        run(load_app(model, settings, name, **options), listener)
