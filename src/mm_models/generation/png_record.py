"""What drew an image, kept as JSON in a text chunk of its PNG file."""

import hashlib
import json
import os
import re
import secrets
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict, dataclass, field, replace
from pathlib import Path
from typing import IO, Any

from PIL import Image, PngImagePlugin

from ..errors import InputError
from ..processing.images import read_picture

CHUNK_NAME, FORMAT_VERSION = "mm_models", 2  # version 1 had no `revision`, `best_of`, "fp8" or `local:` names
MAX_SEED, MAX_IMAGES = 2**64 - 1, 256
CONTROL_CHARACTER = re.compile(r"[\x00-\x1f\x7f-\x9f]")
LOCAL_NAME = re.compile(r"local:([0-9a-f]{12})/([^/]+)")
NUMBER, NOTHING = (int, float), type(None)
# Anyone may have written a PNG, so a record holds these names, with values of these types, and nothing else.
FIELD_TYPES = {
    **dict.fromkeys(("model", "prompt"), (str,)),
    **dict.fromkeys(("seed", "count"), (int,)),
    **dict.fromkeys(("dtype", "vq_decoder", "revision"), (str, NOTHING)),
    "best_of": (int, NOTHING),
    "bits": (int, str, NOTHING),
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

    def found(self) -> str:
        """Only a local file with the recorded pixels, so that a stranger's PNG cannot choose one of the user's."""
        if self.path is None or not os.path.isfile(self.path):  # noqa: PTH113 (Path raises for a very long name)
            raise InputError(f"This is an edit of {self.path or 'a picture'}, which is not here. Pass `image`.")
        if SourceImage.of(read_picture(Path(self.path))).sha256 != self.sha256:
            raise InputError(f"{self.path} has changed since it was edited. To edit it as it is, pass `image`.")
        return self.path


@dataclass(frozen=True)
class DrawingRecord:
    model: str
    prompt: str
    seed: int  # of a CPU generator that served this image alone
    settings: Mapping[str, Any] = field(default_factory=dict)  # the keywords that `generate_images` was given
    sources: Sequence[SourceImage] = ()
    count: int = 1  # above 1 for a contact sheet, whose images have the seeds from `seed` on
    dtype: str | None = None
    bits: int | str | None = None
    vq_decoder: str | None = None
    revision: str | None = None  # the commit of a Hub model
    best_of: int | None = None  # for a contact sheet of the best `count` among so many seeds

    def of_picture(self, seed: int) -> "DrawingRecord":
        return replace(self, seed=seed, count=1, best_of=None)

    def renamed(self, rename: Callable[[str], str]) -> "DrawingRecord":
        sources = tuple(replace(source, path=source.path and rename(source.path)) for source in self.sources)
        decoder = self.vq_decoder and rename(self.vq_decoder)
        return replace(self, model=rename(self.model), vq_decoder=decoder, sources=sources)


def folder_notes() -> Path:
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache", "mm_models", "folders").expanduser()


def without_folder(name: str) -> str:
    """A local path as `local:KEY/NAME`. The key is random, and only a note in the user's cache says which folder."""
    name = os.path.expanduser(name)  # noqa: PTH111
    if not os.path.lexists(name) and not Path(name).is_absolute():
        return name
    path = Path(name).resolve()
    digest = hashlib.sha256(bytes(path.parent)).hexdigest()
    note = next(folder_notes().glob(f"{digest}.*"), folder_notes() / f"{digest}.{secrets.token_hex(6)}")
    with suppress(OSError):  # it exists already; or it cannot, and drawing again will ask for the path
        note.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        with note.open("xb") as file:
            file.write(bytes(path.parent))
    return f"local:{note.suffix[1:]}/{path.name}"


def with_folder(name: str) -> str:
    local = LOCAL_NAME.fullmatch(name)
    if local and (note := next(folder_notes().glob(f"*.{local[1]}"), None)):
        return str(Path(os.fsdecode(note.read_bytes()), local[2]))
    return name


def save_png(image: Image.Image, file: Path | IO[bytes], record: DrawingRecord | None) -> None:
    """PNGs get shared, so no path reaches the file."""
    chunks = PngImagePlugin.PngInfo()
    if record is not None:
        chunks.add_text(CHUNK_NAME, json.dumps({"format": FORMAT_VERSION, **asdict(record.renamed(without_folder))}))
    image.save(file, "PNG", pnginfo=chunks)


def check_image_output(path: Path, overwrite: bool) -> None:
    """Fail before the slow part rather than after it."""
    if Image.registered_extensions().get(path.suffix.lower()) not in Image.SAVE:
        raise InputError(f"Cannot write a picture to {path}. Give it an extension such as .png or .jpg.")
    if path.is_dir() or (path.exists() and not overwrite):
        raise InputError(f"{path} exists. Choose another `output`, or pass `overwrite=True`.")
    path.parent.mkdir(parents=True, exist_ok=True)


def save_picture(image: Image.Image, path: Path, record: DrawingRecord) -> None:
    """In the format that its name says. Only a PNG has room for the record."""
    if path.suffix.lower() == ".png":
        save_png(image, path, record)
    else:
        image.save(path)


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
        return parse_record(text).renamed(with_folder)
    except (ValueError, RecursionError) as error:
        raise InputError(f"The record in {path} cannot be used: {error}.") from None


def is_small(image: Image.Image) -> bool:
    return not Image.MAX_IMAGE_PIXELS or image.width * image.height <= Image.MAX_IMAGE_PIXELS


def parse_record(text: str) -> DrawingRecord:
    fields = json.loads(text)
    if isinstance(fields, dict) and fields.pop("format", None) not in (1, FORMAT_VERSION):
        raise ValueError(f"its format is not 1 or {FORMAT_VERSION}. A later mm_models may read it")
    check_types(fields, FIELD_TYPES, required=("model", "prompt", "seed"))
    check_types(fields.get("settings", {}), SETTING_TYPES)
    for source in fields.get("sources", []):
        check_types(source, SOURCE_TYPES, required=("sha256",))
    record = DrawingRecord(**fields | {"sources": tuple(SourceImage(**source) for source in fields.get("sources", []))})
    drawn = record.count if record.best_of is None else record.best_of
    if not 1 <= record.count <= drawn <= MAX_IMAGES or not 0 <= record.seed <= MAX_SEED - drawn + 1:
        raise ValueError("its seed or its count is out of range")
    if record.revision is not None and not re.fullmatch("[0-9a-f]{40}", record.revision):
        raise ValueError("its revision is no commit")
    if record.dtype not in (None, "float32", "bfloat16", "float16"):
        raise ValueError(f"there is no dtype {record.dtype!r}")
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
