"""Small video files whose frames show their own number."""

from fractions import Fraction

import av
import numpy as np

BITS = 10


def numbered(index, size=(80, 32)):
    """A stripe for each bit above, and red on the left below, so that a turn or a mirror shows too."""
    width, height = size
    pixels = np.zeros((height, width, 3), np.uint8)
    pixels[: height // 2] = 255 * ((index >> (np.arange(width) * BITS // width)) & 1)[:, None]
    pixels[height // 2 :, : width // 2, 0] = 255
    return pixels


def number_of(image):
    row = np.asarray(image.convert("L"))[image.height // 4]
    return sum(int(row[int((bit + 0.5) * image.width / BITS)] > 127) << bit for bit in range(BITS))


def write_video(path, count=30, rate=10, codec="libx264", size=(80, 32), times=None, prepare=None, **options):
    """`times` are in milliseconds. `prepare` gets the stream. `muxing` has the container's options."""
    with av.open(str(path), "w", options=options.pop("muxing", {})) as container:
        stream = container.add_stream(codec, rate, options={"g": "12", **options})
        stream.width, stream.height = size
        stream.pix_fmt = {"gif": "rgb8", "mjpeg": "yuvj420p"}.get(codec, "yuv420p")
        if times:
            stream.time_base = stream.codec_context.time_base = Fraction(1, 1000)
        if prepare:
            prepare(stream)
        for index in range(len(times) if times else count):
            frame = av.VideoFrame.from_ndarray(numbered(index, size), "rgb24")
            frame.pts = times[index] if times else index
            container.mux(stream.encode(frame))
        container.mux(stream.encode())
    return path


def about(source, text="What happens?", **options):
    return [
        {"role": "user", "content": [{"type": "video", "video": source, **options}, {"type": "text", "text": text}]}
    ]
