"""Score what models and their adapters draw without guidance, and show their first drawings on one sheet."""

import argparse
from pathlib import Path

import fashion
import numpy as np
import torch
from fashion import ITEMS, message, to_levels
from judge import Judge, distances, train_classifier
from PIL import Image
from rewards import left_half
from sampling import Trained
from sheet import lay_out

import mm_models

BEST_OF = 4


def draw(trained: Trained, count: int, best_of: int = 1) -> list[Image.Image]:
    """The ten items in turn. Drawing n starts from seed n * `BEST_OF`, so `best_of` chooses it or a better one."""
    with mm_models.Engine(trained.model, trained.processor, 64) as engine:
        drawings = [
            engine.draw([message("user", ITEMS[n % len(ITEMS)])], seed=n * BEST_OF, best_of=best_of, guidance_scale=1.0)
            for n in range(count)
        ]
        return [drawing.result().images[0] for drawing in drawings]


def figures(judge: Judge, images: list[Image.Image]) -> str:
    levels, labels = to_levels(images), torch.arange(len(images)) % len(ITEMS)
    is_sibling = (labels[:, None] == labels) & ~torch.eye(len(labels), dtype=torch.bool)
    apart = distances(levels, levels)
    return (
        f"{1 - judge.accuracy(levels, labels):.1%} of the wrong class; "
        f"nearest of its class {apart.masked_fill(~is_sibling, torch.inf).amin(1).median():.1f}, "
        f"any of its class {apart[is_sibling].mean():.1f}; "
        f"{np.mean([left_half(image) for image in images]):.1%} on the left; grey level {levels.mean():.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="folders: each model, and after it its adapters")
    parser.add_argument("--output", type=Path, required=True, help="the sheet")
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    parser.add_argument("--per-class", type=int, default=50, help="drawings of each item")
    options = parser.parse_args()

    levels, labels = map(torch.tensor, fashion.load("train", options.idx))
    judge = Judge(train_classifier(levels.float(), labels), levels.float())
    groups = []
    for folder in options.models:
        is_adapter = (folder / "adapter_config.json").exists()
        if not is_adapter:
            groups.append([])
        for best_of in (1,) if is_adapter else (1, BEST_OF):
            name = folder.name if best_of == 1 else f"best of {best_of}"
            images = draw(Trained.load(folder), options.per_class * len(ITEMS), best_of)
            print(f"{name}: {figures(judge, images)}", flush=True)
            groups[-1].append((name, images[: len(ITEMS)]))
    lay_out(groups).save(options.output)


if __name__ == "__main__":
    main()
