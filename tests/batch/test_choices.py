import pytest

from mm_models import Engine, run_batch
from mm_models.errors import InputError
from tests.batch.helpers import PICTURES, column, counts, files, questions, table
from tests.conversations import user

CHOICES = ["cat", "007", "a, b"]


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet"])
def test_each_row_gets_the_winner_and_its_probability(command, checkpoint, tiny, output):
    flags = ["--model", checkpoint("smolvlm"), "--prompt", "What?", "--choices", 'cat, 007,"a, b"']
    assert command("batch", "photos", "--output", output, *flags).code == 0
    with Engine(*tiny("smolvlm")) as engine:
        wanted = [engine.choose([user(picture, "What?")], CHOICES).result() for picture in PICTURES.values()]
    assert list(table(output)[0]) == ["image", "answer", "probability", "finish_reason", "error"]
    assert column(output) == [choice.text for choice in wanted]
    found = column(output, "probability")
    assert list(map(float, found)) == pytest.approx([choice.probability for choice in wanted], abs=1e-3)
    assert isinstance(found[0], str if output == "out.csv" else float)


def test_a_run_resumes_with_its_probabilities_but_not_with_other_choices(photos, tiny):
    rows = [row | {"probability": "mine"} for row in questions(3)] + [{"image": "gone.png", "question": "What?"}]
    keywords = {"output": "out.jsonl", "model": tiny("smolvlm")}
    run_batch(rows[:2], choices=CHOICES, **keywords)
    before = table("out.jsonl")
    assert counts(run_batch(rows, choices=tuple(CHOICES), **keywords)) == (1, 2, 1)
    assert table("out.jsonl")[:2] == before and before[0]["input_probability"] == "mine"
    assert column("out.jsonl", "probability")[3] is None
    for other in (["cat", "dog"], None):
        with pytest.raises(InputError, match="had `choices`"):
            run_batch(rows, choices=other, **keywords)


@pytest.mark.parametrize(
    "wrong",
    [
        *({"output": output} for output in (".txt", "drawn/")),
        *({"temperature": 0}, {"max_new_tokens": 3}, {"think": True}, {"json_schema": {"type": "object"}}),
        *({"choices": choices} for choices in ("cat,dog", [])),
    ],
    ids=str,
)
def test_what_does_not_go_with_choices_is_refused_before_anything_is_written(photos, tiny, wrong):
    before = files()
    with pytest.raises(InputError, match="`choices`"):
        run_batch("photos", **{"output": "out.csv", "model": tiny("smolvlm"), "choices": CHOICES} | wrong)
    assert files() == before
