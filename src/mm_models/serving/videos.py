"""A request's videos: how they are sampled, and what they count as within the server's limits."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from ..errors import InputError
from ..processing.images import pixel_count
from ..processing.processor import MultimodalProcessor
from ..processing.video import JPEG_FRAMES, Video, VideoPart, jpeg_frames
from ..processing.video_file import open_video
from .settings import ServerSettings

MAX_VIDEOS = 4


class RequestVideos:
    def __init__(self, processor: MultimodalProcessor[Any], settings: ServerSettings, sampling: VideoPart) -> None:
        self.processor, self.settings, self.sampling = processor, settings, sampling
        self.frames = sampling.num_frames or processor.settings.num_frames or 0  # of each video, at most
        self.kept_frames = 1 if processor.has_video_prompt else self.frames  # at their whole size

    def check(self, count: int, other_images: int) -> None:
        ceiling = self.processor.settings.num_frames
        if ceiling is None:
            raise InputError("This model was not trained on video, and the server was not given `num_frames`.")
        if self.frames > ceiling:
            raise InputError(f"media_io_kwargs asks for {self.frames} frames, but the limit is {ceiling}.")
        if count > MAX_VIDEOS:
            raise InputError(f"The request has {count} videos, but the limit is {MAX_VIDEOS}.")
        if (images := other_images + count * self.kept_frames) > self.settings.max_images:
            raise InputError(f"Its frames make {images} pictures, but the limit is {self.settings.max_images}.")

    def pixels(self, content: bytes) -> int:
        """What it counts as, from its headers."""
        if isinstance(source := as_source(content), str):
            return pixel_count(jpeg_frames(source)[0]) * self.kept_frames
        try:
            with open_video(content, self.settings.max_pixels) as file:
                return file.size[0] * file.size[1] * self.kept_frames
        except ImportError as error:
            raise InputError(str(error)) from None

    def decode(self, content: bytes, earlier: Sequence[Any]) -> Video:
        part = replace(self.sampling, source=as_source(content))
        images = sum(len(item.frames) if isinstance(item, Video) else 1 for item in earlier)
        return self.processor.read_video(part, images, self.settings.max_pixels // self.kept_frames)


def as_source(content: bytes) -> str | bytes:
    """Never a path or an address."""
    return content.decode(errors="replace") if content.startswith(JPEG_FRAMES.encode()) else content
