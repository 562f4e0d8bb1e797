"""What every request passes, to the API and to the page alike: the key, its origin, and the size of its body."""

import asyncio
import base64
import ipaddress
import secrets
from urllib.parse import urlsplit

from starlette.datastructures import MutableHeaders
from starlette.requests import HTTPConnection
from starlette.responses import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from .refusals import Refusal
from .service import Service

COUNTED_ROUTES = ("/v1/chat/completions", "/v1/responses", "/v1/images/generations", "/v1/images/edits", "/v1/models")
PREFLIGHT_SECONDS = 600  # for which a browser remembers that it may call
STALL_SECONDS = 60  # or a client that falls silent within its body would hold up a shutdown for ever
# The browser itself then sees to it that the page fetches nothing from elsewhere, and runs only its own scripts.
CONTENT_POLICY = "default-src 'self' data: blob:; script-src 'self'"


class Gate:
    def __init__(self, app: ASGIApp, service: Service) -> None:
        self.app = app
        self.settings = service.settings
        self.metrics = service.metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan":
            return await self.app(scope, receive, send)
        route = route_of(scope)
        request = HTTPConnection(scope)
        origin = request.headers.get("origin", "")
        is_invited = route.startswith("/v1/") and self.settings.allows_origin(origin)
        received = 0
        has_body = False

        async def limited_receive() -> Message:
            nonlocal received, has_body
            message = await (receive() if has_body else next_piece(receive))
            has_body = not message.get("more_body")
            received += len(message.get("body", b""))
            self.check_size(received)  # a chunked body states no length
            return message

        async def marked_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                headers = MutableHeaders(scope=message)
                headers.append("Content-Security-Policy", CONTENT_POLICY)
                if is_invited:
                    headers.update(
                        {"Access-Control-Allow-Origin": origin, "Access-Control-Expose-Headers": "Retry-After"}
                    )
                    headers.add_vary_header("Origin")
                if route in COUNTED_ROUTES and scope["method"] != "OPTIONS":
                    self.metrics.responses.labels(route, message["status"]).inc()
            await send(message)

        if is_invited and scope.get("method") == "OPTIONS":  # browsers ask first, and without the key
            return await preflight_response(request)(scope, receive, marked_send)
        try:
            if route != "/health":
                self.check(request, route, is_invited)
        except Refusal as refusal:
            return await refusal.response()(scope, receive, marked_send)
        return await self.app(scope, limited_receive, marked_send)

    def check(self, request: HTTPConnection, route: str, is_invited: bool) -> None:
        key = self.settings.api_key
        if key is not None and not secrets.compare_digest(offered_key(request), key.encode()):
            scheme = "Bearer" if route.startswith("/v1/") else "Basic"  # for which a browser asks its user
            message = "Give the server's API key: as a bearer token, or in a browser as the password."
            headers = {"WWW-Authenticate": f'{scheme} realm="mm-models"'}
            raise Refusal(message, status=401, code="invalid_api_key", headers=headers)
        if key is None and not self.settings.allow_unauthenticated and not is_local(request):
            remedy = "Give it an `api_key`, or set `allow_unauthenticated` if anyone may use it."
            raise Refusal(
                f"Without a key, this server answers only its own machine, as localhost. {remedy}", status=403
            )
        if request.scope.get("method") not in ("GET", "HEAD") and is_from_another_site(request) and not is_invited:
            raise Refusal("Pages of other sites cannot use this server, but for its `allow_origins`.", status=403)
        if (length := request.headers.get("content-length", "")).isdecimal():
            self.check_size(int(length))

    def check_size(self, size: int) -> None:
        if size > self.settings.max_body_bytes:
            raise Refusal(f"The body is over the limit of {self.settings.max_body_mib} MiB.", status=413)


def preflight_response(request: HTTPConnection) -> Response:
    headers = {
        "Access-Control-Allow-Methods": "GET, POST",
        "Access-Control-Allow-Headers": request.headers.get("access-control-request-headers", ""),
        "Access-Control-Allow-Private-Network": "true",
        "Access-Control-Max-Age": str(PREFLIGHT_SECONDS),
    }
    return Response(status_code=204, headers=headers)


async def next_piece(receive: Receive) -> Message:
    try:
        async with asyncio.timeout(STALL_SECONDS):
            return await receive()
    except TimeoutError:
        message = f"No more of the body came for {STALL_SECONDS} seconds."
        raise Refusal(message, status=408, headers={"Connection": "close"}) from None


def route_of(scope: Scope) -> str:
    """The path without the prefix under which a proxy has put the app."""
    return scope["path"].removeprefix(scope.get("root_path", "").rstrip("/"))


def offered_key(request: HTTPConnection) -> bytes:
    scheme, _, credentials = request.headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode()
    try:
        return base64.b64decode(credentials).partition(b":")[2] if scheme.lower() == "basic" else b""
    except ValueError:
        return b""


def is_from_another_site(request: HTTPConnection) -> bool:
    """Any page that the user has open may post to loopback. Browsers say so; other clients send neither header."""
    if site := request.headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    origin = request.headers.get("origin")
    return origin is not None and origin.partition("://")[2] != request.headers.get("host")


def is_local(request: HTTPConnection) -> bool:
    """An app does not know where it listens, so each request is asked where it came from and where it arrived."""
    client, server = (str((request.scope.get(end) or [""])[0]) for end in ("client", "server"))
    forwarded = ",".join(request.headers.getlist("x-forwarded-for")).split(",")
    if any(map(is_remote, [client, server, *forwarded])):
        return False
    if not is_address(server):  # a Unix socket, or a client within the process
        return True
    try:
        host = urlsplit(f"//{request.headers.get('host', 'localhost')}").hostname or ""
    except ValueError:
        return False
    # The owner of a domain can make its name lead a browser to loopback.
    return is_address(host) or host == "localhost" or host.endswith(".localhost")


def is_address(text: str) -> bool:
    try:
        ipaddress.ip_address(text)
    except ValueError:
        return False
    return True


def is_remote(text: str) -> bool:
    """Whether it is an IP address other than loopback's. An IPv6 socket shows IPv4 addresses with a prefix."""
    address = text.strip().removeprefix("::ffff:")
    return is_address(address) and not ipaddress.ip_address(address).is_loopback
