"""Pointing, with the marks on the picture."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr
from PIL import Image
from starlette.concurrency import run_in_threadpool

from ...engine.request import Answer
from ...processing.points import draw_points, parse_points
from ..chat import start_chat
from ..fields import ChatRequest
from ..pictures import read_pictures
from ..refusals import Refusal
from ..service import Service, Visit
from .jobs import BUTTONS, page_visit, picture_box, picture_part, ticking, uploaded


def pointing_tab(service: Service) -> None:
    with gr.Row(elem_id="point"):
        with gr.Column(scale=2):
            picture, what = picture_box(), gr.Textbox(label="Point to", placeholder="the cups")
            start = gr.Button("Point", variant="primary")
        with gr.Column(scale=3):
            marked = gr.Image(
                label="Marks", format="png", height="55vh", buttons=BUTTONS, interactive=False, elem_id="marks"
            )
            found = gr.Textbox(label="Points, in pixels", interactive=False, elem_id="points")

    async def run(file: dict[str, Any] | None, what: str) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            if not (file and what.strip()):
                raise Refusal("Add a picture, and say what to point to.")
            async for result in ticking(point(visit, file["path"], what)):
                yield gr.skip() if result is None else result

    gr.on([start.click, what.submit], run, [picture, what], [marked, found], preprocess=False)


async def point(visit: Visit, path: str, what: str) -> tuple[Image.Image, str]:
    content = [await run_in_threadpool(picture_part, path), {"type": "text", "text": f"Point to {what}"}]
    updates = await start_chat(visit, ChatRequest.read({"messages": [{"role": "user", "content": content}]}))
    [answer] = [item async for _, item in updates if isinstance(item, Answer)]
    return await run_in_threadpool(with_marks, visit.service, path, answer.text)


def with_marks(service: Service, path: str, answer: str) -> tuple[Image.Image, str]:
    [image] = read_pictures({"picture": uploaded(path)}, service.settings).values()
    points = parse_points(answer, image.size)
    lines = [f"{point.x:.1f}, {point.y:.1f}: {point.label}" for point in points]
    return draw_points(image, points), "\n".join(lines) or f"No points. The model said: {answer}"
