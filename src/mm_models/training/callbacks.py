"""What a run adds to the trainer's loop: its guard, its seeds, its speed, its progress bar and its samples."""

import hashlib
import math
import textwrap
import time
from collections.abc import Mapping, Sequence
from functools import partial
from pathlib import Path
from random import Random
from typing import Any

import torch
from torch import nn
from torch.nn.utils import get_total_norm
from transformers import ProgressCallback, TrainerCallback, TrainerControl, TrainerState, TrainingArguments
from transformers.utils.logging import tqdm

from ..errors import InputError
from ..evaluation.examples import Messages, text_of
from ..evaluation.predictions import Predictor
from ..generation.answers import unwrapped
from ..generation.contact_sheet import contact_sheet
from ..integrations.torch import is_observed
from ..layers.lora import add_lora_in_place, is_plain_lora
from ..layers.mlp import routed_modules
from ..processing.images import read_picture
from .output import SAMPLES, RunFolder

THUMBNAIL = (384, 384)
LABEL_LETTERS = 45
MAX_STEPS_SHOWN = 12


class StopOnDivergence(TrainerCallback):
    """Raises before a diverged step is saved, since rotation would delete the good checkpoints in its favour."""

    def __init__(self, model: nn.Module, folder: RunFolder) -> None:
        self.weights = [weight for weight in model.parameters() if weight.requires_grad]
        self.folder = folder

    def on_step_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        if not get_total_norm([weight.detach() for weight in self.weights]).isfinite():
            raise self.diverged(state, "some weights are no longer finite")
        # The weights do not tell all: a float16 run skips such a step, and ZeRO-3 keeps them elsewhere.
        control.should_log |= control.should_save or control.should_evaluate or control.should_training_stop

    def on_epoch_end(self, args: TrainingArguments, state: TrainerState, control: TrainerControl, **_: object) -> None:
        control.should_log |= control.should_save or control.should_evaluate

    def on_log(
        self, args: TrainingArguments, state: TrainerState, *_: object, logs: Mapping[str, float], **__: object
    ) -> None:
        for name in ("loss", "eval_loss"):
            if not math.isfinite(logs.get(name, 0)):
                raise self.diverged(state, f"the {name} is {logs[name]}")

    def diverged(self, state: TrainerState, sign: str) -> InputError:
        kept = self.folder.last_whole_checkpoint()
        return InputError(
            f"Training diverged at step {state.global_step}: {sign}. "
            + (f"The last good weights are in {kept}, which works as `model`. " if kept else "")
            + "Try a lower `learning_rate`, or bfloat16 in place of float16."
        )


class Reseed(TrainerCallback):
    """Noise and dropout depend only on the step and on the `replica` of the model, which several ranks may share."""

    def __init__(self, replica: int) -> None:
        self.replica = replica

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        torch.manual_seed(Random(repr((args.seed, state.global_step, self.replica))).getrandbits(63))


class FusedLora(TrainerCallback):
    """During a step, LoRA's layers add to their outputs in place. Between steps the engine must find them plain."""

    def __init__(self, model: nn.Module) -> None:
        grouped = routed_modules(model)
        plain = [layer for layer in model.modules() if is_plain_lora(layer) and not is_observed(layer)]
        self.layers: list[Any] = [layer for layer in plain if layer not in grouped]

    def on_step_begin(self, *_: object, **__: object) -> None:
        for layer in self.layers:
            layer.forward = partial(add_lora_in_place, layer)

    def on_step_end(self, *_: object, **__: object) -> None:
        for layer in self.layers:
            vars(layer).pop("forward", None)


class Throughput(TrainerCallback):
    """The tokens that this process trains on, without padding, and the time of its steps."""

    def __init__(self, model: nn.Module) -> None:
        self.model = unwrapped(model).model
        self.tokens: int | torch.Tensor = 0
        self.seconds = 0.0

    def on_step_begin(self, *_: object, **__: object) -> None:
        self.hook = self.model.register_forward_pre_hook(self.count, with_kwargs=True)
        self.begun = time.perf_counter()

    def count(self, _: nn.Module, given: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        inputs = dict(zip(("input_ids", "attention_mask"), given, strict=False)) | keywords
        if torch.is_grad_enabled() and (ids := inputs.get("input_ids")) is not None:
            mask = inputs.get("attention_mask")
            self.tokens += ids.numel() if mask is None else mask.count_nonzero()

    def on_step_end(self, *_: object, **__: object) -> None:
        self.hook.remove()
        self.tokens = int(self.tokens)  # this waits for the device
        self.seconds += time.perf_counter() - self.begun

    @property
    def tokens_per_second(self) -> float:
        return int(self.tokens) / self.seconds if self.seconds else 0


class LossBar(ProgressCallback):
    """transformers' bar, with the latest figures beside it instead of a line for each."""

    training_bar: Any

    def __init__(self, figure: str, throughput: Throughput, watched: str | None = None) -> None:
        super().__init__()
        self.throughput = throughput
        self.names = (figure, f"eval_{figure}", *filter(None, [watched]))
        self.latest: dict[str, str] = {}

    def on_train_begin(self, *_: object, **__: object) -> None:
        """The bar waits for the first step, or its estimate would count the evaluation before it."""

    def on_step_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.is_world_process_zero and self.training_bar is None:
            self.training_bar = tqdm(total=state.max_steps, initial=state.global_step, desc="Training")

    def on_step_end(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if self.training_bar is not None:
            self.training_bar.update(1)

    def on_log(self, *_: object, logs: Mapping[str, float | None], **__: object) -> None:
        self.latest |= {name: f"{logs[name]:.4f}" for name in self.names if logs.get(name) is not None}
        if self.training_bar is not None:
            speed = self.throughput.tokens_per_second
            self.training_bar.set_postfix(self.latest | ({"tokens/s": f"{speed:,.0f}"} if speed else {}))

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.training_bar is not None:
            self.training_bar.close()


class DrawSamples(TrainerCallback):
    """Draws prompt n with seed n at each checkpoint. Every rank draws, since ranks may share the model."""

    def __init__(self, prompts: Sequence[Messages], predictor: Predictor, folder: RunFolder) -> None:
        self.prompts = prompts
        self.predictor = predictor
        self.folder = folder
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
                self.write_sheet()

    def write_sheet(self) -> None:
        """A row for each step, and a column for each prompt."""
        cells = [
            (step, seed) for step in spread(sorted(self.steps), MAX_STEPS_SHOWN) for seed in range(len(self.texts))
        ]
        images = [read_picture(self.file(step, seed)) for step, seed in cells]
        labels = [
            f"step {step}, seed {seed}: {textwrap.shorten(self.texts[seed], LABEL_LETTERS)}" for step, seed in cells
        ]
        contact_sheet(images, labels, columns=len(self.texts)).save(self.folder.path / SAMPLES)


def spread(steps: Sequence[int], count: int) -> list[int]:
    """The first, the last, and evenly between them."""
    return sorted({steps[round(index * (len(steps) - 1) / (count - 1))] for index in range(count)})
