"""The routes."""

import asyncio
import base64
import json
import time
from collections.abc import AsyncIterator, Coroutine
from contextlib import asynccontextmanager
from tempfile import SpooledTemporaryFile
from typing import Annotated, Any

from fastapi import APIRouter, Depends, FastAPI, Request
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from starlette.concurrency import run_in_threadpool
from starlette.datastructures import UploadFile
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import JSONResponse, Response, StreamingResponse

from ..errors import InputError
from .chat import Completion, start_chat
from .drawing import draw, drawing_model
from .gate import Gate
from .pictures import MAX_BYTES_IN_MEMORY, Result
from .refusals import Refusal
from .requests import ChatRequest, EditRequest, ImageRequest
from .responses import ModelResponse, ResponsesRequest
from .service import Asked, Service, Visit

CLIENT_LEFT = 499  # nginx's status, for the log and the metrics
STREAM_HEADERS = {"Cache-Control": "no-cache", "X-Accel-Buffering": "no"}  # or proxies would collect the pieces
STARTED = int(time.time())

router = APIRouter()


def api_app(service: Service) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await run_in_threadpool(service.engine.close, cancel=True)  # the server has waited for its clients

    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="mm-models", openapi_url=None, lifespan=lifespan)
    app.state.service = service
    app.include_router(router)
    app.add_middleware(Gate, service=service)
    # Starlette raises again, and so logs, what only the handler for `Exception` takes.
    for kind in (HTTPException, InputError, RecursionError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond_to_error)
    return app


async def respond_to_error(_: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT) if isinstance(error, ClientDisconnect) else Refusal.of(error).response()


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
    asked = await admit_json(request, visit, ChatRequest)
    updates = await while_connected(request, start_chat(visit, asked))
    return await answer_response(request, Completion(visit.service, asked, updates), asked.stream)


@router.post("/v1/responses")
async def responses(request: Request, visit: TheVisit) -> Response:
    asked = await admit_json(request, visit, ResponsesRequest)
    updates = await while_connected(request, start_chat(visit, asked.as_chat()))
    return await answer_response(request, ModelResponse(visit.service, asked, updates), asked.stream)


@router.post("/v1/images/generations")
async def image_generations(request: Request, visit: TheVisit) -> Response:
    drawing_model(visit.service)
    return await images_response(request, visit, await admit_json(request, visit, ImageRequest))


@router.post("/v1/images/edits")
async def image_edits(request: Request, visit: TheVisit) -> Response:
    drawing_model(visit.service)
    if request.headers.get("content-type", "").lower().startswith("multipart/"):
        return await images_response(request, visit, await admit_form(request, visit))
    return await images_response(request, visit, await admit_json(request, visit, EditRequest))


@router.get("/v1/models")
async def models(service: TheService) -> Response:
    return JSONResponse({"object": "list", "data": [model_entry(service, name) for name in service.models]})


@router.get("/v1/models/{name:path}")
async def model(name: str, service: TheService) -> Response:
    service.require_model(name)
    return JSONResponse(model_entry(service, name))


@router.api_route("/v1/{rest:path}", methods=["GET", "POST", "PUT", "PATCH", "DELETE"])
async def unknown_route(request: Request, rest: str) -> Response:
    """Without it, the page would answer these."""
    known = "POST /v1/chat/completions, /v1/responses, /v1/images/generations and /v1/images/edits, and GET /v1/models"
    raise Refusal(f"There is no {request.method} /v1/{rest}. This server has {known}.", status=404)


@router.api_route("/health", methods=["GET", "HEAD"])
async def health(service: TheService) -> Response:
    is_alive = service.engine.thread.is_alive()
    return JSONResponse({"status": "ok"}) if is_alive else JSONResponse({"status": "stopped"}, 503)


@router.get("/metrics")
async def metrics(service: TheService) -> Response:
    return Response(generate_latest(service.metrics.registry), media_type=CONTENT_TYPE_LATEST)


def model_entry(service: Service, name: str) -> dict[str, Any]:
    parent = service.name if service.adapter(name) else None
    return {"id": name, "object": "model", "created": STARTED, "owned_by": "mm-models", "parent": parent}


async def admit_json(request: Request, visit: Visit, kind: type[Asked]) -> Asked:
    """Many large bodies may arrive at once, so each waits on disk until it can be read."""
    with SpooledTemporaryFile(MAX_BYTES_IN_MEMORY) as body:
        async for piece in request.stream():
            body.write(piece)
        size = body.tell()
        body.seek(0)
        return await visit.admit(lambda: kind.read_json(body), body_size=size)


async def admit_form(request: Request, visit: Visit) -> EditRequest:
    fields: dict[str, Any] = {}
    files: list[UploadFile] = []
    async with request.form() as form:
        for name, value in form.multi_items():
            if name not in ("image", "image[]"):
                fields[name] = value
            elif isinstance(value, UploadFile):
                files.append(value)
            else:
                raise Refusal("image must be an uploaded file. A request cannot name a local one.", "image")
        if not files:
            raise Refusal("An edit needs an image.", "image")
        fields.setdefault("images", [{"image_url": str(index)} for index in range(len(files))])
        return await visit.admit(
            lambda: EditRequest.read(fields, strict=False),
            fetch=lambda index: files[int(index)].file.read(),
            body_size=sum(file.size or 0 for file in files),
        )


async def answer_response(request: Request, answer: Completion | ModelResponse, streams: bool) -> Response:
    if streams:
        return StreamingResponse(answer.events(), headers=STREAM_HEADERS, media_type="text/event-stream")
    # In ASCII, since what a response repeats of its request may be no valid Unicode.
    return Response(json.dumps(await while_connected(request, answer.whole())), media_type="application/json")


async def images_response(request: Request, visit: Visit, asked: ImageRequest) -> Response:
    drawn = await while_connected(request, draw(visit, asked))
    data = [
        {"b64_json": base64.b64encode(png).decode(), "seed": seed, "score": score, "thought": thought}
        for png, seed, score, thought in drawn
    ]
    return JSONResponse({"created": int(time.time()), "output_format": "png", "data": data})


async def while_connected(request: Request, work: Coroutine[Any, Any, Result]) -> Result:
    """The body has been read, so the next thing that the server can receive is that the client has left."""
    working = asyncio.ensure_future(work)
    leaving = asyncio.ensure_future(request.receive())
    try:
        await asyncio.wait([working, leaving], return_when=asyncio.FIRST_COMPLETED)
        if not working.done():
            raise ClientDisconnect
        return working.result()
    finally:
        working.cancel()
        leaving.cancel()
