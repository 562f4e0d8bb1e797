"""What a run optimises: supervised fine-tuning on the stock `Trainer`, and DPO on TRL's."""

import copy
import re
from collections.abc import Sequence
from itertools import groupby
from random import Random
from typing import Any, ClassVar, NamedTuple

import torch
from datasets import Dataset
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedTokenizerFast, Trainer, TrainerCallback, TrainerState, TrainingArguments

from ..data.collator import ConversationCollator, Processor, Row
from ..errors import InputError
from ..evaluation.examples import NUMBER, Example, Rows
from ..hub.estimate import ROWS_PER_STEP, batch_size_for
from ..layers.loss import IGNORED, last_stretch
from ..processing.messages import read_conversation
from ..processing.prompt_format import has_image_answer
from .lora import default_parts, present_parts
from .recipe import Recipe, defaults_of
from .reference import Judges

HELD_OUT = "held_out"  # a column that only the evaluation rows have
EXAMPLE_CHARACTERS = 1200
REPEATED_TOKEN = re.compile(r"(<[^<>]+>)\1{3,}")  # such as a picture's; it is shown once, with its count

ALIKE = 0.9  # of the longest row's tokens. Rows that all have more gain little by packing


class LearningRates(NamedTuple):
    lora: float
    short_lora: float  # in a short run, at the usual rate, an adapter would not get far enough
    full: float


class StepSize(NamedTuple):
    batch: int
    accumulation: int
    rows: float  # of the data set, in one optimizer step of all processes


class Objective:
    """This base class is supervised fine-tuning."""

    name: ClassVar[str] = "sft"
    title: ClassVar[str] = "supervised fine-tuning"
    learning_rates: ClassVar[LearningRates] = LearningRates(3e-4, 1e-3, 2e-5)
    figure: ClassVar[str] = "loss"  # what the bar and the plot show, and what tells the best checkpoint
    other_figures: ClassVar[tuple[str, ...]] = ()
    watched_figure: ClassVar[str | None] = None  # shown beside it
    has_its_own_loss: ClassVar[bool] = False  # which is not the one that evaluation measures
    sees_pictures_again: ClassVar[bool] = True
    counts_tokens: ClassVar[bool] = True
    evaluates_while_training: ClassVar[bool] = True
    sequences_per_row: ClassVar[int] = 1
    defaults: ClassVar[dict[str, Any]] = {}

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        self.recipe = recipe
        self.processor = processor
        self.packs = bool(recipe.pack)
        if foreign := sorted(recipe.arguments.keys() - defaults_of(self.arguments_class()).keys()):
            raise InputError(f"This run is {self.title}, which has no argument {foreign[0]}.")

    def arguments_class(self) -> type[TrainingArguments]:
        return TrainingArguments

    def check_example(self, example: Example) -> None:
        """Raises if this objective cannot learn from the row."""
        if not any(message["role"] == "assistant" for message in example.prompt + example.reference):
            raise InputError("It has no answer to learn from.")

    def usual_parts(self, skeleton: Any, draws: bool) -> list[str]:
        """`draws` says whether the data has picture answers."""
        if self.recipe.full:
            return present_parts(skeleton)
        return [part for part in default_parts(skeleton) if draws or part != "drawing"]

    def step_size(self, max_tokens: int, processes: int) -> StepSize:
        given = self.recipe.arguments
        batch = given.get("per_device_train_batch_size", batch_size_for(max_tokens * self.sequences_per_row))
        accumulation = given.get("gradient_accumulation_steps", max(1, ROWS_PER_STEP // batch))
        return StepSize(batch, accumulation, batch * accumulation * processes)

    def gains_by_packing(self, rows: Rows, processes: int) -> bool:
        return rows.min_tokens < ALIKE * rows.max_tokens and self.step_size(rows.max_tokens, processes).batch > 1

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        """The arguments, with those that follow from the others."""
        return arguments

    def prediction_batch_size(self, args: TrainingArguments, max_tokens: int) -> int:
        return args.per_device_eval_batch_size

    def trainer(
        self, model: Module, args: TrainingArguments, training: Dataset, held_out: Dataset | None, judges: Judges
    ) -> Trainer:
        collator = RunCollator(self.processor, self.recipe.max_length, args.seed, self.packs)
        marked = None if held_out is None else held_out.add_column(HELD_OUT, [True] * len(held_out))
        return Trainer(model, args, collator, train_dataset=training, eval_dataset=marked, callbacks=[collator])

    def show(self, row: Row) -> str:
        """One row as the model gets it."""
        batch = ConversationCollator(self.processor, self.recipe.max_length)([row])
        marked = marked_example(self.processor.tokenizer, batch["input_ids"][0], batch["labels"][0] != IGNORED)
        return f"An example, with its labelled part in [[ ]]:\n  {marked}"


class RunCollator(ConversationCollator, TrainerCallback):
    """Drops conditioning by seed, epoch and rows, and never in held-out rows. `Trainer` has one collator for both.

    A resumed run must repeat an unbroken one, but `Trainer` collates batches before it restores its generators.
    """

    def __init__(self, processor: Processor, max_length: int | None, seed: int, pack: bool = False) -> None:
        super().__init__(processor, max_length, drop_conditioning=True, pack=pack)
        self.whole = ConversationCollator(processor, max_length, pack=pack)
        self.seed = seed
        self.epoch = torch.zeros((), dtype=torch.long).share_memory_()  # persistent workers see it change

    def __call__(self, rows: Sequence[Row]) -> dict[str, Any]:
        if HELD_OUT in rows[0]:
            return {**self.whole(rows), "logits_to_keep": 1}  # without gradients the model would return them all
        return super().__call__(rows)

    def chance(self, rows: Sequence[Row]) -> Random:
        return Random(repr((self.seed, int(self.epoch), [row[NUMBER] for row in rows])))

    def on_epoch_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        self.epoch.fill_(int(state.epoch or 0))


class TrlObjective(Objective):
    learning_rates = LearningRates(2e-5, 1e-4, 1e-6)
    has_its_own_loss = True
    defaults: ClassVar[dict[str, Any]] = {"bf16": False}  # TRL turns autocast on unasked, even on a CPU
    # Arguments of TRL's that would have no effect here, or need what a run does not set up.
    unsupported: ClassVar[tuple[str, ...]] = ()

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        super().__init__(recipe, processor)
        options = {
            "`pack`": recipe.pack,
            "`max_length`": recipe.max_length,
            "`tensor_parallel`": recipe.tensor_parallel > 1,
            "`zero=3`": recipe.zero == 3,
            '`parts="drawing"`': "drawing" in recipe.parts and not recipe.full,
        }
        if recipe.data_options.get("task") == "draw":
            raise InputError(
                f'This run is {self.title} on text answers, which cannot be combined with `task="draw"`. Drawing is '
                "learnt from pairs of pictures, or from judge, a scorer like CLIP, or a function that takes `image`."
            )
        arguments = {name: recipe.arguments.get(name) for name in ("model_init_kwargs", *self.unsupported)}
        if given := [name for name, value in (options | arguments).items() if value]:
            raise InputError(f"This run is {self.title} on text answers, which cannot be combined with {given[0]}.")

    def gains_by_packing(self, rows: Rows, processes: int) -> bool:
        return False

    def check_example(self, example: Example) -> None:
        if has_image_answer(read_conversation(example.prompt + example.reference + example.rejected)):
            raise InputError(f"It has a picture answer, but {self.title} trains answers in text only.")
        if not example.prompt:
            raise InputError("It has no prompt.")

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        return {"gradient_checkpointing": False, "eval_on_start": arguments["eval_strategy"] != "no"} | arguments


class Preferences(TrlObjective):
    """Learning from a chosen and a rejected answer."""

    name = "dpo"
    title = "DPO"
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
        return super().completed({"max_length": None, "pad_to_multiple_of": None} | arguments, steps)

    def trainer(
        self, model: Module, args: TrainingArguments, training: Dataset, held_out: Dataset | None, judges: Judges
    ) -> Trainer:
        from trl import DPOTrainer

        return DPOTrainer(
            model,
            ref_model=copy.deepcopy(model).requires_grad_(False) if self.recipe.full else None,
            args=args,
            data_collator=PreferenceCollator(self.processor),
            train_dataset=left_to_the_collator(training),
            eval_dataset=None if held_out is None else left_to_the_collator(held_out),
            processing_class=self.processor,
        )

    def show(self, row: Row) -> str:
        batch = PreferenceCollator(self.processor)([row])
        lines = ["An example, with its chosen and then its rejected answer in [[ ]]:"]
        for index, is_token in enumerate(batch["attention_mask"] == 1):
            in_answer = batch["completion_mask"][index, is_token] == 1
            lines.append(marked_example(self.processor.tokenizer, batch["input_ids"][index, is_token], in_answer))
        return "\n  ".join(lines)


class PreferenceCollator:
    """The batch that `DPOTrainer` takes: all chosen answers, then all rejected ones.

    TRL's own collator goes through strings, in which a user's text could spell a control token.
    """

    def __init__(self, processor: Processor) -> None:
        self.collate = ConversationCollator(processor)

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        batch = self.collate(chosen_and_rejected(rows))
        in_answer = last_stretch(batch.pop("labels") != IGNORED)  # earlier answers belong to the prompt
        return batch | {"completion_mask": in_answer.long()}


def chosen_and_rejected(rows: Sequence[Row]) -> list[Row]:
    return [*rows, *({**row, "messages": row["messages"][:-1] + row["rejected"]} for row in rows)]


def left_to_the_collator(rows: Dataset) -> Dataset:
    """TRL tokenises a data set beforehand, unless it has a column of this name."""
    return rows.add_column("images", [None] * len(rows))


def marked_example(tokenizer: PreTrainedTokenizerFast, ids: Tensor, is_labelled: Tensor) -> str:
    """One row, with what is labelled between [[ and ]]."""
    tokens = zip(ids.tolist(), is_labelled.tolist(), strict=True)
    text = ""
    for labelled, run in groupby(tokens, lambda token: token[1]):
        spelled = tokenizer.decode([token for token, _ in run])
        text += f"[[{spelled}]]" if labelled else spelled
    text = REPEATED_TOKEN.sub(lambda run: f"{run[1]}*{run[0].count(run[1])}", text)
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    half = EXAMPLE_CHARACTERS // 2
    return text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"
