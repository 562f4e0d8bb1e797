"""Score what trained models draw, name and edit. Distances are root mean squares of grey levels, and medians."""

import argparse
import time
from pathlib import Path
from typing import Any

import fashion
import numpy as np
import torch
from fashion import ITEMS, in_turn, to_levels
from judge import Judge, distances, train_classifier
from sampling import Trained
from torch import Tensor


def score_drawing(trained: Trained, judge: Judge, labels: Tensor) -> None:
    def drawn(title: str, **options: Any) -> Tensor:
        start = time.process_time()
        levels = to_levels(trained.draw(len(labels), **options))
        seconds = time.process_time() - start
        print(f"  {title}: {judge.report(levels, labels)}; {seconds:.1f} s of CPU time")
        return levels

    drawn("without guidance", guidance_scale=1.0)
    exact = drawn("with guidance")
    if trained.is_bagel:
        error = (drawn("with guidance and the step cache", step_cache=True) - exact).abs()
        worst_image = error.mean((1, 2)).max()
        print(f"  the step cache's pixel error: mean {error.mean():.2f}, in the worst image {worst_image:.2f}")


def score_editing(trained: Trained, sources: np.ndarray) -> None:
    edited, upright = to_levels(trained.edit(sources)), torch.tensor(sources).float()
    to_any = distances(edited, torch.cat([upright.flip(1), upright]))
    right = (to_any.argmin(1) == torch.arange(len(sources))).float().mean()
    print(
        f"  editing: {right:.1%} are nearest to their own source flipped, of all sources either way up; "
        f"distance to it {to_any.diagonal().median():.1f}, "
        f"and to the upright source {to_any.diagonal(len(sources)).median():.1f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", type=Path, nargs="+", help="folders that train.py wrote")
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    parser.add_argument("--per-class", type=int, default=20, help="drawings of each item")
    options = parser.parse_args()
    if options.per_class < 2:
        parser.error("--per-class must be at least 2, so that drawings can be compared.")

    models = {folder: Trained.load(folder) for folder in options.models}
    train, test = fashion.load("train", options.idx), fashion.load("test", options.idx)
    training_images = torch.tensor(train[0]).float()
    judge = Judge(train_classifier(training_images, torch.tensor(train[1])), training_images)
    print(f"The classifier: {judge.accuracy(torch.tensor(test[0]).float(), torch.tensor(test[1])):.1%} on the test set")

    labels = torch.arange(len(ITEMS)).repeat(options.per_class)
    seen, unseen = in_turn(*train, len(labels)), in_turn(*test, len(labels))
    print(f"Real test images: {judge.report(torch.tensor(unseen).float(), labels)}")
    for folder, trained in models.items():
        print(folder)
        # What a model that had only memorised its training images would draw.
        print(
            f"  training images through the autoencoder: {judge.report(to_levels(trained.reconstruct(seen)), labels)}"
        )
        score_drawing(trained, judge, labels)
        named = [answer == ITEMS[label] for answer, label in zip(trained.name(unseen), labels, strict=True)]
        print(f"  naming: {np.mean(named):.1%} of the test images")
        if trained.is_bagel:
            score_editing(trained, unseen)


if __name__ == "__main__":
    main()
