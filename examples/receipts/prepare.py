"""Render made-up receipts, each with the JSON that a model should read from it.

It writes train.jsonl and test.jsonl with their pictures, and the answers' JSON Schema as schema.json.
"""

import argparse
import json
from datetime import date, timedelta
from pathlib import Path
from random import Random
from typing import Any

from PIL import Image, ImageDraw, ImageFont

QUESTION = "Read this receipt as JSON."
SIDE, PAPER_WIDTH, MARGIN = 512, 380, 22  # one tile of SmolVLM

# No word of a test receipt's shop name is seen in training, so the model has to read it.
SHOP_WORDS = {
    "train": ["Harbor", "Maple", "Sunrise", "Corner", "Golden", "River", "Union", "Cedar", "Summit", "Meadow", "Royal"],
    "test": ["Willow", "Station", "Lantern", "Orchard", "Silver", "Bridge", "Valley", "Copper", "Garden", "Anchor"],
}
SHOP_KINDS = {
    "train": ["Market", "Bakery", "Deli", "Foods", "Kitchen", "Store"],
    "test": ["Grocery", "Cafe", "Pantry", "Diner"],
}
STREETS = ["Mill Road", "High Street", "Park Lane", "North Avenue", "Church Way"]
GOODS = ["Bread", "Milk", "Coffee", "Apples", "Cheese", "Rice", "Soup", "Eggs", "Tea", "Butter", "Pasta", "Honey"]
DATE_FORMATS = ["%Y-%m-%d", "%d %b %Y", "%B %d, %Y"]
FIELDS = {
    "shop": {"type": "string"},
    "date": {"type": "string", "format": "date"},
    "total": {"type": "string", "pattern": r"^[0-9]+\.[0-9]{2}$"},
    "payment": {"enum": ["cash", "card"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def money(cents: int) -> str:
    return f"{cents / 100:.2f}"


def make_receipt(split: str, chance: Random) -> tuple[Image.Image, dict[str, Any]]:
    shop = f"{chance.choice(SHOP_WORDS[split])} {chance.choice(SHOP_KINDS[split])}"
    day = date(2021, 1, 1) + timedelta(days=chance.randrange(5 * 365))
    prices = {name: chance.randrange(80, 2500) for name in chance.sample(GOODS, chance.randint(1, 4))}
    subtotal = sum(prices.values())
    total = subtotal + round(subtotal * 0.08)
    payment = chance.choice(["cash", "card"])

    heading = [f"{chance.randint(1, 99)} {chance.choice(STREETS)}", day.strftime(chance.choice(DATE_FORMATS))]
    lines = [(name, money(price)) for name, price in prices.items()]
    lines += [("Subtotal", money(subtotal)), ("Tax", money(total - subtotal)), ("TOTAL", money(total))]
    lines.append(("Paid by", payment.upper()))
    answer = {"shop": shop, "date": day.isoformat(), "total": money(total), "payment": payment}
    return photograph(render(shop, heading, lines, chance.randint(24, 28)), chance), answer


def render(shop: str, heading: list[str], lines: list[tuple[str, str]], font_size: int) -> Image.Image:
    line_height = font_size + 10
    paper = Image.new("RGBA", (PAPER_WIDTH, (len(heading) + len(lines) + 3) * line_height), "ivory")
    pen, font = ImageDraw.Draw(paper), ImageFont.load_default(font_size)
    pen.text((PAPER_WIDTH / 2, line_height), shop, "black", ImageFont.load_default(font_size + 10), anchor="mm")
    for number, text in enumerate(heading, 2):
        pen.text((PAPER_WIDTH / 2, number * line_height), text, "black", font, anchor="mm")
    for number, (name, value) in enumerate(lines, 2 + len(heading)):
        y = (number + 0.3) * line_height
        pen.text((MARGIN, y), name, "black", font, anchor="lm")
        pen.text((PAPER_WIDTH - MARGIN, y), value, "black", font, anchor="rm")
    return paper


def photograph(paper: Image.Image, chance: Random) -> Image.Image:
    """The paper, a little askew, on a table of any colour."""
    paper = paper.rotate(chance.uniform(-3, 3), Image.Resampling.BICUBIC, expand=True)
    table = Image.new("RGB", (SIDE, SIDE), tuple(chance.randint(40, 160) for _ in "RGB"))
    table.paste(paper, tuple(chance.randint(0, max(0, SIDE - side)) for side in paper.size), paper)
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("output", type=Path, help="a new folder")
    parser.add_argument("--train", type=int, default=64, help="how many receipts to train on")
    parser.add_argument("--test", type=int, default=50, help="how many to hold out")
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    for split, count in (("train", options.train), ("test", options.test)):
        (options.output / split).mkdir(parents=True)
        chance = Random(split)
        with (options.output / f"{split}.jsonl").open("w") as rows:
            for number in range(count):
                picture, answer = make_receipt(split, chance)
                name = f"{split}/{number}.png"
                picture.save(options.output / name)
                print(json.dumps({"image": name, "question": QUESTION, "answer": answer}), file=rows)
    (options.output / "schema.json").write_text(json.dumps(SCHEMA, indent=2) + "\n")


if __name__ == "__main__":
    main()
