"""What every metric says of an answer."""

import unicodedata
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from .examples import Example


class Tally(NamedTuple):
    """A figure is the sum of all rows' amounts over the sum of their totals."""

    amount: float
    total: float = 1


@dataclass(frozen=True)
class Judgement:
    score: float  # higher is better. It orders the sheet, and is the reward in GRPO
    tallies: Mapping[str, Tally]  # by the name of their figure
    is_right: bool | None  # None where a score has no known best value


class Metric:
    name: str
    needs = "an expected answer in text"  # for the message about rows that it cannot judge

    def applies(self, example: Example) -> bool:
        return example.expected is not None

    def judge(self, answer: str, example: Example) -> Judgement:
        raise NotImplementedError


def plain(text: str) -> str:
    """Without what a reader would not count as a mistake: case, spacing and a final full stop."""
    return " ".join(unicodedata.normalize("NFC", text).casefold().split()).removesuffix(".")
