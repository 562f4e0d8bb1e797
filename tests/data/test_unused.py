import base64

import pytest

from mm_models.data.load import load_conversations, read_data
from mm_models.data.rows import read_prompts
from tests.data.helpers import PEAR, answers, chat, qa, seen, write_rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "column", "cause"),
    [
        (qa(audio="a.wav"), "audio", "no sound"),
        (chat("Hi", "Hi", functions=[{"name": "look"}]), "functions", "offer them as tools"),
        (chat("Hi", "Go away", label=False), "label", "marks the answer as bad"),
        ({"prompt": "Hi", "completion": "Go away", "label": 0}, "label", "marks the answer as bad"),
        (qa(kto_tag=False), "kto_tag", "marks the answer as bad"),
        ({"prompt": "What?", "completion": "A pear.", "photo": "pear.jpg"}, "photo", "seems to hold a picture"),
        ({"question": "What?", "answer": "A pear.", "img_id": "17"}, "img_id", "seems to hold a picture"),
        (qa(context="It is green."), "context", "would not see it"),
        (qa(input="pear or fig"), "input", "would not see it"),
        (chat("Which?", "A", choices=["pear", "fig"]), "choices", "would not see it"),
        (
            {"prompt": chat("Which?")["messages"], "completion": "A", "choices": ["pear", "fig"]},
            "choices",
            "not see it",
        ),
        (chat("Which?", "A", A="pear", B="fig"), "A", "would not see it"),
        (qa(options={"temperature": 0}), "options", "in a list or by their letters"),
        (chat("Find <ref-object>", "<bbox>", objects={"ref": ["pip"], "bbox": [[1, 2, 3, 4]]}), "objects", "its boxes"),
        ({"image": "pear.jpg", "text": "Yes.", "questions": "Ripe?"}, "questions", "would not be asked"),
    ],
)
def test_a_column_that_changes_the_meaning_is_refused_until_it_is_waived(folder, suffix, row, column, cause):
    file = write_rows(folder / f"rows.{suffix}", [row])
    with pytest.raises(ValueError, match=f'{cause}.*columns={{"{column}": None}}'):
        load_conversations(file, "caption")
    assert len(load_conversations(file, "caption", columns={column: None})) == 1


@pytest.mark.filterwarnings("error")
def test_harmless_columns_are_only_listed(folder, told):
    rows = [qa(videos=[], label=True, id=7), qa(label=0), qa(answer="False", label=False), qa(rejected=False)]
    assert len(load_conversations(write_rows(folder / "rows.jsonl", rows))) == 4
    assert "not used: videos, label, id, rejected." in told.text


CHOICES = "What?\nA. fig\nB. pear\nAnswer with the option's letter."


@pytest.mark.parametrize("suffix", ["jsonl", "tsv"])
@pytest.mark.parametrize(
    "cells",
    [
        {"choices": ["fig", "pear"], "answer": "pear"},
        {"options": ["fig", "pear"], "answer": "(b)"},
        {"choices": {"text": ["fig", "pear"], "label": ["A", "B"]}, "answer": "B"},
        {"A": "fig", "B": "pear", "C": "", "D": "", "hint": "", "answer": "B"},
        {"a": "fig", "b": "pear", "c": "", "d": "", "answer": "B"},
        {"Option 1": "fig", "Option 2": "pear", "answer": "pear"},
    ],
    ids=lambda cells: next(iter(cells)),
)
def test_options_reach_the_model_and_a_letter_is_the_answer(folder, cells, suffix):
    file = write_rows(folder / f"rows.{suffix}", [qa(**cells)])
    assert seen(load_conversations(file)) == [[("user", PEAR, CHOICES), ("assistant", "B")]]
    assert seen([{"messages": row.messages} for row in read_prompts(file)]) == [[("user", PEAR, CHOICES)]]


def test_mmbench_as_published(folder):
    image = base64.b64encode((folder / "pear.jpg").read_bytes()).decode()
    row = qa(index=1, hint="It is green.", A="fig", B="pear", C="", answer="B", image=image, split="dev")
    data = read_data(write_rows(folder / "mmbench.tsv", [row]), evaluating=True).rows
    assert seen(data) == [[("user", PEAR, f"It is green.\n{CHOICES}"), ("assistant", "B")]]


@pytest.mark.parametrize(("choices", "answer"), [(["fig", "pear"], 1), (["fig", "pear"], "C"), (["B", "A"], "A")])
def test_an_answer_that_may_mean_another_option_is_refused(choices, answer):
    with pytest.raises(ValueError, match="Write one of A, B"):
        load_conversations([{"question": "What?", "choices": choices, "answer": answer}])


def test_the_numbers_of_a_sum_are_no_options():
    assert seen(load_conversations([{"question": "3+4?", "a": 3, "b": 4, "answer": 7}]))[0][0] == ("user", "3+4?")


def answered_with(folder, **keys):
    row = chat("Hi", "Hello")
    row["messages"][0]["weight"] = 0  # a prompt is not learnt in any case
    row["messages"][1] |= keys
    return write_rows(folder / "rows.jsonl", [row])


@pytest.mark.parametrize(
    "keys",
    [{"weight": 0}, {"loss": False}, {"masked": True}, {"function_call": {"name": "f"}}, {"photo": "pear.jpg"}],
    ids=str,
)
def test_a_messages_key_that_changes_its_meaning_is_refused_until_it_is_waived(folder, keys):
    (key,) = keys
    with pytest.raises(ValueError, match=f"'{key}'.*columns="):
        load_conversations(answered_with(folder, **keys))
    assert answers(load_conversations(answered_with(folder, **keys), columns={key: None})) == ["Hello"]


def test_a_note_in_a_message_is_passed_over_aloud(folder, caplog):
    assert answers(load_conversations(answered_with(folder, timestamp=7, weight=1, tool_calls=[]))) == ["Hello"]
    assert ["'timestamp' of messages is not read" in message for message in caplog.messages] == [True]
