"""The pictures and videos that rows name: found on the disk, kept within the data's folders, and checked."""

import io
import os
import zlib
from collections.abc import Mapping
from functools import lru_cache, partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import numpy as np
import torch
from huggingface_hub import constants
from PIL import Image

from ..errors import InputError
from ..processing.images import as_stored, decode_data_url, local_path, read_picture
from ..processing.messages import checked_text
from ..processing.pages import NAME, Document, Page, as_pictures, fetched
from ..processing.video import VIDEO_OPTIONS, VideoPart, holds_frames, is_video
from ..processing.video_file import open_video
from .options import Reading

CACHED_FILES = 256  # the rows about one picture tend to be neighbours
CACHED_DOCUMENTS = 4  # each holds its rendered pages
# Pillow may not know these. They count as pictures all the same, so that each gets an answer or an error.
OTHER_SUFFIXES = (
    *(".pdf", ".heic", ".heif", ".hif", ".mpo", ".jxl", ".jxr", ".svg", ".exr", ".hdr", ".dcm", ".djvu", ".xcf"),
    *(".dng", ".cr2", ".cr3", ".crw", ".nef", ".nrw", ".arw", ".orf", ".rw2", ".raf", ".pef", ".srw", ".raw"),
)
BARE_BASE64 = ("/9j/", "iVBORw0KGgo", "R0lGOD", "UklGR")  # how JPEG, PNG, GIF and WebP start in VLMEvalKit's tables

PageNumbers = tuple[int, ...] | None  # None for all


class FoundPath(str):
    """The name of a picture that was found in the row's folder, and so does not start at `image_root`."""

    __slots__ = ()


class ImageFile(NamedTuple):
    """Where a picture is and, once it was found readable, what it held. Its pixels are not kept."""

    path: str | None
    content: bytes | None
    size: tuple[int, int] = (0, 0)
    checksum: int = 0
    pages: tuple["ImageFile", ...] = ()  # which stand for it, if it is a document of several
    kind: str = "image"  # or "video": the type of its part in a message


def is_image_name(name: str) -> bool:
    suffix = name[name.rfind(".") :].strip().lower()
    return suffix in OTHER_SUFFIXES or Image.registered_extensions().get(suffix) in Image.OPEN


def is_media_name(name: str) -> bool:
    return is_image_name(name) or is_video(name)


def looks_like_picture(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str | os.PathLike):
        name = str(value).partition("?")[0].rstrip("\"'] ")
        return name.startswith(("data:image/", "data:application/pdf", *BARE_BASE64)) or is_media_name(name)
    if isinstance(value, np.ndarray | torch.Tensor):  # as opposed to a list of points or boxes
        return value.ndim == 3 or (value.ndim == 2 and value.shape[1] > 4)
    return isinstance(value, bytes | Image.Image)


def as_png(picture: Any) -> bytes:
    read_picture(picture).save(file := io.BytesIO(), "PNG", compress_level=1)
    return file.getvalue()


class Pictures:
    def __init__(self, reading: Reading, source: Any, home: Path, decode: bool = True):
        """`home` is the folder that the user named, or that holds the file which they named."""
        self.reading = reading
        self.decode = decode
        self.is_in_memory = not isinstance(source, str | os.PathLike)
        self.roots = [real_path(root) for root in reading.roots]
        # The pictures of a Hub data set lie in the caches, and the source may itself be a link to a picture.
        named = [home, constants.HF_HUB_CACHE, datasets.config.HF_DATASETS_CACHE, home if self.is_in_memory else source]
        self.allowed = [*self.roots, *map(real_path, named)]
        self.real_folder = lru_cache(CACHED_FILES)(os.path.realpath)
        self.from_file = lru_cache(CACHED_FILES)(self.from_path)
        self.from_document = lru_cache(CACHED_DOCUMENTS)(self.from_path)
        self.video = lru_cache(CACHED_FILES)(partial(self.checked_video, content=None))

    def read(self, source: Any, folder: Path) -> ImageFile:
        if isinstance(source, VideoPart) or is_video(source.get("path") if isinstance(source, Mapping) else source):
            return self.read_video(source if isinstance(source, VideoPart) else VideoPart(source), folder)
        source, pages = (source.file, source.pages) if isinstance(source, Document) else (source, None)
        if isinstance(source, Image.Image) and len(as_pictures(source)) > 1:
            return self.of_pages(as_pictures(Document(source, pages)))
        if isinstance(source, Image.Image | np.ndarray | torch.Tensor):
            source = as_png(source)
        if isinstance(source, Mapping):
            if isinstance(source.get("bytes"), bytes):
                return self.checked(source.get("path"), source["bytes"], pages)
            source = source.get("path") or source.get("url") or source
        if isinstance(source, str) and source.startswith(BARE_BASE64):
            source = decode_data_url(f"data:;base64,{source}")
        if isinstance(source, bytes):
            return self.checked(None, source, pages)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a picture, or its path, URL or bytes, but got {source!r:.60}.")
        written = as_written(source, folder)
        return (self.from_document if NAME.search(written[-64:]) else self.from_file)(written, folder, pages)

    def read_video(self, part: VideoPart, folder: Path) -> ImageFile:
        """It stays a file, since the model's processor decides which frames are read."""
        if options := [name for name in VIDEO_OPTIONS if getattr(part, name) is not None]:
            raise InputError(f"A video part has {options[0]!r}, but a data set's videos are all sampled alike.")
        source = part.source
        if isinstance(source, Mapping) and isinstance(source.get("bytes"), bytes):
            return self.checked_video(source.get("path"), source["bytes"])
        if isinstance(source, bytes):
            return self.checked_video(None, source)
        source = source.get("path") or source.get("url") if isinstance(source, Mapping) else source
        if holds_frames(source):
            raise InputError("A data set's video must be a file. Put a list of frames in the column of pictures.")
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a video's path, URL or bytes, but got {source!r:.60}.")
        return self.video(self.find(as_written(source, folder), folder))

    def checked_video(self, path: str | None, content: bytes | None) -> ImageFile:
        if not self.decode:
            return ImageFile(path, content, kind="video")
        with open_video({"path": path, "bytes": content}) as video:
            return ImageFile(path, content, next(video.frames([0])).size, video.checksum(), kind="video")

    def from_path(self, written: str, folder: Path, pages: PageNumbers = None) -> ImageFile:
        return self.checked(self.find(written, folder), None, pages)

    def find(self, written: str, folder: Path) -> str:
        """An absolute path or a URL, so that the file is found from any working directory."""
        if (name := local_path(checked_text(written, "the path"))) is None:
            return written
        path = below(self.reading.roots[0] if self.roots else folder, name)
        if self.roots and not os.path.lexists(path) and self.is_within(below(folder, name), self.roots):
            path = below(folder, name)  # the root was named to allow this path, and not to move its start
        # A program's own absolute paths are the user's choice. COCO's layout leads to a folder beside the file's.
        is_allowed = (self.is_in_memory and name.is_absolute()) or self.is_within(path, self.allowed)
        if not (is_allowed or self.is_within(path, [str(Path(self.real_folder(folder.parent), folder.name))])):
            real = Path(os.path.realpath(path))
            raise InputError(
                f"{real} lies outside the data's folder. If it is meant to be read, "
                f'name its folder or one above it: image_root="{real.parent}". Several may be given.'
            )
        return written if written[:6].lower() == "file:/" else str(path.absolute())

    def is_within(self, path: Path, folders: list[str]) -> bool:
        is_link = os.path.islink(path)  # noqa: PTH114 (this one never raises)
        real = os.path.realpath(path) if is_link else f"{self.real_folder(path.parent)}{os.sep}{path.name}"
        return any(real == folder or real.startswith(folder.rstrip(os.sep) + os.sep) for folder in folders)

    def checked(self, path: str | None, content: bytes | None, pages: PageNumbers = None) -> ImageFile:
        if not (self.decode or pages):
            return ImageFile(path, content)
        file = fetched(path, "picture") if content is None else {"path": path, "bytes": content}
        pictures = as_pictures(Document(file, pages))
        if isinstance(pictures[0], Page):
            return self.of_pages(pictures)
        # Only decoding finds a truncated file. Saved runs hold checksums of the stored colours.
        image = read_picture(file, use_profile=False)
        return ImageFile(path, content, image.size, zlib.crc32(image.tobytes()))

    def of_pages(self, unread: list[Page]) -> ImageFile:
        pages = tuple(self.checked(None, as_png(page)) for page in unread)
        return pages[0]._replace(pages=pages) if len(pages) > 1 else pages[0]


def as_written(source: str | os.PathLike[str], folder: Path) -> str:
    return str(folder.absolute() / source) if isinstance(source, FoundPath) else os.fspath(source).strip()


def below(folder: Path, name: Path) -> Path:
    path = as_stored(folder / name)
    is_from_windows = "\\" in str(name) and not os.path.lexists(path)
    return as_stored(folder / str(name).replace("\\", "/")) if is_from_windows else path


def real_path(path: Any) -> str:
    return os.path.realpath(os.path.expanduser(path))  # noqa: PTH111 (Path.expanduser raises on "~draft.png")
