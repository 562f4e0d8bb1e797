"""What drew an image, kept as JSON in a text chunk of its PNG file."""

import hashlib
import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import IO, Any

from PIL import Image, PngImagePlugin

from ..errors import InputError

CHUNK_NAME, FORMAT_VERSION = "mm_models", 1
LARGEST_SEED, MOST_IMAGES = 2**64 - 1, 256
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
NUMBER, NOTHING = (int, float), type(None)
# Anyone may have written a PNG, so a record holds these names, with values of these types, and nothing else.
FIELD_TYPES = {
    **dict.fromkeys(("model", "prompt"), (str,)),
    **dict.fromkeys(("seed", "count"), (int,)),
    **dict.fromkeys(("dtype", "vq_decoder"), (str, NOTHING)),
    "bits": (int, NOTHING),
    "settings": (dict,),
    "sources": (list,),
}
SOURCE_TYPES = {"sha256": (str,), "path": (str, NOTHING)}
SETTING_TYPES = {
    **dict.fromkeys(("height", "width", "num_inference_steps", "top_k", "max_think_tokens"), (int,)),
    **dict.fromkeys(("guidance_scale", "image_guidance_scale", "temperature", "top_p", "timestep_shift"), NUMBER),
    **dict.fromkeys(("do_sample", "think", "step_cache", "sample_posterior"), (bool,)),
}


@dataclass(frozen=True)
class SourceImage:
    """An image that was edited. Its pixels are not kept, but the digest recognises them."""

    sha256: str
    path: str | None = None  # where it was a local file

    @classmethod
    def of(cls, image: Image.Image, path: str | None = None) -> "SourceImage":
        """`image` is what `read_picture` returned."""
        return cls(hashlib.sha256(repr(image.size).encode() + image.tobytes()).hexdigest(), path)


@dataclass(frozen=True)
class DrawingRecord:
    model: str
    prompt: str
    seed: int  # of a CPU generator that served this image alone
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords that `generate_images` was given
    sources: Sequence[SourceImage] = ()
    count: int = 1  # above 1 for a contact sheet, whose images have the seeds from `seed` on
    dtype: str | None = None
    bits: int | None = None
    vq_decoder: str | None = None


def save_png(image: Image.Image, file: Path | IO[bytes], record: DrawingRecord) -> None:
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text(CHUNK_NAME, json.dumps({"format": FORMAT_VERSION, **asdict(record)}))
    image.save(file, "PNG", pnginfo=chunks)


def read_record(path: Path) -> DrawingRecord:
    try:
        with PngImagePlugin.PngImageFile(path) as image:
            # Text may also follow the pixels, where only decoding them finds it.
            text = image.info.get(CHUNK_NAME) or (image.text.get(CHUNK_NAME) if is_small(image) else None)
    except (OSError, SyntaxError, ValueError) as error:
        raise InputError(f"Cannot read {path} as a PNG: {getattr(error, 'strerror', None) or error}.") from None
    if text is None:
        raise InputError(f"{path} does not say what drew it. mm_models did not write it, or an editor has saved it.")
    try:
        return parse_record(text)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The record in {path} cannot be used: {error}.") from None


def is_small(image: Image.Image) -> bool:
    return not Image.MAX_IMAGE_PIXELS or image.width * image.height <= Image.MAX_IMAGE_PIXELS


def parse_record(text: str) -> DrawingRecord:
    fields = json.loads(text)
    if isinstance(fields, dict) and fields.pop("format", None) != FORMAT_VERSION:
        raise ValueError(f"its format is not {FORMAT_VERSION}. A later mm_models may read it")
    check_types(fields, FIELD_TYPES, required=("model", "prompt", "seed"))
    check_types(fields.get("settings", {}), SETTING_TYPES)
    for source in fields.get("sources", []):
        check_types(source, SOURCE_TYPES, required=("sha256",))
    record = DrawingRecord(**fields | {"sources": tuple(SourceImage(**source) for source in fields.get("sources", []))})
    if not 1 <= record.count <= MOST_IMAGES or not 0 <= record.seed <= LARGEST_SEED - record.count + 1:
        raise ValueError("its seed or its count is out of range")
    names = (record.model, record.vq_decoder, *(source.path for source in record.sources))
    if "" in names or any(CONTROL_CHARACTER.search(name) for name in names if name):  # messages will show them
        raise ValueError("a name in it is empty or holds control characters")
    return record


def check_types(values: Any, types: Mapping[str, tuple[type, ...]], required: Sequence[str] = ()) -> None:
    if not isinstance(values, dict):
        raise ValueError(f"it has a {type(values).__name__} in place of an object")
    for name in (*required, *values):
        if name not in types:
            raise ValueError(f"{name!r} is unknown")
        if type(values.get(name)) not in types[name]:
            raise ValueError(f"{name!r} is missing or of the wrong type")
