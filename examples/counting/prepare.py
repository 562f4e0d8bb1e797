"""Render pictures of circles to count, as preference rows for DPO and as questions for GRPO.

The wanted answer is the bare number. The rejected one says the same in a sentence.
"""

import argparse
import json
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw

QUESTION = "Count the circles in this picture."
WORDS = {2: "two", 3: "three", 4: "four", 5: "five"}
COLOURS = ["red", "green", "blue", "orange", "purple", "black"]
SIDE, CELLS = 384, 3  # each circle has a cell of its own, so that none hides another


def circles(count: int, chance: Random) -> Image.Image:
    picture, cell = Image.new("RGB", (SIDE, SIDE), "white"), SIDE // CELLS
    for place in chance.sample(range(CELLS**2), count):
        centre = [(index + 0.5) * cell + chance.randint(-12, 12) for index in divmod(place, CELLS)]
        ImageDraw.Draw(picture).circle(centre, chance.randint(30, 46), chance.choice(COLOURS))
    return picture


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=12, help="how many pictures to train on")
    parser.add_argument("--test", type=int, default=20, help="how many to hold out")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    (options.output / "pictures").mkdir(parents=True)
    for split, size in (("train", options.train), ("test", options.test)):
        chance, questions, preferences = Random(split), [], []
        for number in range(size):
            count, name = 2 + number % len(WORDS), f"pictures/{split}-{number}.png"
            circles(count, chance).save(options.output / name)
            row = {"image": name, "question": QUESTION}
            questions.append(row | {"answer": str(count)})
            preferences.append(row | {"chosen": str(count), "rejected": f"There are {WORDS[count]} circles."})
        for kind, rows in (("questions", questions), ("preferences", preferences)):
            (options.output / f"{kind}-{split}.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
