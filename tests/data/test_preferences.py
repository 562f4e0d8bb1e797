import json

import pytest

from mm_models.data.load import load_conversations, read_data
from mm_models.data.rows import read_prompts
from tests.data.helpers import ASKED, chat, pointing, qa, seen, sharegpt, write_rows

PROMPT, GOOD = chat("What?", "A pear.")["messages"]
BAD = {"role": "assistant", "content": "A fig."}
MARKED = PROMPT | {"content": "<image>What?"}
PREFERENCES = {
    "texts": {"prompt": "What?", "chosen": "A pear.", "rejected": "A fig."},
    "messages": {"prompt": [PROMPT], "chosen": [GOOD], "rejected": [BAD]},
    "whole conversations": {"chosen": [MARKED, GOOD], "rejected": [MARKED, BAD]},
    "whole, with no marker": {"prompt": "What?", "chosen": [PROMPT, GOOD], "rejected": [PROMPT, BAD]},
    "question": {"question": "What?", "chosen": "A pear.", "rejected": "A fig."},
    "alpaca": {"instruction": "What?", "chosen": "A pear.", "rejected": "A fig."},
    "sharegpt": sharegpt(
        "<image>What?", chosen={"from": "gpt", "value": "A pear."}, rejected={"from": "gpt", "value": "A fig."}
    ),
    "ms-swift": {"messages": [MARKED, GOOD], "rejected_response": "A fig."},
    "older ms-swift": {"query": "What?", "response": "A pear.", "rejected_response": "A fig."},
}


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
@pytest.mark.parametrize("form", PREFERENCES)
def test_every_form_of_preference(folder, form, suffix):
    file = write_rows(folder / f"rows.{suffix}", [PREFERENCES[form] | {"images": ["pear.jpg"]}])
    data = load_conversations(file)
    assert data.column_names == ["messages", "rejected"]
    assert seen(data) == [ASKED]
    assert seen([{"messages": data[0]["rejected"]}]) == [[("assistant", "A fig.")]]
    assert seen([{"messages": row.messages} for row in read_prompts(file)]) == [ASKED[:1]]
    assert load_conversations(data).to_list() == data.to_list()


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (PREFERENCES["texts"] | {"rejected": ""}, "field 'rejected': It is empty"),
        (PREFERENCES["texts"] | {"chosen": None}, "field 'chosen': It is empty"),
        (PREFERENCES["texts"] | {"rejected": [PROMPT]}, "field 'rejected': Expected one answer"),
        ({"chosen": [PROMPT, GOOD], "rejected": [PROMPT | {"content": "Who?"}, BAD]}, "only in the last answer"),
        ({"chosen": "A pear.", "rejected": "A fig."}, "no such column"),
        (qa(), "It has no rejected answer"),
        (pointing([[10, 15]]) | {"chosen": "A", "rejected": "B"}, "needs a prompt"),
    ],
)
def test_a_bad_preference_is_named(folder, row, message):
    with pytest.raises(ValueError, match=f"row 2 .*{message}"):
        load_conversations(write_rows(folder / "rows.jsonl", [PREFERENCES["texts"], row]))


def test_the_rejected_answer_counts_in_the_fingerprint(folder):
    loaded = [
        read_data(write_rows(folder / "rows.jsonl", [PREFERENCES["texts"] | {"rejected": worse}])) for worse in "AB"
    ]
    assert loaded[0].content_fingerprint != loaded[1].content_fingerprint
    assert [data.rows[0]["rejected"][0]["content"][0]["text"] for data in loaded] == ["A", "B"]


def test_rows_for_rewards_need_no_answer_and_keep_their_columns(folder):
    rows = [
        {"image": "pear.jpg", "question": "What?", "pips": 3, "weight": 1.5, "tags": {"ripe": True}},
        qa(),
        chat("<image>What?", images=["pear.jpg"]),
        {"prompt": [PROMPT], "images": ["pear.jpg"], "solution": "pear"},
    ]
    file = write_rows(folder / "rows.jsonl", rows)
    data = read_data(file, answers="optional").rows
    assert seen(data) == [ASKED[:1], ASKED, ASKED[:1], ASKED[:1]]
    assert [json.loads(columns) for columns in data["columns"]] == rows
    with pytest.raises(ValueError, match="field 'answer'"):
        load_conversations(file)
