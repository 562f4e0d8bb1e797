"""Fetching a picture over HTTP, within limits on size, on time and on where redirects may lead."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from ssl import SSLContext

from huggingface_hub.utils import httpx  # whichever httpx came with transformers, so an export needs nothing more

from ..errors import InputError, printable

DOWNLOAD_SECONDS = 60
MAX_DOWNLOAD_BYTES = 2**28
MAX_REDIRECTS = 10
HEADERS = {"User-Agent": "mm-models", "Accept-Encoding": "identity"}


def download(
    url: str,
    allowed: Callable[[str], bool] = lambda url: True,
    max_bytes: int = MAX_DOWNLOAD_BYTES,
    seconds: float = DOWNLOAD_SECONDS,
) -> bytes:
    """`allowed` is asked about the URL and about each redirect before it is fetched. `seconds` covers them all."""
    # httpx's own timeouts start again with every byte, so only a cancelled task gives a deadline. It gets a thread
    # because the caller's may already run an event loop, as a notebook's does.
    with ThreadPoolExecutor(1) as thread:
        try:
            return thread.submit(asyncio.run, asyncio.wait_for(fetch(url, allowed, max_bytes), seconds)).result()
        except TimeoutError:
            raise InputError(f"The download took longer than the limit of {seconds:g} seconds.") from None
        except (httpx.HTTPError, httpx.InvalidURL, UnicodeError) as error:
            raise InputError(printable(f"The download failed: {str(error) or type(error).__name__}")) from error


async def fetch(url: str, allowed: Callable[[str], bool], max_bytes: int) -> bytes:
    async with httpx.AsyncClient(headers=HEADERS, timeout=None, verify=certificates()) as client:
        address = httpx.URL(url)
        for _ in range(MAX_REDIRECTS + 1):
            usable = address.scheme in ("http", "https") and 0 <= (address.port or 0) < 2**16
            if not (usable and allowed(str(address))):
                raise InputError(printable(f"Downloading from {address} is not allowed."))
            # httpx would read a redirect's body, however long, before following it.
            async with client.stream("GET", address, follow_redirects=False) as response:
                if response.next_request is None:
                    return await read_body(response, max_bytes)
                address = response.next_request.url
    raise InputError(f"The download was redirected more than {MAX_REDIRECTS} times.")


async def read_body(response: httpx.Response, max_bytes: int) -> bytes:
    if not response.is_success:
        raise InputError(printable(f"The server answered {response.status_code} {response.reason_phrase}."))
    too_large = InputError(f"The download is over the limit of {max_bytes / 2**20:g} MiB.")
    if int(response.headers.get("Content-Length", 0)) > max_bytes:
        raise too_large
    content = bytearray()
    async for chunk in response.aiter_raw():
        content += chunk
        if len(content) > max_bytes:
            raise too_large
    return bytes(content)


@cache
def certificates() -> SSLContext:
    """Loading them takes longer than fetching a small picture."""
    return httpx.create_ssl_context()
