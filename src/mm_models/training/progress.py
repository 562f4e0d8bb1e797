"""What a fine-tuning run shows: an example, its progress and its loss."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import PreTrainedTokenizerFast, ProgressCallback, TrainerState, TrainingArguments
from transformers.utils.logging import tqdm

EXAMPLE_CHARACTERS = 1200
LONG_RUN = 4  # of one token, which is then written once with its count


def marked_example(tokenizer: PreTrainedTokenizerFast, ids: Tensor, is_labelled: Tensor) -> str:
    """One row, with what is labelled between [[ and ]]."""
    tokens = zip(ids.tolist(), is_labelled.tolist(), strict=True)
    text = ""
    for labelled, run in groupby(tokens, lambda token: token[1]):
        spelled = spell(tokenizer, [token for token, _ in run])
        text += f"[[{spelled}]]" if labelled else spelled
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    half = EXAMPLE_CHARACTERS // 2
    return text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def spell(tokenizer: PreTrainedTokenizerFast, ids: Sequence[int]) -> str:
    text = ""
    for is_long, runs in groupby((list(run) for _, run in groupby(ids)), lambda run: len(run) >= LONG_RUN):
        if is_long:
            text += "".join(f"{tokenizer.decode(run[0])}*{len(run)}" for run in runs)
        else:  # together, because one character may take several tokens
            text += tokenizer.decode([token for run in runs for token in run])
    return text


class LossBar(ProgressCallback):
    """transformers' bar, with the latest figures beside it instead of a line for each."""

    training_bar: Any

    def __init__(self, figure: str) -> None:
        super().__init__()
        self.names = (figure, f"eval_{figure}")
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
            self.training_bar.set_postfix(self.latest)

    def on_train_end(self, *_: object, **__: object) -> None:
        if self.training_bar is not None:
            self.training_bar.close()


def curve(history: Sequence[Mapping[str, Any]], name: str) -> dict[int, float]:
    return {entry["step"]: entry[name] for entry in history if entry.get(name) is not None}


def plot_curves(history: Sequence[Mapping[str, Any]], name: str, before: float | None, path: Path) -> None:
    """A figure by the number of updates so far. `before` is its value on the held-out rows at step 0."""
    from matplotlib.figure import Figure

    # A step's training figure is computed before that step's update.
    training = {step - 1: value for step, value in curve(history, name).items()}
    held_out = ({} if before is None else {0: before}) | curve(history, f"eval_{name}")
    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for label, style, points in (("training", ".-", training), ("held out", "o-", held_out)):
        if points:
            axes.plot(list(points), list(points.values()), style, label=label, clip_on=False)
            axes.legend()
    axes.set(xlabel="step", ylabel=name, xlim=(0, None), ylim=(min([0, *training.values(), *held_out.values()]), None))
    figure.savefig(path, dpi=120)
