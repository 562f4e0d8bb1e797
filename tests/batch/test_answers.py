import json
import os
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_models import Chat, load_conversations
from mm_models.batch.writers import WRITERS, harmless, kind_of
from tests.batch.helpers import PICTURES, column, table
from tests.checkpoints import FAMILIES
from tests.conversations import TALL, WIDE
from tests.data.helpers import answers, chat, labelled, write_rows

SCHEMA = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}


@pytest.mark.parametrize("name", FAMILIES)
def test_each_picture_gets_the_answer_that_it_gets_alone(batch, alone, name):
    size = ["--longest-edge", 64] if name == "smolvlm" else []  # or a CPU would not enlarge
    result = batch("photos", "out.jsonl", "--prompt", "What?", *size, model=name)
    assert (result.code, result.out) == (0, "Wrote out.jsonl: 3 new.\n")
    assert table("out.jsonl") == [
        {"image": str(Path(file)), "answer": alone(picture, "What?", name), "error": None}
        for file, picture in PICTURES.items()
    ]
    assert "3/3 [" in result.err and "<00:00" in result.err  # the time that is left


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_inputs_columns_stay_and_a_bad_row_stops_nothing(batch, alone, suffix):
    Path("cut.png").write_bytes(Path("photos/a.png").read_bytes()[:200])
    images = ["photos/a.png", "gone.png", "cut.png", "photos/a.png", "photos/b é.png"]
    asked = ["What?", "What?", "What?", "word " * 50_000, "Who?"]
    rows = [{"id": f"00{n}", "image": images[n], "question": asked[n], "answer": "Gold"} for n in range(5)]
    result = batch(write_rows(Path("rows.csv"), rows), f"new/out.{suffix}")
    assert result.code == 0 and "2 new, 3 failed" in result.out and "rows.csv, row 2 (line 3): " in result.err
    found = table(f"new/out.{suffix}")
    assert list(found[0]) == ["image", "id", "question", "input_answer", "answer", "error"]
    assert [(row["id"], row["image"], row["input_answer"]) for row in found] == [
        (row["id"], row["image"], "Gold") for row in rows
    ]
    shown = harmless if suffix == "csv" else str
    assert [found[0]["answer"], found[4]["answer"]] == [shown(alone(WIDE, "What?")), shown(alone(TALL, "Who?"))]
    for row, cause in zip(found[1:4], ["no such file", "truncated", "context"], strict=True):
        assert cause in row["error"] and not row["answer"]


def test_conversations_lose_their_last_answer_and_text_needs_no_picture(batch, alone):
    rows = [chat("<image>What?", "Gold", images=["photos/a.png"]), {"prompt": "Hello", "tags": ["x"]}]
    assert batch(write_rows(Path("rows.jsonl"), rows), "out.jsonl", "--system", "Be brief.").code == 0
    assert column("out.jsonl") == [alone(WIDE, "What?", system="Be brief."), alone([], "Hello", system="Be brief.")]
    assert column("out.jsonl", "tags") == [None, ["x"]]


def test_pictures_inside_parquet(batch, alone):
    Path("pics").mkdir()
    WIDE.save("pear.jpg", "PNG")
    TALL.save("pics/plum.png")
    labelled(Path()).to_parquet("rows.parquet")
    assert batch("rows.parquet", "out.jsonl").code == 0
    assert [(row["label"], row["answer"]) for row in table("out.jsonl")] == [
        ("pear", alone(WIDE)),
        ("plum", alone(TALL)),
    ]


def test_each_row_samples_with_its_own_seed_whatever_the_batch(batch):
    write_rows(Path("rows.jsonl"), [{"image": "photos/a.png"}] * 4)
    batch("rows.jsonl", "together.jsonl", "--temperature", 1.5, "--seed", 7)
    batch("rows.jsonl", "singly.jsonl", "--temperature", 1.5, "--seed", 8, "--batch-size", 1)
    assert len(set(column("together.jsonl"))) == 4
    assert column("together.jsonl")[1:] == column("singly.jsonl")[:3]


def test_answers_follow_a_schema_or_are_errors(batch):
    Path("schema.json").write_text(json.dumps(SCHEMA | {"additionalProperties": False}))
    assert batch("photos", "out.jsonl", "--json-schema", "schema.json", "--max-new-tokens", 40).code == 0
    assert all(json.loads(answer) in ({"ok": True}, {"ok": False}) for answer in column("out.jsonl"))
    assert "None of the 3" in batch("photos", "cut.jsonl", "--json-schema", "schema.json", "--max-new-tokens", 2).code
    assert all("Raise that limit" in error for error in column("cut.jsonl", "error"))


def test_text_files_go_beside_the_pictures_and_the_users_own_stay(batch, alone):
    Path("photos/more/c.txt").write_text("Mine.")
    Path("photos/notes.json").write_text("{}")
    TALL.save("photos/a.bmp")
    Path("photos/broken.jpg").write_text("text")
    result = batch("photos", ".txt")
    assert "3 new, 1 kept from before, 1 failed" in result.out and "broken.jpg" in result.err
    written = {file.name: file.read_bytes().decode() for file in Path("photos").rglob("*.txt")}
    wide, tall = alone(WIDE) + "\n", alone(TALL) + "\n"
    assert written == {"a.png.txt": wide, "a.bmp.txt": tall, "b é.txt": tall, "c.txt": "Mine."}
    assert "4 new" in batch("photos", ".txt", "--overwrite").out
    assert Path("photos/more/c.txt").read_bytes().decode() == alone(PICTURES["more/c.png"]) + "\n"


def test_captions_can_be_learnt(batch, alone):
    batch("photos", ".txt", "--prompt", "What?")
    assert answers(load_conversations("photos", "caption")) == [alone(p, "What?").strip() for p in PICTURES.values()]


def test_outputs_inside_the_folder_are_not_input(batch):
    for output in ("photos/one.csv", "photos/two.jsonl", "photos/two.jsonl"):
        assert batch("photos", output, "--prompt", output).code == 0
        assert len(table(output)) == 3
    write_rows(Path("photos/metadata.csv"), [{"file_name": "a.png", "kind": "wide"}])
    assert "metadata.csv" in batch("photos", "listed.jsonl").err and column("listed.jsonl", "kind") == ["wide"]
    assert batch("photos", "all.jsonl", "--pictures").code == 0 and len(table("all.jsonl")) == 3


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_odd_file_names_stop_nothing(batch, suffix):
    for name in (os.fsdecode(b"caf\xe9.png"), "=cmd\x1b[2J.png"):
        Path("photos", name).write_text("text")
    result = batch("photos", f"out.{suffix}")
    assert "3 new, 2 failed" in result.out and "\x1b[2J" not in result.err
    assert column(f"out.{suffix}", "image")[0] == "'" * (suffix == "csv") + "=cmd\x1b[2J.png"


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\n=1", "＝1"]  # noqa: RUF001
    plain = ["-5", "+1.5e3", "a=b", 'He said "=1",\nand left']
    WRITERS[".csv"](tmp_path / "out.csv", {"=name": {"str"}}, ({"=name": cell} for cell in formulas + plain))
    assert column(tmp_path / "out.csv", "'=name") == [f"'{cell}" for cell in formulas] + plain


@given(st.lists(st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab"), min_size=1))
def test_parquet_loses_no_value_of_a_mixed_column(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "mixed.parquet"
    WRITERS[".parquet"](file, {"x": set(map(kind_of, values))}, ({"x": value} for value in values))
    assert all(found in (value, json.dumps(value)) for found, value in zip(column(file, "x"), values, strict=True))


@pytest.mark.parametrize(
    ("arguments", "complaint"),
    [
        (["absent/folder/here", "out.csv"], "no file or folder"),
        (["photos", "out.xlsx"], "ends in .jsonl, .csv, .parquet"),
        (["photos", "captions.txt"], "just .txt"),
        (["photos", "out"], "--max-new-tokens is for answers"),
        (["photos", "out.csv", "--steps", 3], "--steps is for drawing"),
        (["photos", "out.csv", "--think"], "no think mode"),
        (["photos", "out.csv", "--workers", 2], "is for --ray"),
        (["photos", "out.csv", "--json-schema", "{"], "not valid JSON"),
        (["rows.csv", "rows.csv"], "is the input"),
        (["rows.csv", ".txt"], "not a picture or a folder"),
        (["rows.csv", "new/out.csv"], "No row can be answered"),
        (["rows.csv", "out.csv", "--column", "image=absent"], "'absent'"),
        (["photos", "rows.csv"], "rows.csv exists"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_the_weights_load_and_changes_no_file(batch, monkeypatch, arguments, complaint):
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    Path("rows.csv").write_text("photo,price\nphotos/a.png,3\n")
    before = {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")}
    assert complaint in batch(*arguments).code
    assert {file: file.is_file() and file.read_bytes() for file in Path().rglob("*")} == before


def test_a_schema_that_cannot_be_enforced_ends_the_run(batch):
    assert "cannot be enforced" in batch("photos", "out.csv", "--json-schema", '{"type": "colour"}').code
    assert not list(Path().glob("out.csv*"))
    assert batch("photos", "out.csv").code == 0


def test_too_many_pictures_are_refused_before_any_is_read_by_every_route(batch, command, checkpoint, tiny):
    absent, complaint = ["gone.png"] * 300, "300 pictures, but the limit is 256"
    assert complaint in batch(write_rows(Path("rows.jsonl"), [{"images": absent}]), "out.csv").err
    assert complaint in command("ask", "What?", *absent, "--model", checkpoint("mllama")).code
    assert complaint in command("chat", *absent, "--model", checkpoint("mllama")).code
    with pytest.raises(ValueError, match=complaint):
        Chat(*tiny("mllama")).ask("What?", absent)


def test_ask_on_a_folder_points_to_batch(command, monkeypatch):
    monkeypatch.delattr(Chat, "stream")
    assert "mm-models batch photos --prompt 'What is it?' --output" in command("ask", "What is it?", "photos").code
