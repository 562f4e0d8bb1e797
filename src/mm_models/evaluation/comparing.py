"""When an answer is the expected one: as text, as JSON, and as points."""

import json
import math
import re
import unicodedata
from collections.abc import Iterator, Sequence
from decimal import Decimal
from typing import NoReturn

import numpy as np

from ..errors import require_extra
from ..processing.points import NO_POINTS, Point, parse_points

CODE_FENCE = re.compile(r"```(?:json)?(.*)```", re.DOTALL | re.IGNORECASE)
WRITTEN_POINT = re.compile(r'x[0-9]*="[^"]*"\s+y[0-9]*="[^"]*"')  # wherever it lies, and whether it can be read or not
PERCENT = (100, 100)  # the size of a picture, in the units of the markup and of boxes

FieldPath = tuple[str | int, ...]  # keys and list indices, from the outside in
Fields = dict[FieldPath, object]


def composed(text: str) -> str:
    return unicodedata.normalize("NFC", text).replace("\r\n", "\n").strip()


def plain(text: str) -> str:
    """Without what a reader would not count as a mistake: case, spacing and a final full stop."""
    words = " ".join(composed(text).casefold().split())
    return re.sub(r"(?<=\S) ?[.。]\Z", "", words)


def edits(first: str, second: str) -> int:
    require_extra("train", "An edit distance", "rapidfuzz")
    from rapidfuzz.distance import Levenshtein

    return Levenshtein.distance(first, second)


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


def says_none(text: str) -> bool:
    return plain(text) == plain(NO_POINTS)


def paired_points(
    answer: str, expected: str, size: tuple[int, int], boxes: Sequence[Sequence[float]], radius: float
) -> tuple[int, int, int]:
    """The numbers of hits, of points given and of targets. A point off the picture is given, and hits nothing."""
    require_extra("train", "Pairing points", "scipy")
    from scipy.optimize import linear_sum_assignment

    if boxes:
        hits = [[is_inside(point, box) for point in parse_points(answer, PERCENT)] for box in boxes]
    else:
        points = parse_points(answer, size)
        reach = radius / 100 * max(size)
        hits = [[math.dist(point[:2], goal[:2]) <= reach for point in points] for goal in parse_points(expected, size)]
    table = np.array(hits, dtype=int, ndmin=2)  # (targets, points)
    # Each point may take one target, and each target one point. Nearest first would not find the most pairs.
    pairs = int(table[linear_sum_assignment(table, maximize=True)].sum())
    return pairs, len(WRITTEN_POINT.findall(answer)), len(hits)


def is_inside(point: Point, box: Sequence[float]) -> bool:
    left, top, right, bottom = box
    slack = 0.05 + 1e-9  # the markup rounds to a tenth of a percent
    return left - slack <= point.x <= right + slack and top - slack <= point.y <= bottom + slack
