"""The page for the browser, in Gradio: a tab for each thing that the model can do. They make the API's requests."""

import asyncio
import html
from collections.abc import AsyncIterator, Awaitable, Iterator
from contextlib import asynccontextmanager, contextmanager
from functools import partial
from io import BytesIO
from itertools import groupby
from typing import Any

import gradio as gr
from fastapi import FastAPI
from PIL import Image
from starlette.concurrency import run_in_threadpool
from starlette.middleware import Middleware

from ..engine.request import Answer
from ..errors import InputError
from ..integrations.gradio import with_own_folder
from ..processing.points import draw_points, parse_points
from .chat import Update, start_chat
from .drawing import draw, known_settings
from .fields import MAX_CHOICES, ChatRequest, EditRequest, ImageRequest
from .page_files import PageFolder, PageGuard
from .pictures import Result
from .refusals import Refusal
from .service import Service, Visit

Turn = dict[str, Any]  # as Gradio's Chatbot holds it

HOUR = 3600
REDRAW_SECONDS = 0.1
MAX_SHOWN = 64  # drawings
BUTTONS = ["download", "fullscreen"]  # without "share", which would upload to Hugging Face
NUMBERS = {"guidance_scale": "Guidance", "image_guidance_scale": "Picture guidance", "num_inference_steps": "Steps"}
SWITCHES = {"step_cache": "Step cache (faster, approximate)", "think": "Think first"}
STYLE = """
.gradio-container { max-width: 1100px !important; width: 100%; margin: auto; }
footer, #conversation [aria-label="Share"] { display: none; }
#conversation .md { white-space: pre-wrap; }
"""


def mount_page(app: FastAPI, points: bool) -> None:
    service = app.state.service
    folder = PageFolder()
    inner_lifespan = app.router.lifespan_context

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        with folder.temporary:
            async with inner_lifespan(app):
                yield

    app.router.lifespan_context = lifespan
    page = gr.Blocks(title="mm-models", analytics_enabled=False, delete_cache=(HOUR, 24 * HOUR))
    with with_own_folder(page, folder.path):
        with page:
            layout(service, folder, points)
        page.queue(default_concurrency_limit=None, max_size=service.places)  # the service has the real queue
        gr.mount_gradio_app(
            app,
            page,
            "/",
            app_kwargs={"middleware": [Middleware(PageGuard, folder=folder)]},
            theme=gr.themes.Default(font=["system-ui", "sans-serif"], font_mono=["ui-monospace", "monospace"]),
            css=STYLE,
            footer_links=[],
            show_error=False,
            run_history=False,
            ssr_mode=False,
            mcp_server=False,
            enable_monitoring=False,
        )


def layout(service: Service, folder: PageFolder, points: bool) -> None:
    # No tab holds a gr.State. That would keep a connection open for each visitor, for which SIGTERM would wait.
    gr.HTML(f"<h2>{html.escape(service.name)}</h2>", padding=False)
    with gr.Tab("Chat"):
        chat_tab(service, folder)
    if known_settings(service):
        with gr.Tab("Draw"):
            drawing_tab(service, folder, edits=False)
    if known_settings(service) and service.engine.processor.can_edit:
        with gr.Tab("Edit"):
            drawing_tab(service, folder, edits=True)
    if points:
        with gr.Tab("Point"):
            pointing_tab(service, folder)


def chat_tab(service: Service, folder: PageFolder) -> None:
    """The browser holds the conversation, and sends all of it at each turn."""
    # As plain text, the tags in which a model thinks or points stay visible.
    plain = {"render_markdown": False, "latex_delimiters": []}
    log = gr.Chatbot(show_label=False, height="58vh", buttons=[], elem_id="conversation", **plain)
    box = gr.MultimodalTextbox(
        placeholder="Write a message. Paste or drop pictures here.",
        file_count="multiple",
        max_plain_text_length=service.settings.max_body_bytes,  # or a long paste would become a file
        show_label=False,
        autofocus=True,
        elem_id="message",
    )
    with gr.Accordion("Settings", open=False), gr.Row():
        system = gr.Textbox(label="System message", scale=2)
        temperature = gr.Textbox(label="Temperature", placeholder="default")
        max_tokens = gr.Textbox(label="Tokens of an answer", placeholder="default")
        think = gr.Checkbox(label="Think first", visible=service.engine.processor.can_think)

    async def reply(
        typed: dict[str, Any], shown: list[Turn] | None, system: str, temperature: str, max_tokens: str, think: bool
    ) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            turns = [*map(earlier_turn, shown or []), typed_turn(typed)]
            messages = [{"role": "system", "content": system}] if system else []
            messages += api_messages(turns)
            settings = {"temperature": temperature or None, "max_tokens": max_tokens or None, "think": think}
            fields = {"messages": messages, "stream": True, **settings}
            request = await visit.admit(partial(ChatRequest.read, fields, strict=False), folder.read)
            updates = await start_chat(visit, request)  # a refusal leaves the message in its box
            yield gr.update(value=None, submit_btn=False, stop_btn=True), turns
            pieces: list[str] = []
            async for answer in ticking(collect(updates, pieces), REDRAW_SECONDS):
                written = [{"role": "assistant", "content": [text_part("".join(pieces))]}] if pieces else []
                if answer and answer.finish_reason == "length":
                    written.append(notice(cut_notice(answer)))
                yield gr.skip(), turns + written

    def ready() -> Any:
        return gr.update(submit_btn=True, stop_btn=False)

    # To preprocess a conversation, Gradio would build any component that the browser names in it, with any file.
    inputs = [box, log, system, temperature, max_tokens, think]
    answering = box.submit(reply, inputs, [box, log], preprocess=False, show_progress="minimal", show_progress_on=log)
    answering.then(ready, outputs=box, show_progress="hidden")
    gr.on([box.stop, log.clear], ready, outputs=box, cancels=[answering], show_progress="hidden")


def typed_turn(typed: dict[str, Any]) -> Turn:
    parts = [{"path": file["path"]} for file in typed["files"]]
    if typed["text"].strip():
        parts.append(text_part(typed["text"]))
    if not parts:
        raise Refusal("Write a message, or add a picture.")
    return {"role": "user", "content": parts}


def notice(title: str) -> Turn:
    """It stays in the conversation, but the model does not read it."""
    return {"role": "assistant", "content": [text_part("")], "metadata": {"title": title}}


def earlier_turn(turn: Turn) -> Turn:
    if title := (turn.get("metadata") or {}).get("title"):
        return notice(title)
    parts = [{"path": part["file"]["path"]} if "file" in part else part for part in turn["content"]]
    return {"role": turn["role"], "content": parts}


def text_part(text: str) -> dict[str, Any]:
    """Even without Markdown, Gradio would render HTML."""
    return {"type": "text", "text": html.escape(text)}


def api_messages(turns: list[Turn]) -> list[dict[str, Any]]:
    """A message whose answer was stopped before its first word joins the next one."""
    messages = []
    for role, own in groupby((turn for turn in turns if "metadata" not in turn), key=lambda turn: turn["role"]):
        parts = [part for turn in own for part in turn["content"]]
        messages.append({"role": role, "content": list(map(api_part, parts))})
    return messages


def api_part(part: dict[str, Any]) -> dict[str, Any]:
    if "path" in part:
        return {"type": "image_url", "image_url": part["path"]}
    return {"type": "text", "text": html.unescape(part["text"])}


def drawing_tab(service: Service, folder: PageFolder, edits: bool) -> None:
    verb = "Edit" if edits else "Draw"
    with gr.Row(elem_id=verb.lower()):
        with gr.Column(scale=2):
            sources = [picture_box()] if edits else []
            fields = request_fields(service, edits)
            with gr.Row():
                start = gr.Button(verb, variant="primary")
                stop = gr.Button("Stop")
        with gr.Column(scale=3):
            gallery = gr.Gallery(
                show_label=False, columns=2, object_fit="contain", height="70vh", buttons=BUTTONS, interactive=False
            )

    async def run(values: dict[Any, Any]) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            if not all(values[box] for box in sources):
                raise Refusal("Add the picture to edit.")
            filled = {name: values[field] for name, field in fields.items() if values[field] != ""}
            filled["images"] = [{"image_url": values[box]["path"]} for box in sources] or None
            kind = EditRequest if edits else ImageRequest
            request = await visit.admit(partial(kind.read, filled, strict=False), folder.read)
            async for drawn in ticking(draw(visit, request)):
                if drawn is None:
                    yield gr.skip()
                    continue
                earlier = [(shown["image"]["path"], shown["caption"]) for shown in values[gallery] or []]
                yield [*[await run_in_threadpool(entry, *image) for image in drawn], *earlier][:MAX_SHOWN]

    def entry(png: bytes, seed: int, thought: str | None) -> tuple[str, str]:
        """The file is the PNG itself, with its record."""
        return folder.save(png, f"seed-{seed}.png"), f"seed {seed}" + (f": {thought}" if thought else "")

    inputs = {*sources, *fields.values(), gallery}
    drawing = gr.on([start.click, fields["prompt"].submit], run, inputs, gallery, preprocess=False)
    stop.click(None, cancels=[drawing])


def request_fields(service: Service, edits: bool) -> dict[str, Any]:
    """By their names in a request. Numbers are typed as text, so that they can be left empty."""
    known = known_settings(service).keys() - (set() if edits else {"image_guidance_scale"})
    fields = {"prompt": gr.Textbox(label="What to change" if edits else "What to draw")}
    with gr.Row():
        fields["seed"] = gr.Textbox(label="Seed", placeholder="random", min_width=80)
        fields["n"] = gr.Number(1, label="Pictures", minimum=1, maximum=MAX_CHOICES, precision=0, min_width=80)
        fields["size"] = gr.Textbox(label="Size", placeholder="WxH", min_width=80)
    with gr.Row():
        for name in filter(known.__contains__, NUMBERS):
            fields[name] = gr.Textbox(label=NUMBERS[name], placeholder="default", min_width=130)
    for name in filter(known.__contains__, SWITCHES):
        fields[name] = gr.Checkbox(label=SWITCHES[name])
    return fields


def pointing_tab(service: Service, folder: PageFolder) -> None:
    with gr.Row(elem_id="point"):
        with gr.Column(scale=2):
            picture = picture_box()
            what = gr.Textbox(label="Point to", placeholder="the cups")
            start = gr.Button("Point", variant="primary")
        with gr.Column(scale=3):
            marked = gr.Image(label="Marks", height="55vh", buttons=BUTTONS, interactive=False, elem_id="marks")
            found = gr.Textbox(label="Points, in pixels", interactive=False, elem_id="points")

    async def run(file: dict[str, Any] | None, what: str) -> AsyncIterator[Any]:
        with page_visit(service) as visit:
            if not (file and what.strip()):
                raise Refusal("Add a picture, and say what to point to.")
            async for result in ticking(point(visit, folder, file["path"], what)):
                yield gr.skip() if result is None else result

    gr.on([start.click, what.submit], run, [picture, what], [marked, found], preprocess=False)


async def point(visit: Visit, folder: PageFolder, path: str, what: str) -> tuple[str, str]:
    """The file of the marked picture, and the points in words."""
    messages = api_messages([{"role": "user", "content": [{"path": path}, text_part(f"Point to {what}")]}])
    request = await visit.admit(partial(ChatRequest.read, {"messages": messages}), folder.read)
    answer = await collect(await start_chat(visit, request), [])

    def mark(images: list[Image.Image]) -> tuple[str, str]:
        points = parse_points(answer.text, images[0].size)
        lines = [f"{point.x:.1f}, {point.y:.1f}: {point.label}" for point in points]
        lines = lines or [f"No points. The model said: {answer.text}"]
        if answer.finish_reason == "length":
            lines.insert(0, f"{cut_notice(answer)} Points may be missing.")
        draw_points(images[0], points).save(file := BytesIO(), "PNG")
        return folder.save(file.getvalue(), "points.png"), "\n".join(lines)

    return await visit.with_pictures(mark)


def cut_notice(answer: Answer) -> str:
    return f"The answer was cut at {answer.completion_tokens} tokens."


async def collect(updates: AsyncIterator[Update], pieces: list[str]) -> Answer:
    while isinstance(item := (await anext(updates))[1], str):
        pieces.append(item)
    return item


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


def picture_box() -> gr.Image:
    """Events take it with `preprocess=False`, which leaves the file as it came, for our own reader."""
    return gr.Image(sources=["upload", "clipboard"], label="Picture", height=280, buttons=[])
