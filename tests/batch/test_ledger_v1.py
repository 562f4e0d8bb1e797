"""release/batch_v1.zip holds three runs of c89624b on a CPU, with the keywords below. One was interrupted."""

import os
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest

from mm_models import run_batch
from mm_models.batch.ledger import open_ledger
from mm_models.errors import InputError
from tests.batch.helpers import column, counts, files, table

ARCHIVE = Path(__file__).parents[1] / "release" / "batch_v1.zip"
FINISHED = {"data": "photos", "output": "finished.csv", "model": "tiny/smolvlm", "max_new_tokens": 4, "temperature": 0}
INTERRUPTED = {
    "data": "rows.jsonl",
    "output": "interrupted.jsonl",
    "model": "tiny/smolvlm",
    "temperature": 1,
    "columns": {"image": "photo"},
    "json_schema": {"type": "integer", "minimum": 0, "maximum": 999},
}
DRAWN = {"data": "prompts.txt", "output": "drawn", "model": "tiny/janus_pro_hf", "seed": 3, "guidance": 2}


@pytest.fixture(autouse=True)
def released(tmp_path, monkeypatch, hub):
    shutil.unpack_archive(ARCHIVE, tmp_path / "work")
    monkeypatch.chdir(tmp_path / "work")
    for picture in Path("photos").iterdir():
        os.utime(picture, (1.7e9, 1.7e9))
    hub("smolvlm", "a" * 40)


def test_the_migration_keeps_the_settings_and_every_answer():
    with open_ledger(Path(".interrupted.jsonl.batch")) as ledger:
        assert all(ledger.settings[name] == INTERRUPTED[name] for name in ("model", "columns", "json_schema"))
        assert [answer for (answer,) in ledger.sql("SELECT answer FROM v1_answers")] == ["7", "0"]


def test_a_finished_run_opens_whole(echo, caplog):
    before = table("finished.csv")
    for _ in ("migrating", "migrated"):
        assert counts(run_batch(**FINISHED)) == (0, 4, 0)
        assert table("finished.csv") == [row | {"finish_reason": ""} for row in before]
    assert caplog.text.count("earlier release") == 1
    Path("photos/a.png").unlink()
    assert run_batch(**FINISHED).removed == 1 and column("finished.csv")[-1] == before[0]["answer"]


def test_a_higher_limit_redoes_the_answers_that_may_have_been_cut(echo):
    assert run_batch(**FINISHED | {"max_new_tokens": 9}).new == 4


def test_an_interrupted_run_resumes():
    assert counts(run_batch(**INTERRUPTED)) == (1, 2, 0)
    assert column("interrupted.jsonl")[:2] == [7, 0]
    assert column("interrupted.jsonl", "finish_reason") == [None, None, "stop"]


def test_drawings_are_kept(hub):
    hub("janus_pro_hf", "a" * 40)
    before = Path("drawn/000002.png").read_bytes()
    Path("prompts.txt").write_text("a pear\na fig\na plum\n")
    with pytest.raises(InputError, match="had `best_of` None, not 2"):
        run_batch(**DRAWN, best_of=2)
    assert counts(run_batch(**DRAWN)) == (1, 2, 0) and Path("drawn/000002.png").read_bytes() == before
    assert counts(run_batch(**DRAWN, best_of=1)) == (0, 3, 0)


def test_a_table_whose_rows_cannot_all_be_found_is_not_replaced(echo):
    answers = column("finished.csv")
    Path("photos/a.png").rename("a.png")
    before = files()
    with pytest.raises(InputError, match="rename that table"):
        run_batch(**FINISHED)
    assert files() == before
    Path("finished.csv").rename("earlier.csv")
    assert counts(run_batch(**FINISHED)) == (0, 3, 0)
    Path("a.png").rename("photos/a.png")
    assert counts(run_batch(**FINISHED)) == (0, 4, 0) and column("finished.csv") == answers


def test_a_later_version_is_refused():
    with closing(sqlite3.connect(".finished.csv.batch")) as database:
        database.execute("PRAGMA user_version = 3")
    with pytest.raises(InputError, match="A later mm_models"):
        run_batch(**FINISHED)
