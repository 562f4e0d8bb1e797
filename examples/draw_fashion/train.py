"""Train a small Janus-Pro or a small BAGEL from nothing to name, to judge and to draw Fashion-MNIST's items."""

import argparse
import random
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import cycle, islice
from pathlib import Path
from tempfile import TemporaryDirectory

import fashion
import numpy as np
import torch
from autoencoders import train_vae, train_vq
from fashion import Message, drawing, editing, judging, naming
from PIL import Image
from small_models import BAGEL_SIDE, JANUS_SIDE, small_bagel, small_janus_pro
from torch import Tensor
from transformers import PreTrainedModel, ProcessorMixin, Trainer, TrainingArguments, set_seed

import mm_models

Task = Callable[[Image.Image, str], list[Message]]


@dataclass(frozen=True)
class Recipe:
    build: Callable[[], tuple[PreTrainedModel, ProcessorMixin]]
    side: int
    train_autoencoder: Callable[[PreTrainedModel, Tensor, int], None]
    tasks: list[Task]  # they take turns, a batch each
    batch_size: int
    steps: int


JANUS_TASKS = [drawing, judging, drawing, judging, drawing, judging, naming, judging]
BAGEL_TASKS = [drawing, drawing, judging, naming, judging, drawing, drawing, editing, judging]
RECIPES = {
    "janus-pro": Recipe(small_janus_pro, JANUS_SIDE, train_vq, JANUS_TASKS, 16, 6400),
    "bagel": Recipe(small_bagel, BAGEL_SIDE, train_vae, BAGEL_TASKS, 32, 5994),
}


def conversations(recipe: Recipe, images: list[Image.Image], labels: np.ndarray, steps: int) -> list[dict]:
    """In the order of training. A batch holds one task, so that short rows are not padded to the length of an edit."""
    return [
        {"messages": task(images[index], fashion.ITEMS[labels[index]])}
        for task in islice(cycle(recipe.tasks), steps)
        for index in random.choices(range(len(images)), k=recipe.batch_size)
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("family", choices=RECIPES)
    parser.add_argument("output", type=Path, help="a new folder for the model")
    parser.add_argument("--idx", type=Path, help="read the original *-ubyte.gz files in this folder, not the Hub")
    parser.add_argument("--images", type=int, default=10_000, help="from the start of the training set")
    parser.add_argument("--autoencoder-steps", type=int, default=2000)
    parser.add_argument("--steps", type=int, help="of the model itself")
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    if options.output.exists():
        parser.error(f"{options.output} exists.")

    set_seed(options.seed)
    recipe = RECIPES[options.family]
    levels, labels = fashion.load("train", options.idx)
    images = [fashion.to_image(grey, recipe.side) for grey in levels[: options.images]]
    model, processor = recipe.build()
    print(f"Training the autoencoder of a model with {model.num_parameters():,} parameters.")
    recipe.train_autoencoder(model, torch.from_numpy(np.stack(images)), options.autoencoder_steps)
    print(f"The autoencoder is trained after {time.process_time():.0f} s of CPU time.")

    arguments = TrainingArguments(
        options.output,
        num_train_epochs=1,
        per_device_train_batch_size=recipe.batch_size,
        train_sampling_strategy="sequential",
        learning_rate=2e-3,
        warmup_steps=100,
        adam_beta2=0.95,
        weight_decay=0.05,
        max_grad_norm=0.5,
        logging_steps=120,
        save_total_limit=1,
        remove_unused_columns=False,
        use_cpu=True,
        seed=options.seed,
    )
    rows = conversations(recipe, images, labels, options.steps or recipe.steps)
    collator = mm_models.ConversationCollator(processor, drop_conditioning=True)  # guidance needs the dropping
    with TemporaryDirectory() as features:
        mm_models.cache_features(model, features)  # the autoencoder is frozen now, so it sees each image once
        trainer = Trainer(model, arguments, train_dataset=rows, data_collator=collator, processing_class=processor)
        trainer.train()
    trainer.save_model()
    print(f"{options.output} is saved after {time.process_time():.0f} s of CPU time.")


if __name__ == "__main__":
    main()
