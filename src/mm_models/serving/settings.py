"""What the operator of a server decides. It imports nothing heavy, because `--help` shows these defaults."""

import os
import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from urllib.parse import urlsplit

from ..errors import InputError, require_extra

KEY_VARIABLE = "MM_MODELS_API_KEY"
ORIGIN = re.compile(r"([a-z][a-z0-9+.-]*)://([a-z0-9._-]+|\[[0-9a-f:]+\])(?::([0-9]{1,5}))?/?")


@dataclass(frozen=True, kw_only=True)
class ServerSettings:
    """`create_app` says what each means."""

    api_key: str | None = field(default=None, repr=False)
    allow_unauthenticated: bool = False
    image_hosts: Sequence[str] = ()
    allow_origins: Sequence[str] = ()
    max_body_mib: int = 32
    max_images: int = 16
    max_pixels: int = 50_000_000
    max_tokens: int = 4096
    max_queue: int = 64

    def __post_init__(self) -> None:
        key = self.api_key
        if key is not None and not (key and key.isascii() and key.isprintable() and key == key.strip()):
            raise InputError("The API key must be printable ASCII, not empty, and without spaces at its ends.")
        if key is not None and self.allow_unauthenticated:
            raise InputError(f"`allow_unauthenticated` contradicts `api_key` or {KEY_VARIABLE}. Leave one out.")
        if min(self.max_body_mib, self.max_pixels, self.max_tokens) < 1 or min(self.max_images, self.max_queue) < 0:
            raise InputError("The limits on size must be at least 1, and those on pictures and the queue at least 0.")
        if isinstance(self.image_hosts, str):
            raise InputError("`image_hosts` is a list of hosts, not one string.")
        for host in self.image_hosts:
            host_and_port(host)
        if isinstance(self.allow_origins, str):
            raise InputError("`allow_origins` is a list of origins, not one string.")
        for origin in self.allow_origins:
            as_browsers_write(origin)

    @property
    def max_body_bytes(self) -> int:
        return self.max_body_mib * 2**20

    def allows_origin(self, origin: str) -> bool:
        return origin in map(as_browsers_write, self.allow_origins)

    def allows_url(self, url: str) -> bool:
        address = urlsplit(url)
        port = address.port or {"http": 80, "https": 443}.get(address.scheme)
        return any(
            host_and_port(host) in ((address.hostname, None), (address.hostname, port)) for host in self.image_hosts
        )


def chosen_key(api_key: str | None) -> str | None:
    return (os.environ.get(KEY_VARIABLE) or None) if api_key is None else api_key


def named_adapters(pairs: Sequence[str]) -> dict[str, str]:
    """From the form in which a command line gives them."""
    adapters: dict[str, str] = {}
    for pair in pairs:
        name, _, folder = pair.partition("=")
        if not name or not folder:
            raise InputError(f"Each of `adapters` looks like NAME=FOLDER, not {pair!r}.")
        if name in adapters:
            raise InputError(f"Two of `adapters` have the name {name!r}.")
        adapters[name] = folder
    return adapters


def require_packages() -> None:
    packages = ["fastapi", "uvicorn", "prometheus_client", "python_multipart", "llguidance", "pypdfium2"]
    require_extra("serve", "The server", *packages)


def as_browsers_write(origin: str) -> str:
    if not (match := ORIGIN.fullmatch(origin.lower())):
        raise InputError(f"Each of `allow_origins` names one site, like http://localhost:3000, not {origin!r}.")
    scheme, host, port = match.groups()
    is_implied = port in (None, {"http": "80", "https": "443"}.get(scheme))
    return f"{scheme}://{host}" if is_implied else f"{scheme}://{host}:{port}"


def host_and_port(text: str) -> tuple[str, int | None]:
    """The host as a request spells it: in lower case, and in ASCII."""
    try:
        address = urlsplit(f"//{text}")
        if address.hostname and address.netloc == text and not set("*@, ") & set(text):
            return address.hostname.encode("idna").decode(), address.port
    except ValueError:
        pass
    raise InputError(f"A picture host looks like example.com or example.com:8080, not {text!r}.")
