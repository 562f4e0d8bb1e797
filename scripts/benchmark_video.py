"""CPU time and peak memory of preparing 64 frames for SmolVLM2, from videos of several lengths and from JPEG files."""

import multiprocessing
import resource
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import av
import psutil
from PIL import Image
from skimage import data

import mm_models

MODEL = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
RATE, SIZE = 30, (1280, 720)
PHOTO = Image.fromarray(data.astronaut())


def view(index: int) -> Image.Image:
    return PHOTO.resize(SIZE, box=(index % 250 / 2, 0, 384 + index % 250 / 2, 216))


def write_video(path: Path, seconds: int, keyframe_interval: int) -> Path:
    """A pan over a photo in H.264. One stretch between keyframes is encoded, and then repeated."""
    with av.open(str(path), "w") as container:
        options = {"preset": "veryfast", "g": str(keyframe_interval)}
        stream = container.add_stream("libx264", RATE, options, width=SIZE[0], height=SIZE[1])
        frames = (av.VideoFrame.from_image(view(index)) for index in range(keyframe_interval))
        encoded = [*(packet for frame in frames for packet in stream.encode(frame)), *stream.encode()]
        for start in range(0, seconds * RATE, keyframe_interval):
            for packet in encoded:
                copy = av.Packet(bytes(packet))
                copy.pts, copy.dts, copy.time_base = packet.pts + start, packet.dts + start, packet.time_base
                copy.stream, copy.is_keyframe = stream, packet.is_keyframe
                container.mux(copy)
    return path


def measure(processor: Any, name: str, video: Any) -> None:
    before, started = psutil.Process().memory_info().rss, time.process_time()
    messages = [{"role": "user", "content": [{"type": "video", "video": video}, "What happens?"]}]
    inputs = processor.apply_chat_template(messages, tokenize=True, return_dict=True, return_tensors="pt")
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 - before
    counts = f"{inputs['pixel_values'].shape[1]} frames, {inputs['input_ids'].shape[1]} tokens"
    print(f"{name}: {counts}, {time.process_time() - started:.1f} s, {peak / 2**20:.0f} MiB", flush=True)


def main() -> None:
    processor = mm_models.MMSmolVLMProcessor.from_pretrained(MODEL)
    with TemporaryDirectory() as name:
        cases: dict[str, Any] = {"JPEG files": [Path(name, f"{index}.jpg") for index in range(64)]}
        for index, path in enumerate(cases["JPEG files"]):
            view(index).save(path)
        for seconds, interval in ((64, 60), (600, 60), (600, 250), (3600, 60)):
            path = write_video(Path(name, f"{seconds}-{interval}.mp4"), seconds, interval)
            cases[f"{seconds} s, a keyframe in {interval}, {path.stat().st_size / 2**20:.0f} MiB"] = path
        for case in cases.items():  # a process for each, so that each has its own peak
            process = multiprocessing.get_context("fork").Process(target=measure, args=(processor, *case))
            process.start()
            process.join()


if __name__ == "__main__":
    main()
