"""From the values that a picture stores, at any depth and in any colour space, to 8-bit sRGB."""

import io
import warnings
from collections.abc import Mapping
from functools import lru_cache

import numpy as np
from PIL import ExifTags, Image, ImageCms

from ..errors import InputError

WHITE_IS_ZERO = 0  # a value of TIFF's PhotometricInterpretation
SENSOR_DEPTHS = (8, 10, 12)  # as 16 bits, these would be no brighter than level 16 of 255
PROFILE_MODES = {"RGB ": "RGB", "CMYK": "CMYK", "GRAY": "L"}


def to_rgb(image: Image.Image, tiff_tags: Mapping[int, object], use_profile: bool) -> Image.Image:
    profile = image.info.get("icc_profile")
    if image.mode.startswith(("I", "F")):
        image = Image.fromarray(deep_grey(np.asarray(image), tiff_tags))
    if use_profile and isinstance(profile, bytes):
        image = in_srgb(image, profile)
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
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
