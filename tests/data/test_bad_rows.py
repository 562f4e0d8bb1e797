import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from mm_models.data.load import load_conversations
from tests.data.helpers import ROWS, chat, load, pointing, qa, seen, write, write_rows


@pytest.mark.parametrize(
    ("row", "field", "cause"),
    [
        (qa(image="gone.jpg"), "image", r"gone\.jpg: there is no such file"),
        (qa(image="cut.jpg"), "image", r"cut\.jpg.*[Tt]runcated"),
        (qa(image="rows.jsonl"), "image", "not a picture"),
        (qa(image="pics"), "image", "pics"),
        (qa(image=True), "image", "Expected a picture"),
        (qa(image=None), "image", "empty"),
        (qa(image=[]), "image", "empty"),
        (qa(answer=" "), "answer", "empty"),
        (qa(answer=float("nan")), "answer", "empty"),
        (qa(question=None), "question", "empty"),
        (qa(answer=["a", "b"]), "answer", "Expected text, but got list"),
        (qa(answer="\ud800"), "answer", "not valid Unicode"),
        ({"photo": "pear.jpg", "question": "What?", "answer": "A pear."}, "image", "no such column.*'photo'"),
        (chat("<image><image>", "Two", images=["pear.jpg"]), "images", "2 <image> marker.*1 picture"),
        (chat("What?", "A pear.", images=["pear.jpg"]), "images", "0 <image> marker.*1 picture"),
        (chat("<image>", "A pear."), "messages", "1 <image> marker.*0 picture"),
        (chat("<image>", "A pear.", images=[None]), "images", "Expected a picture"),
        (chat("Hi"), "messages", "no answer"),
        (chat(), "messages", "no answer"),
        (chat("Hi", ""), "messages", "Message 2, the answer, is empty"),
        (chat("Hi", None), "messages", "no 'content' in message 2"),
        (chat([{"type": "imgae"}], "Hi"), "messages", "'imgae'"),
        (chat([{"type": "image", "base64": ["a"]}], "Hi"), "messages", "base64"),
        (chat([{"type": "image", "path": "gone.jpg"}], "Hi"), "messages", r"gone\.jpg"),
        ({"messages": "Hi there"}, "messages", "Expected a list"),
        ({"messages": ["Hi"]}, "messages", "Expected a dict"),
        ({"messages": [{"role": "assistant", "content": "Hi"}]}, "messages", "no user message"),
        ({"conversations": [{"from": "bot", "value": "Hi"}]}, "conversations", "Unknown role 'bot'"),
        ({"source": "pear.jpg", "instruction": "Go", "target": ["pear.jpg"] * 2}, "target", "one picture"),
        ({"source": "pear.jpg", "target": "pear.jpg"}, "instruction", "no such column"),
        (pointing([[41, 5]]), "points", r"\(41, 5\) is outside the picture, which is 40x20"),
        (pointing([[1, 2, 3]]), "points", "Expected points"),
        (pointing([[True, None]]), "points", "Expected points"),
        (pointing(None), "points", "empty"),
    ],
)
def test_a_bad_row_is_named_by_file_row_and_field(folder, cache, row, field, cause):
    (folder / "cut.jpg").write_bytes((folder / "pear.jpg").read_bytes()[:-200])
    with pytest.raises(ValueError, match=rf"rows\.jsonl, row 2 \(line 2\), field '{field}': .*{cause}"):
        load(write_rows(folder / "rows.jsonl", [qa(), row, qa()]))
    assert not list(cache.iterdir())


def test_unknown_columns_are_listed(folder):
    with pytest.raises(ValueError, match=r"row 1 \(line 2\): The columns \['a', 'b'\] fit none"):
        load_conversations(write(folder / "rows.csv", "a,b\n1,2"))


def test_bad_rows_are_reported_together_up_to_a_limit(folder):
    rows = [qa()] * 100 + [qa(image=f"{number}.jpg") for number in range(100)]
    with pytest.raises(ValueError, match=r"(?s)row 101 .*row 120 .*Stopped checking after 20 bad rows") as error:
        load_conversations(write_rows(folder / "rows.csv", rows))
    assert len(str(error.value).splitlines()) == 21


json_values = st.recursive(
    st.sampled_from([None, True, 3, "", "pear.jpg", "<image>", "user", "assistant", "image", "text", "[", "[]", "\0"]),
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(
            st.sampled_from(["role", "content", "type", "url", "path", "bytes", "x", "y"]), inner, max_size=3
        )
    ),
    max_leaves=6,
)


@settings(
    derandomize=True, deadline=None, max_examples=150, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.sampled_from([(row, name) for row in ROWS for name in row]), json_values)
def test_any_value_in_any_field_is_read_or_named(folder, place, value):
    row, name = place
    try:
        data = load(write_rows(folder / "rows.jsonl", [row | {name: value}]), "caption")
    except ValueError as error:
        assert "rows.jsonl, row 1 (line 1)" in str(error)
    else:
        assert seen(data)[0][-1][0] == "assistant"


@pytest.mark.parametrize(
    "image", ["\x1b]0;title\x07\x9b2J.jpg", "QUJD" * 50_000, "data:image/png;base64," + "QUJD" * 50_000], ids=len
)
def test_an_error_is_short_and_holds_no_escape_codes(folder, image):
    with pytest.raises(ValueError, match="field 'image'") as error:
        load_conversations(write_rows(folder / "rows.jsonl", [qa(image=image)]))
    assert str(error.value).isprintable() and len(str(error.value)) < 700
