"""The only way by which a client's pictures reach the model: kept as files while they wait, and decoded in turn."""

import asyncio
import time
import traceback
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import CancelledError, ThreadPoolExecutor
from contextlib import contextmanager
from tempfile import SpooledTemporaryFile
from threading import Condition
from typing import Any, TypeVar

from PIL import Image

from ..errors import InputError
from ..kernels.cpu.packed_linear import release_freed_memory
from ..processing.downloads import download
from ..processing.images import decode_data_url, pixel_count, read_picture
from ..processing.pages import MAX_PAGES, document_kind, read_pages, tiff_pixels
from ..processing.video import JPEG_FRAMES
from .pdf_process import pdf_as_tiff
from .refusals import Refusal
from .settings import ServerSettings
from .videos import RequestVideos

Result = TypeVar("Result")
Fetch = Callable[[str], bytes]  # the content of the picture that a request names so

DOWNLOAD_SECONDS = 30  # for all of a request's pictures, and to render its PDFs
MAX_BYTES_IN_MEMORY = 2**20  # of a body, and of a request's pictures. More goes to a file without a name
BLOCK_BYTES = 2**26  # above 32 MiB malloc always maps a block, and gives it back when it is freed
DECODING_THREADS = 4  # few, because malloc keeps a heap for each thread


class PixelBudget:
    """Runs work on its own threads, in order, and only so much at a time as has `limit` pixels together."""

    def __init__(self, limit: int) -> None:
        self.limit = self.left = limit
        self.changed = Condition()
        self.line: deque[object] = deque()  # threads get a lock in any order, so turns are given out beforehand
        self.threads = ThreadPoolExecutor(DECODING_THREADS, "mm-models pictures")
        Image.core.set_block_size(BLOCK_BYTES)

    async def run(self, pixels: int, work: Callable[[], Result]) -> Result:
        """If it is cancelled before its turn, `work` never runs."""
        turn = object()
        try:
            with self.changed:
                self.line.append(turn)
                future = self.threads.submit(self.run_within, turn, min(pixels, self.limit), work)
            return await asyncio.wrap_future(future)
        finally:
            self.leave_line(turn)

    def leave_line(self, turn: object) -> None:
        with self.changed:
            if turn in self.line:
                self.line.remove(turn)
                self.changed.notify_all()

    def run_within(self, turn: object, pixels: int, work: Callable[[], Result]) -> Result:
        """The thread holds the pixels, since it goes on when its client has left."""
        with self.changed:
            self.changed.wait_for(lambda: turn not in self.line or (turn is self.line[0] and pixels <= self.left))
            if turn not in self.line:
                raise CancelledError
            self.leave_line(turn)
            self.left -= pixels
        try:
            return work()
        except Exception as error:
            clear_frames(error)
            raise
        finally:
            release_freed_memory()  # or the pictures' freed blocks would stay in each thread's heap
            with self.changed:
                self.left += pixels
                self.changed.notify_all()


class WaitingPictures:
    """A request's pictures as their files' bytes, one after another."""

    def __init__(self, settings: ServerSettings) -> None:
        self.settings = settings
        self.file = SpooledTemporaryFile(MAX_BYTES_IN_MEMORY)  # noqa: SIM115 (the visit closes it)
        self.lengths: dict[str, int] = {}  # by the field that gave the picture
        self.counts: dict[str, int] = {}  # the pictures in each file: a document's pages, or 1
        self.pixels = 0

    def add(self, urls: Mapping[str, str], videos: RequestVideos, fetch: Fetch | None = None) -> None:
        """Reads only the headers, which is enough for the limits. A PDF waits as a TIFF of its pages."""
        if len(urls) > self.settings.max_images:
            raise Refusal(f"The request has {len(urls)} pictures, but the limit is {self.settings.max_images}.")
        deadline = time.monotonic() + DOWNLOAD_SECONDS
        self.counts = dict.fromkeys(urls, 1)
        self.videos, self.video_params = videos, [param for param in urls if param.endswith(".video_url")]
        for param in self.video_params[:1]:
            with blaming(param):
                videos.check(len(self.video_params), len(urls) - len(self.video_params))
        frames = len(self.video_params) * (videos.kept_frames - 1)  # beyond the one that `counts` has for each
        for param, url in urls.items():
            with blaming(param):
                content = fetch(url) if fetch else content_at(url, self.settings, deadline)
                room = min(MAX_PAGES, self.settings.max_images - frames - sum(self.counts.values()) + 1)
                if param in self.video_params:
                    pixels = [videos.pixels(content)]
                else:
                    content = pdf_as_tiff(content, room, deadline) if document_kind(content) == "PDF" else content
                    pixels = tiff_pixels(content, room) if document_kind(content) else [pixel_count(content)]
                self.counts[param] = len(pixels)
                self.pixels += sum(pixels)
                if self.pixels > (limit := self.settings.max_pixels):
                    raise InputError(f"That makes {self.pixels:,} pixels, but a request's limit is {limit:,}.")
            self.lengths[param] = self.file.write(content)

    def decode(self) -> list[Any]:
        """A picture for each file or page, and a `Video` for each video."""
        self.file.seek(0)
        images: list[Any] = []
        for param, length in self.lengths.items():
            with blaming(param):
                content = self.file.read(length)
                if param in self.video_params:
                    images.append(self.videos.decode(content, images))
                elif self.counts[param] > 1:
                    images += read_pages(content)
                else:
                    images.append(read_picture(content, max_pixels=self.settings.max_pixels))
        return images


@contextmanager
def blaming(param: str) -> Iterator[None]:
    try:
        yield
    except InputError as error:
        raise Refusal(f"{param}: {error}".replace(" given as bytes", ""), param, code="invalid_image") from None


def content_at(url: str, settings: ServerSettings, deadline: float) -> bytes:
    scheme = url[:8].partition(":")[0].lower()
    if scheme == "data":
        return url.encode(errors="replace") if url.startswith(JPEG_FRAMES) else decode_data_url(url)
    if scheme not in ("http", "https"):
        raise InputError("A request cannot name a local file. Send the picture as data:image/png;base64,...")
    if not settings.image_hosts:
        raise InputError("This server downloads no pictures. Send a data: URL, or add the host to its `image_hosts`.")
    return download(url, settings.allows_url, settings.max_body_bytes, round(deadline - time.monotonic(), 1))


def clear_frames(error: BaseException | None) -> None:
    """A traceback would keep the decoded pictures until the garbage collector comes."""
    while error is not None:
        traceback.clear_frames(error.__traceback__)
        error = error.__context__
