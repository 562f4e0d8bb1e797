"""From what the user names to the metrics for answers and those for pictures."""

from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from ..data.collator import Processor
from ..errors import InputError
from ..hub.cards import HUB_NAME
from .examples import Example
from .functions import MetricChoice, UserFunction
from .metrics import ANY_ANSWER, BUILT_IN, FUNCTIONS, SHARES, Metric, named_metric, user_metric
from .picture_metrics import JUDGE, ClipScore, FunctionMetric, Judge, PictureMetric

FIGURES = (*BUILT_IN, *SHARES, "loss", "pope_f1")


class Metrics(NamedTuple):
    of_answers: list[Metric]
    of_pictures: list[PictureMetric]

    def reading(self, given: Mapping[str, Any]) -> dict[str, Any]:
        """The reader's options. With "optional" it takes rows without an answer, and keeps each row's other columns."""
        needs_none = self.of_pictures or any(metric.needs == ANY_ANSWER for metric in self.of_answers)
        task = given.get("task") or ("draw" if self.of_pictures else None)
        return {**given, "task": task, "answers": "optional" if needs_none else "required"}

    def check_row(self, example: Example, judge: Processor) -> None:
        for metric in self.of_pictures if example.wants_image and example.prompt else ():
            metric.check(example, judge)

    def check_each_applies(self, examples: Sequence[Example], data_name: str) -> None:
        for metric in self.of_answers:
            if not any(example.wants_text and metric.applies(example) for example in examples):
                hint = " For drawings, use judge, a scorer, or a function of `image`." * examples[0].wants_image
                raise InputError(
                    f"The metric {metric.name} needs rows with {metric.needs}, and {data_name} has none.{hint}"
                )
        if self.of_pictures and not any(example.wants_image and example.prompt for example in examples):
            raise InputError(f"The metric {self.of_pictures[0].name} needs prompts to draw, and {data_name} has none.")


def chosen_metrics(choices: MetricChoice | Iterable[MetricChoice]) -> Metrics:
    listed = [choices] if isinstance(choices, str) or callable(choices) else choices
    metrics = [chosen_metric(choice) for choice in dict.fromkeys(listed)]
    taken = [metric.name for metric in metrics]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise InputError(f"Two metrics are called {twice[0]}. Keep one, or give each function its own name.")
    of_answers = [metric for metric in metrics if isinstance(metric, Metric)]
    return Metrics(of_answers, [metric for metric in metrics if isinstance(metric, PictureMetric)])


def chosen_metric(choice: MetricChoice) -> Metric | PictureMetric:
    if own := [name for name, function in FUNCTIONS.items() if function is choice]:
        return BUILT_IN[own[0]]
    if function := UserFunction.find(choice):
        if function.name in FIGURES or (function.name, function.judges) == ("variety", "image"):
            raise InputError(f"{function.name} is the name of a built-in figure. Give your function another.")
        return FunctionMetric(function) if function.judges == "image" else user_metric(function)
    text = str(choice)
    kind, colon, model = text.partition(":")
    if kind == JUDGE and (model or not colon):
        return Judge(model or None)
    folder = Path(text).expanduser()
    if kind not in BUILT_IN and (folder / "config.json").is_file():
        return ClipScore(str(folder))
    return ClipScore(text) if HUB_NAME.fullmatch(text) and not text.endswith(".py") else named_metric(text)
