"""Drawing and editing. The gallery keeps the newest pictures, each with its seed."""

from collections.abc import AsyncIterator
from typing import Any

import gradio as gr

from ...integrations.gradio import cached_file
from ..drawing import DrawnImage, draw, known_settings
from ..fields import MOST_CHOICES, ImageRequest
from ..refusals import Refusal
from ..service import Service
from .jobs import BUTTONS, page_visit, picture_box, ticking, uploaded

MOST_SHOWN = 64
NUMBERS = {"guidance_scale": "Guidance", "image_guidance_scale": "Picture guidance", "num_inference_steps": "Steps"}
SWITCHES = {"step_cache": "Step cache (faster, approximate)", "think": "Think first"}


def drawing_tab(service: Service, edits: bool) -> None:
    verb = "Edit" if edits else "Draw"
    with gr.Row(elem_id=verb.lower()):
        with gr.Column(scale=2):
            sources = {"picture": picture_box()} if edits else {}
            fields = request_fields(service, edits)
            with gr.Row():
                start, stop = gr.Button(verb, variant="primary"), gr.Button("Stop")
        with gr.Column(scale=3):
            gallery = gr.Gallery(
                show_label=False, columns=2, object_fit="contain", height="70vh", buttons=BUTTONS, interactive=False
            )

    async def run(values: dict[Any, Any]) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            if not all(values[box] for box in sources.values()):
                raise Refusal("Add the picture to edit.")
            filled = {name: values[field] for name, field in fields.items() if values[field] != ""}
            request = ImageRequest.read(filled, strict=False)
            pictures = {name: uploaded(values[box]["path"]) for name, box in sources.items()}
            earlier = [(shown["image"]["path"], shown["caption"]) for shown in values[gallery] or []]
            async for drawn in ticking(draw(visit, request, pictures)):
                yield gr.skip() if drawn is None else [*map(entry, drawn), *earlier][:MOST_SHOWN]

    inputs = {*sources.values(), *fields.values(), gallery}
    drawing = gr.on([start.click, fields["prompt"].submit], run, inputs, gallery, preprocess=False)
    stop.click(None, cancels=[drawing])


def request_fields(service: Service, edits: bool) -> dict[str, Any]:
    """By their names in a request. Numbers are typed as text, so that they can be left empty."""
    known = known_settings(service).keys() - (set() if edits else {"image_guidance_scale"})
    fields = {"prompt": gr.Textbox(label="What to change" if edits else "What to draw")}
    with gr.Row():
        fields["seed"] = gr.Textbox(label="Seed", placeholder="random", min_width=80)
        fields["n"] = gr.Number(1, label="Pictures", minimum=1, maximum=MOST_CHOICES, precision=0, min_width=80)
        fields["size"] = gr.Textbox(label="Size", placeholder="WxH", min_width=80)
    with gr.Row():
        for name in filter(known.__contains__, NUMBERS):
            fields[name] = gr.Textbox(label=NUMBERS[name], placeholder="default", min_width=130)
    for name in filter(known.__contains__, SWITCHES):
        fields[name] = gr.Checkbox(label=SWITCHES[name])
    return fields


def entry(image: DrawnImage) -> tuple[str, str]:
    """The file is the PNG itself, with its record."""
    path = cached_file(image.png, f"seed-{image.seed}.png")
    return path, f"seed {image.seed}" + (f": {image.thought}" if image.thought else "")
