"""The same prompts, drawn with the same seeds at every checkpoint, on one sheet."""

import hashlib
import textwrap
from collections.abc import Sequence
from pathlib import Path

from transformers import TrainerCallback, TrainerState, TrainingArguments

from ..evaluation.examples import Messages, text_of
from ..evaluation.predictions import Predictor
from ..generation.contact_sheet import contact_sheet
from ..processing.images import read_picture
from .output import SAMPLES, RunFolder

THUMBNAIL, LABEL_LETTERS, MOST_STEPS_SHOWN = (384, 384), 45, 12


class DrawSamples(TrainerCallback):
    """Prompt number n has seed n. Every rank draws, since ranks may share the model, and one writes."""

    def __init__(self, prompts: Sequence[Messages], predictor: Predictor, folder: RunFolder) -> None:
        self.prompts, self.predictor, self.folder = prompts, predictor, folder
        self.texts = [text_of(prompt[-1:]) for prompt in prompts]
        # A resumed run may have other prompts, whose samples must not continue the earlier columns.
        self.key = hashlib.sha256(repr(self.texts).encode()).hexdigest()[:8]
        last_files = folder.progress.glob(self.file("*", len(prompts) - 1).name)
        self.steps = {int(file.stem.split("-")[2]) for file in last_files}

    def file(self, step: int | str, seed: int) -> Path:
        return self.folder.progress / f"sample-{self.key}-{step}-{seed}.png"

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.draw(state.global_step, args.should_save)

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.draw(state.global_step, args.should_save)

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step >= state.max_steps and args.save_strategy != "steps":  # so it may not be saved
            self.draw(state.global_step, args.should_save)

    def draw(self, step: int, writes: bool) -> None:
        if step in self.steps:
            return
        for seed, prompt in enumerate(self.prompts):
            image = self.predictor.draw(prompt, seed)
            image.thumbnail(THUMBNAIL)
            if writes:
                draft = self.folder.progress / "draft.png"
                image.save(draft)
                draft.replace(self.file(step, seed))
        self.steps.add(step)
        if writes:
            with self.folder.writing_files():
                self.write_sheet(self.folder.path / SAMPLES)

    def write_sheet(self, path: Path) -> None:
        """A row for each step, and a column for each prompt."""
        cells = [
            (step, seed) for step in spread(sorted(self.steps), MOST_STEPS_SHOWN) for seed in range(len(self.texts))
        ]
        images = [read_picture(self.file(step, seed)) for step, seed in cells]
        labels = [
            f"step {step}, seed {seed}: {textwrap.shorten(self.texts[seed], LABEL_LETTERS)}" for step, seed in cells
        ]
        contact_sheet(images, labels, columns=len(self.texts)).save(path)


def spread(steps: Sequence[int], most: int) -> list[int]:
    """The first, the last, and evenly between them."""
    return sorted({steps[round(index * (len(steps) - 1) / (most - 1))] for index in range(most)})
