"""Lay out the first drawings and edits that score.py judges as one contact sheet. None is chosen or left out."""

import argparse
from pathlib import Path

import fashion
from fashion import EDIT, ITEMS, SIDE
from PIL import Image, ImageDraw, ImageFont, ImageOps
from sampling import Trained

ENLARGED, GAP, LINE, MARGIN = 3 * SIDE, 4, 24, 110
FONT = ImageFont.load_default(13)

Row = tuple[str, list[Image.Image]]  # a caption, and an image of each item


def drawn_rows(trained: Trained, count: int) -> list[Row]:
    images = trained.draw(count * len(ITEMS))
    family = "BAGEL" if trained.is_bagel else "Janus-Pro"
    return [
        (f"{family}\nseeds {first} to {first + len(ITEMS) - 1}", images[first : first + len(ITEMS)])
        for first in range(0, len(images), len(ITEMS))
    ]


def lay_out(groups: list[list[Row]]) -> Image.Image:
    cell = ENLARGED + GAP
    height = sum(LINE + len(rows) * cell for rows in groups)
    sheet = Image.new("L", (MARGIN + len(ITEMS) * cell, height), "white")
    pen, top = ImageDraw.Draw(sheet), 0
    for column, item in enumerate(ITEMS):
        pen.text((MARGIN + column * cell + ENLARGED / 2, LINE / 2), item, "black", FONT, anchor="mm")
    for rows in groups:
        top += LINE
        for caption, images in rows:
            pen.text((GAP, top + ENLARGED / 2), caption, "black", FONT, anchor="lm")
            for column, image in enumerate(images):
                enlarged = ImageOps.crop(image, (image.width - SIDE) // 2).resize((ENLARGED,) * 2, Image.NEAREST)
                sheet.paste(enlarged, (MARGIN + column * cell, top))
            top += cell
    return sheet


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="folders that train.py wrote")
    parser.add_argument("--output", type=Path, required=True)
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    parser.add_argument("--rows", type=int, default=2, help="of drawings, for each model")
    options = parser.parse_args()

    groups = []
    for trained in map(Trained.load, options.models):
        groups.append(drawn_rows(trained, options.rows))
        if trained.is_bagel:
            sources = fashion.in_turn(*fashion.load("test", options.idx), len(ITEMS))
            instruction = EDIT.replace(" upside", "\nupside")
            groups.append(
                [("Real test images", trained.images(sources)), (f'BAGEL: "{instruction}"', trained.edit(sources))]
            )
    lay_out(groups).save(options.output)


if __name__ == "__main__":
    main()
