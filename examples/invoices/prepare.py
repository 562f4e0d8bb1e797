"""Render made-up invoices of one to three pages as PDF files, each with the JSON that a model should read from it.

It writes train.jsonl and test.jsonl with their documents, and the answers' JSON Schema as schema.json.
"""

import argparse
import json
from datetime import date, timedelta
from pathlib import Path
from random import Random

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Read this invoice as JSON."
WIDTH, HEIGHT, MARGIN, DPI = 840, 1188, 60, 144  # A5

# No word of a test supplier's name is seen in training. Nor is any test number, date or total.
SUPPLIER_WORDS = {
    "train": ["Harbor", "Maple", "Sunrise", "Corner", "Golden", "River", "Union", "Cedar", "Summit", "Meadow", "Royal"],
    "test": ["Willow", "Station", "Lantern", "Orchard", "Silver", "Bridge", "Valley", "Copper", "Garden", "Anchor"],
}
SUPPLIER_TRADES = {
    "train": ["Tools", "Timber", "Print", "Foods", "Glass", "Freight", "Paper", "Motors"],
    "test": ["Steel", "Supply", "Paints", "Design", "Books"],
}
GOODS = ["Labour", "Delivery", "Cables", "Panels", "Screws", "Repairs", "Storage", "Boxes", "Lamps", "Cleaning"]
FIELDS = {
    "supplier": {"type": "string"},
    "number": {"type": "string", "pattern": "^[0-9]+$"},
    "due": {"type": "string", "format": "date"},
    "total": {"type": "string", "pattern": r"^[0-9]+\.[0-9]{2}$"},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}

Line = tuple[str, str]  # a label on the left, and its value on the right


def money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def make_invoice(split: str, page_count: int, chance: Random) -> tuple[list[list[Line]], dict[str, str]]:
    """The supplier and the number open the first page, the total ends the last, and the due date is on any."""
    answer = {
        "supplier": f"{chance.choice(SUPPLIER_WORDS[split])} {chance.choice(SUPPLIER_TRADES[split])}",
        "number": str(chance.randrange(1000, 100_000)),
        "due": (date(2021, 1, 1) + timedelta(days=chance.randrange(6 * 365))).isoformat(),
    }
    pages: list[list[Line]] = [[] for _ in range(page_count)]
    pages[0].append(("Invoice no.", answer["number"]))
    chance.choice(pages).append(("Due date", answer["due"]))
    total = 0
    for lines in pages:
        prices = {name: chance.randrange(500, 12_000) for name in chance.sample(GOODS, chance.randint(2, 4))}
        total += sum(prices.values())
        lines += [("", ""), *((name, money(price)) for name, price in prices.items()), ("", "")]
        lines.append(("TOTAL" if lines is pages[-1] else "Carried forward", money(total)))
    return pages, answer | {"total": money(total)}


def render(heading: str, lines: list[Line], footer: str, font_size: int) -> Image.Image:
    page = Image.new("L", (WIDTH, HEIGHT), "white")
    pen, font = ImageDraw.Draw(page), ImageFont.load_default(font_size)
    pen.text((MARGIN, 110), heading, "black", ImageFont.load_default(font_size + 20), anchor="lm")
    for index, (label, value) in enumerate(lines):
        y = 240 + index * (font_size + 32)
        pen.text((MARGIN, y), label, "black", font, anchor="lm")
        pen.text((WIDTH - MARGIN, y), value, "black", font, anchor="rm")
    pen.text((WIDTH / 2, HEIGHT - MARGIN), footer, "gray", ImageFont.load_default(36), anchor="mm")
    return page


def save_pdf(supplier: str, pages: list[list[Line]], font_size: int, path: Path) -> None:
    first, *others = (
        render(supplier if number == 1 else "", lines, f"Page {number} of {len(pages)}", font_size)
        for number, lines in enumerate(pages, 1)
    )
    first.save(path, save_all=True, append_images=others, resolution=DPI, quality=90)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=60, help="how many invoices to train on")
    parser.add_argument("--test", type=int, default=30, help="how many to hold out")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    trained_on: set[str] = set()
    for split, count in (("train", options.train), ("test", options.test)):
        (options.output / split).mkdir(parents=True)
        chance = Random(split)
        with (options.output / f"{split}.jsonl").open("w") as rows:
            for index in range(count):
                pages, answer = make_invoice(split, 1 + index % 3, chance)
                while split == "test" and trained_on.intersection(answer.values()):
                    pages, answer = make_invoice(split, len(pages), chance)
                if split == "train":
                    trained_on.update(answer.values())
                name = f"{split}/{index}.pdf"
                save_pdf(answer["supplier"], pages, chance.randint(54, 60), options.output / name)
                print(json.dumps({"image": name, "question": QUESTION, "answer": answer}), file=rows)
    (options.output / "schema.json").write_text(json.dumps(SCHEMA, indent=2) + "\n")


if __name__ == "__main__":
    main()
