import inspect
import json
import os
from pathlib import Path
from typing import Literal

import datasets
import pandas as pd
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from mm_models import Chat, Engine, load_conversations, run_batch
from mm_models.batch.outputs import WRITERS, arrow_type, harmless, kind_of
from mm_models.errors import InputError
from tests.batch.helpers import PICTURES, Echo, column, counts, files, table
from tests.checkpoints import FAMILIES
from tests.conversations import SMALL, TALL, WIDE
from tests.data.helpers import answers, chat, labelled, write_rows
from tests.sweeps import sweep

SCHEMA = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm"))
def test_the_command_gives_each_picture_the_answer_that_it_gets_alone(command, batch, checkpoint, alone, name):
    flags = ["--model", checkpoint(name), "--max-new-tokens", 5, "--temperature", 0, "--device", "cpu"]
    result = command("batch", "photos", "--output", "out.jsonl", "--prompt", "What?", "--batch-size", 2, *flags)
    assert result.code == 0 and result.out.startswith("Wrote out.jsonl: 3 new.\n")
    assert [(row["image"], row["answer"], row["error"]) for row in table("out.jsonl")] == [
        (str(Path(file)), alone(picture, "What?", name), None) for file, picture in PICTURES.items()
    ]
    assert "3/3 [" in result.err and "<00:00" in result.err  # the time that is left
    batch("photos", "python.jsonl", prompt="What?", model=checkpoint(name), device="cpu")
    assert table("python.jsonl") == table("out.jsonl")


def test_small_pictures_are_enlarged_as_the_checkpoint_says(batch, checkpoint, tiny, monkeypatch):
    settings, submit = [], Engine.submit

    def watched(engine, *messages, **options):
        settings.append(engine.processor.settings)
        return submit(engine, *messages, **options)

    monkeypatch.setattr(Engine, "submit", watched)
    batch("photos/more", "out.csv", model=checkpoint("smolvlm"), device="cpu")
    assert settings[-1] == tiny("smolvlm")[1].settings


@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_the_inputs_columns_stay_and_a_bad_row_stops_nothing(batch, alone, caplog, suffix):
    Path("cut.png").write_bytes(Path("photos/a.png").read_bytes()[:200])
    images = ["photos/a.png", "gone.png", "cut.png", "photos/a.png", "photos/b é.png"]
    asked = ["What?", "What?", "What?", "word " * 50_000, "Who?"]
    rows = [{"id": f"00{n}", "image": images[n], "question": asked[n], "answer": "Gold"} for n in range(5)]
    assert counts(batch(write_rows(Path("rows.csv"), rows), f"new/out.{suffix}")) == (2, 0, 3)
    assert "rows.csv, row 2 (line 3): " in caplog.text
    found = table(f"new/out.{suffix}")
    assert list(found[0]) == ["image", "id", "question", "input_answer", "answer", "finish_reason", "error"]
    assert [(row["id"], row["image"], row["input_answer"]) for row in found] == [
        (row["id"], row["image"], "Gold") for row in rows
    ]
    shown = harmless if suffix == "csv" else str
    assert [found[0]["answer"], found[4]["answer"]] == [shown(alone(WIDE, "What?")), shown(alone(TALL, "Who?"))]
    for row, cause in zip(found[1:4], ["no such file", "truncated", "context"], strict=True):
        assert cause in row["error"] and not row["answer"] and not row["finish_reason"]


def test_conversations_lose_their_last_answer_and_text_needs_no_picture(batch, alone):
    rows = [chat("<image>What?", "Gold", images=["photos/a.png"]), {"prompt": "Hello", "tags": ["x"]}]
    batch(write_rows(Path("rows.jsonl"), rows), "out.jsonl", system="Be brief.")
    assert column("out.jsonl") == [alone(WIDE, "What?", system="Be brief."), alone([], "Hello", system="Be brief.")]
    assert column("out.jsonl", "tags") == [None, ["x"]]


def test_pictures_inside_parquet(batch, alone):
    Path("pics").mkdir()
    WIDE.save("pear.jpg", "PNG")
    TALL.save("pics/plum.png")
    labelled(Path()).to_parquet("rows.parquet")
    batch("rows.parquet", "out.jsonl")
    assert column("out.jsonl", "label") == ["pear", "plum"] and column("out.jsonl") == [alone(WIDE), alone(TALL)]


@pytest.mark.parametrize("container", [list, pd.DataFrame, datasets.Dataset.from_list])
def test_data_in_memory_is_answered_and_resumed(batch, alone, capsys, container):
    rows = [{"id": 1, "image": WIDE, "prompt": "What?"}, {"id": 2, "image": None, "prompt": "Hello"}]
    result = batch(container(rows), Path("out.jsonl"))
    assert (result.output, result.new, capsys.readouterr().out) == (Path("out.jsonl"), 2, "")
    rows.append({"id": 3, "image": SMALL, "prompt": "What?"})
    assert counts(batch(container(rows), "out.jsonl")) == (1, 2, 0)
    assert column("out.jsonl", "id") == [1, 2, 3]
    assert column("out.jsonl") == [alone(WIDE, "What?"), alone([], "Hello"), alone(SMALL, "What?")]


def test_each_row_samples_with_its_own_seed_whatever_the_batch(batch):
    write_rows(Path("rows.jsonl"), [{"image": "photos/a.png"}] * 4)
    batch("rows.jsonl", "together.jsonl", temperature=1.5, seed=7)
    batch("rows.jsonl", "singly.jsonl", temperature=1.5, seed=8, max_batch_size=1)
    assert len(set(column("together.jsonl"))) == 4
    assert column("together.jsonl")[1:] == column("singly.jsonl")[:3]


def test_the_engines_limits_reach_it(batch, monkeypatch):
    seen = []
    monkeypatch.setattr("mm_models.batch.workers.Engine", lambda *pair, **limits: seen.append(limits) or Echo())
    limits = {"max_batch_size": 3, "max_num_batched_tokens": 64, "kv_memory": 2**24}
    batch("photos", "chosen.csv", **limits)
    batch("photos", "default.csv")
    assert seen == [limits, dict.fromkeys(limits)]


class Verdict(pydantic.BaseModel, extra="forbid"):
    ok: Literal[True, False]


@pytest.mark.parametrize("schema", [SCHEMA, Verdict, json.dumps(SCHEMA), Path("schema.json")], ids=type)
def test_answers_follow_a_schema_and_cut_json_is_an_error(batch, schema):
    Path("schema.json").write_text(json.dumps(SCHEMA))
    with pytest.raises(InputError, match="None of the 3"):
        batch("photos", "out.jsonl", json_schema=schema, max_new_tokens=2)
    for row in table("out.jsonl"):
        assert (row["answer"], row["finish_reason"]) == (None, "length") and "Raise that limit" in row["error"]
    assert batch("photos", "out.jsonl", json_schema=schema, max_new_tokens=40).new == 3
    assert all(answer in ({"ok": True}, {"ok": False}) for answer in column("out.jsonl"))
    assert column("out.jsonl", "finish_reason") == ["stop"] * 3


def test_text_files_go_beside_the_pictures_and_the_users_own_stay(batch, echo, caplog):
    Path("photos/more/c.txt").write_text("Mine.")
    Path("photos/notes.json").write_text("{}")
    TALL.save("photos/a.bmp")
    Path("photos/broken.jpg").write_text("text")
    echo.hooks[3] = lambda: Path("photos/b é.txt").write_text("Written meanwhile.")
    assert counts(batch("photos", ".txt")) == (2, 2, 1) and "broken.jpg" in caplog.text
    written = {file.name: file.read_text() for file in Path("photos").rglob("*.txt")}
    assert written == {"a.bmp.txt": "1\n", "a.png.txt": "2\n", "b é.txt": "Written meanwhile.", "c.txt": "Mine."}
    assert batch("photos", ".txt", overwrite=True).new == 4
    assert Path("photos/more/c.txt").read_text() == "7\n"


def test_captions_can_be_learnt(batch, echo):
    batch("photos", ".txt")
    assert answers(load_conversations("photos", task="caption")) == ["1", "2", "3"]


def test_outputs_inside_the_folder_are_not_input(batch, echo):
    for output in ("photos/one.csv", "photos/two.jsonl", "photos/two.jsonl"):
        batch("photos", output, prompt=output)
        assert len(table(output)) == 3
    write_rows(Path("photos/metadata.csv"), [{"file_name": "a.png", "kind": "wide"}])
    batch("photos", "listed.jsonl")
    assert column("listed.jsonl", "kind") == ["wide"]
    assert batch("photos", "all.jsonl", pictures=True).new == 3


@pytest.mark.skipif(os.uname().sysname != "Linux", reason="other systems refuse such a name")
@pytest.mark.parametrize("suffix", ["jsonl", "csv", "parquet"])
def test_odd_file_names_stop_nothing(batch, echo, caplog, suffix):
    for name in (os.fsdecode(b"caf\xe9.png"), "=cmd\x1b[2J.png"):
        Path("photos", name).write_text("text")
    assert counts(batch("photos", f"out.{suffix}")) == (3, 0, 2)
    assert caplog.messages and "\x1b[2J" not in "".join(caplog.messages)
    assert column(f"out.{suffix}", "image")[0] == "'" * (suffix == "csv") + "=cmd\x1b[2J.png"


def test_formulas_stay_text_and_numbers_stay_numbers(tmp_path):
    formulas = ["=1+1", "+A1", "-2+3", "@SUM(A1)", " =1", "\t=1", "\n=1", "＝1"]  # noqa: RUF001
    plain = ["-5", "+1.5e3", "a=b", 'He said "=1",\nand left']
    WRITERS[".csv"](tmp_path / "out.csv", {"=name": {"str"}}, ({"=name": cell} for cell in formulas + plain))
    assert column(tmp_path / "out.csv", "'=name") == [f"'{cell}" for cell in formulas] + plain


@given(st.lists(st.none() | st.booleans() | st.integers() | st.floats(-1e9, 1e9) | st.text("ab"), min_size=1))
def test_parquet_loses_no_value_of_a_mixed_column(tmp_path_factory, values):
    file = tmp_path_factory.getbasetemp() / "mixed.parquet"
    WRITERS[".parquet"](file, {"x": arrow_type(set(map(kind_of, values)))}, ({"x": value} for value in values))
    assert all(found in (value, json.dumps(value)) for found, value in zip(column(file, "x"), values, strict=True))


@pytest.mark.parametrize(
    ("data", "output", "keywords", "complaint"),
    [
        ("absent/folder/here", "out.csv", {}, "no file or folder"),
        ("photos", "out.xlsx", {}, "ends in .jsonl, .csv, .parquet"),
        ("photos", "captions.txt", {}, "just .txt"),
        ("photos", "out", {}, "`max_new_tokens` is for answers"),
        ("photos", "out.csv", {"steps": 3}, "`steps` is for drawing"),
        ("photos", "out.csv", {"think": True}, "no think mode"),
        ("photos", "out.csv", {"workers": 2}, "is for `ray`"),
        ("photos", "out.csv", {"ray": "auto"}, "`ray` needs a model's name"),
        ("photos", "out.csv", {"bits": 8}, "`bits` needs a model's name"),
        ("photos", "out.csv", {"revision": "main"}, "`revision` cannot apply"),
        ("photos", "out.csv", {"json_schema": "{"}, "not valid JSON"),
        ("rows.csv", "rows.csv", {}, "is the input"),
        ("rows.csv", ".txt", {}, "no picture or folder"),
        ([{"image": "photos/a.png"}], ".txt", {}, "no picture or folder"),
        ("rows.csv", "new/out.csv", {}, "No row can be answered"),
        ("rows.csv", "out.csv", {"columns": {"image": "absent"}}, "'absent'"),
        ("photos", "rows.csv", {}, "rows.csv exists"),
    ],
    ids=str,
)
def test_a_mistake_is_named_before_the_weights_load_and_changes_no_file(
    batch, monkeypatch, data, output, keywords, complaint
):
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    Path("rows.csv").write_text("photo,price\nphotos/a.png,3\n")
    before = files()
    with pytest.raises((InputError, OSError), match=complaint):
        batch(data, output, **keywords)
    assert files() == before


def test_the_command_names_its_flags(command):
    assert "--steps is for drawing" in command("batch", "photos", "--output", "out.csv", "--steps", 3).code
    assert "--guidance is for drawing" in command("batch", "photos", "--output", "out.csv", "--guidance", 0).code


@pytest.mark.parametrize(("schema", "output"), [({"type": "colour"}, "out.csv"), ({"type": {}}, "out.parquet")])
def test_a_schema_that_cannot_be_enforced_ends_the_run(batch, schema, output):
    before = files()
    with pytest.raises(InputError, match="cannot be enforced"):
        batch("photos", output, json_schema=schema)
    assert files() == before


def test_too_many_pictures_are_refused_before_any_is_read_by_every_route(batch, command, checkpoint, tiny):
    absent, complaint = ["gone.png"] * 300, "300 pictures, but the limit is 256"
    with pytest.raises(InputError, match=complaint):
        batch(write_rows(Path("rows.jsonl"), [{"images": absent}]), "out.csv")
    assert complaint in command("ask", "What?", *absent, "--model", checkpoint("mllama")).code
    assert complaint in command("chat", *absent, "--model", checkpoint("mllama")).code
    with pytest.raises(ValueError, match=complaint):
        Chat(*tiny("mllama")).ask("What?", absent)


def test_ask_on_a_folder_points_to_batch(command, monkeypatch):
    monkeypatch.delattr(Chat, "stream")
    assert "mm-models batch photos --prompt 'What is it?' --output" in command("ask", "What is it?", "photos").code


def test_each_page_of_a_tiff_and_each_unreadable_picture_has_a_row(batch, alone):
    pages = [picture.copy() for picture in (WIDE, TALL, SMALL)]
    Path("scans").mkdir()
    pages[0].save("scans/a.tif", save_all=True, append_images=pages[1:])
    Path("scans/b.dng").write_bytes(b"raw")
    assert counts(batch("scans", "out.jsonl")) == (3, 0, 1)
    *answered, raw = table("out.jsonl")
    assert [(row["image"], row["page"], row["answer"]) for row in answered] == [
        ("a.tif", number, alone(page)) for number, page in enumerate(pages, 1)
    ]
    assert raw["image"] == "b.dng" and "Convert it" in raw["error"]


@pytest.mark.parametrize("name", ["text", "questions"])
def test_a_column_that_may_hold_the_question_is_asked_or_refused(batch, alone, name):
    rows = [{"image": "photos/a.png", name: "Is there a pear?"}]
    with pytest.raises(InputError, match=f'"question": "{name}"'):
        batch(rows, "out.jsonl")
    batch(rows, "out.jsonl", columns={"question": name})
    assert column("out.jsonl") == [alone(WIDE, "Is there a pear?")]


def test_choices_reach_the_model_and_the_table(batch, alone):
    batch([{"image": "photos/a.png", "question": "Which?", "choices": ["pear", "fig"]}], "out.jsonl")
    asked = "Which?\nA. pear\nB. fig\nAnswer with the option's letter."
    assert column("out.jsonl") == [alone(WIDE, asked)] and column("out.jsonl", "choices") == [["pear", "fig"]]


def test_every_keyword_has_its_entry_under_args():
    entries = inspect.getdoc(run_batch).partition("Args:")[2]
    assert [name for name in inspect.signature(run_batch).parameters if f"\n    {name}: " not in entries] == []
