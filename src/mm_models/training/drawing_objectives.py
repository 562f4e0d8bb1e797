"""What the objectives for pictures share, and DPO on pairs of pictures."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from random import Random
from statistics import fmean
from typing import Any

import torch
import torch.nn.functional as F
from accelerate.utils import send_to_device
from datasets import Dataset
from torch import Tensor, nn
from transformers import Trainer, TrainingArguments

from ..core.ranks import touched
from ..data.collator import ConversationCollator, Processor, Row
from ..errors import InputError, cannot_draw
from ..evaluation.examples import NUMBER, Example, Rows
from ..generation.answers import unwrapped
from ..integrations.transformers_trainer import through_wrappers
from ..processing.messages import read_conversation
from .drawing_arguments import DrawingDPOConfig
from .lora import part_of
from .objectives import LearningRates, Objective, chosen_and_rejected
from .recipe import Recipe
from .reference import Judges, Reference
from .starting_point import StartingPoint


class DrawingObjective(Objective):
    learning_rates = LearningRates(1e-4, 3e-4, 1e-6)
    counts_tokens = False
    has_its_own_loss = True

    def __init__(self, recipe: Recipe, processor: Processor, skeleton: Any) -> None:
        super().__init__(recipe, processor)
        self.skeleton = skeleton
        if not processor.can_draw:
            raise cannot_draw(processor.family)
        options = {"pack": recipe.pack, "max_length": recipe.max_length, "max_new_tokens": recipe.max_new_tokens}
        options |= {"tensor_parallel": recipe.tensor_parallel > 1, "zero": recipe.zero}
        options |= {
            name: recipe.arguments.get(name) for name in ("deepspeed", "fsdp", "neftune_noise_alpha", "torch_compile")
        }
        if given := [name for name, value in options.items() if value]:
            raise InputError(f"This run is {self.title}, which cannot be combined with `{given[0]}`.")

    def check_start(self, start: StartingPoint) -> None:
        """Raises if no weight would train that decides the picture."""
        wanted = self.skeleton.picture_parts
        if self.recipe.parts and not {*self.recipe.parts} & {*wanted}:
            raise InputError(f"To change what is drawn, `parts` must include {' or '.join(wanted)}.")
        if start.checkpoint.is_adapter and not self.recipe.full:
            names = start.checkpoint.source.shapes("adapter_model.safetensors")
            adapted = {part_of(self.skeleton, name.removeprefix("base_model.model.")) for name in names}
            if adapted and not adapted & {*wanted, None}:  # None: others' adapters have the published names
                raise InputError(
                    f"{start.checkpoint.name} adapts no weights that draw. Merge it with `export`, and start from that."
                )

    def usual_parts(self, skeleton: Any, draws: bool) -> list[str]:
        return [part for part in super().usual_parts(skeleton, draws) if part in skeleton.picture_parts]

    def gains_by_packing(self, rows: Rows, processes: int) -> bool:
        return False


class DrawingTrainer(Trainer):
    """For a loss that takes several passes of the model. The figures that it notes are logged as their means."""

    def __init__(self, model: nn.Module, args: TrainingArguments, *given: Any, **keywords: Any) -> None:
        super().__init__(model, args, *given, **keywords)
        self.drawer: Any = unwrapped(model)
        self.figures: dict[str, list[float]] = defaultdict(list)
        for module in model.modules():
            if isinstance(module, nn.Dropout):  # or the model would differ from its reference, and from what drew
                module.p = 0.0

    def loss_of(self, batch: Any) -> Tensor:
        raise NotImplementedError

    def compute_loss(self, model: nn.Module, inputs: dict[str, Any], *_: object, **__: object) -> Tensor:
        def loss() -> Tensor:
            with self.accelerator.autocast():
                own = self.loss_of(inputs)
            return touched(own, self.model.parameters()) if self.args.world_size > 1 else own  # DDP waits for each

        return through_wrappers(model, self.model, loss)

    def note(self, name: str, values: Tensor) -> None:
        """One for each picture or pair of this process."""
        prefix = "" if self.model.training else "eval_"
        self.figures[prefix + name] += self.accelerator.gather_for_metrics(values.detach().float()).tolist()

    def log(self, logs: dict[str, float], *given: Any, **keywords: Any) -> None:
        is_evaluation = "eval_loss" in logs
        for name in [name for name in self.figures if name.startswith("eval_") == is_evaluation]:
            logs[name] = fmean(self.figures.pop(name))
        super().log(logs, *given, **keywords)


class DrawingPreferences(DrawingObjective):
    name = "dpo"
    title = "DPO on pictures"
    other_figures = ("rewards/accuracies", "rewards/margins")
    sequences_per_row = 2

    def arguments_class(self) -> type[TrainingArguments]:
        return DrawingDPOConfig

    def check_example(self, example: Example) -> None:
        if not (example.prompt and example.rejected):
            raise InputError("It needs a prompt and a rejected picture.")
        for answer in read_conversation(example.reference + example.rejected):
            if len(answer.images) != 1 or "".join(answer.texts).strip():
                raise InputError("Each of its answers must be one picture. Keep pairs of texts in their own file.")

    def completed(self, arguments: dict[str, Any], steps: int) -> dict[str, Any]:
        return {"beta": self.skeleton.dpo_beta, "eval_on_start": arguments["eval_strategy"] != "no"} | arguments

    def trainer(
        self, model: nn.Module, args: TrainingArguments, training: Dataset, held_out: Dataset | None, judges: Judges
    ) -> Trainer:
        return PairTrainer(model, args, partial(collate_pairs, self.processor), training, held_out, judges.reference)

    def show(self, row: Row) -> str:
        return super().show(row).replace("An example", "A chosen picture", 1)


def collate_pairs(processor: Processor, rows: Sequence[Row]) -> dict[str, Any]:
    return {
        "pairs": ConversationCollator(processor)(chosen_and_rejected(rows)),
        "numbers": [row[NUMBER] for row in rows],
    }


class PairTrainer(DrawingTrainer):
    def __init__(
        self,
        model: nn.Module,
        args: TrainingArguments,
        collator: Callable[..., Any],
        training: Dataset,
        held_out: Dataset | None,
        reference: Reference,
    ) -> None:
        super().__init__(model, args, collator, train_dataset=training, eval_dataset=held_out)
        self.reference = reference

    def loss_of(self, batch: dict[str, Any]) -> Tensor:
        # A flow's noise and time are the same for a pair and for its reference, and always for a held-out pair.
        step = self.state.global_step if self.model.training else None
        seeds = [Random(repr((self.args.seed, step, number))).getrandbits(63) for number in batch["numbers"]] * 2
        with self.reference.active():
            before = self.drawer.picture_log_probs(batch["pairs"], seeds)
        chosen, rejected = (self.drawer.picture_log_probs(batch["pairs"], seeds) - before).chunk(2)
        margins = self.args.beta * (chosen - rejected)
        self.note("rewards/accuracies", margins > 0)
        self.note("rewards/margins", margins)
        return -F.logsigmoid(margins).mean()

    @torch.no_grad()
    def prediction_step(self, model: nn.Module, inputs: dict[str, Any], *_: Any, **__: Any) -> tuple[Any, None, None]:
        return self.compute_loss(model, send_to_device(inputs, self.args.device)), None, None
