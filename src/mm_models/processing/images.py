"""The one picture reader: whatever a user calls a picture becomes an upright 8-bit sRGB image."""

import io
import os
import unicodedata
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError
from .colours import to_eight_bits, to_rgb
from .downloads import download
from .wording import printable

# A path, a URL, bytes, a binary file, a {"bytes", "path"} record, a PIL image, an array or a tensor.
ImageSource: TypeAlias = Any

URL_SCHEMES = ("http://", "https://", "file:", "data:")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
CHANNEL_COUNTS = (1, 2, 3, 4)
# Pillow learns the true size of these only by decoding them.
WRAPPER_FORMATS = ("ICO", "ICNS", "BLP", "EPS", "IPTC")
TOO_LARGE = (Image.DecompressionBombError, Image.DecompressionBombWarning)

try:
    from pillow_heif import register_heif_opener
except ImportError:
    pass
else:
    register_heif_opener()


def read_picture(source: ImageSource, *, max_pixels: int | None = None, use_profile: bool = True) -> Image.Image:
    """Raises FileNotFoundError or ValueError, naming the picture and the cause.

    Args:
        source: A path, a URL, bytes, a binary file, a record, a PIL image, an array or a tensor.
        max_pixels: A limit below Pillow's `MAX_IMAGE_PIXELS`. Both are checked before decoding.
        use_profile: Whether to convert the colours from the picture's ICC profile to sRGB.
    """
    try:
        image = open_image(source, None if max_pixels is None else formats_with_a_true_size())
        for limit in (max_pixels, Image.MAX_IMAGE_PIXELS):
            if limit is not None and image.width * image.height > limit:
                raise InputError(f"{image.width}x{image.height} is over the limit of {limit:,} pixels")
        if 0 in image.size:
            raise InputError("it has no pixels")
        return to_rgb(ImageOps.exif_transpose(image), getattr(image, "tag_v2", {}), use_profile)
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read the picture {describe(source)}: there is no such file.") from None
    except (OSError, ValueError, SyntaxError, *TOO_LARGE) as error:
        cause = printable(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise InputError(f"Cannot read the picture {describe(source)}: {cause}.") from error


def describe(source: ImageSource) -> str:
    if isinstance(source, Mapping):
        source = source.get("path") or source.get("bytes")
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", None)
    name = str(name or getattr(source, "name", ""))
    return printable(name[:40] + "..." if name.startswith("data:") else name) or f"given as {type(source).__name__}"


def formats_with_a_true_size() -> list[str]:
    Image.init()
    return [name for name in Image.ID if name not in WRAPPER_FORMATS]


def open_image(source: ImageSource, formats: list[str] | None = None) -> Image.Image:
    """The picture with its header read, and if possible its pixels not yet decoded."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | torch.Tensor):
        return from_array(source)
    if isinstance(source, Mapping) and (source.get("bytes") is not None or source.get("path")):
        return open_image(source["path"] if source.get("bytes") is None else source["bytes"], formats)
    content = read_bytes(source)
    if not content:
        raise InputError("the file is empty")
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp" and content[8:12] in HEIC_BRANDS:
            raise InputError("HEIC pictures need the package pillow-heif (the 'heic' extra)") from None
        if content.startswith(b"%PDF-"):
            raise InputError("it is a PDF. The commands ask and batch read the pages of files named .pdf") from None
        raise InputError("it is not a picture in a known format") from None


def read_bytes(source: ImageSource) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str | os.PathLike):
        if path := local_path(source):
            return as_stored(path).read_bytes()
        if not str(source).lower().startswith("data:"):
            return download(str(source))
        with urlopen(str(source)) as inline:
            return inline.read()
    if hasattr(source, "read"):
        if source.seekable():
            source.seek(0)
        return source.read()
    raise InputError("expected a path, a URL, bytes, a binary file, a PIL image, an array or a tensor")


def local_path(source: str | os.PathLike[str]) -> Path | None:
    """The file that a path or a `file:` URL names, and None for any other URL."""
    if not (isinstance(source, str) and source[:8].lower().startswith(URL_SCHEMES)):
        return Path(os.path.expanduser(source))  # noqa: PTH111 (Path.expanduser raises on "~draft.png")
    if not source[:8].lower().startswith("file:"):
        return None
    url = urlsplit(source)
    if url.netloc not in ("", "localhost"):
        raise InputError(f"a file: URL has three slashes, or else it names the host {url.netloc!r}")
    return Path(url2pathname(url.path))


def as_stored(path: Path) -> Path:
    """The path as the disk spells it: macOS writes "é" as two characters, and a keyboard as one."""
    if str(path).isascii() or os.path.lexists(path) or not path.name:
        return path
    folder = as_stored(path.parent)
    spellings = (path.name, unicodedata.normalize("NFC", path.name), unicodedata.normalize("NFD", path.name))
    return next((folder / name for name in spellings if os.path.lexists(folder / name)), path)


def from_array(values: np.ndarray | torch.Tensor) -> Image.Image:
    """Where the shape allows both, an array has its channels last and a tensor has them first."""
    channels_first = isinstance(values, torch.Tensor)
    if isinstance(values, torch.Tensor):
        values = (values.float() if values.is_floating_point() else values).numpy(force=True)
    if values.ndim == 2:
        return Image.fromarray(to_eight_bits(values))
    axes = [axis for axis in ((0, 2) if channels_first else (2, 0)) if values.ndim == 3]
    axes = [axis for axis in axes if values.shape[axis] in CHANNEL_COUNTS]
    if not axes:
        raise InputError(f"shape {values.shape} is neither (height, width) nor that with 1 to 4 channels")
    pixels = to_eight_bits(np.moveaxis(values, axes[0], 2))
    return Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
