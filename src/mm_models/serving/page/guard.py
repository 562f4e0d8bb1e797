"""Gradio would download any URL that a request names as a file, and has many routes that the page does not use."""

import json
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from ...integrations.gradio import upload_folder
from ..gate import route_of
from ..refusals import Refusal

READING = re.compile(
    r"/(|config|theme\.css|manifest\.json|favicon\.ico|(assets|static|svelte)/.*)"
    r"|/gradio_api/(info|app_id|queue/data|upload_progress)"
)
EVENTS = ("/gradio_api/queue/join", "/gradio_api/cancel", "/gradio_api/reset")
UPLOAD, FILE = "/gradio_api/upload", "/gradio_api/file="


class PageGuard:
    def __init__(self, app: ASGIApp) -> None:
        self.app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        try:
            if route in EVENTS:
                body = await Request(scope, receive).body()
                check_event(body)
                receive = replaying(body, receive)
            elif route.startswith(FILE):
                require_upload(route.removeprefix(FILE))
            elif route != UPLOAD and not READING.fullmatch(route):
                raise Refusal(f"There is nothing at {route}. The API is under /v1.", status=404)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, send)
        return await self.app(scope, receive, send)


def check_event(body: bytes) -> None:
    try:
        paths = list(paths_in(json.loads(body)))
    except (ValueError, RecursionError):
        raise Refusal("The body is not valid JSON.") from None
    for path in paths:
        require_upload(path)


def paths_in(value: Any) -> Iterator[Any]:
    """Gradio takes any object with a `path` for a file."""
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from paths_in(inner)


def require_upload(path: Any) -> None:
    is_local = isinstance(path, str) and "\0" not in path and Path(path).is_absolute()
    if not (is_local and Path(path).resolve().is_relative_to(upload_folder())):
        raise Refusal("The page uses only files that were uploaded to it.", status=403)


def replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
