"""The routes of the browser page, whose files are in `static`. The browser keeps the work, and the server nothing.

The page posts a form: `request` is JSON with the API's fields, and its parts name the form's other files. It gets
lines of JSON back: the `text` and the `share` of a drawing as they come, and at last one with `done` or `error`.
"""

import asyncio
import base64
import json
import logging
from collections.abc import AsyncIterator, Callable, Coroutine, Mapping
from dataclasses import dataclass, field
from functools import partial
from io import BytesIO
from pathlib import Path
from typing import Any

from fastapi import APIRouter, FastAPI, Request
from PIL import Image
from starlette.datastructures import UploadFile
from starlette.responses import FileResponse, JSONResponse, Response, StreamingResponse

from ..engine.request import Answer
from ..generation.history import as_context
from ..processing.points import draw_points, parse_points
from ..processing.video import SUFFIXES, Video
from .api import STREAM_HEADERS, TheService, TheVisit
from .chat import engine_messages, start_chat
from .drawing import draw, drawing_model, known_settings
from .refusals import Refusal
from .requests import ChatRequest, ImageRequest
from .service import Asked, Visit

News = dict[str, Any]

STATIC = Path(__file__).with_name("static")
MEDIA_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript"}  # Windows may say otherwise
NEWS_SECONDS = 0.1
COPY_PIXELS = 3_000_000  # as many copies as a request may hold by default stay within its pixels

router = APIRouter()
logger = logging.getLogger(__name__)


class ConversationDrawing(ImageRequest):
    """`prompt` is the last message's text."""

    chat: ChatRequest
    has_history: bool  # whether there is more to it than a prompt and its pictures

    def links(self) -> Mapping[str, Any]:
        return self.chat.links()


@dataclass
class Progress:
    pieces: list[str] = field(default_factory=list)
    share: float = 0.0


def mount_page(app: FastAPI, points: bool) -> None:
    app.state.points = points
    app.include_router(router)


@router.get("/page/model")
async def what_is_served(request: Request, service: TheService) -> Response:
    processor, settings = service.engine.processor, known_settings(service)
    can = {"draw": settings, "edit": settings and processor.can_edit, "think": processor.can_think}
    abilities = [name for name, has in (can | {"point": request.app.state.points}).items() if has]
    abilities += ["video"] if processor.settings.num_frames else []
    limits = {"max_bytes": service.settings.max_body_bytes, "max_pixels": service.settings.max_pixels}
    name, *adapters = service.models
    served = {"name": name, "adapters": adapters, "abilities": [*abilities, *settings], "video_suffixes": SUFFIXES}
    return JSONResponse(served | limits)


@router.api_route("/", methods=["GET", "HEAD"])
@router.get("/page/{name}")
async def static_file(name: str = "index.html") -> Response:
    for file in STATIC.iterdir():
        if file.name == name:
            return FileResponse(file, media_type=MEDIA_TYPES[file.suffix], headers={"Cache-Control": "no-cache"})
    raise Refusal(f"The page has no file {name}.", status=404)


@router.post("/page/read")
async def read_file(request: Request, visit: TheVisit) -> Response:
    """Tells at once whether the model could read a file, and gives a copy that any browser can show."""

    def copy(images: list[Any]) -> News:
        image = first_of(images[0].frames if images and isinstance(images[0], Video) else images)
        scale = min(1, (COPY_PIXELS / (image.width * image.height)) ** 0.5, 2**15 / max(image.size))
        image.thumbnail((max(1, image.width * scale), max(1, image.height * scale)))
        return {"copy": encoded(image, "JPEG", quality=90), "pixels": visit.pictures.pixels, "pages": len(images)}

    _, names = await admit(request, visit, ChatRequest.read)
    return news_of(visit.with_pictures(copy), Progress(), names)


@router.post("/page/answer")
async def answer_in_words(request: Request, visit: TheVisit) -> Response:
    async def work() -> News:
        return {"note": cut_note(await write(visit, asked, progress))}

    progress = Progress()
    asked, names = await admit(request, visit, partial(read_chat, visit, draws=False))
    return news_of(work(), progress, names)


@router.post("/page/point")
async def answer_with_points(request: Request, visit: TheVisit) -> Response:
    def mark(answer: Answer, images: list[Image.Image]) -> News:
        points = parse_points(answer.text, first_of(images).size)
        lines = [f"{point.x:.1f}, {point.y:.1f}: {point.label}" for point in points]
        picture = {"png": encoded(draw_points(images[0], points), "PNG"), "name": "points.png"}
        note = cut_note(answer) and f"{cut_note(answer)} Points may be missing."
        text = "\n".join(lines) or f"No points. The model said: {answer.text}"
        return {"text": text, "note": note, "pictures": [picture]}

    async def work() -> News:
        return await visit.with_pictures(partial(mark, await write(visit, asked, Progress())))

    asked, names = await admit(request, visit, partial(read_chat, visit, draws=False))
    return news_of(work(), Progress(), names)


@router.post("/page/draw")
async def answer_with_pictures(request: Request, visit: TheVisit) -> Response:
    def read(fields: dict[str, Any]) -> ConversationDrawing:
        messages = fields.pop("messages", None)
        chat = read_chat(visit, {"messages": messages}, draws=True)
        parts = chat.messages[-1].content
        has_history = len(messages) > 1 or any(part.video_url for part in parts)
        own = {"prompt": "".join(part.text or "" for part in parts), "chat": chat, "has_history": has_history}
        return ConversationDrawing.read(fields | own, strict=False)

    def count_step(done: int, total: int) -> None:
        progress.share = done / total

    async def work() -> News:
        history = partial(engine_messages, asked.chat) if asked.has_history else None
        pictures = [
            {"png": base64.b64encode(png).decode(), "name": f"seed-{seed}.png", "seed": seed, "thought": thought}
            for png, seed, _, thought in await draw(visit, asked, history, count_step)
        ]
        is_blind = asked.has_history and not processor.can_edit
        note = f"{processor.family} cannot edit pictures. It drew from the conversation's words." if is_blind else ""
        return {"pictures": pictures, "note": note}

    drawing_model(visit.service)
    processor, progress = visit.service.engine.processor, Progress()
    asked, names = await admit(request, visit, read)
    return news_of(work(), progress, names)


async def admit(request: Request, visit: Visit, read: Callable[[Any], Asked]) -> tuple[Asked, dict[str, str]]:
    """The request, and the names of its files by the fields that hold them."""
    names: dict[str, str] = {}

    def file(key: str) -> UploadFile:
        if not isinstance(found := form.get(key), UploadFile):
            raise Refusal(f"The form has no file {key!r}. The page uses only those that come with a request.")
        return found

    def read_form() -> Asked:
        try:
            fields = dict(json.load(file("request").file))
        except (ValueError, TypeError, RecursionError):
            raise Refusal("The request is not a JSON object.") from None
        asked = read(fields)
        names.update({param: file(link.url).filename or "A file" for param, link in asked.links().items()})
        return asked

    def fetch(key: str) -> bytes:
        file(key).file.seek(0)  # a conversation may show it twice
        return file(key).file.read()

    async with request.form() as form:
        size = sum(value.size or 0 for value in form.values() if isinstance(value, UploadFile))
        try:
            return await visit.admit(read_form, fetch, size), names
        except Refusal as refusal:
            raise with_file_name(refusal, names) from None


def read_chat(visit: Visit, fields: dict[str, Any], draws: bool) -> ChatRequest:
    """Not strictly, since the page sends numbers as they were typed."""
    ChatRequest.read(fields, strict=False)  # only a well-formed conversation can be rearranged
    messages = as_context(fields["messages"], visit.service.engine.processor, draws)
    return ChatRequest.read(fields | {"messages": messages, "stream": True}, strict=False)


def with_file_name(refusal: Refusal, names: Mapping[str, str]) -> Refusal:
    if refusal.param is None or refusal.param not in names:
        return refusal
    return Refusal(refusal.detail.replace(refusal.param, names[refusal.param], 1), code=refusal.code)


async def write(visit: Visit, request: ChatRequest, progress: Progress) -> Answer:
    updates = await start_chat(visit, request)
    while not isinstance(item := (await anext(updates))[1], Answer):
        progress.pieces.append(str(item))
    return item


def news_of(work: Coroutine[Any, Any, News], progress: Progress, names: Mapping[str, str]) -> Response:
    async def lines() -> AsyncIterator[str]:
        task = asyncio.ensure_future(work)
        try:
            while not task.done():
                await asyncio.wait([task], timeout=NEWS_SECONDS)
                text, progress.pieces = "".join(progress.pieces), []
                yield json.dumps({"text": text, "share": progress.share}) + "\n"
            last = {"text": "".join(progress.pieces)} | task.result() | {"done": True}
        except Exception as error:  # the status has been sent, so the stream itself must tell
            refusal = with_file_name(Refusal.of(error), names)
            if refusal.status_code >= 500:
                logger.exception("A request of the page failed.")
            last = refusal.body()
        finally:
            task.cancel()
        yield json.dumps(last) + "\n"

    return StreamingResponse(lines(), headers=STREAM_HEADERS, media_type="application/x-ndjson")


def cut_note(answer: Answer) -> str:
    return f"The answer was cut at {answer.completion_tokens} tokens." if answer.finish_reason == "length" else ""


def first_of(images: list[Image.Image]) -> Image.Image:
    if not images or isinstance(images[0], Video):
        raise Refusal("The request holds no picture.")
    return images[0]


def encoded(image: Image.Image, kind: str, **options: Any) -> str:
    image.save(file := BytesIO(), kind, **options)
    return base64.b64encode(file.getvalue()).decode()
