"""The page's own folder of uploads and results, and the guard that keeps Gradio within it."""

import json
import os
import re
import secrets
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from threading import Lock
from typing import Any

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .gate import route_of
from .refusals import Refusal

MAX_FOLDER_BYTES = 2**30
MIN_FILE_BYTES = 2**18  # what a file counts as, so that their number is bounded too
READING = re.compile(
    r"/(|config|theme\.css|manifest\.json|favicon\.ico|(assets|static|svelte)/.*)"
    r"|/gradio_api/(info|app_id|queue/data|upload_progress)"
)
EVENTS = ("/gradio_api/queue/join", "/gradio_api/cancel", "/gradio_api/reset")
UPLOAD = "/gradio_api/upload"
FILE = "/gradio_api/file="


class PageFolder:
    """Only this account can open it. As Gradio does, it puts each file into a folder of its own."""

    def __init__(self) -> None:
        if parent := os.environ.get("GRADIO_TEMP_DIR"):
            Path(parent).mkdir(parents=True, exist_ok=True)
        self.temporary = TemporaryDirectory(prefix="mm-models-", dir=parent or None)
        self.path = Path(self.temporary.name).resolve()
        self.trimming = Lock()

    def require_own(self, path: Any) -> None:
        is_local = isinstance(path, str) and "\0" not in path and Path(path).is_absolute()
        if not (is_local and Path(path).resolve().is_relative_to(self.path)):
            raise Refusal("The page uses only files that were uploaded to it.", status=403)

    def read(self, path: str) -> bytes:
        self.require_own(path)
        try:
            os.utime(path)  # so that a conversation's pictures are the last to go
            return Path(path).read_bytes()
        except OSError:
            raise Refusal("A picture is no longer on the server. Upload it again.") from None

    def save(self, content: bytes, name: str) -> str:
        file = self.path / secrets.token_hex(16) / name
        file.parent.mkdir()
        file.write_bytes(content)
        self.trim()
        return str(file)

    def trim(self) -> None:
        """Deletes the least recently used files, down to the limit."""
        with self.trimming, suppress(FileNotFoundError):  # Gradio deletes those of a day ago
            files = {file: file.stat() for file in self.path.rglob("*") if file.is_file()}  # cut-off uploads too
            total = 0
            for file in sorted(files, key=lambda file: files[file].st_mtime_ns, reverse=True):
                total += max(files[file].st_size, MIN_FILE_BYTES)
                if total > MAX_FOLDER_BYTES:
                    file.unlink()
                    if file.parent != self.path and not any(file.parent.iterdir()):
                        file.parent.rmdir()


class PageGuard:
    """Gradio would download any URL that a request names as a file, and has many routes that the page does not use."""

    def __init__(self, app: ASGIApp, folder: PageFolder) -> None:
        self.app = app
        self.folder = folder

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        route = route_of(scope)
        try:
            if route in EVENTS:
                body = await Request(scope, receive).body()
                self.check_event(body)
                receive = replaying(body, receive)
            elif route.startswith(FILE):
                self.folder.require_own(route.removeprefix(FILE))
            elif route != UPLOAD and not READING.fullmatch(route):
                raise Refusal(f"There is nothing at {route}. The API is under /v1.", status=404)
        except Refusal as refusal:
            await refusal.response()(scope, receive, send)
            return
        try:
            await self.app(scope, receive, send)
        finally:
            if route == UPLOAD:
                await run_in_threadpool(self.folder.trim)

    def check_event(self, body: bytes) -> None:
        try:
            paths = list(paths_in(json.loads(body)))
        except (ValueError, RecursionError):
            raise Refusal("The body is not valid JSON.") from None
        for path in paths:
            self.folder.require_own(path)


def paths_in(value: Any) -> Iterator[Any]:
    """Gradio takes any object with a `path` for a file."""
    if isinstance(value, dict) and "path" in value:
        yield value["path"]
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from paths_in(inner)


def replaying(body: bytes, receive: Receive) -> Receive:
    unread: list[Message] = [{"type": "http.request", "body": body}]

    async def replay() -> Message:
        return unread.pop() if unread else await receive()

    return replay
