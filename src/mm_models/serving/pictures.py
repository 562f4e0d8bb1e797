"""The only way by which a client's pictures reach the model: as bytes, decoded here within the limits."""

import base64
import time
from collections.abc import Mapping
from urllib.parse import unquote_to_bytes

from PIL import Image

from ..errors import InputError
from ..processing.downloads import download
from ..processing.images import read_picture
from .refusals import Refusal
from .settings import ServerSettings

DOWNLOAD_SECONDS = 30  # for all of a request's pictures


def read_pictures(sources: Mapping[str, bytes | str], settings: ServerSettings) -> dict[str, Image.Image]:
    """Each source is a file's content or a URL, and its key is the field that gave it."""
    if len(sources) > settings.max_images:
        raise Refusal(f"The request has {len(sources)} pictures, but the limit is {settings.max_images}.")
    images, pixels_left, deadline = {}, settings.max_pixels, time.monotonic() + DOWNLOAD_SECONDS
    for param, source in sources.items():
        try:
            content = source if isinstance(source, bytes) else content_at(source, settings, deadline)
            images[param] = image = read_picture(content, max_pixels=pixels_left)
        except InputError as error:
            cause = str(error).replace(" given as bytes", "")
            if images and "pixels" in cause:
                cause += f" That is what the earlier pictures leave of a request's {settings.max_pixels:,}."
            raise Refusal(f"{param}: {cause}", param, code="invalid_image") from None
        pixels_left -= image.width * image.height
    return images


def content_at(url: str, settings: ServerSettings, deadline: float) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return inline_content(url)
    if scheme not in ("http", "https"):
        raise InputError("A request cannot name a local file. Send the picture as data:image/png;base64,...")
    if not settings.image_hosts:
        raise InputError("This server downloads no pictures. Send a data: URL, or start it with --image-host HOST.")
    return download(url, settings.allows_url, settings.max_body_bytes, round(deadline - time.monotonic(), 1))


def inline_content(url: str) -> bytes:
    header, _, payload = url.partition(",")
    try:
        content = unquote_to_bytes(payload)
        if not header.lower().endswith(";base64"):
            return content
        # Encoders differ in line breaks, in padding, and in the last two letters of the alphabet.
        letters = content.translate(bytes.maketrans(b"-_", b"+/"), delete=b"= \t\r\n")
        return base64.b64decode(letters + b"=" * (-len(letters) % 4), validate=True)
    except ValueError:
        raise InputError("The data: URL does not hold valid base64.") from None
