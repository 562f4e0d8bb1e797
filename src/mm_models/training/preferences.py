"""Learning from a chosen and a rejected answer, with TRL's `DPOTrainer`."""

import copy
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from datasets import Dataset
from torch import Tensor
from transformers import Trainer, TrainingArguments

from ..errors import InputError
from ..evaluation.examples import Example
from ..layers.loss import IGNORED
from .aliases import Model, Processor
from .collator import ConversationCollator
from .progress import marked_example
from .trl_objective import TrlObjective


class PreferenceCollator:
    """The batch that `DPOTrainer` takes: all chosen answers, then all rejected ones.

    TRL's own collator goes through strings, in which a user's text could spell a control token.
    """

    def __init__(self, processor: Processor) -> None:
        self.collate = ConversationCollator(processor)

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        chosen = [{"messages": row["messages"]} for row in rows]
        rejected = [{"messages": row["messages"][:-1] + row["rejected"]} for row in rows]
        batch = self.collate(chosen + rejected)
        labelled = batch.pop("labels") != IGNORED  # (2 * rows, length)
        # Earlier answers belong to the prompt, so only the last stretch of labels counts.
        stretch = (labelled.long().diff(dim=1, prepend=torch.zeros_like(labelled[:, :1])) == 1).cumsum(1)
        return batch | {"completion_mask": (labelled & (stretch == stretch[:, -1:])).long()}


class Preferences(TrlObjective):
    name, title = "dpo", "DPO"
    other_figures = ("rewards/accuracies", "rewards/margins")
    sequences_per_row = 2
    unsupported = (
        *("max_length", "truncation_mode", "pad_token", "pad_to_multiple_of", "padding_free", "dataset_num_proc"),
        *("precompute_ref_log_probs", "sync_ref_model"),
    )

    def arguments_class(self) -> type[TrainingArguments]:
        from trl import DPOConfig

        return DPOConfig

    def check_example(self, example: Example) -> None:
        super().check_example(example)
        if not example.rejected:
            raise InputError("It has no rejected answer.")

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        own = {"max_length": None, "pad_to_multiple_of": None, "eval_on_start": arguments["eval_strategy"] != "no"}
        return super().completed(own | arguments, steps)

    def trainer(self, model: Model, args: TrainingArguments, training: Dataset, held_out: Dataset | None) -> Trainer:
        from trl import DPOTrainer

        trainer = DPOTrainer(
            model,
            ref_model=copy.deepcopy(model).requires_grad_(False) if self.recipe.full else None,
            args=args,
            data_collator=PreferenceCollator(self.processor),
            train_dataset=left_to_the_collator(training),
            eval_dataset=None if held_out is None else left_to_the_collator(held_out),
            processing_class=self.processor,
        )
        return self.adopted(trainer)

    def show(self, row: Mapping[str, Any]) -> str:
        batch = PreferenceCollator(self.processor)([row])
        lines = ["An example, with its chosen and then its rejected answer in [[ ]]:"]
        for index, is_token in enumerate(batch["attention_mask"] == 1):
            ids, in_answer = batch["input_ids"][index, is_token], batch["completion_mask"][index, is_token] == 1
            lines.append(marked_example(self.processor.tokenizer, ids, in_answer))
        return "\n  ".join(lines)


def left_to_the_collator(rows: Dataset) -> Dataset:
    """TRL tokenises a data set beforehand, unless it has a column of this name."""
    return rows.add_column("images", [None] * len(rows))
