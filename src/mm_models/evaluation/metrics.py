"""The metrics: functions to call on one answer, and how an evaluation chooses them and sums them up."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import NamedTuple

from ..errors import InputError
from ..processing.messages import as_list
from ..processing.points import parse_points
from .benchmarks import ENOUGH_AGREEMENT, relaxed_accuracy, says_yes, vqa_accuracy
from .comparing import PERCENT, composed, edits, field_name, paired_points, plain, read_fields, says_none, wrong_fields
from .examples import Example
from .functions import UserFunction

FIELD_ACCURACY = "field_accuracy"
ANLS_THRESHOLD = 0.5  # a less similar answer is another one, not a misreading of the right one
VQA_ANSWERS = 10  # for each question of VQAv2, TextVQA, OK-VQA and VizWiz
RADIUS = 5.0  # in percent of the picture's longer side


def exact_match(answer: str, expected: str | Sequence[str]) -> float:
    """Whether two texts are equal but for case, spacing and a final full stop, or hold the same JSON.

    Args:
        answer: The model's answer.
        expected: The right answer, or several that are accepted.

    Returns:
        1 or 0.

    Example:
        >>> exact_match("A pear.", "a pear")
    """
    if not isinstance(expected, str):
        return max(exact_match(answer, text) for text in expected)
    given, wanted = read_fields(answer), read_fields(expected)
    if given is not None and wanted is not None:
        return float(not wrong_fields(given, wanted))
    return float(plain(answer) == plain(expected))


def anls(answer: str, expected: str | Sequence[str]) -> float:
    """Normalised Levenshtein similarity in lower case, as in DocVQA's scorer.

    Args:
        answer: The model's answer.
        expected: The right answer, or several of which the nearest counts.

    Returns:
        From 0.5 to 1, and 0 for anything less.

    Example:
        >>> anls("48218", "48213")
    """
    given, *accepted = (" ".join(composed(text).lower().split()) for text in (answer, *as_list(expected)))
    similarity = max(1 - edits(given, text) / max(len(given), len(text), 1) for text in accepted)
    return similarity if similarity >= ANLS_THRESHOLD else 0.0


def cer(answer: str, expected: str) -> float:
    """The character error rate. Case and spacing count.

    Args:
        answer: The model's answer.
        expected: The right answer.

    Returns:
        The edits for each expected character, so lower is better.

    Example:
        >>> cer("48218", "48213")
    """
    return edits(composed(answer), composed(expected)) / max(len(composed(expected)), 1)


def json_score(answer: str, expected: str) -> float:
    """Compare two JSON objects or lists, field by field.

    Args:
        answer: The model's answer.
        expected: The right JSON. With any other text, only whether the answer parses is judged.

    Returns:
        (1 + right fields) / (1 + right, wrong, missing and extra fields), or 0 if the answer is no JSON.

    Example:
        >>> json_score('{"total": 12, "paid": true}', '{"total": 12}')
    """
    given, wanted = read_fields(answer), read_fields(expected)
    if given is None or wanted is None:
        return float(given is not None)
    # Parsing counts as one more field, so that a reward leads to JSON first.
    return 1 - len(wrong_fields(given, wanted)) / (1 + len(given.keys() | wanted.keys()))


def point_score(answer: str, expected: str, size: tuple[int, int], radius: float = RADIUS) -> float:
    """Compare points in Molmo's markup.

    Args:
        answer: The model's answer.
        expected: The right points, or "There are none."
        size: The picture's width and height.
        radius: How far a hit may lie from its target, in percent of the picture's longer side.

    Returns:
        The F1 of the hits. A point off the picture is a miss.

    Example:
        >>> point_score('<point x="50" y="25">', '<point x="52" y="25">', (640, 480))
    """
    return f1(answer, *paired_points(answer, expected, size, [], radius))


def f1(answer: str, hits: int, points: int, targets: int) -> float:
    """Where there is nothing to point at, only saying so is right."""
    return 2 * hits / (points + targets) if targets else float(says_none(answer))


class Tally(NamedTuple):
    """A figure is the sum of all rows' amounts over the sum of their totals."""

    amount: float
    total: float = 1


@dataclass(frozen=True)
class Judgement:
    score: float  # higher is better. It orders the report, and is the reward in GRPO
    tallies: Mapping[str, Tally]  # by the name of their figure
    is_right: bool | None  # None where a score has no known best value


@dataclass(frozen=True)
class Metric:
    name: str
    judge_one: Callable[[str, Example], Judgement]
    applies: Callable[[Example], bool] = lambda example: example.expected is not None
    needs: str = "an expected answer in text"  # for the message about rows that it cannot judge
    reads_expected: bool = True

    def judge(self, answer: str, example: Example) -> Judgement:
        """Against the accepted answer that suits it best."""
        rows = example.alternatives() if self.reads_expected else [example]
        return max((self.judge_one(answer, row) for row in rows), key=lambda judgement: judgement.score)


def judge_text(function: Callable[[str, str], float], answer: str, example: Example) -> Judgement:
    score = function(answer, example.expected or "")
    return Judgement(score, {function.__name__: Tally(score)}, score == 1)


def judge_characters(answer: str, example: Example) -> Judgement:
    expected = composed(example.expected or "")
    count = edits(composed(answer), expected)
    return Judgement(1 - cer(answer, expected), {"cer": Tally(count, len(expected))}, count == 0)


def judge_json(answer: str, example: Example) -> Judgement:
    given, expected = read_fields(answer), read_fields(example.expected or "")
    tallies = {"valid_json": Tally(int(given is not None))}
    score = json_score(answer, example.expected or "")
    if expected is None and example.expected is not None:  # plain text, so only the answer's form can be judged
        return Judgement(score, tallies, None)
    if expected is not None:
        right = expected.keys() - wrong_fields(given or {}, expected)
        tallies[FIELD_ACCURACY] = Tally(len(right), len(expected))
        # All the items of a list count toward one figure.
        right_counts = Counter(field_name(path, indices=False) for path in right)
        for name, count in Counter(field_name(path, indices=False) for path in expected).items():
            tallies[f"{FIELD_ACCURACY}.{name}"] = Tally(right_counts[name], count)
    return Judgement(score, tallies | {"json": Tally(score)}, score == 1)


def judge_points(answer: str, example: Example, radius: float = RADIUS) -> Judgement:
    size = PERCENT if example.boxes else example.images()[-1].size
    hits, points, targets = paired_points(answer, example.expected or "", size, example.boxes, radius)
    score = f1(answer, hits, points, targets)
    tallies = {"point_precision": Tally(hits, points), "point_recall": Tally(hits, targets), "points": Tally(score)}
    return Judgement(score, tallies, score == 1)


def judge_agreement(answer: str, example: Example) -> Judgement:
    score = vqa_accuracy(answer, example.accepted)
    return Judgement(score, {"vqa_accuracy": Tally(score)}, score == 1)


def judge_yes_or_no(answer: str, example: Example) -> Judgement:
    given, wanted = int(says_yes(answer)), int(plain(example.expected or "") == "yes")
    hit = given * wanted
    tallies = {
        "pope_accuracy": Tally(int(given == wanted)),
        "pope_precision": Tally(hit, given),
        "pope_recall": Tally(hit, wanted),
        "pope_f1": Tally(2 * hit, given + wanted),
        "pope_yes_ratio": Tally(given),
    }
    return Judgement(float(given == wanted), tallies, given == wanted)


def is_yes_or_no(example: Example) -> bool:
    return plain(example.expected or "") in ("yes", "no")


def has_targets(example: Example) -> bool:
    expected = example.expected or ""
    return bool(example.boxes or parse_points(expected, PERCENT) or says_none(expected)) and example.has_image


ANY_ANSWER = "an answer in text"
BUILT_IN = {
    "exact_match": Metric("exact_match", partial(judge_text, exact_match)),
    "json": Metric("json", judge_json, lambda _: True, ANY_ANSWER),
    "points": Metric("points", judge_points, has_targets, "a picture, and points or boxes as its answer"),
    "anls": Metric("anls", partial(judge_text, anls)),
    "cer": Metric("cer", judge_characters),
    "vqa_accuracy": Metric(
        "vqa_accuracy",
        judge_agreement,
        lambda example: len(example.accepted) > ENOUGH_AGREEMENT,
        "the answers of at least 4 people",
        reads_expected=False,
    ),
    "relaxed_accuracy": Metric("relaxed_accuracy", partial(judge_text, relaxed_accuracy)),
    "pope": Metric("pope", judge_yes_or_no, is_yes_or_no, "yes or no as the answer"),
}
FUNCTIONS: dict[str, object] = {"json": json_score, "points": point_score}
FUNCTIONS |= {function.__name__: function for function in (exact_match, anls, cer, vqa_accuracy, relaxed_accuracy)}
# The figures that are a count of a count, and so are shown in percent.
SHARES = (
    *("exact_match", "valid_json", FIELD_ACCURACY, "point_precision", "point_recall", "preference_accuracy"),
    *("relaxed_accuracy", "pope_accuracy", "pope_precision", "pope_recall", "pope_yes_ratio"),
)


def named_metric(name: str) -> Metric:
    """A built-in one, or `points:RADIUS`."""
    start, _, end = name.rpartition(":")
    if start == "points":
        if not (end.replace(".", "", 1).isdecimal() and 0 < float(end) <= 100):
            raise InputError(f"The radius in {name} must be a percentage of the picture's longer side: points:5.")
        return replace(BUILT_IN[start], judge_one=partial(judge_points, radius=float(end)))
    if name not in BUILT_IN:
        raise InputError(
            f"Unknown metric {name!r}. Use {', '.join(BUILT_IN)}, or a function, as file.py:function. "
            "For drawings there are also judge, judge:MODEL, and the Hub name of a scorer like CLIP."
        )
    return BUILT_IN[name]


def user_metric(function: UserFunction) -> Metric:
    def judge(answer: str, example: Example) -> Judgement:
        value = function(answer, example)
        return Judgement(float(value), {function.name: Tally(float(value))}, value if isinstance(value, bool) else None)

    return Metric(function.name, judge, lambda _: True, ANY_ANSWER, reads_expected="expected" in function.wanted)


def fitting_metrics(example: Example, of_benchmark: Sequence[str]) -> list[str]:
    """Those that suit the row's expected answer. The first one decides whether an answer counts as right."""
    if example.option_lines:
        return ["exact_match"]
    if read_fields(example.expected or "") is not None:
        return [*of_benchmark, "json", "exact_match"]
    if has_targets(example):
        return ["points", "exact_match"]
    return [*of_benchmark, "exact_match", "anls", "cer"]


def benchmark_metrics(examples: Sequence[Example]) -> list[str]:
    """Those that a whole data set calls for. As figures of a few rows of another, they would mislead."""
    counts = [len(example.accepted) for example in examples]
    if VQA_ANSWERS in counts and min(counts) > ENOUGH_AGREEMENT:  # a blank answer is not kept
        return ["vqa_accuracy"]
    return ["pope"] if all(is_yes_or_no(example) and not example.accepted for example in examples) else []


def judge(
    answer: str, example: Example, metrics: Sequence[Metric], of_benchmark: Sequence[str] = ()
) -> dict[str, Judgement]:
    """By each metric that applies. With no `metrics`, the row chooses its own."""
    chosen = metrics or [BUILT_IN[name] for name in fitting_metrics(example, of_benchmark)]
    return {metric.name: metric.judge(answer, example) for metric in chosen if metric.applies(example)}
