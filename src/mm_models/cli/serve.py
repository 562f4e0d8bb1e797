"""`serve`."""

from typing import Annotated, Any, Literal

import typer

from ..hub.defaults import DEFAULT_MODEL
from ..serving.settings import KEY_VARIABLE, ServerSettings, named_adapters, require_packages
from . import options


def limit(meaning: str, least: int = 1, shown: bool | str = True) -> Any:
    return typer.Option(min=least, help=meaning, show_default=shown, rich_help_panel="Limits")


def serve(
    model: options.Model = DEFAULT_MODEL,
    revision: options.Revision = None,
    name: Annotated[str | None, typer.Option(help="What clients call the model.", show_default="its own")] = None,
    adapters: Annotated[
        list[str] | None,
        typer.Option("--adapter", metavar="NAME=FOLDER", help="A LoRA adapter to serve beside it. May be repeated."),
    ] = None,
    host: Annotated[str, typer.Option(help="The address to listen on. Beyond loopback, set a key.")] = "127.0.0.1",
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes any free port.")] = 8000,
    api_key: Annotated[str | None, typer.Option(envvar=KEY_VARIABLE, help="Guards all but /health.")] = None,
    allow_unauthenticated: Annotated[
        bool, typer.Option("--allow-unauthenticated", help="Let anyone who can reach the server use it, with no key.")
    ] = False,
    allow_origins: Annotated[
        list[str] | None,
        typer.Option("--allow-origin", help="A web app that may call the API, as http://HOST:PORT. May be repeated."),
    ] = None,
    image_hosts: Annotated[
        list[str] | None, typer.Option("--image-host", help="A host to download picture URLs from. May be repeated.")
    ] = None,
    page: Annotated[bool, typer.Option(help="Show a page for the browser at /.")] = True,
    point: Annotated[bool, typer.Option("--point", help="Offer pointing on the page. Molmo needs no flag.")] = False,
    longest_edge: options.LongestEdge = None,
    num_frames: options.NumFrames = None,
    fps: options.Fps = None,
    device: options.Device = None,
    dtype: options.Dtype = None,
    bits: options.Bits = None,
    tensor_parallel: options.TensorParallel = 1,
    drawing_weights: Annotated[bool, typer.Option(help="Without them BAGEL needs half the memory.")] = True,
    vq_decoder: options.VqDecoder = None,
    max_batch_size: Annotated[int | None, limit("Answers that are decoded together.", 1, "by device")] = None,
    max_num_batched_tokens: Annotated[int | None, limit("Tokens of one step.", 1, "by device")] = None,
    kv_memory: Annotated[int | None, limit("Bytes for keys and values.", 1, "by device")] = None,
    kv_cache_dtype: Annotated[
        Literal["auto", "fp8"] | None,
        typer.Option(help="fp8 keeps keys and values in 8 bits. This approximates.", rich_help_panel="Limits"),
    ] = None,
    max_queue: Annotated[int, limit("Further answers and drawings that may wait.", 0)] = ServerSettings.max_queue,
    max_body_mib: Annotated[int, limit("The size of a request, and of a download.")] = ServerSettings.max_body_mib,
    max_images: Annotated[int, limit("Pictures in a request.", 0)] = ServerSettings.max_images,
    max_pixels: Annotated[int, limit("Pixels of a request, and of all being decoded.")] = ServerSettings.max_pixels,
    max_tokens: Annotated[int, limit("The ceiling on an answer's tokens.")] = ServerSettings.max_tokens,
) -> None:
    """Serve a model through OpenAI's API, and on a page for the browser."""
    keywords: dict[str, Any] = dict(locals(), adapters=named_adapters(adapters or []))
    require_packages()
    from ..serving.server import run_server

    run_server(on_start=lambda name, url: print(f"Serving {name} at {url}", flush=True), **keywords)
