"""Write the data of `read_words.yaml`: 24 pictures, each of one printed word, in the folder `words`."""

import json
from pathlib import Path

from PIL import Image, ImageDraw, ImageFont

WORDS = ["pear", "harbour", "glacier", "wool", "bicycle", "lantern", "quartz", "meadow"]
HEIGHTS = [64, 24, 12]  # of the letters, in pixels


def main():
    folder, rows = Path("words", "test"), []
    folder.mkdir(parents=True, exist_ok=True)
    for word in WORDS:
        for height in HEIGHTS:
            image, name = Image.new("RGB", (512, 256), "white"), f"{word}-{height}.png"
            ImageDraw.Draw(image).text((256, 128), word, "black", ImageFont.load_default(height), anchor="mm")
            image.save(folder / name)
            rows.append({"file_name": name, "question": "Which word is written here?", "answer": word})
    (folder / "metadata.jsonl").write_text("".join(f"{json.dumps(row)}\n" for row in rows))


if __name__ == "__main__":
    main()
