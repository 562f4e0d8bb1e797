"""The routes."""

import asyncio
import base64
import time
from collections.abc import AsyncIterator, Coroutine, Mapping
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse

from .chat import start_chat
from .completions import Completion
from .drawing import draw, drawing_model
from .fields import ChatRequest, EditRequest, ImageRequest
from .refusals import Refusal
from .service import Service, Visit

Result = TypeVar("Result")

STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or proxies would collect the pieces
STARTED = int(time.time())

router = APIRouter()


async def service_of(request: Request) -> Service:
    return request.app.state.service


async def visit_of(request: Request) -> AsyncIterator[Visit]:
    """It lasts until the response has been sent, or the client has left."""
    service = await service_of(request)
    service.require_room()  # before the body is read
    with Visit(service) as visit:
        yield visit


TheService = Annotated[Service, Depends(service_of)]
TheVisit = Annotated[Visit, Depends(visit_of)]


@router.post("/v1/chat/completions")
async def chat_completions(request: Request, visit: TheVisit) -> Response:
    asked = await run_in_threadpool(ChatRequest.read_json, await request.body())
    completion = Completion(visit.service, asked, await start_chat(visit, asked))
    if asked.stream:
        return StreamingResponse(completion.events(), headers=STREAM_HEADERS, media_type="text/event-stream")
    return JSONResponse(await while_connected(request, completion.whole()))


@router.post("/v1/images/generations")
async def image_generations(request: Request, visit: TheVisit) -> Response:
    drawing_model(visit.service)
    asked = await run_in_threadpool(ImageRequest.read_json, await request.body())
    return await images_response(request, visit, asked, {})


@router.post("/v1/images/edits")
async def image_edits(request: Request, visit: TheVisit) -> Response:
    drawing_model(visit.service)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await images_response(request, visit, *await read_edit_form(request))
    asked = await run_in_threadpool(EditRequest.read_json, await request.body())
    urls = {f"images[{index}]": image.image_url for index, image in enumerate(asked.images)}
    return await images_response(request, visit, asked, urls)


@router.get("/v1/models")
async def models(service: TheService) -> Response:
    return JSONResponse({"object": "list", "data": [model_entry(service)]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: TheService) -> Response:
    service.require_model(name)
    return JSONResponse(model_entry(service))


@router.api_route("/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def unknown_route(request: Request, rest: str) -> Response:
    """Without it, the page would answer these."""
    known = "POST /v1/chat/completions, /v1/images/generations and /v1/images/edits, and GET /v1/models"
    raise Refusal(f"There is no {request.method} /v1/{rest}. This server has {known}.", status=404)


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(service: TheService) -> Response:
    return JSONResponse({"status": "ok"}) if service.is_alive else JSONResponse({"status": "stopped"}, 503)


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def model_entry(service: Service) -> dict[str, Any]:
    return {"id": service.name, "object": "model", "created": STARTED, "owned_by": "mm-models"}


async def read_edit_form(request: Request) -> tuple[ImageRequest, dict[str, bytes]]:
    fields: dict[str, Any] = {}
    files: dict[str, bytes] = {}
    async with request.form() as form:
        for name, value in form.multi_items():
            if name not in ("image", "image[]"):
                fields[name] = value
            elif isinstance(value, UploadFile):
                files[f"image[{len(files)}]"] = await value.read()
            else:
                raise Refusal("image must be an uploaded file. A request cannot name a local one.", "image")
    asked = ImageRequest.read(fields, strict=False)
    if not files:
        raise Refusal("An edit needs an image.", "image")
    return asked, files


async def images_response(
    request: Request, visit: Visit, asked: ImageRequest, sources: Mapping[str, bytes | str]
) -> Response:
    drawn = await while_connected(request, draw(visit, asked, sources))
    data = [
        {"b64_json": base64.b64encode(png).decode(), "seed": seed, "thought": thought} for png, seed, thought in drawn
    ]
    return JSONResponse({"created": int(time.time()), "output_format": "png", "data": data})


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """The body has been read, so the next thing that the server can receive is that the client has left."""
    working, leaving = asyncio.ensure_future(work), asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
