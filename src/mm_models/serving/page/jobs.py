"""What the tabs share: a place in the queue, errors as the page shows them, and waiting that can be interrupted."""

import asyncio
import base64
import html
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeVar

import gradio as gr

from ...errors import InputError
from ..refusals import Refusal
from ..service import Service, Visit

Result = TypeVar("Result")

BUTTONS = ["download", "fullscreen"]  # without "share", which would upload to Hugging Face


@contextmanager
def page_visit(service: Service) -> Iterator[Visit]:
    try:
        with Visit(service) as visit:
            yield visit
    except (Refusal, InputError) as error:
        raise gr.Error(html.escape(Refusal.of(error).detail), print_exception=False) from None


async def ticking(work: Awaitable[Result], seconds: float = 1.0) -> AsyncIterator[Result | None]:
    """None now and then, and at last the result. Gradio notices that a visitor has left only when a job yields."""
    task = asyncio.ensure_future(work)
    try:
        while not (await asyncio.wait([task], timeout=seconds))[0]:
            yield None
        yield task.result()
    finally:
        task.cancel()


def uploaded(path: str) -> bytes:
    try:
        return Path(path).read_bytes()
    except OSError:
        raise Refusal("A picture is no longer on the server. Upload it again.") from None


def picture_part(path: str) -> dict[str, Any]:
    return {"type": "image_url", "image_url": f"data:;base64,{base64.b64encode(uploaded(path)).decode()}"}


def picture_box() -> gr.Image:
    """Events take it with `preprocess=False`, which leaves the file as it came, for our own reader."""
    return gr.Image(sources=["upload", "clipboard"], label="Picture", height=280, buttons=[])
