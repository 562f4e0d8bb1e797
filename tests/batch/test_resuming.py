import os
import shutil
import subprocess
import sys
import time
import tracemalloc
from pathlib import Path

import pytest

from mm_models.batch.answers import AnswerJob
from mm_models.batch.jobs import Outcome
from mm_models.batch.ledger_v1 import open_ledger
from mm_models.data.folders import ledger_of
from tests.batch.helpers import column, questions, table
from tests.conversations import SMALL, TALL
from tests.data.helpers import write_rows


class Echo:
    """Stands in for the model, and stops the run after so many rows."""

    def __init__(self, limit=None):
        self.limit = limit

    def __call__(self, rows):
        for done, row in enumerate(rows):
            if done == self.limit:
                raise KeyboardInterrupt
            yield Outcome(f"{row.number} " * 100)

    def close(self):
        pass


@pytest.fixture
def interrupted(batch, monkeypatch):
    def interrupted(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(AnswerJob, "start", lambda _: Echo(limit=2))
            assert batch(*arguments).code == 130

    return interrupted


@pytest.mark.slow
def test_after_sigkill_the_same_command_goes_on(command, checkpoint):
    write_rows(Path("rows.jsonl"), questions(60) * 2)
    arguments = ["batch", "rows.jsonl", "--model", str(checkpoint("mllama")), "--device", "cpu", "--temperature", "1"]
    arguments += ["--max-new-tokens", "8", "--batch-size", "2", "--output"]
    with subprocess.Popen([sys.executable, "-m", "mm_models", *arguments, "out.jsonl"]) as process:
        draft = Path("out.jsonl.part")
        while process.poll() is None and not (draft.exists() and draft.read_bytes().count(b"\n") >= 10):
            time.sleep(0.005)
        process.kill()
    written = draft.read_bytes().count(b"\n")
    result = command(*arguments, "out.jsonl")
    kept = int(result.out.split()[4])
    assert written <= kept < 120 and f"{120 - kept} new, {kept} kept" in result.out
    command(*arguments, "whole.jsonl")
    assert table("out.jsonl") == table("whole.jsonl") and column("out.jsonl", "id") == [*range(60)] * 2
    assert not draft.exists()


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", ".txt"])
@pytest.mark.parametrize("flags", [[], ["--overwrite"]], ids=str)
def test_an_interrupted_run_answers_only_the_rest(batch, interrupted, output, flags):
    interrupted("photos", output, *flags)
    assert not Path(output).exists()
    assert "1 new, 2 kept" in batch("photos", output, *flags).out
    kept = [Path("photos/a.txt").read_text()] if output == ".txt" else column(output)
    assert kept[0].startswith("1 1 1")


@pytest.mark.parametrize(
    "other",
    [
        ["--prompt", "Who?"],
        ["--system", "Be brief."],
        ["--max-new-tokens", 6],
        ["--temperature", 0.5],
        ["--seed", 1],
        ["--dtype", "bfloat16"],
        ["--bits", 8],
        ["--longest-edge", 32],
        ["--json-schema", "{}"],
        ["--split", "train"],
        ["--column", "videos="],
    ],
    ids=lambda other: other[0],
)
def test_other_settings_are_refused_and_lose_nothing(batch, interrupted, other):
    interrupted("photos", "out.csv")
    assert f"had {other[0]} " in batch("photos", "out.csv", *other).code
    with open_ledger(ledger_of(Path("out.csv"))) as ledger:
        assert ledger.has_answers


def test_another_input_or_model_is_refused_but_another_batch_size_is_not(batch, checkpoint):
    model = ["--model", shutil.copytree(checkpoint("mllama"), "model")]
    batch("photos", "out.csv", *model)
    assert "'photos', not" in batch("photos/more", "out.csv", *model).code
    assert "had --model" in batch("photos", "out.csv", model="smolvlm").code
    assert "3 kept" in batch("./photos/", "out.csv", *model, "--batch-size", 2).out
    os.utime(next(Path("model").glob("*.safetensors")), (2e9, 2e9))  # trained again
    assert "saved 2033" in batch("photos", "out.csv", *model).code
    assert "3 new" in batch("photos", "out.csv", *model, "--overwrite").out


def test_a_second_run_answers_what_is_new_changed_or_failed(batch, alone):
    Path("photos/d.png").write_text("half a download")
    assert "3 new, 1 failed" in batch("photos", "out.jsonl").out
    for name in ("0.png", "a.png", "d.png"):
        SMALL.save(f"photos/{name}")
    assert "3 new, 2 kept" in batch("photos", "out.jsonl").out
    assert column("out.jsonl") == [alone(picture) for picture in (SMALL, SMALL, TALL, SMALL, SMALL)]


def test_a_finished_run_loads_no_model_even_in_a_moved_folder(batch, monkeypatch):
    Path("work").mkdir()
    Path("photos").rename("work/photos")
    batch("work/photos", "work/out.csv")
    Path("work").rename("moved")
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    assert "3 kept" in batch("moved/photos", "moved/out.csv").out


def test_an_edited_output_is_kept_and_a_deleted_one_is_made_afresh(batch):
    batch("photos", "out.csv")
    Path("out.csv").write_text("my corrections")
    assert "out.csv exists" in batch("photos", "out.csv").code and Path("out.csv").read_text() == "my corrections"
    Path("out.csv").unlink()
    assert "3 new" in batch("photos", "out.csv", "--prompt", "Who?").out


def test_two_runs_cannot_share_an_output(batch):
    with open_ledger(ledger_of(Path("out.csv"))):
        assert "Another run" in batch("photos", "out.csv").code


@pytest.mark.parametrize("suffix", ["jsonl", "parquet"])
def test_memory_does_not_grow_with_the_rows(batch, monkeypatch, suffix):
    monkeypatch.setattr(AnswerJob, "start", lambda _: Echo())
    monkeypatch.setattr(AnswerJob, "check", lambda _: None)
    monkeypatch.setattr("mm_models.batch.writers.GROUP_ROWS", 50)
    peaks = []
    for count in (10, 200, 1000):  # the first pays for imports
        write_rows(Path("rows.csv"), [{"prompt": f"{number} " * 500} for number in range(count)])
        tracemalloc.start()
        assert f"{count} new" in batch("rows.csv", f"{count}.{suffix}").out
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
