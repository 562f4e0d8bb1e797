"""Write pairs of real training pictures of one kind, of which the lighter is the chosen one."""

import argparse
import json
from pathlib import Path

import fashion
from small_models import BAGEL_SIDE, JANUS_SIDE

SIDES = {"janus-pro": JANUS_SIDE, "bagel": BAGEL_SIDE}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=SIDES)
    parser.add_argument("output", type=Path, help="a new folder for pairs.jsonl and its pictures")
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    parser.add_argument("--pairs", type=int, default=400)
    options = parser.parse_args()

    options.output.mkdir(parents=True)
    pictures = fashion.in_turn(*fashion.load("train", options.idx), 2 * options.pairs + len(fashion.ITEMS))
    with (options.output / "pairs.jsonl").open("w") as rows:
        for number in range(options.pairs):
            turn, label = divmod(number, len(fashion.ITEMS))
            first = 2 * turn * len(fashion.ITEMS) + label
            darker, lighter = sorted(pictures[[first, first + len(fashion.ITEMS)]], key=lambda levels: levels.mean())
            row = {"prompt": fashion.ITEMS[label], "chosen": f"{number}-light.png", "rejected": f"{number}-dark.png"}
            fashion.to_image(lighter, SIDES[options.family]).save(options.output / row["chosen"])
            fashion.to_image(darker, SIDES[options.family]).save(options.output / row["rejected"])
            print(json.dumps(row), file=rows)


if __name__ == "__main__":
    main()
