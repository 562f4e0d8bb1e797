"""The frames of a video file, as a player shows them. Only those that lead up to a wanted one are decoded."""

import io
import os
import zlib
from collections import deque
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing, contextmanager
from fractions import Fraction
from importlib import import_module
from typing import Any, BinaryIO, NoReturn

import numpy as np
from PIL import Image

from ..errors import InputError, require_extra
from .images import (
    MATROSKA,
    MAX_PIXEL_ASPECT,
    ImageSource,
    as_stored,
    local_path,
    naming,
    read_bytes,
    with_square_pixels,
)

# FFmpeg's names of the containers that hold their frames themselves. Many of its others name files or addresses.
CONTAINERS = "mov,matroska,avi,mpegts,mpeg,flv,asf,ogg,gif"
PLAYLIST_STARTS = (b"#EXTM3U", b"ffconcat", b"[playlist]", b"<?xml", b"<MPD", b"v=0")
MAX_FRAME_PIXELS = 8192 * 4352  # 8K
MAX_HOURS = 4
MAX_PACKETS = 2_000_000  # of frames and sound together
MAX_DECODED_PIXELS = 2**37  # 64 frames of 4K, each 250 frames past its keyframe
CUT_SHORT = "the file is cut short or damaged"
HDR_TRANSFERS = (16, 18)  # PQ and HLG, as H.273 numbers them
BT709, SRGB_TRANSFER = 1, 13
# By the signs of a display matrix's a, b, c and d.
TURNS = {
    (0, -1, 1, 0): Image.Transpose.ROTATE_90,
    (-1, 0, 0, -1): Image.Transpose.ROTATE_180,
    (0, 1, -1, 0): Image.Transpose.ROTATE_270,
    (-1, 0, 0, 1): Image.Transpose.FLIP_LEFT_RIGHT,
    (1, 0, 0, -1): Image.Transpose.FLIP_TOP_BOTTOM,
    (0, 1, 1, 0): Image.Transpose.TRANSPOSE,
    (0, -1, -1, 0): Image.Transpose.TRANSVERSE,
}


@contextmanager
def open_video(source: ImageSource, max_pixels: int | None = None) -> Iterator["VideoFile"]:
    require_extra("video", "Reading a video", "av")
    av = import_module("av")  # transformers refuses to load an export whose import statements name an absent package
    with naming(source, "video"), as_file(source) as file:
        try:
            yield VideoFile(av, file, min(max_pixels or MAX_FRAME_PIXELS, MAX_FRAME_PIXELS))
        except av.FFmpegError as error:
            raise InputError(f"{CUT_SHORT} ({error.strerror})") from error


def as_file(source: ImageSource) -> BinaryIO:
    if isinstance(source, dict) and source.get("bytes") is None and source.get("path"):
        source = source["path"]
    path = local_path(source) if isinstance(source, str | os.PathLike) else None
    return as_stored(path).open("rb") if path and as_stored(path).is_file() else io.BytesIO(read_bytes(source))


class VideoFile:
    """Headers often lack or misstate the number of frames, so the packets are listed first, without decoding them.

    Packets are stored in the order of decoding. A packet's rank is its place in the order of showing, or -1 if it is
    not shown.
    """

    def __init__(self, av: Any, file: BinaryIO, max_pixels: int) -> None:
        self.av, self.file, self.max_pixels = av, file, max_pixels
        with self.opened() as stream:
            self.size = stream.width, stream.height
            self.check_size(*self.size)
            starts, lengths, keyframes, hidden = np.array(self.listed(stream), dtype=np.int64).reshape(-1, 4).T
            stated_rate, tick = stream.average_rate, stream.time_base
        self.keyframes = np.flatnonzero(keyframes)
        if len(self.keyframes):  # a recording that joined a stream starts with frames that cannot be decoded
            hidden |= starts < starts[self.keyframes[0]]
        if not len(self.keyframes) or hidden.all():
            raise InputError("it has no frames")
        shown = np.flatnonzero(hidden == 0)
        self.packets = shown[starts[shown].argsort(kind="stable")]  # by rank
        self.ranks = np.full(len(starts), -1)
        self.ranks[self.packets] = np.arange(len(shown))
        self.starts = starts[self.packets] - starts[self.packets[0]]
        self.total = len(shown)
        last_length = lengths[self.packets[-1]] or self.starts[-1] // max(1, self.total - 1)
        self.ticks = max(1, int(self.starts[-1] + last_length))
        rate = self.total / (self.ticks * tick)
        # Times are rounded to ticks, so the stated rate is the more exact, wherever it is true.
        self.rate: Fraction = stated_rate if stated_rate and abs(stated_rate / rate - 1) < 0.02 else rate
        check_duration(self.total / self.rate)

    @contextmanager
    def opened(self) -> Iterator[Any]:
        """The video stream. FFmpeg is given no name and no protocol, so that it can read nothing but this file."""

        def refuse(*_: Any) -> NoReturn:
            raise InputError("it refers to another file or address")

        self.file.seek(0)
        start = self.file.read(32)
        self.file.seek(0)
        if not start:
            raise InputError("the file is empty")
        if start.lstrip(b"\xef\xbb\xbf \r\n").startswith(PLAYLIST_STARTS):
            raise InputError("it is a playlist, which only names other files or addresses. Pass the video itself")
        limits = {"format_whitelist": CONTAINERS, "protocol_whitelist": "none", "max_pixels": str(MAX_FRAME_PIXELS)}
        try:
            container = self.av.open(Unnamed(self.file), "r", options=limits, io_open=refuse, metadata_errors="ignore")
        except self.av.FFmpegError:
            known = start[4:8] == b"ftyp" or start.startswith(MATROSKA) or start[8:12] == b"AVI "
            raise InputError(CUT_SHORT if known else "it is not a video in a known format. Convert it to MP4") from None
        with container:
            stream = container.streams.best("video")
            if stream is None or stream.disposition & self.av.stream.Disposition.attached_pic:
                raise InputError("it has no video track" if container.streams.audio else CUT_SHORT)
            if stream.codec_context is None:
                raise InputError("its codec is unknown. Convert it to H.264")
            yield stream

    def listed(self, stream: Any) -> list[tuple[int, int, bool, bool]]:
        """Each frame's start and length in ticks, whether it is a keyframe, and whether an edit hides it."""
        container = stream.container
        stated = (container.duration or 0) / self.av.time_base
        check_duration(stated)
        if len(index := stream.index_entries) and index[-1].pos + index[-1].size > container.size:
            raise InputError(CUT_SHORT)
        frames = []
        last_packets = {}
        start = 0
        for count, packet in enumerate(container.demux()):
            if count == MAX_PACKETS:
                raise InputError(f"it has over {MAX_PACKETS:,} packets of frames and sound, which is the limit")
            if not packet.size:
                continue
            last_packets[packet.stream_index] = packet
            if packet.stream_index == stream.index:
                start = next(time for time in (packet.pts, packet.dts, start) if time is not None)
                frames.append((start, packet.duration or 0, packet.is_keyframe, packet.is_discard))
                start += packet.duration or 0
        if container.format.name == "avi":  # FFmpeg lowers its duration to fit the file
            stated = stream.frames * stream.time_base
        ends = [((last.pts or last.dts or 0) + (last.duration or 0)) * last.time_base for last in last_packets.values()]
        # MP4's index was checked above, and its duration may count tracks that have no packets.
        if "mp4" not in container.format.name and max(ends, default=0) < 0.99 * stated - 0.5:
            raise InputError(f"{CUT_SHORT}: it ends at {float(max(ends, default=0)):.1f} of {float(stated):.1f} s")
        return frames

    def checksum(self) -> int:
        self.file.seek(0)
        value = 0
        while block := self.file.read(2**20):
            value = zlib.crc32(block, value)
        return value

    def check_size(self, width: int, height: int) -> None:
        if width * height > self.max_pixels:
            raise InputError(f"{width}x{height} is over the limit of {self.max_pixels:,} pixels")

    def frames(self, indices: Sequence[int]) -> Iterator[Image.Image]:
        """What is on the screen at each `index / rate`. That is the frame of this index, unless the rate varies."""
        moments = (np.array(indices) + 0.5) * (self.ticks / self.total)
        ranks = (self.starts.searchsorted(moments, side="right") - 1).tolist()
        needed = self.needed_packets(ranks)
        check_work(int(needed.sum()) * self.size[0] * self.size[1])
        reformatter = self.av.video.reformatter.VideoReformatter()
        with self.opened() as stream, closing(self.chosen(stream, needed, ranks)) as chosen:
            stretch = float(1 / (stream.sample_aspect_ratio or 1))
            stretch = stretch if 1 / MAX_PIXEL_ASPECT <= stretch <= MAX_PIXEL_ASPECT else 1
            for number, frame in enumerate(chosen):
                if number == 0:
                    turn = turn_of(frame)
                is_hdr = frame.color_trc in HDR_TRANSFERS
                colours = {"dst_color_trc": SRGB_TRANSFER, "dst_color_primaries": BT709} if is_hdr else {}
                image = Image.fromarray(reformatter.reformat(frame, format="rgb24", **colours).to_ndarray())
                image = with_square_pixels(image, stretch)
                yield image if turn is None else image.transpose(turn)

    def needed_packets(self, ranks: Sequence[int]) -> np.ndarray:
        """Which packets lie between a wanted frame and its keyframe."""
        needed = np.zeros(len(self.ranks), dtype=bool)
        for rank in ranks:
            packet = self.packets[rank]
            # A frame may be stored after a keyframe and shown before it. It then needs the keyframe before that one.
            usable = self.keyframes[(self.keyframes <= packet) & (self.ranks[self.keyframes] <= rank)]
            needed[usable[-1] if len(usable) else 0 : packet + 1] = True
        return needed

    def chosen(self, stream: Any, needed: np.ndarray, ranks: Sequence[int]) -> Generator[Any, None, None]:
        """A frame for each rank. A few packets give none, such as VP8's hidden ones, and a neighbour stands in."""
        decoder = stream.codec_context
        decoder.thread_type = "AUTO"
        decoder.options = {"max_pixels": str(MAX_FRAME_PIXELS)}
        decoder.open()  # before `skip_frame` is set, which some decoders read only once
        wanted = deque(ranks)
        frame = None
        work = 0
        for number, packet in enumerate(packet for packet in stream.container.demux(stream) if packet.size):
            if not needed[number]:
                continue
            packet.pts = rank = int(self.ranks[number])  # the decoder passes it on to the frame
            decoder.skip_frame = "DEFAULT" if rank in wanted else "NONREF"
            decoded = decoder.decode(packet)
            if not needed[number + 1 : number + 2].any():
                decoded += decoder.decode(None)
                decoder.flush_buffers()
            for frame in decoded:
                self.check_size(frame.width, frame.height)  # it may change on the way
                check_work(work := work + frame.width * frame.height)
                while wanted and (frame.pts or 0) >= wanted[0]:
                    wanted.popleft()
                    yield frame
            if not wanted:
                return
        if frame is None or len(wanted) > 1:
            raise InputError(CUT_SHORT)
        yield frame


class Unnamed:
    """A file without its name, from which FFmpeg would guess the format and look for files beside it."""

    def __init__(self, file: BinaryIO) -> None:
        self.read, self.seek, self.tell = file.read, file.seek, file.tell


def turn_of(frame: Any) -> Image.Transpose | None:
    """Phones store the frames as the sensor gives them, and a matrix that turns or mirrors them."""
    if (stored := frame.side_data.get("DISPLAYMATRIX")) is None:
        return None
    corner = np.frombuffer(bytes(stored), np.int32)[[0, 1, 3, 4]]
    return TURNS.get(tuple(np.round(corner / max(1, np.abs(corner).max())).astype(int).tolist()))


def check_duration(seconds: float | Fraction) -> None:
    if seconds > MAX_HOURS * 3600:
        raise InputError(f"it lasts {float(seconds) / 3600:.1f} hours, but the limit is {MAX_HOURS}")


def check_work(pixels: int) -> None:
    if pixels > MAX_DECODED_PIXELS:
        raise InputError("its keyframes are so far apart that decoding would take too long. Encode it again")
