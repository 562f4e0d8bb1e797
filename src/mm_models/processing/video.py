"""A video in a message: the forms in which it is given, and which of its frames the model sees."""

import math
import os
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from PIL import Image

from ..errors import InputError
from .images import ImageSource, read_picture
from .pieces import ImagePart
from .video_file import open_video

VIDEO_KEYS = ("video", "url", "path", "video_url")
VIDEO_OPTIONS = ("num_frames", "fps", "do_sample_frames", "video_metadata")
SUFFIXES = "mp4|m4v|mov|3gp|3g2|mkv|webm|avi|mpg|mpeg|mts|m2ts|flv|wmv|ogv|m3u8?|mpd"  # playlists, to refuse them
VIDEO_NAME = re.compile(rf"^data:video/|^(?!data:).*\.(?:{SUFFIXES})(?:$|\?)", re.IGNORECASE)
JPEG_FRAMES = "data:video/jpeg;base64,"  # vLLM's: frames between commas, one for each second
MAX_JPEG_FRAMES = 10_000
ASSUMED_RATE = 24  # of frames that come without one, as in transformers


@dataclass(frozen=True, eq=False)
class Video:
    """The sampled frames, at the size that one processor needs. A caller may keep it, and pass it as a video."""

    frames: list[Image.Image]
    times: list[float]  # in seconds
    duration: float


@dataclass(frozen=True, eq=False)
class VideoPart(ImagePart):
    """A video in a message, not read yet. Its options are transformers', and go before the processor's settings."""

    num_frames: int | None = None
    fps: float | None = None
    do_sample_frames: bool | None = None
    video_metadata: Mapping[str, Any] | None = None  # of frames that are decoded already

    def __post_init__(self) -> None:
        check_sampling(self.num_frames, self.fps)
        if not isinstance(self.video_metadata, Mapping | None):
            raise InputError(f"`video_metadata` is a dict for each video, not {self.video_metadata!r:.60}.")

    def picture(self) -> Image.Image:
        """The middle one of three frames."""
        frames = read_video(VideoPart(self.source, num_frames=3)).frames
        return frames[len(frames) // 2]


def check_sampling(num_frames: Any, fps: Any) -> None:
    if num_frames is not None and not (isinstance(num_frames, Integral) and int(num_frames) > 0):
        raise InputError(f"`num_frames` must be a positive whole number, not {num_frames!r}.")
    if fps is not None and not (isinstance(fps, Real) and 0 < float(fps) < math.inf):
        raise InputError(f"`fps` must be a positive number, not {fps!r}.")


def is_video(source: ImageSource) -> bool:
    """Whether a file that is given among pictures is a video, by its name."""
    if isinstance(source, str | os.PathLike):
        return VIDEO_NAME.search(str(source)) is not None
    return isinstance(source, Video)


def holds_frames(source: ImageSource) -> bool:
    return isinstance(source, list | tuple | np.ndarray | torch.Tensor)


def jpeg_frames(url: str) -> list[str]:
    if url.count(",") > MAX_JPEG_FRAMES:
        raise InputError(f"A data: URL may hold {MAX_JPEG_FRAMES:,} frames at most.")
    return [f"data:;base64,{frame}" for frame in url.removeprefix(JPEG_FRAMES).split(",")]


def read_video_part(part: Mapping[str, Any], where: str) -> VideoPart:
    given = [key for key in (*VIDEO_KEYS, "image") if part.get(key) is not None]  # a data set has files under "image"
    if len(given) > 1:
        raise InputError(f"One video part of {where} has both {given[0]!r} and {given[1]!r}.")
    source = part[given[0]] if given else None
    if isinstance(source, Mapping) and "url" in source:
        source = source["url"]
    options: dict[str, Any] = {name: part.get(name) for name in VIDEO_OPTIONS}
    return VideoPart(source, **options)


def read_video(
    part: VideoPart,
    fit: Callable[[Image.Image], Image.Image] = lambda frame: frame,
    max_frames: float = math.inf,
    max_pixels: int | None = None,
) -> Video:
    """`fit` is applied to each frame as it is decoded. More than `max_frames` are refused before any is."""
    if isinstance(part.source, Video):
        return part.source

    def counted(indices: Sequence[int]) -> Sequence[int]:
        if len(indices) > max_frames:
            raise InputError(
                f"{len(indices)} frames are too many, as the prompt has room for {max_frames} more pictures "
                "(max_images). Sample fewer with `num_frames`."
            )
        return indices

    frames, metadata = part.source, dict(part.video_metadata or {})
    if isinstance(frames, str) and frames.startswith(JPEG_FRAMES):
        frames = jpeg_frames(frames)
        metadata["fps"] = metadata.get("fps") or part.fps or 1
    if not holds_frames(frames):
        if metadata:
            raise InputError("`video_metadata` describes frames that are decoded already. A file has its own.")
        with open_video(part.source, max_pixels) as file:
            rate, duration = float(file.rate), float(file.total / file.rate)
            indices = counted(sample_indices(part, file.total, rate, duration))
            return Video(list(map(fit, file.frames(indices))), [index / rate for index in indices], duration)
    if getattr(frames, "ndim", 4) != 4 or not len(frames):
        raise InputError("A video's frames are a non-empty list of pictures, or an array with four dimensions.")
    indices, times, duration = sample_decoded(part, len(frames), metadata)
    pictures = [fit(read_picture(frames[index], max_pixels=max_pixels)) for index in counted(indices)]
    return Video(pictures, times, duration)


def sample_indices(part: VideoPart, total: int, rate: float | None, duration: float) -> list[int]:
    """Evenly spaced frames: `fps` for each second, up to `num_frames`. Without a rate, only the latter counts."""
    if part.do_sample_frames is False or part.num_frames is None:
        return list(range(total))
    count, first, last = part.num_frames, 0, total - 1
    if part.fps and rate:
        count = max(1, round(min(part.fps * duration, count)))
        inner = int(rate), min(int(total - rate), last)
        # SmolVLM2 leaves out the first and the last second of a long video. The product is its authors' measure.
        if duration - 2 > part.num_frames * part.fps and inner[0] < inner[1]:
            first, last = inner
    return np.unique(np.linspace(first, last, min(count, total), dtype=int)).tolist()


def sample_decoded(part: VideoPart, total: int, metadata: Mapping[str, Any]) -> tuple[list[int], list[float], float]:
    """The indices of the chosen frames, their times, and the video's duration."""
    rate, duration, places = (metadata.get(key) for key in ("fps", "duration", "frames_indices"))
    check_sampling(None, rate)
    if places is not None and len(places) != total:
        raise InputError(f"`video_metadata` has {len(places)} frames_indices for {total} frames.")
    if duration is not None and not (isinstance(duration, Real) and 0 <= float(duration) < 10**9):
        raise InputError(f"The duration in `video_metadata` must be a number of seconds, not {duration!r}.")
    is_whole = rate is not None and places is None  # and not a sample that the caller took
    indices = sample_indices(part, total, rate if is_whole else None, float(duration or total / (rate or 1)))
    times = [float(index if places is None else places[index]) / (rate or ASSUMED_RATE) for index in indices]
    if duration is None:
        duration = total / rate if is_whole and rate else times[-1]
    return indices, times, float(duration)
