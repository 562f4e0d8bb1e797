"""Learning from a metric as the reward, with TRL's `GRPOTrainer`."""

import copy
import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from random import Random
from typing import Any

import torch
from datasets import Dataset
from torch.nn import Module
from transformers import Trainer, TrainingArguments

from ..data.collator import Processor, Row
from ..errors import InputError
from ..evaluation.examples import Example
from ..evaluation.metrics import Metric
from ..evaluation.predictions import answer_limit
from ..generation.answers import MODEL_INPUTS
from ..hub.estimate import batch_size_for
from ..integrations.trl import grpo_trainer
from ..processing.images import read_picture
from ..processing.messages import Message, read_conversation
from ..processing.pieces import Piece, Text
from ..processing.video import VideoPart
from ..processing.video_keywords import VIDEO_MARKER
from .objectives import StepSize, TrlObjective, marked_example
from .recipe import Recipe
from .reference import Judges

GENERATIONS = 8
PROMPTS_PER_STEP = 2


class Reward:
    """A metric as TRL calls it. A row that the metric cannot judge is left to the other rewards."""

    def __init__(self, metric: Metric) -> None:
        self.metric = metric
        self.__name__ = metric.name

    def __call__(
        self, completions: Sequence[Sequence[Mapping[str, str]]], example: Sequence[Example], **_: object
    ) -> list[float | None]:
        return [
            self.metric.judge(completion[-1]["content"].strip(), row).score if self.metric.applies(row) else None
            for completion, row in zip(completions, example, strict=True)
        ]


class Rewards(TrlObjective):
    name = "grpo"
    title = "GRPO"
    figure = "reward"
    evaluates_while_training = False  # sampling a group for each held-out row would take longer than training
    unsupported = (
        *("use_vllm", "use_transformers_continuous_batching", "chat_template_kwargs", "sync_ref_model"),
        # With these a group would span steps, and a resumed run could not repeat an unbroken one.
        *("steps_per_generation", "generation_batch_size"),
    )

    def __init__(self, recipe: Recipe, processor: Processor) -> None:
        super().__init__(recipe, processor)
        self.metrics = recipe.chosen_rewards.of_answers
        self.generations = recipe.arguments.get("num_generations", GENERATIONS)
        self.given_limit = recipe.max_new_tokens or recipe.arguments.get("max_completion_length")
        self.answer_tokens = self.given_limit or 1  # grows as the rows are checked
        if self.generations < 2:
            raise InputError("GRPO compares answers to one prompt, so num_generations must be at least 2.")

    def arguments_class(self) -> type[TrainingArguments]:
        from trl import GRPOConfig

        return GRPOConfig

    def check_example(self, example: Example) -> None:
        super().check_example(example)
        if example.rejected:
            raise InputError("It has a rejected answer, which a reward would ignore. Leave out `rewards` to run DPO.")
        if any(isinstance(part, VideoPart) for message in read_conversation(example.prompt) for part in message.parts):
            raise InputError("It has a video, which TRL's GRPO cannot pass on. Learn from answers or preferences.")
        if not any(metric.applies(example) for metric in self.metrics):
            raise InputError(f"The reward {self.metrics[0].name} needs {self.metrics[0].needs}.")
        if not self.given_limit:
            self.answer_tokens = max(self.answer_tokens, answer_limit(example, self.processor, self.metrics))

    def step_size(self, max_tokens: int, processes: int) -> StepSize:
        """TRL's batch size counts answers, and a step must hold whole groups of them."""
        given = self.recipe.arguments
        context = self.processor.settings.context_length
        if context and max_tokens + self.answer_tokens > context:
            raise InputError(
                f"The longest row's {max_tokens} tokens and an answer's {self.answer_tokens} exceed the model's "
                f"context of {context}. Pass a lower `max_new_tokens`."
            )
        batch = given.get("per_device_train_batch_size", batch_size_for(max_tokens + self.answer_tokens))
        whole_groups = math.lcm(batch, PROMPTS_PER_STEP * self.generations) // batch
        accumulation = given.get("gradient_accumulation_steps", whole_groups)
        prompts = batch * accumulation * processes / self.generations
        return StepSize(batch, accumulation, prompts / given.get("num_iterations", 1))

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        group = arguments.get("num_generations_eval", self.generations)
        forced = {
            "num_generations": self.generations,
            "max_steps": steps,
            "max_completion_length": self.answer_tokens,
            "per_device_eval_batch_size": self.recipe.arguments.get("per_device_eval_batch_size", group),
            "shuffle_dataset": False,  # see `visiting_order`
        }
        return super().completed(arguments | forced, steps)

    def prediction_batch_size(self, args: TrainingArguments, max_tokens: int) -> int:
        return batch_size_for(max_tokens)  # TRL's counts the answers of a group

    def trainer(
        self, model: Module, args: TrainingArguments, training: Dataset, held_out: Dataset | None, judges: Judges
    ) -> Trainer:
        prompts = args.max_steps * args.generation_batch_size // args.num_generations
        chance = Random(args.data_seed) if self.recipe.arguments.get("shuffle_dataset", True) else None
        return grpo_trainer(
            model,
            reward_funcs=[Reward(metric) for metric in self.metrics],
            args=args,
            train_dataset=training.select(visiting_order(len(training), prompts, chance)).with_transform(as_prompts),
            eval_dataset=None if held_out is None else held_out.with_transform(as_prompts),
            processing_class=without_spelled_tokens(self.processor),
        )

    def show(self, row: Row) -> str:
        ids = self.processor.apply_chat_template(Example.of(row).prompt, **MODEL_INPUTS)["input_ids"][0]
        prompt = marked_example(self.processor.tokenizer, ids, torch.zeros_like(ids, dtype=torch.bool))
        return f"A prompt, which gets {self.generations} answers of up to {self.answer_tokens} tokens:\n  {prompt}"


def without_spelled_tokens(processor: Processor) -> Processor:
    """TRL takes a prompt's ids from its messages, but prepares its pictures again from a string.

    There, a user's text that spells the image token would ask for one more picture. So this copy leaves such words out
    of strings, whose ids are never used.
    """

    def harmless(piece: Piece) -> Piece:
        if not isinstance(piece, Text):
            return piece
        parts = processor.parse(piece.text.replace(VIDEO_MARKER, " "))
        return replace(piece, text=" ".join(part.text for part in parts if isinstance(part, Text)))

    other = copy.copy(processor)
    other.spell = lambda pieces: processor.spell([harmless(piece) for piece in pieces])  # type: ignore[method-assign]
    return other


def visiting_order(rows: int, length: int, chance: Random | None) -> list[int]:
    """All epochs end to end. TRL's sampler forgets its epoch on resuming, and drops the rows that fill no step."""
    order: list[int] = []
    while len(order) < length:
        order += chance.sample(range(rows), rows) if chance else range(rows)
    return order[:length]


def as_prompts(columns: Mapping[str, Sequence[Any]]) -> dict[str, list[Any]]:
    """TRL hands every column but the prompt to the rewards."""
    examples = [Example.of(dict(zip(columns, cells, strict=True))) for cells in zip(*columns.values(), strict=True)]
    prompts = [[opened(message) for message in read_conversation(example.prompt)] for example in examples]
    return {"prompt": prompts, "example": examples}


def opened(message: Message) -> dict[str, Any]:
    content = [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image", "image": read_picture(part.source)}
        for part in message.parts
    ]
    return {"role": message.role, "content": content, **message.extras}
