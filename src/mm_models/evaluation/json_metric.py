"""The metric for answers in JSON: whether they parse, and which of their fields are right."""

import json
import re
from collections import Counter
from collections.abc import Iterator
from decimal import Decimal
from typing import NoReturn

from .examples import Example
from .judgement import Judgement, Metric, Tally, plain

FIELD_ACCURACY = "field_accuracy"
CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL)

FieldPath = tuple[str | int, ...]  # keys and list indices, from the outside in
Fields = dict[FieldPath, object]


class JsonMetric(Metric):
    """With `any_row`, a row whose expected answer is no JSON is judged on whether the model's answer parses."""

    name = "json"
    needs = "an answer in text"

    def __init__(self, any_row: bool = True) -> None:
        self.any_row = any_row

    def applies(self, example: Example) -> bool:
        return self.any_row or read_fields(example.expected or "") is not None

    def judge(self, answer: str, example: Example) -> Judgement:
        given, expected = read_fields(answer), read_fields(example.expected or "")
        is_valid = given is not None
        tallies = {"valid_json": Tally(int(is_valid))}
        if expected is None:
            return Judgement(float(is_valid), tallies, is_valid)
        wrong = wrong_fields(given or {}, expected)
        right = [path for path in expected if path not in wrong]
        tallies[FIELD_ACCURACY] = Tally(len(right), len(expected))
        # All the items of a list count toward one figure.
        right_counts = Counter(field_name(path, indices=False) for path in right)
        for name, count in Counter(field_name(path, indices=False) for path in expected).items():
            tallies[f"{FIELD_ACCURACY}.{name}"] = Tally(right_counts[name], count)
        # Parsing counts as one more field, so that a reward leads to JSON first. Fields not asked for cost too.
        return Judgement((is_valid + len(right)) / (1 + len(right) + len(wrong)), tallies, not wrong)


def read_fields(text: str) -> Fields | None:
    """The innermost values of a JSON object or list, which may stand in a code fence. None for any other text."""
    fenced = CODE_FENCE.fullmatch(text.strip())
    try:
        value = json.loads(fenced[1] if fenced else text, parse_float=Decimal, parse_constant=refuse_constant)
        return dict(leaves(value, ())) if isinstance(value, dict | list) else None
    except (ValueError, ArithmeticError, RecursionError):
        return None


def refuse_constant(name: str) -> NoReturn:
    raise ValueError(f"JSON has no {name}.")


def leaves(value: object, path: FieldPath) -> Iterator[tuple[FieldPath, object]]:
    if isinstance(value, dict) and value:
        for key, item in value.items():
            yield from leaves(item, (*path, key))
    elif isinstance(value, list) and value:
        for index, item in enumerate(value):
            yield from leaves(item, (*path, index))
    else:
        yield path, value


def wrong_fields(given: Fields, expected: Fields) -> set[FieldPath]:
    """Those that differ, are missing, or were not asked for."""
    right = {path for path in given.keys() & expected.keys() if is_same(given[path], expected[path])}
    return (given.keys() | expected.keys()) - right


def is_same(given: object, expected: object) -> bool:
    if isinstance(given, str) and isinstance(expected, str):
        return plain(given) == plain(expected)
    return given == expected and isinstance(given, bool) == isinstance(expected, bool)  # in Python, True == 1


def field_name(path: FieldPath, indices: bool = True) -> str:
    """Such as items[0].price, or items[].price."""
    name = ""
    for step in path:
        if isinstance(step, int):
            name += f"[{step if indices else ''}]"
        else:
            name += f".{step if step.isidentifier() else repr(step)}"
    return name.removeprefix(".") or "(whole)"
