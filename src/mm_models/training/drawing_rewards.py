"""GRPO on pictures: draw a group for each prompt, and move toward those that score above their group's mean."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from random import Random
from typing import Any, NamedTuple

import numpy as np
import torch
from accelerate.utils import gather_object
from datasets import Dataset
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..data.collator import Processor, Row
from ..errors import InputError
from ..evaluation.drawings import check_drawing, draw_all, sketch, variety
from ..evaluation.examples import Example
from ..evaluation.picture_metrics import Drawn, PictureMetric, checked_scores
from ..evaluation.predictions import in_eval_mode
from ..generation.answers import MODEL_INPUTS
from ..generation.drawing import DrawingOutput, Likelihood, check_options, steps_of
from ..generation.drawing_request import DrawingRequest
from ..hub.estimate import MAX_BATCH_TOKENS
from .drawing_arguments import SAMPLING, DrawingGRPOConfig
from .drawing_objectives import DrawingObjective, DrawingTrainer
from .lora import part_of
from .objectives import StepSize
from .recipe import Recipe
from .reference import Judges
from .rewards import visiting_order

PROMPTS_PER_STEP = 4
MAX_ADVANTAGE = 5.0


class DrawingRewards(DrawingObjective):
    name = "grpo"
    title = "GRPO on pictures"
    figure = "reward"
    watched_figure = "variety"
    evaluates_while_training = False
    sees_pictures_again = False

    def __init__(self, recipe: Recipe, processor: Processor, skeleton: Any) -> None:
        super().__init__(recipe, processor, skeleton)
        given = recipe.arguments
        self.metrics = recipe.chosen_rewards.of_pictures
        self.generations = given.get("num_generations", DrawingGRPOConfig.num_generations)
        self.iterations = given.get("num_iterations", 1)
        sampling = {name: given[name] for name in SAMPLING if name in given}
        self.settings = skeleton.exploration | recipe.drawing | sampling
        check_options({"num_generations": self.generations, "num_iterations": self.iterations}, {})
        if self.generations < 2:
            raise InputError("GRPO compares pictures of one prompt, so num_generations must be at least 2.")
        if not hasattr(skeleton.generate_images, "steps"):
            raise InputError(f"{processor.family} does not say how likely its pictures are, which GRPO needs.")
        check_drawing(skeleton, processor, self.settings)
        if recipe.feature_cache:
            raise InputError("A drawn picture never comes again. Leave out `feature_cache`.")

    def arguments_class(self) -> type[TrainingArguments]:
        return DrawingGRPOConfig

    def check_example(self, example: Example) -> None:
        if example.rejected:
            raise InputError("It has a rejected answer, which a reward would ignore. Leave out `rewards` to run DPO.")
        if not (example.prompt and example.wants_image):
            raise InputError(
                f"The reward {self.metrics[0].name} needs a prompt to draw. If its answer in text is only a note, "
                'pass `columns={"answer": None}`.'
            )
        DrawingRequest(example.prompt, settings=self.settings).check(self.skeleton, self.processor)
        self.recipe.chosen_rewards.check_row(example, self.processor)

    def step_size(self, max_tokens: int, processes: int) -> StepSize:
        given = self.recipe.arguments
        tokens = max_tokens * self.skeleton.max_guidance_branches + self.skeleton.model.workload.drawing_keys
        fitting = [size for size in range(1, self.generations + 1) if self.generations % size == 0]
        usual = max(size for size in fitting if size == 1 or size * tokens <= MAX_BATCH_TOKENS)
        batch = given.get("per_device_train_batch_size", usual)
        whole_groups = math.lcm(batch, PROMPTS_PER_STEP * self.generations) // batch
        accumulation = given.get("gradient_accumulation_steps", whole_groups)
        prompts, rest = divmod(batch * accumulation * processes, self.generations)
        if rest:
            raise InputError(
                f"A step has {batch * accumulation * processes} pictures, which are no whole groups of "
                f"{self.generations}. Change `batch_size`, gradient_accumulation_steps or num_generations."
            )
        return StepSize(batch, accumulation, prompts / self.iterations)

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        if arguments["eval_strategy"] != "no" or arguments.get("eval_on_start"):
            raise InputError(f"{self.title} scores held-out rows only before and after. Leave out the eval_ arguments.")
        # A round's pictures are not saved, so a checkpoint must lie between two rounds.
        saves = math.ceil(arguments["save_steps"] * (steps if arguments["save_steps"] < 1 else 1))
        if saves % self.iterations and "save_steps" in self.recipe.arguments:
            raise InputError("save_steps must be a multiple of num_iterations.")
        if self.recipe.arguments.keys() & {"train_sampling_strategy", "ignore_data_skip", "auto_find_batch_size"}:
            raise InputError(f"{self.title} orders and batches its rows itself. Leave out the arguments for that.")
        forced = {"max_steps": steps, "save_steps": saves + -saves % self.iterations}
        forced |= {"num_generations": self.generations, "train_sampling_strategy": "sequential"}
        forced["dataloader_num_workers"] = self.recipe.arguments.get("dataloader_num_workers", 0)  # they would idle
        return {"epsilon": self.skeleton.clip_range} | arguments | forced

    def prediction_batch_size(self, args: TrainingArguments, max_tokens: int) -> int:
        return 1

    def trainer(
        self, model: nn.Module, args: TrainingArguments, training: Dataset, held_out: Dataset | None, judges: Judges
    ) -> Trainer:
        return GroupTrainer(model, args, Turns(training, args), self.processor, self.settings, self.metrics, judges)

    def show(self, row: Row) -> str:
        settings = "".join(f", {name} {value}" for name, value in self.settings.items())
        return f"Each prompt gets {self.generations} pictures{settings}. The first: {Example.of(row).question!r:.200}"


@dataclass
class Rollout:
    """One picture of a group, from its seed to its advantage."""

    example: Example
    group: int
    seed: int
    drawn: DrawingOutput | None = None
    advantage: float = 0.0


class Scored(NamedTuple):
    group: int
    rewards: tuple[float, ...]
    sketch: np.ndarray


class Turns(torch.utils.data.Dataset[Rollout]):
    """Every picture of the run, step after step. It depends on the seed alone, so a resumed run finds the same."""

    def __init__(self, rows: Dataset, args: Any) -> None:
        self.rows, self.args = rows, args
        self.per_step = args.train_batch_size * args.gradient_accumulation_steps * args.world_size
        groups = args.max_steps * self.per_step // args.num_generations
        self.order = visiting_order(len(rows), groups, Random(args.data_seed))
        self.length = args.max_steps * self.per_step

    def __len__(self) -> int:
        return self.length

    def __getitem__(self, index: int) -> Rollout:
        step, place = divmod(index, self.per_step)
        picture = step // self.args.num_iterations * self.per_step + place
        group = picture // self.args.num_generations
        seed = Random(repr((self.args.seed, picture))).getrandbits(62)
        return Rollout(Example.of(self.rows[self.order[group]]), group, seed)


def collate_rollouts(rollouts: list[Rollout]) -> dict[str, list[Rollout]]:
    return {"rollouts": rollouts}


class GroupTrainer(DrawingTrainer):
    def __init__(
        self,
        model: nn.Module,
        args: Any,
        turns: Turns,
        processor: Processor,
        settings: Mapping[str, Any],
        rewards: Sequence[PictureMetric],
        judges: Judges,
    ) -> None:
        super().__init__(model, args, collate_rollouts, train_dataset=turns)
        self.processor, self.settings = processor, settings
        self.scorers = judges.scorers(rewards)
        self.reference = judges.reference if args.beta else None
        self.round: list[dict[str, list[Rollout]]] = []
        self.old_log_probs: dict[int, Tensor] = {}  # of the round's batches, by their first seeds

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], None]:
        """All the pictures of a step are drawn together, with the weights as they now are."""
        batches, _ = super().get_batch_samples(epoch_iterator, num_batches, device)
        if self.state.global_step % self.args.num_iterations == 0:
            self.round, self.old_log_probs = batches, {}
            self.draw_and_score([rollout for batch in batches for rollout in batch["rollouts"]])
        return self.round, None

    def draw_and_score(self, rollouts: Sequence[Rollout]) -> None:
        wanted = [(rollout.example, rollout.seed) for rollout in rollouts]
        outputs = list(draw_all(self.model, self.processor, wanted, self.settings))
        drawn = [Drawn(output.images[0], rollout.example) for output, rollout in zip(outputs, rollouts, strict=True)]
        scores = [checked_scores(name, scorer, drawn) for name, scorer in self.scorers.items()]
        own = [
            Scored(rollout.group, rewards, sketch(picture.image))
            for rollout, picture, rewards in zip(rollouts, drawn, zip(*scores, strict=True), strict=True)
        ]
        scored = gather_object(own)  # a group may lie in several processes
        rewards = torch.tensor([picture.rewards for picture in scored], dtype=torch.float64)  # (pictures, rewards)
        totals = rewards @ rewards.new_tensor(self.args.reward_weights or [1.0] * len(scores))
        groups = torch.tensor([picture.group for picture in scored])
        advantages = advantages_of(totals, groups, self.args.scale_rewards).split(len(own))[self.args.process_index]
        for rollout, output, advantage in zip(rollouts, outputs, advantages.tolist(), strict=True):
            rollout.drawn, rollout.advantage = output, advantage

        self.figures["reward"] += totals.tolist()
        for name, values in zip(self.scorers, rewards.T.tolist(), strict=True):
            self.figures[f"rewards/{name}"] += values
        for group in groups.unique().tolist():
            self.figures["reward_std"].append(float(totals[groups == group].std(correction=0)))
            self.figures["variety"].append(variety([picture.sketch for picture in scored if picture.group == group]))

    def loss_of(self, batch: dict[str, list[Rollout]]) -> Tensor:
        rollouts = batch["rollouts"]
        if self.reference is not None:
            with self.reference.active():
                reference = likelihood_of(self.drawer, self.processor, rollouts, self.settings)
        policy = likelihood_of(self.drawer, self.processor, rollouts, self.settings)
        log_probs = policy.log_probs  # (pictures, codes or noisy steps)
        # The old ones come from this pass too, since the engine's rounding can exceed a flow's clip range.
        old_log_probs = self.old_log_probs.setdefault(rollouts[0].seed, log_probs.detach())
        ratio = (log_probs - old_log_probs).exp()
        clipped = ratio.clamp(1 - self.args.epsilon, 1 + self.args.epsilon)
        advantages = ratio.new_tensor([[rollout.advantage] for rollout in rollouts])
        losses = torch.maximum(-advantages * ratio, -advantages * clipped)
        if self.args.num_iterations > 1:
            self.note("clip_ratio", (losses > -advantages * ratio).float().mean(1))
        if self.reference is not None:
            self.note("kl", (kl := policy.kl(reference)).mean(1))
            losses = losses + self.args.beta * kl
        return losses.mean()


def advantages_of(rewards: Tensor, groups: Tensor, scale_rewards: str) -> Tensor:
    """How far each reward lies above its group's mean, in standard deviations of that group or of all."""
    advantages = torch.empty_like(rewards)
    for group in groups.unique():
        own = rewards[groups == group]
        deviation = (own if scale_rewards == "group" else rewards).std(correction=0)
        advantages[groups == group] = (own - own.mean()) / (deviation + 1e-4)
    return advantages.clamp(-MAX_ADVANTAGE, MAX_ADVANTAGE)


def likelihood_of(
    model: Any, processor: Processor, rollouts: Sequence[Rollout], settings: Mapping[str, Any]
) -> Likelihood:
    """Begins the same drawings again, so that guidance and all other settings are the very ones that sampled."""
    prompts = [rollout.example.prompt for rollout in rollouts]
    inputs = processor.apply_chat_template(prompts, generation_mode="image", **MODEL_INPUTS).to(model.device)
    generators = [torch.Generator().manual_seed(rollout.seed) for rollout in rollouts]
    # In training, gradient checkpointing would fill no cache. If only drawing weights learn, a prompt's keys are
    # constants, as in Flow-GRPO, and its activations need not be kept.
    trained = (part_of(model, name) for name, weight in model.named_parameters() if weight.requires_grad)
    prompt_learns = torch.is_grad_enabled() and any(part != "drawing" for part in trained)
    with in_eval_mode(model), torch.set_grad_enabled(prompt_learns):
        work = next(steps_of(model, {**inputs, **settings, "generator": generators}))
    assert work is not None
    return work.likelihood([rollout.drawn for rollout in rollouts if rollout.drawn])
