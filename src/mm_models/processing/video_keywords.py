"""Videos that transformers' callers pass beside a prompt, and the marker that keeps their places in a string."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from PIL import Image

from ..errors import InputError
from .batching import flattened
from .messages import Conversation, as_list
from .pieces import Piece, Text
from .video import VideoPart, holds_frames, is_video

VIDEO_MARKER = "<video>"  # it is no token


class VideoKeywords(NamedTuple):
    videos: list[Any]  # of the whole batch, in order
    video_metadata: list[Any]  # for each video of the batch, if any
    do_sample_frames: bool | None

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> "VideoKeywords":
        videos, metadata, samples = map(flattened(keywords).get, cls._fields)
        return cls(listed_videos(videos), [item for row in as_list(metadata) for item in as_list(row)], samples)

    def completed(self, parts: Sequence[VideoPart]) -> list[VideoPart]:
        """The batch's video parts, with these keywords in place of what they leave open."""
        places = sum(part.source is None for part in parts)
        if places != len(self.videos):
            raise InputError(f"The prompt has places for {places} videos, but {len(self.videos)} were given.")
        if parts and len(self.video_metadata) not in (0, len(parts)):
            raise InputError(f"`video_metadata` describes {len(self.video_metadata)} videos, not {len(parts)}.")
        sources, metadata = iter(self.videos), iter(self.video_metadata)
        return [
            replace(
                part,
                source=next(sources) if part.source is None else part.source,
                video_metadata=next(metadata, None) or part.video_metadata,
                do_sample_frames=self.do_sample_frames if part.do_sample_frames is None else part.do_sample_frames,
            )
            for part in parts
        ]

    def applied_to(self, conversations: list[Conversation]) -> list[Conversation]:
        parts = [part for turns in conversations for turn in turns for part in turn.parts]
        videos = iter(self.completed([part for part in parts if isinstance(part, VideoPart)]))
        return [
            [
                replace(turn, parts=tuple(next(videos) if isinstance(it, VideoPart) else it for it in turn.parts))
                for turn in turns
            ]
            for turns in conversations
        ]

    def placed_in(self, prompts: list[list[Piece]], samples: bool) -> list[list[Piece]]:
        """Low-level prompts with a video for each marker. Decoded frames all stay, unless `samples`."""
        texts = [piece.text for pieces in prompts for piece in pieces if isinstance(piece, Text)]
        parts = iter(self.completed([VideoPart()] * sum(text.count(VIDEO_MARKER) for text in texts)))

        def placed(piece: Piece) -> list[Piece]:
            if not isinstance(piece, Text):
                return [piece]
            first, *rest = piece.text.split(VIDEO_MARKER)
            pieces: list[Piece] = [replace(piece, text=first)]
            for text, part in zip(rest, parts, strict=False):
                if holds_frames(part.source) and not (samples or part.do_sample_frames):
                    part = replace(part, do_sample_frames=False)
                pieces += [part, replace(piece, text=text)]
            return pieces

        return [[new for piece in pieces for new in placed(piece)] for pieces in prompts]


def listed_videos(given: Any) -> list[Any]:
    """From one video, or lists of them at any depth. A list of pictures is one video."""
    if getattr(given, "ndim", 0) == 5:
        return list(given)
    if not isinstance(given, list | tuple):
        return as_list(given)
    return [given] if given and is_frame(given[0]) else [video for item in given for video in listed_videos(item)]


def is_frame(item: Any) -> bool:
    if isinstance(item, str) and not is_video(item):
        suffix = item[item.rfind(".") :].lower()
        return item.startswith("data:image/") or (suffix != ".gif" and suffix in Image.registered_extensions())
    return isinstance(item, Image.Image) or getattr(item, "ndim", 0) == 3


def with_markers(conversation: Conversation) -> Conversation:
    return [
        replace(turn, parts=tuple(VIDEO_MARKER if isinstance(part, VideoPart) else part for part in turn.parts))
        for turn in conversation
    ]
