"""The one picture reader: whatever a user calls a picture becomes 8-bit sRGB, as a viewer shows it."""

import base64
import io
import os
import unicodedata
import warnings
from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from pathlib import Path
from typing import Any, TypeAlias
from urllib.parse import unquote_to_bytes, urlsplit
from urllib.request import url2pathname

import numpy as np
import torch
from PIL import ExifTags, Image, ImageCms, ImageOps, ImageSequence, UnidentifiedImageError
from PIL.TiffImagePlugin import TiffImageFile

from ..errors import InputError, printable
from .downloads import download

# A path, a URL, bytes, a binary file, a {"bytes", "path"} record, a PIL image, an array or a tensor.
ImageSource: TypeAlias = Any

URL_SCHEMES = ("http://", "https://", "file:", "data:")
HEIC_BRANDS = (b"heic", b"heix", b"hevc", b"mif1", b"msf1")
MP4_BRANDS = (b"iso", b"mp4", b"qt", b"M4V", b"3g", b"avc1")
MATROSKA = b"\x1aE\xdf\xa3"  # how it and WebM start
CHANNEL_COUNTS = (1, 2, 3, 4)
# Pillow learns the true size of these only by decoding them.
WRAPPER_FORMATS = ("ICO", "ICNS", "BLP", "EPS", "IPTC")
TOO_LARGE = (Image.DecompressionBombError, Image.DecompressionBombWarning)
WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
THUMBNAIL_OR_MASK = 0b101  # bits of TIFF's NewSubfileType
RAW_TAGS = {ExifTags.Base.DNGVersion, ExifTags.Base.DNGPrivateData}
MAX_PIXEL_ASPECT = 5  # no fax or scanner goes beyond it, so such a dpi is a writer's mistake
SENSOR_DEPTHS = (8, 10, 12)  # as 16 bits, these would be no brighter than level 16 of 255
PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}
READ_PAGES = "Put it into a message as a document, or take its pages from mm_models.read_pages(file)"
CONVERT = "Convert it to JPEG or PNG"

try:
    from pillow_heif import register_heif_opener
except ImportError:
    pass
else:
    register_heif_opener()


class LazyPicture(ABC):
    """A picture inside a larger file. It is decoded only once its prompt has passed the limits."""

    @abstractmethod
    def picture(self) -> Image.Image:
        """As `read_picture` gives it."""


def read_picture(source: ImageSource, *, max_pixels: int | None = None, use_profile: bool = True) -> Image.Image:
    """Read a picture as a viewer shows it: upright, with square pixels, on white, in 8-bit sRGB.

    Args:
        source: A path, a URL, bytes, a binary file, a `{"bytes", "path"}` record, a PIL image, an array or a tensor.
        max_pixels: A limit below Pillow's `MAX_IMAGE_PIXELS`. Both are checked before decoding.
        use_profile: Whether to convert the colours from the picture's ICC profile to sRGB.

    Returns:
        A new RGB image. A missing file raises `FileNotFoundError`, and any other fault `InputError`.

    Example:
        >>> read_picture("photo.jpg").size
    """
    if isinstance(source, LazyPicture):
        return source.picture()
    with naming(source):
        image = open_image(source, limited=max_pixels is not None)
        # A caller who went to a later page means that one. On the first, the others would be lost unnoticed.
        is_whole_file = image is not source or (getattr(image, "is_animated", False) and not image.tell())
        if is_whole_file and (pages := len(tiff_pages(image))) > 1:
            raise InputError(f"it has {pages} pages. {READ_PAGES}")
        return as_shown(image, max_pixels, use_profile, in_place=image is not source)


def as_shown(
    image: Image.Image, max_pixels: int | None = None, use_profile: bool = True, in_place: bool = False
) -> Image.Image:
    """`in_place` may spoil `image`, and saves a copy: hundreds of MiB for a photograph."""
    for limit in (max_pixels, Image.MAX_IMAGE_PIXELS):
        if limit is not None and shown_pixels(image) > limit:
            raise InputError(f"{image.width}x{image.height} is over the limit of {limit:,} pixels")
    if 0 in image.size:
        raise InputError("it has no pixels")
    aspect = pixel_aspect(image)
    tiff_tags = getattr(image, "tag_v2", {})
    is_turned = tiff_tags.get(ExifTags.Base.ImageWidth, image.width) != image.width  # Pillow turns a TIFF itself
    if is_turned or image.getexif().get(ExifTags.Base.Orientation) in (5, 6, 7, 8):
        aspect = 1 / aspect
    if in_place:
        ImageOps.exif_transpose(image, in_place=True)
    upright = image if in_place else ImageOps.exif_transpose(image)
    return with_square_pixels(to_rgb(upright, tiff_tags, use_profile), aspect)


def pixel_count(source: ImageSource) -> int:
    """How many pixels `read_picture` will give, from the file's header alone."""
    with naming(source):
        return shown_pixels(open_image(source, limited=True))


@contextmanager
def naming(source: ImageSource, kind: str = "picture") -> Iterator[None]:
    try:
        yield
    except FileNotFoundError:
        raise FileNotFoundError(f"Cannot read the {kind} {describe(source)}: there is no such file.") from None
    except (OSError, ValueError, SyntaxError, EOFError, *TOO_LARGE) as error:
        cause = printable(getattr(error, "strerror", None) or str(error)).rstrip(".")
        raise InputError(f"Cannot read the {kind} {describe(source)}: {cause}.") from error


def describe(source: ImageSource) -> str:
    if isinstance(source, Mapping):
        source = source.get("path") or source.get("bytes")
    name = source if isinstance(source, str | os.PathLike) else getattr(source, "filename", None)
    name = str(name or getattr(source, "name", ""))
    return printable(name[:40] + "..." if name.startswith("data:") else name) or f"given as {type(source).__name__}"


def open_image(source: ImageSource, limited: bool = False) -> Image.Image:
    """The picture with its header read. If `limited`, only formats whose pixels are then not yet decoded."""
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, np.ndarray | torch.Tensor):
        return from_array(source)
    content = read_bytes(source)
    if not content:
        raise InputError("the file is empty")
    Image.init()
    formats = [name for name in Image.ID if not (limited and name in WRAPPER_FORMATS)]
    try:
        return Image.open(io.BytesIO(content), formats=formats)
    except UnidentifiedImageError:
        if content[4:8] == b"ftyp" and content[8:12] in HEIC_BRANDS:
            raise InputError("HEIC pictures need the package pillow-heif (the 'heic' extra)") from None
        if (content[4:8] == b"ftyp" and content[8:12].startswith(MP4_BRANDS)) or content.startswith(MATROSKA):
            raise InputError("it seems to be a video. A message takes one in a part of the type 'video'") from None
        if content.startswith(b"%PDF-"):
            raise InputError(f"it is a PDF. {READ_PAGES}") from None
        raise InputError(f"it is not a picture in a known format. {CONVERT}") from None


def tiff_pages(image: Image.Image) -> list[int]:
    """The frames of a TIFF that are neither thumbnails nor masks. Other formats have none."""
    if not isinstance(image, TiffImageFile):
        return []
    if image.tag_v2.keys() & RAW_TAGS:  # Pillow would decode the thumbnail
        raise InputError(f"it is a camera's raw file. {CONVERT}")
    try:
        kinds = [frame.tag_v2.get(ExifTags.Base.NewSubfileType, 0) for frame in ImageSequence.Iterator(image)]  # type: ignore[attr-defined]
    except (TypeError, KeyError):
        raise InputError("one of its pages is damaged") from None
    pages = [index for index, kind in enumerate(kinds) if not kind & THUMBNAIL_OR_MASK]
    if not pages:
        raise InputError(f"only its thumbnail can be read. {CONVERT}")
    image.seek(pages[0])
    return pages


def pixel_aspect(image: Image.Image) -> float:
    """A stored pixel's height over its width: about 2 in a fax. An edited image keeps a dpi that may be stale."""
    dpi = image.info.get("dpi") or image.info.get("resolution")
    across, down = map(float, dpi) if isinstance(dpi, tuple) else (1, 1)
    aspect = across / down if image.format and across > 0 and down > 0 else 1
    return aspect if 1.02 < max(aspect, 1 / aspect) <= MAX_PIXEL_ASPECT else 1


def shown_pixels(image: Image.Image) -> int:
    aspect = pixel_aspect(image)
    return round(image.width * image.height * max(aspect, 1 / aspect))


def with_square_pixels(image: Image.Image, aspect: float) -> Image.Image:
    image.info.pop("dpi", None)
    size = round(image.width / min(aspect, 1)), round(image.height * max(aspect, 1))
    return image if size == image.size else image.resize(size, Image.Resampling.BICUBIC)


def read_bytes(source: ImageSource) -> bytes:
    if isinstance(source, bytes | bytearray | memoryview):
        return bytes(source)
    if isinstance(source, Mapping) and (source.get("bytes") is not None or source.get("path")):
        return read_bytes(source["path"] if source.get("bytes") is None else source["bytes"])
    if isinstance(source, str | os.PathLike):
        if path := local_path(source):
            return as_stored(path).read_bytes()
        return decode_data_url(str(source)) if str(source)[:5].lower() == "data:" else download(str(source))
    if hasattr(source, "read"):
        if source.seekable():
            source.seek(0)
        return source.read()
    raise InputError("expected a path, a URL, bytes, a binary file, a PIL image, an array or a tensor")


def decode_data_url(url: str) -> bytes:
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


def to_rgb(image: Image.Image, tiff_tags: Mapping[int, object], use_profile: bool) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(deep_grey(np.asarray(image), tiff_tags))
    if use_profile and isinstance(profile, bytes):
        image = in_srgb(image, profile)
    if image.has_transparency_data:
        image = image if image.mode == "RGBA" else image.convert("RGBA")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image)
    if image.mode != "RGB" or type(image) is not Image.Image:  # a copy of a photograph takes hundreds of MiB
        image = image.convert("RGB")
    image.info.pop("icc_profile", None)  # or a second reading would convert it again
    return image


def deep_grey(values: np.ndarray, tiff_tags: Mapping[int, object]) -> np.ndarray:
    """Pillow applies a TIFF's depth and polarity only up to 8 bits."""
    levels = to_eight_bits(values, white=4095 if tiff_tags.get(ExifTags.Base.BitsPerSample) == (12,) else None)
    return 255 - levels if tiff_tags.get(ExifTags.Base.PhotometricInterpretation) == WHITE_IS_ZERO else levels


def to_eight_bits(values: np.ndarray, white: int | None = None) -> np.ndarray:
    if values.dtype == np.uint8 or values.size == 0:
        return values.astype(np.uint8)
    return (values * (255 / (white or white_level(values)))).round().clip(0, 255).astype(np.uint8)


def white_level(values: np.ndarray) -> int:
    low, high = float(values.min()), float(values.max())
    if values.dtype.kind in "bf" and low > -0.002 and high < 1.002:
        return 1
    if not (low >= 0 and high <= 65535 and (values == values.round()).all()):
        raise InputError(f"its values run from {low:g} to {high:g}; expected 0..1, or whole numbers in 0..255")
    if high <= 255 and (values.dtype.kind, values.dtype.itemsize) != ("u", 2):
        return 255
    bits = next((bits for bits in SENSOR_DEPTHS if high < 2**bits), None)
    if bits is None or not (values % 257).any():  # 8-bit levels that were widened to 16 are multiples of 257
        return 65535
    warnings.warn(
        f"A 16-bit picture has no value above {2**bits - 1}, so it is read as {bits}-bit, and not as nearly black. "
        "To choose the scale yourself, convert it to 8 bits.",
        stacklevel=1,
    )
    return 2**bits - 1


def in_srgb(image: Image.Image, profile: bytes) -> Image.Image:
    transform = transform_to_srgb(profile)
    stored = "CMYK" if image.mode == "CMYK" else Image.getmodebase(image.mode).replace("P", "RGB")
    if transform is None or transform.input_mode != stored:
        return image
    alpha = image.convert("RGBA").getchannel("A") if image.has_transparency_data else None
    converted = transform.apply((image.convert("RGBA") if alpha else image).convert(stored))
    if alpha:
        converted.putalpha(alpha)
    return converted


@lru_cache(8)
def transform_to_srgb(profile: bytes) -> ImageCms.ImageCmsTransform | None:
    """None for sRGB itself, and for a damaged profile, which viewers pass over too."""
    try:
        source = ImageCms.ImageCmsProfile(io.BytesIO(profile))
        mode = PROFILE_MODES[source.profile.xcolor_space]
        transform = ImageCms.buildTransform(source, ImageCms.createProfile("sRGB"), mode, "RGB")
    except (OSError, KeyError, ValueError, ImageCms.PyCMSError):
        return None
    return None if mode == "RGB" and changes_nothing(transform) else transform


def changes_nothing(transform: ImageCms.ImageCmsTransform) -> bool:
    """sRGB's many profiles differ by rounding, which should not move any pixel."""
    levels = np.arange(0, 256, 51, dtype=np.uint8)
    cube = np.stack(np.meshgrid(levels, levels, levels), axis=-1).reshape(1, -1, 3)
    return bool(np.abs(np.asarray(transform.apply(Image.fromarray(cube)), dtype=int) - cube).max() <= 2)
