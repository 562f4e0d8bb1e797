"""The one picture reader: whatever a user calls a picture becomes an upright 8-bit RGB image."""

import io
import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, TypeAlias
from urllib.request import Request, urlopen

import numpy as np
import torch
from PIL import Image, ImageOps, UnidentifiedImageError

from ..errors import InputError

# A path, a URL, bytes, a binary file, a {"bytes", "path"} record, a PIL image, an array or a tensor.
ImageSource: TypeAlias = Any

URL_SCHEMES = ("http://", "https://", "file:", "data:")
DOWNLOAD_SECONDS = 30
LARGEST_DOWNLOAD = 2**28
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
CHANNEL_COUNTS = (1, 2, 3, 4)

try:
    from pillow_heif import register_heif_opener
except ImportError:
    pass
else:
    register_heif_opener()


def read_picture(source: ImageSource) -> Image.Image:
    """Raises FileNotFoundError or ValueError, naming the picture and the cause."""
    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # refused just below
            image = open_image(source)
        if Image.MAX_IMAGE_PIXELS and image.width * image.height > Image.MAX_IMAGE_PIXELS:
            raise InputError(f"{image.width}x{image.height} is over the limit of {Image.MAX_IMAGE_PIXELS:,} pixels")
        if 0 in image.size:
            raise InputError("it has no pixels")
        return to_rgb(ImageOps.exif_transpose(image))
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read the picture {describe(source)}: there is no such file.") from None
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"Cannot read the picture {describe(source)}: {str(error).rstrip('.')}.") from error


def describe(source: ImageSource) -> str:
    if isinstance(source, Mapping):
        source = source.get("path") or source.get("bytes")
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", None)
    name = str(name or getattr(source, "name", ""))
    return (name[:40] + "..." if name.startswith("data:") else name) or f"given as {type(source).__name__}"


def open_image(source: ImageSource) -> Image.Image:
    """The picture with its header read, and if possible its pixels not yet decoded."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | torch.Tensor):
        return from_array(source)
    if isinstance(source, Mapping) and (source.get("bytes") is not None or source.get("path")):
        return open_image(source["path"] if source.get("bytes") is None else source["bytes"])
    content = read_bytes(source)
    if not content:
        raise InputError("the file is empty")
    try:
        return Image.open(io.BytesIO(content))
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp" and content[8:12] in HEIC_BRANDS:
            raise InputError("HEIC pictures need the package pillow-heif (the 'heic' extra)") from None
        raise InputError("it is not a picture in a known format") from None


def read_bytes(source: ImageSource) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, str) and source.lower().startswith(URL_SCHEMES):
        with urlopen(Request(source, headers={"User-Agent": "mm-models"}), timeout=DOWNLOAD_SECONDS) as response:
            content = response.read(LARGEST_DOWNLOAD + 1)
        if len(content) > LARGEST_DOWNLOAD:
            raise InputError(f"the download is over the limit of {LARGEST_DOWNLOAD // 2**20} MB")
        return content
    if isinstance(source, str | os.PathLike):
        return Path(source).expanduser().read_bytes()
    if hasattr(source, "read"):
        if source.seekable():
            source.seek(0)
        return source.read()
    raise InputError("expected a path, a URL, bytes, a binary file, a PIL image, an array or a tensor")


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


def to_eight_bits(values: np.ndarray) -> np.ndarray:
    if values.dtype == np.uint8 or values.size == 0:
        return values.astype(np.uint8)
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind == "u" and values.dtype.itemsize == 2:
        white = 65535
    elif values.dtype.kind in "bf" and low > -0.002 and high < 1.002:
        white = 1
    elif low >= 0 and high <= 65535 and (values == values.round()).all():
        white = 255 if high <= 255 else 65535
    else:
        raise InputError(f"its values run from {low:g} to {high:g}; expected 0..1, or whole numbers in 0..255")
    return (values * (255 / white)).round().clip(0, 255).astype(np.uint8)


def to_rgb(image: Image.Image) -> Image.Image:
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(to_eight_bits(np.asarray(image)))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")
