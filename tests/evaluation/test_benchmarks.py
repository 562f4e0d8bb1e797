"""Each expected value is worked out from the benchmark's definition."""

import datasets
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import mm_models
from mm_models import anls, exact_match, relaxed_accuracy, vqa_accuracy
from tests.conversations import WIDE
from tests.training.helpers import answer_with


@pytest.fixture
def scored(tiny, tmp_path, monkeypatch):
    def evaluate(rows, answers, **options):
        answer_with(monkeypatch, answers)
        return mm_models.evaluate(rows, model=tiny("smolvlm"), **options)

    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    return evaluate


# With m matches, m of the ten leave m - 1 and the others leave m. For 2: (2 * 1/3 + 8 * 2/3) / 10.
@pytest.mark.parametrize(("matches", "score"), [(0, 0), (1, 0.3), (2, 0.6), (3, 0.9), (4, 1), (10, 1)])
def test_vqa_accuracy_leaves_each_person_out_in_turn(matches, score):
    assert vqa_accuracy("pear", ["pear"] * matches + ["fig"] * (10 - matches)) == score


@settings(max_examples=30, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from("xyz"), min_size=4, max_size=12))
def test_vqa_accuracy_is_its_definition(people):
    each = [min(1, (people[:at] + people[at + 1 :]).count("x") / 3) for at in range(len(people))]
    assert vqa_accuracy("x", people) == pytest.approx(sum(each) / len(each))


@pytest.mark.parametrize(
    ("answer", "expected", "is_same"),
    [
        ("The Pear.", "a pear", True),
        ("two", "2", True),
        ("none", "zero", True),
        ("eleven", "11", False),
        ("1,000", "1000", True),
        ("3.5", "35", False),
        ("p.m.", "pm", True),
        ("x-ray", "x ray", True),
        ("x-ray - left", "xray left", True),
        ("red,green", "redgreen", True),
        ("dont", "don't", True),
        ("couldnt've", "couldn'tve", True),
        ("were", "we're", False),
        ("joe's", "joe 's", True),
        ("joes", "joe's", False),
        ("10:30", "10 30", False),
        ("$5", "5", False),
        ("stop!\n", "(stop)", True),
    ],
)
def test_vqa_accuracy_normalises_as_textvqa_does(answer, expected, is_same):
    assert vqa_accuracy(answer, [expected] * 10) == is_same


@pytest.mark.parametrize("expected", ["pear", ["pear"] * 3])
def test_vqa_accuracy_refuses_too_few_people(expected):
    with pytest.raises(ValueError, match="at least 4"):
        vqa_accuracy("pear", expected)


@pytest.mark.parametrize(
    ("answer", "expected", "score"),
    [
        ("105", "100", 1),
        ("95", "100", 1),
        ("105.1", "100", 0),
        ("100", "105.1", 1),  # 5.1 / 105.1: the error is relative to the expected number
        ("-10.4", "-10", 1),
        ("10", "-10", 0),
        ("12%", "0.12", 1),
        ("12%", "12", 0),
        ("2019", "2015", 1),  # a year is a number too
        ("0", "0", 1),
        ("0.0", "0", 0),
        ("1,000", "1000", 0),
        (" yes", "Yes", 1),
        ("Yes.", "Yes", 0),
        ("7", ["seven", "7.2"], 1),
    ],
)
def test_relaxed_accuracy(answer, expected, score):
    assert relaxed_accuracy(answer, expected) == score


def test_the_nearest_accepted_answer_counts():
    assert anls("acme inc", ["Acme", "ACME Inc."]) == pytest.approx(8 / 9)  # the first gives 4 / 8
    assert (exact_match("fig", ["pear", "Fig."]), exact_match("plum", ["pear", "fig"])) == (1, 0)


def test_every_metric_scores_a_row_by_its_best_answer(scored):
    def is_start(answer, expected):
        return expected.startswith(answer)

    def count(answer, accepted):
        return len(accepted)

    rows = [{"question": "Who?", "answers": answers} for answers in (["Acme", "<Acme> Inc"], ["12", "100"], ["x"])]
    metrics = ["anls", "cer", "exact_match", "relaxed_accuracy", is_start, count]
    report = scored(rows, ["<Acme> In", "104", "x"], metrics=metrics)
    expected = {"anls": (9 / 10 + 2 / 3 + 1) / 3, "cer": 2 / 14, "exact_match": 1 / 3, "relaxed_accuracy": 2 / 3}
    assert report.results == pytest.approx(
        expected | {"is_start": 2 / 3, "count": 5 / 3, "loss": report.results["loss"]}
    )
    assert report.rows[1]["accepted"] == ["12", "100"]
    assert "Also accepted:</small><p>&lt;Acme&gt; Inc</p>" in report._repr_html_()


def test_ten_answers_call_for_vqa_accuracy(scored):
    rows = [{"question": "What?", "answers": ["pear"] * 8 + ["fig"] * 2}] * 2
    assert "VQA accuracy 0.8000" in str(scored(rows, ["A fig.", "pear"]))
    with pytest.raises(ValueError, match="needs rows with the answers of at least 4"):
        scored([{"question": "What?", "answers": ["pear", "fig"]}], [], metrics=[vqa_accuracy])


def test_popes_rows_get_popes_figures(scored):
    said = {
        "Yes, there is. It is not ripe.": "yes",  # 2 true positives
        "I see one": "yes",
        "There is not.": "yes",  # 1 false negative
        "Yes": "no",  # 2 false positives
        "Nope": "no",
        "No, there isn't.": "no",  # 1 true negative
    }
    rows = [{"question_id": 1, "image": WIDE, "text": "Is there a pear?", "label": label} for label in said.values()]
    figures = {name: value for name, value in scored(rows, said).results.items() if name.startswith("pope_")}
    expected = {"accuracy": 3 / 6, "precision": 2 / 4, "recall": 2 / 3, "f1": 4 / 7, "yes_ratio": 4 / 6}
    assert figures == pytest.approx({f"pope_{name}": value for name, value in expected.items()})
    mixed = [{"question": "What?", "answer": answer} for answer in ("yes", "pear")]
    assert "pope_f1" not in scored(mixed, ["yes", "pear"]).results
