import pytest

from mm_models.data.load import load_conversations
from tests.data.helpers import answers, chat, qa, write_rows


@pytest.mark.parametrize("suffix", ["jsonl", "csv"])
@pytest.mark.parametrize(
    ("row", "column", "cause"),
    [
        (chat("<video>What?", "A pear.", videos=["a.mp4"]), "videos", "no video"),
        (qa(audio="a.wav"), "audio", "no sound"),
        (chat("Hi", "Hi", tools=[{"name": "look"}]), "tools", "no place for tools"),
        (chat("Hi", "Go away", label=False), "label", "marks the answer as bad"),
        ({"prompt": "Hi", "completion": "Go away", "label": 0}, "label", "marks the answer as bad"),
        (qa(kto_tag=False), "kto_tag", "marks the answer as bad"),
        ({"prompt": "What?", "completion": "A pear.", "photo": "pear.jpg"}, "photo", "seems to hold a picture"),
    ],
)
def test_a_column_that_changes_the_meaning_is_refused_until_it_is_waived(folder, suffix, row, column, cause):
    file = write_rows(folder / f"rows.{suffix}", [row])
    with pytest.raises(ValueError, match=f'{cause}.*columns={{"{column}": None}}'):
        load_conversations(file)
    assert len(load_conversations(file, columns={column: None})) == 1


@pytest.mark.filterwarnings("error")
def test_harmless_columns_are_only_listed(folder, capsys):
    rows = [qa(videos=[], label=True, id=7), qa(label=0), qa(answer="False", label=False), qa(rejected=False)]
    assert len(load_conversations(write_rows(folder / "rows.jsonl", rows))) == 4
    assert "not used: videos, label, id, rejected." in capsys.readouterr().err


@pytest.mark.parametrize("column", ["choices", "context", "input"])
def test_a_part_of_the_prompt_that_is_left_out_is_named(folder, column):
    with pytest.warns(UserWarning, match=f"will not see '{column}'"):
        load_conversations(write_rows(folder / "rows.jsonl", [qa(**{column: "pear or fig"})]))


def answered_with(folder, **keys):
    row = chat("Hi", "Hello")
    row["messages"][0]["weight"] = 0  # a prompt is not learnt in any case
    row["messages"][1] |= keys
    return write_rows(folder / "rows.jsonl", [row])


@pytest.mark.parametrize(
    "keys",
    [{"weight": 0}, {"loss": False}, {"masked": True}, {"tool_calls": [{"name": "f"}]}, {"photo": "pear.jpg"}],
    ids=str,
)
def test_a_messages_key_that_changes_its_meaning_is_refused_until_it_is_waived(folder, keys):
    (key,) = keys
    with pytest.raises(ValueError, match=f"'{key}'.*columns="):
        load_conversations(answered_with(folder, **keys))
    assert answers(load_conversations(answered_with(folder, **keys), columns={key: None})) == ["Hello"]


def test_a_note_in_a_message_is_passed_over_aloud(folder):
    with pytest.warns(UserWarning, match="'timestamp' is not read") as warned:
        assert answers(load_conversations(answered_with(folder, timestamp=7, weight=1, tool_calls=[]))) == ["Hello"]
    assert len(warned) == 1
