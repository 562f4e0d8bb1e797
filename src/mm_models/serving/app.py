"""The ASGI app."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from fastapi import FastAPI, Request
from starlette.concurrency import run_in_threadpool
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect
from starlette.responses import Response

from ..engine.engine import Engine
from ..errors import InputError
from .api import router
from .gate import Gate
from .refusals import Refusal
from .service import Origin, Service
from .settings import ServerSettings

CLIENT_LEFT = 499  # nginx's status, for the log and the metrics


def create_app(engine: Engine, name: str, origin: Origin, settings: ServerSettings) -> FastAPI:
    """Serves the engine's model under this `name`, and closes the engine when the app shuts down."""

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        try:
            yield
        finally:
            await run_in_threadpool(engine.close, cancel=True)  # the server has waited for its clients

    # FastAPI's pages of documentation would load scripts from elsewhere.
    app = FastAPI(title="mm-models", openapi_url=None, lifespan=lifespan)
    app.state.service = service = Service(engine, name, origin, settings)
    app.include_router(router)
    app.add_middleware(Gate, service=service)
    # Starlette raises again, and so logs, what only the handler for `Exception` takes.
    for kind in (HTTPException, InputError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, respond_to_error)
    if settings.page:
        from .page.page import mount_page  # Gradio takes seconds to import

        mount_page(app, service)
    return app


async def respond_to_error(_: Request, error: Exception) -> Response:
    return Response(status_code=CLIENT_LEFT) if isinstance(error, ClientDisconnect) else Refusal.of(error).response()
