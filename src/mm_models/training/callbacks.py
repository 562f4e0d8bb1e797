"""What a run adds to the trainer's loop."""

import math
from collections.abc import Callable, Mapping
from pathlib import Path

from torch import nn
from torch.nn.utils import get_total_norm
from transformers import TrainerCallback, TrainerControl, TrainerState, TrainingArguments

from ..errors import InputError
from .output import RunFolder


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
            + (f"The last good weights are in {kept}, which works as --model. " if kept else "")
            + "Try a lower --learning-rate, or bfloat16 in place of float16."
        )


class BeforeTraining(TrainerCallback):
    """Only now has DeepSpeed put the model on its devices. A resumed run has loaded its checkpoint by then."""

    def __init__(self, action: Callable[[], None]) -> None:
        self.action = action

    def on_train_begin(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if state.global_step == 0:
            self.action()


class AfterSaving(TrainerCallback):
    """Calls `action` with each new checkpoint, on the rank that wrote it."""

    def __init__(self, action: Callable[[Path], None]) -> None:
        self.action = action

    def on_save(self, args: TrainingArguments, state: TrainerState, *_: object, **__: object) -> None:
        if args.should_save:
            self.action(Path(args.output_dir) / f"checkpoint-{state.global_step}")
