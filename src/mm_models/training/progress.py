"""What a fine-tuning run shows: its trainable weights, an example, its progress and its loss."""

from collections.abc import Mapping, Sequence
from itertools import groupby
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import ProgressCallback

from ..layers.loss import IGNORED

EXAMPLE_CHARACTERS = 1200
LONG_RUN = 4  # of one token, which is then written once with its count


def marked_example(tokenizer: Any, batch: Mapping[str, Tensor]) -> str:
    """The batch's first row, with what is labelled between [[ and ]]."""
    tokens = zip(batch["input_ids"][0].tolist(), (batch["labels"][0] != IGNORED).tolist(), strict=True)
    text = ""
    for labelled, run in groupby(tokens, lambda token: token[1]):
        spelled = spell(tokenizer, [token for token, _ in run])
        text += f"[[{spelled}]]" if labelled else spelled
    text = "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)
    half = EXAMPLE_CHARACTERS // 2
    return text if len(text) <= EXAMPLE_CHARACTERS else f"{text[:half]} ... {text[-half:]}"


def spell(tokenizer: Any, ids: Sequence[int]) -> str:
    text = ""
    for is_long, runs in groupby((list(run) for _, run in groupby(ids)), lambda run: len(run) >= LONG_RUN):
        if is_long:
            text += "".join(f"{tokenizer.decode(run[0])}*{len(run)}" for run in runs)
        else:  # together, because one character may take several tokens
            text += tokenizer.decode([token for run in runs for token in run])
    return text


class LossBar(ProgressCallback):
    """transformers' bar, with the latest losses beside it instead of a line for each."""

    def __init__(self) -> None:
        super().__init__()
        self.latest: dict[str, str] = {}

    def on_train_begin(self, args: Any, state: Any, control: Any, **keywords: Any) -> None:
        super().on_train_begin(args, state, control, **keywords)
        if self.training_bar is not None:
            self.training_bar.set_description("Training")

    def on_log(self, args: Any, state: Any, control: Any, logs: Any = None, **_: Any) -> None:
        self.latest |= {name: f"{logs[name]:.4f}" for name in ("loss", "eval_loss") if name in logs}
        if self.training_bar is not None:
            self.training_bar.set_postfix(self.latest)


def loss_curve(history: Sequence[Mapping[str, Any]], name: str) -> dict[int, float]:
    return {entry["step"]: entry[name] for entry in history if name in entry}


def plot_loss(history: Sequence[Mapping[str, Any]], path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    axes = figure.subplots()
    for name, label, style in (("loss", "training", ".-"), ("eval_loss", "held out", "o-")):
        if curve := loss_curve(history, name):
            axes.plot(list(curve), list(curve.values()), style, label=label)
            axes.legend()
    axes.set(xlabel="step", ylabel="loss", ylim=(0, None))
    figure.savefig(path, dpi=120)
