"""Choosing metrics: by the names that a user gives, or from the expected answers."""

import math
from collections.abc import Iterable, Sequence
from pathlib import Path

from ..errors import InputError
from .examples import Example
from .json_metric import JsonMetric
from .judgement import Judgement, Metric
from .point_metric import PointMetric
from .text_metrics import Anls, CharacterErrorRate, ExactMatch
from .user_metric import UserMetric

BUILT_IN = {metric.name: metric for metric in (ExactMatch, JsonMetric, PointMetric, Anls, CharacterErrorRate)}
# Figures and columns that a user's function must not take the place of.
RESERVED = (*BUILT_IN, "loss", "valid_json", "field_accuracy", "point_precision", "point_recall", "preference_accuracy")


def named_metrics(names: Iterable[str]) -> list[Metric]:
    metrics = [named_metric(name) for name in dict.fromkeys(names)]
    taken = [metric.name for metric in metrics]
    if twice := [name for name in taken if taken.count(name) > 1]:
        raise InputError(f"Two metrics are called {twice[0]}. Keep one.")
    return metrics


def named_metric(name: str) -> Metric:
    """A built-in one, `points:RADIUS`, or `file.py:function`."""
    start, _, end = name.rpartition(":")
    if start.endswith(".py"):
        if end in RESERVED:
            raise InputError(f"{end} is the name of a built-in figure. Give the function in {start} another.")
        return UserMetric(Path(start).expanduser(), end)
    if start == PointMetric.name:
        radius = float(end) if end.replace(".", "", 1).isdecimal() else math.nan
        if not 0 < radius <= 100:
            raise InputError(f"The radius in {name} must be a percentage of the picture's longer side, as in points:5.")
        return PointMetric(radius)
    if name not in BUILT_IN:
        raise InputError(f"Unknown metric {name!r}. Use {', '.join(BUILT_IN)}, or file.py:function.")
    return BUILT_IN[name]()


def needed_answers(metrics: Sequence[Metric]) -> str:
    """The reader's option. With "optional" it takes rows without an answer, and keeps each row's other columns."""
    return "optional" if any(isinstance(metric, UserMetric | JsonMetric) for metric in metrics) else "required"


def fitting_metrics(example: Example) -> list[Metric]:
    """Those that suit the row's expected answer. The first one decides whether an answer counts as right."""
    for metric in (JsonMetric(any_row=False), PointMetric()):
        if metric.applies(example):
            return [metric, ExactMatch()]
    return [ExactMatch(), Anls(), CharacterErrorRate()]


def judge(answer: str, example: Example, metrics: Sequence[Metric]) -> dict[str, Judgement]:
    """By each metric that applies. With no `metrics`, the row chooses its own."""
    chosen = metrics or fitting_metrics(example)
    return {metric.name: metric.judge(answer, example) for metric in chosen if metric.applies(example)}


def check_each_applies(metrics: Sequence[Metric], examples: Sequence[Example], data_name: str) -> None:
    for metric in metrics:
        if not any(example.wants_text and metric.applies(example) for example in examples):
            raise InputError(f"The metric {metric.name} needs rows with {metric.needs}, and {data_name} has none.")
