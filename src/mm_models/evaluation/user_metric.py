"""A metric from the user's own Python file."""

import inspect
import math
import runpy
from collections.abc import Callable
from numbers import Real
from pathlib import Path

import numpy as np

from ..errors import InputError
from .examples import Example
from .judgement import Judgement, Metric, Tally

# What a function may ask for, by the names of its parameters.
PARAMETERS: dict[str, Callable[[str, Example], object]] = {
    "answer": lambda answer, _: answer,
    "expected": lambda _, example: example.expected,
    "prompt": lambda _, example: example.question,
    "images": lambda _, example: example.images(),
    "row": lambda _, example: dict(example.columns),
}


class UserMetric(Metric):
    needs = "an answer in text"

    def __init__(self, file: Path, name: str) -> None:
        if not file.is_file():
            raise InputError(f"There is no file {file}.")
        function = runpy.run_path(str(file), run_name=file.stem).get(name)
        if not callable(function):
            raise InputError(f"{file} has no function {name!r}.")
        self.name, self.function, self.parameters = name, function, wanted_parameters(function, name)

    def applies(self, example: Example) -> bool:
        return True

    def judge(self, answer: str, example: Example) -> Judgement:
        try:
            value = self.function(**{name: PARAMETERS[name](answer, example) for name in self.parameters})
        except Exception as error:
            error.add_note(f"{self.name} was judging row {example.number}, whose answer was {answer!r:.200}.")
            raise
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            raise InputError(
                f"{self.name} must return a finite number, but gave {value!r:.60} in row {example.number}."
            )
        is_right = bool(value) if isinstance(value, bool | np.bool_) else None
        return Judgement(float(value), {self.name: Tally(float(value))}, is_right)


def wanted_parameters(function: Callable[..., object], name: str) -> list[str]:
    signature = inspect.signature(function)
    wanted = [parameter for parameter in signature.parameters if parameter in PARAMETERS]
    try:
        signature.bind(**dict.fromkeys(["answer", *wanted]))
    except TypeError:
        others = ", ".join(list(PARAMETERS)[1:])
        raise InputError(f"{name}{signature} must take answer, and may also take {others}, by these names.") from None
    return list(dict.fromkeys(["answer", *wanted]))
