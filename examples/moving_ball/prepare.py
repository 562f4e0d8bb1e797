"""Render clips of a ball that comes closer or moves away.

Each path is travelled both ways, so only the order of the frames tells the direction.
"""

import argparse
import json
from pathlib import Path
from random import Random

import av
from PIL import Image, ImageDraw

QUESTION = "Which way does the ball move: closer or away? Answer with one word."
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
BACKGROUNDS = ["white", "ivory", "lightgrey", "lightcyan"]
SIDE, RATE, SECONDS = 256, 12, 2


def approach(chance: Random) -> list[Image.Image]:
    """The frames of a ball on its way to the camera."""
    far, near = chance.randint(12, 28), chance.randint(80, 105)  # its radii
    centre = chance.randint(108, 148), chance.randint(108, 148)
    colour, background = chance.choice(COLOURS), chance.choice(BACKGROUNDS)
    frames = [Image.new("RGB", (SIDE, SIDE), background) for _ in range(RATE * SECONDS)]
    for index, frame in enumerate(frames):
        ImageDraw.Draw(frame).circle(centre, far + (near - far) * index / (len(frames) - 1), colour)
    return frames


def save_clip(frames: list[Image.Image], path: Path) -> None:
    """Losslessly, so that both clips of a path have the very same frames."""
    with av.open(str(path), "w") as container:
        stream = container.add_stream("libx264", RATE, {"qp": "0"}, width=SIDE, height=SIDE)
        for frame in frames:
            container.mux(stream.encode(av.VideoFrame.from_image(frame)))
        container.mux(stream.encode())


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=8, help="how many paths to train on, with two clips each")
    parser.add_argument("--test", type=int, default=8, help="how many to hold out")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    (options.output / "clips").mkdir(parents=True)
    for split, size in (("train", options.train), ("test", options.test)):
        chance, rows = Random(split), []
        for number in range(size):
            frames = approach(chance)
            for answer, step in (("closer", 1), ("away", -1)):
                name = f"clips/{split}-{number}-{answer}.mp4"
                save_clip(frames[::step], options.output / name)
                rows.append({"video": name, "question": QUESTION, "answer": answer})
        (options.output / f"{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
