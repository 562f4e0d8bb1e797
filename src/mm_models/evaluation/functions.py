"""A user's own function as a metric or a reward: where it is found, and how it is called."""

import inspect
import math
import runpy
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from numbers import Real
from pathlib import Path

import numpy as np
import torch

from ..errors import InputError
from ..processing.messages import as_list
from .examples import Example

MetricChoice = str | Callable[..., object]

# What a function may ask for, by the names of its parameters.
OF_ANY_ROW: dict[str, Callable[[Example], object]] = {
    "prompt": lambda example: example.question,
    "images": lambda example: example.images(),
    "row": lambda example: dict(example.columns),
}
OF_TEXT_ROWS: dict[str, Callable[[Example], object]] = {
    "expected": lambda example: example.expected,
    "accepted": lambda example: list(example.accepted or as_list(example.expected)),
    **OF_ANY_ROW,
}


@dataclass(frozen=True)
class UserFunction:
    function: Callable[..., object]
    name: str
    judges: str  # the parameter for what the model made: "answer" or "image"
    wanted: tuple[str, ...]

    @classmethod
    def find(cls, choice: MetricChoice) -> "UserFunction | None":
        """Of a function or of `file.py:function`. None for any other text."""
        if callable(choice):
            inner = choice.func if isinstance(choice, partial) else choice
            return cls.of(choice, getattr(inner, "__name__", type(inner).__name__))
        start, _, name = str(choice).rpartition(":")
        if not start.endswith(".py"):
            return None
        if not (file := Path(start).expanduser()).is_file():
            raise InputError(f"There is no file {file}.")
        if not callable(function := runpy.run_path(str(file), run_name=file.stem).get(name)):
            raise InputError(f"{file} has no function {name!r}.")
        return cls.of(function, name)

    @classmethod
    def of(cls, function: Callable[..., object], name: str) -> "UserFunction":
        signature = inspect.signature(function)
        judges = "image" if "image" in signature.parameters and "answer" not in signature.parameters else "answer"
        offered = OF_ANY_ROW if judges == "image" else OF_TEXT_ROWS
        wanted = tuple(parameter for parameter in signature.parameters if parameter in offered)
        try:
            signature.bind(**dict.fromkeys([judges, *wanted]))
        except TypeError:
            raise InputError(
                f"{name}{signature} must take answer, and may also take {', '.join(OF_TEXT_ROWS)}, by these names. "
                f"To judge a drawing it takes image, and may also take {', '.join(OF_ANY_ROW)}."
            ) from None
        return cls(function, name, judges, wanted)

    def __call__(self, made: object, example: Example) -> float | bool:
        try:
            value = self.function(**{self.judges: made}, **{name: OF_TEXT_ROWS[name](example) for name in self.wanted})
        except Exception as error:
            answer = f", whose answer was {made!r:.200}" if self.judges == "answer" else ""
            error.add_note(f"{self.name} was judging row {example.number}{answer}.")
            raise
        if isinstance(value, torch.Tensor | np.ndarray | np.bool_) and math.prod(value.shape) == 1:
            value = value.item()
        if not isinstance(value, Real) or not math.isfinite(value):
            raise InputError(
                f"{self.name} must return a finite number, but gave {value!r:.60} in row {example.number}."
            )
        return value if isinstance(value, bool) else float(value)
