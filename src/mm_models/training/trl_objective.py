"""What the objectives that run on TRL's trainers have in common."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar

from transformers import Trainer

from ..errors import InputError, require_extra
from ..evaluation.examples import Example
from ..integrations.transformers_trainer import drop_reference_adapter, remove_saved_reference, write_no_card
from ..processing.messages import read_conversation
from ..processing.prompt_format import has_image_answer
from .aliases import Processor
from .objective import LearningRates, Objective
from .recipe import Recipe
from .trainable import is_adapter


class TrlObjective(Objective):
    learning_rates = LearningRates(2e-5, 1e-4, 1e-6)
    rereads_rows = True
    # Arguments of TRL's that would have no effect here, or need what the command does not set up.
    unsupported: ClassVar[tuple[str, ...]] = ()

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        require_extra("train", self.title, "trl")
        super().__init__(recipe, processor)
        flags = {
            "--pack": recipe.pack,
            "--max-length": recipe.max_length,
            "--tensor-parallel": recipe.tensor_parallel > 1,
            "--zero 3": recipe.zero == 3,
            "--parts drawing": "drawing" in (recipe.parts or ()) and not recipe.full,
        }
        arguments = {name: recipe.arguments.get(name) for name in ("model_init_kwargs", *self.unsupported)}
        if given := [name for name, value in (flags | arguments).items() if value]:
            raise InputError(f"This run is {self.title}, which cannot be combined with {given[0]}.")

    def check_example(self, example: Example) -> None:
        if has_image_answer(read_conversation(example.prompt + example.reference + example.rejected)):
            raise InputError(f"It has a picture answer, but {self.title} trains answers in text only.")
        if not example.prompt:
            raise InputError("It has no prompt.")

    def defaults(self) -> dict[str, Any]:
        """TRL turns autocast on unasked, even on a CPU."""
        return {"bf16": False}

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        return {"gradient_checkpointing": False} | arguments

    def adopted(self, trainer: Trainer) -> Trainer:
        write_no_card(trainer)
        if not is_adapter(self.recipe.model):
            drop_reference_adapter(trainer.model)  # a new adapter's reference is the model without it
        return trainer

    def figure_before(self, results: Mapping[str, float | None]) -> float | None:
        return None  # the trainer's figures are not those of the evaluation, so it measures its own

    def tidy(self, folder: Path) -> None:
        remove_saved_reference(folder)
