"""What a run optimises. This base class is supervised fine-tuning, on the stock `Trainer`."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, NamedTuple

from datasets import Dataset
from transformers import Trainer, TrainingArguments

from ..errors import InputError
from ..evaluation.examples import ROWS_PER_STEP, Example, batch_size_for
from ..layers.loss import IGNORED
from .aliases import Model, Processor
from .argument_files import defaults_of
from .collator import ConversationCollator
from .progress import marked_example
from .recipe import Recipe
from .repeatable import HELD_OUT, RunCollator, TellEpoch


class LearningRates(NamedTuple):
    lora: float
    short_lora: float  # in a short run, at the usual rate, an adapter would not get far enough
    full: float


class StepSize(NamedTuple):
    batch: int
    accumulation: int
    rows: float  # of the data set, in one optimizer step of all processes


class Objective:
    name: ClassVar[str] = "sft"
    title: ClassVar[str] = "supervised fine-tuning"
    learning_rates: ClassVar[LearningRates] = LearningRates(3e-4, 1e-3, 2e-5)
    figure: ClassVar[str] = "loss"  # what the bar and the plot show, and what tells the best checkpoint
    other_figures: ClassVar[tuple[str, ...]] = ()
    evaluates_while_training: ClassVar[bool] = True
    sequences_per_row: ClassVar[int] = 1
    rereads_rows: ClassVar[bool] = False  # whether a step passes each row through the model more than once

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        self.recipe, self.processor = recipe, processor
        if foreign := sorted(recipe.arguments.keys() - defaults_of(self.arguments_class()).keys()):
            raise InputError(f"This run is {self.title}, which has no argument {foreign[0]}.")

    def arguments_class(self) -> type[TrainingArguments]:
        return TrainingArguments

    def check_example(self, example: Example) -> None:
        """Raises if this objective cannot learn from the row."""
        if not any(message["role"] == "assistant" for message in example.prompt + example.reference):
            raise InputError("It has no answer to learn from.")

    def defaults(self) -> dict[str, Any]:
        return {}

    def step_size(self, longest: int, processes: int) -> StepSize:
        given = self.recipe.arguments
        batch = given.get("per_device_train_batch_size", batch_size_for(longest * self.sequences_per_row))
        accumulation = given.get("gradient_accumulation_steps", max(1, ROWS_PER_STEP // batch))
        return StepSize(batch, accumulation, batch * accumulation * processes)

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        """The arguments, with those that follow from the others."""
        return arguments

    def prediction_batch_size(self, args: TrainingArguments, longest: int) -> int:
        return args.per_device_eval_batch_size

    def trainer(self, model: Model, args: TrainingArguments, training: Dataset, held_out: Dataset | None) -> Trainer:
        collator = RunCollator(self.processor, self.recipe.max_length, args.seed, self.recipe.pack)
        marked = None if held_out is None else held_out.add_column(HELD_OUT, [True] * len(held_out))
        callbacks = [TellEpoch(collator)]
        return Trainer(
            model, args, data_collator=collator, train_dataset=training, eval_dataset=marked, callbacks=callbacks
        )

    def show(self, row: Mapping[str, Any]) -> str:
        """One row as the model gets it."""
        batch = ConversationCollator(self.processor, self.recipe.max_length)([row])
        marked = marked_example(self.processor.tokenizer, batch["input_ids"][0], batch["labels"][0] != IGNORED)
        return f"An example, with its labelled part in [[ ]]:\n  {marked}"

    def figure_before(self, results: Mapping[str, float | None]) -> float | None:
        """The held-out `figure` at step 0, if the evaluation before training has it."""
        return results.get("loss")

    def tidy(self, folder: Path) -> None:
        """Remove what the trainer saved beside the model."""
