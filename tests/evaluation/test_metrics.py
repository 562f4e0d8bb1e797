import json
from functools import partial
from itertools import permutations

import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from mm_models import format_points
from mm_models.evaluation.examples import Example
from mm_models.evaluation.metrics import (
    anls,
    cer,
    exact_match,
    json_score,
    judge,
    point_score,
)
from mm_models.evaluation.selection import chosen_metric, chosen_metrics
from tests.conversations import assistant, user

SIZE = (200, 100)
PICTURE = Image.new("RGB", SIZE)
JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=2), inner, max_size=3),
    max_leaves=6,
)


def example(expected, **columns):
    return Example.of({"number": 7, "messages": [user(PICTURE, "What?"), assistant(expected)], **columns})


def judged(name, answer, expected, **columns):
    return chosen_metric(name).judge(answer, example(expected, **columns))


def pointing(*points):
    return format_points(points, "it", SIZE)


@pytest.mark.parametrize(
    ("expected", "names"),
    [
        ("A pear.", ["exact_match", "anls", "cer"]),
        ("42", ["exact_match", "anls", "cer"]),
        ('{"a": 1}', ["json", "exact_match"]),
        (pointing((1, 2)), ["points", "exact_match"]),
        (pointing(), ["points", "exact_match"]),
    ],
)
def test_a_row_chooses_its_metrics(expected, names):
    judgements = judge(expected, example(expected), [])
    assert list(judgements) == names and all(each.score == 1 and each.is_right for each in judgements.values())


@pytest.mark.parametrize(
    ("answer", "expected", "anls", "edits"),
    [
        ("sitting", "kitten", 4 / 7, 3),
        ("PEAR", "pear", 1, 4),
        ("pe", "pear", 0.5, 2),
        ("p", "pear", 0, 3),
        ("e\u0301", "\u00e9", 1, 0),
    ],
)
def test_anls_and_cer_follow_their_definitions(answer, expected, anls, edits):
    assert judged("anls", answer, expected).score == pytest.approx(anls)
    assert judged("cer", answer, expected).tallies["cer"] == (edits, len(expected))


def test_fields_are_counted_one_by_one():
    expected = '{"shop": "Deli", "paid": true, "total": 1.50, "items": [{"n": 1}, {"n": 2}, {"n": 3}]}'
    answer = '```json\n{"items": [{"n": 1}, {"n": "2"}], "total": 1.5, "paid": 1, "shop": "DELI", "tip": 0}\n```'
    judgement = judged("json", answer, expected)
    assert judgement.tallies == {
        "valid_json": (1, 1),
        "field_accuracy": (3, 6),
        "field_accuracy.shop": (1, 1),
        "field_accuracy.paid": (0, 1),
        "field_accuracy.total": (1, 1),
        "field_accuracy.items[].n": (1, 3),
        "json": (4 / 8, 1),
    }
    assert (judgement.score, judgement.is_right) == (4 / 8, False)


@pytest.mark.parametrize("answer", ["", "3", '{"a": 1', '{"a": NaN}', 'Sure: {"a": 1}', "[" * 10**5], ids=range(6))
def test_what_does_not_parse_has_every_field_wrong(answer):
    judgement = judged("json", answer, '{"a": 1}')
    assert (judgement.score, judgement.tallies["valid_json"], judgement.tallies["field_accuracy"]) == (
        0,
        (0, 1),
        (0, 1),
    )


@given(JSON_VALUES, JSON_VALUES)
def test_layout_and_order_do_not_matter_and_scores_lie_between_zero_and_one(value, other):
    expected = json.dumps([value])
    assert judged("json", json.dumps([value], indent=1, sort_keys=True, ensure_ascii=False), expected).score == 1
    assert 0 < judged("json", json.dumps([other]), expected).score <= 1


def test_a_point_hits_within_a_circle_or_inside_a_box():
    target = pointing((100, 50))
    near = [judged("points", pointing(point), target).score for point in [(101, 50), (100, 59), (109, 50), (100, 61)]]
    assert near == [1, 1, 1, 0] and judged("points:10", pointing((100, 61)), target).score == 1
    boxes = [[10, 40, 90, 55]]
    assert [judged("points", pointing(point), target, boxes=boxes).score for point in [(21, 50), (100, 57)]] == [1, 0]


@given(*[st.lists(st.integers(0, 20).map(lambda x: (4 * x, 50)), max_size=4)] * 2)
def test_points_and_targets_pair_up_as_well_as_they_can(points, targets):
    few, many = sorted((points, targets), key=len)
    best = max(sum(abs(a[0] - b[0]) <= 10 for a, b in zip(few, order, strict=False)) for order in permutations(many))
    tallies = judged("points", pointing(*points), pointing(*targets)).tallies
    assert (tallies["point_precision"], tallies["point_recall"]) == ((best, len(points)), (best, len(targets)))


@pytest.fixture
def functions(tmp_path):
    (tmp_path / "mine.py").write_text(
        "def all_five(row, images, prompt, expected, answer):\n"
        "    return (answer, expected, prompt, images[0].size, row) == ('a', 'b', 'What?', (200, 100), {'k': 1})\n"
        "def of_trl(completions, **keywords): ...\n"
        "def nothing(answer): ...\n"
        "def loss(answer): ...\n"
        "def broken(answer): return 1 / 0\n"
    )
    return f"{tmp_path / 'mine.py'}:"


def test_a_users_function_gets_what_it_names_and_its_faults_name_the_row(functions):
    assert judged(f"{functions}all_five", "a", "b", columns='{"k": 1}').is_right
    with pytest.raises(ValueError, match="finite number, but gave None in row 7"):
        judged(f"{functions}nothing", "a", "b")
    with pytest.raises(ZeroDivisionError, match="judging row 7"):
        judged(f"{functions}broken", "a", "b")


def test_names_that_cannot_be_used_are_refused(functions):
    for names, message in [
        ([f"{functions}of_trl"], "must take answer"),
        ([f"{functions}absent"], "has no function 'absent'"),
        ([f"{functions}loss"], "built-in"),
        (["absent.py:f"], "no file absent.py"),
        (["points:far"], "percentage"),
        (["points:3", "points:9"], "Two metrics"),
    ]:
        with pytest.raises(ValueError, match=message):
            chosen_metrics(names)


@pytest.mark.parametrize(
    ("answer", "expected", "score"),
    [
        ("x", "x .", 1),
        ("A  PEAR.\n", "a pear", 1),
        ("梨。", "梨", 1),
        ("", ".", 0),
        ("1.5", "15", 0),
        ('```JSON\n{\n  "b": 2,\n  "a": 1.0\n}\n```', '{"a": 1, "b": 2}', 1),
        ('{"a": 1, "invented": 2}', '{"a": 1}', 0),
    ],
)
def test_an_exact_match_ignores_only_what_a_reader_would(answer, expected, score):
    assert exact_match(answer, expected) == exact_match(expected, answer) == score


@pytest.mark.parametrize("boxes", [[], [[40, 40, 60, 60]]])
@pytest.mark.parametrize("stray", ["150.0", "-3.0", "far"])
def test_a_point_off_the_picture_is_a_miss(stray, boxes):
    answer = f'<points x1="50.0" y1="50.0" x2="{stray}" y2="50.0" alt="it">it</points>'
    judgement = judged("points", answer, pointing((100, 50)), boxes=boxes)
    assert (judgement.score, judgement.tallies["point_precision"]) == (2 / 3, (1, 2))


@pytest.mark.parametrize(
    ("answer", "score"),
    [("there are none", 1), ("", 0), ("Two cups, on the left.", 0), ('<point x="150" y="5">it</point>', 0)],
)
def test_where_there_is_nothing_only_saying_so_is_right(answer, score):
    assert judged("points", answer, pointing()).tallies["points"] == (score, 1)


def test_the_built_in_metrics_can_be_called_and_passed():
    assert (anls("ab", "ax"), cer("pea", "pear"), cer("a\nb", "a\r\nb")) == (0.5, 0.25, 0)
    assert json_score('{"a": 1, "b": 0}', '{"a": 1, "b": 2}') == pytest.approx(2 / 3)
    assert point_score(pointing((101, 50)), pointing((100, 50)), SIZE) == 1
    assert chosen_metrics([cer, json_score, point_score]) == chosen_metrics(["cer", "json", "points"])


def test_any_callable_is_a_metric_under_its_own_name():
    def longer(answer, than):
        return len(answer) > than

    metrics = chosen_metrics([partial(longer, than=1), lambda answer, expected: answer == expected]).of_answers
    judgements = judge("ab", example("b"), metrics)
    assert {name: own.score for name, own in judgements.items()} == {"longer": 1, "<lambda>": 0}


def test_json_is_no_right_answer_where_text_is_expected():
    judgement = judged("json", "{}", "Paris")
    assert judgement.tallies == {"valid_json": (1, 1)} and not judgement.is_right
