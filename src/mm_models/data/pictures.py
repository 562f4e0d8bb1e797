"""The pictures that rows name: found on the disk, checked, and watched for lying outside the data."""

import os
import zlib
from collections.abc import Mapping
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import datasets
from huggingface_hub import constants
from PIL import Image

from ..errors import InputError
from ..processing.images import URL_SCHEMES, as_stored, local_path, read_picture
from ..processing.messages import checked_text
from .options import Reading

REMEMBERED = 256  # the rows about one picture tend to be neighbours


class FoundPath(str):
    """The name of a picture that was found in the row's folder, and so does not start at `image_root`."""

    __slots__ = ()


class ImageFile(NamedTuple):
    """Where a picture is and, once it was found readable, what it held. Its pixels are not kept."""

    path: str | None
    content: bytes | None
    size: tuple[int, int] = (0, 0)
    checksum: int = 0


def is_image_name(name: str) -> bool:
    suffix = name[name.rfind(".") :].strip().lower()
    # HEIC counts even where it cannot be read, so that the error names the missing package.
    return suffix in (".heic", ".heif", ".mpo", ".pdf") or Image.registered_extensions().get(suffix) in Image.OPEN


def looks_like_picture(value: Any) -> bool:
    if isinstance(value, list) and value:
        value = value[0]
    if isinstance(value, Mapping):
        value = value.get("bytes") or value.get("path") or value.get("url")
    if isinstance(value, str):
        return value.startswith("data:image/") or is_image_name(value.partition("?")[0].rstrip("\"']"))
    return isinstance(value, bytes | Image.Image)


class Pictures:
    def __init__(self, reading: Reading, home: Path, decode: bool = True):
        """`home` is the folder that the user named, or that holds the file which they named."""
        self.reading, self.decode = reading, decode
        # The pictures of a Hub data set lie in the caches.
        caches = [Path(constants.HF_HUB_CACHE), Path(datasets.config.HF_DATASETS_CACHE)]
        self.homes = [home, reading.root or home, *caches]
        self.from_file = lru_cache(REMEMBERED)(self.find)
        self.is_inside = lru_cache(REMEMBERED)(self.folder_is_inside)

    def read(self, source: Any, folder: Path) -> ImageFile:
        if isinstance(source, Image.Image):  # made by a data set's transform, so there is no file to point to
            source = datasets.Image().encode_example(read_picture(source))
        if isinstance(source, Mapping):
            if isinstance(source.get("bytes"), bytes):
                return self.checked(source.get("path"), source["bytes"])
            source = source.get("path") or source.get("url") or source
        if isinstance(source, bytes):
            return self.checked(None, source)
        if not isinstance(source, str | os.PathLike):
            raise InputError(f"Expected a picture's path, URL or bytes, but got {source!r:.60}.")
        if isinstance(source, FoundPath):
            return self.from_file(str(folder.absolute() / source), folder)
        return self.from_file(os.fspath(source).strip(), self.reading.root or folder)

    def find(self, written: str, folder: Path) -> ImageFile:
        """By an absolute path or a URL, so that the picture is found from any working directory."""
        path = local_path(written)
        if written[:8].lower().startswith(URL_SCHEMES):
            address = written
        else:
            path = as_stored(folder / str(path))
            if "\\" in written and not os.path.lexists(path):  # written on Windows
                path = as_stored(folder / written.replace("\\", "/"))
            address = str(path.absolute())
        image = self.checked(checked_text(address, "the path"), None)
        if path and "\0" not in str(path):
            self.warn_if_outside(path, folder)
        return image

    def checked(self, path: str | None, content: bytes | None) -> ImageFile:
        if not self.decode or (path or "").lower().endswith(tuple(self.reading.documents)):
            return ImageFile(path, content)
        # Only decoding finds a truncated file. The checksum is of the stored colours, as in the fingerprints of 0.1.
        image = read_picture({"path": path, "bytes": content}, use_profile=False)
        return ImageFile(path, content, image.size, zlib.crc32(image.tobytes()))

    def warn_if_outside(self, path: Path, folder: Path) -> None:
        real = os.path.realpath(path) if os.path.islink(path) else str(path)  # noqa: PTH114 (this one never raises)
        if not self.is_inside(real.rpartition(os.sep)[0], folder):
            self.reading.warn(
                "outside",
                f"The data names pictures outside its own folder and image_root, such as {os.path.realpath(path)}. "
                "If someone else made it, check them: what is learnt from them, and any sheet, may be shared.",
            )

    def folder_is_inside(self, parent: str, folder: Path) -> bool:
        real = Path(os.path.realpath(parent))
        return any(real.is_relative_to(os.path.realpath(home)) for home in (folder, *self.homes))
