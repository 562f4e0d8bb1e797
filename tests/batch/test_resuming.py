import os
import shutil
import signal
import tracemalloc
from concurrent.futures import Future
from itertools import count
from pathlib import Path

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file, save_file

from mm_models import lora_config, run_batch
from mm_models.batch.ledger import open_ledger
from mm_models.batch.workers import AnswerJob
from mm_models.data.sources import ledger_of
from mm_models.errors import InputError
from tests.batch.helpers import column, counts, files, interrupt, questions, table, write_pdf
from tests.conversations import SMALL, TALL, WIDE
from tests.data.helpers import write_rows
from tests.processes import run
from tests.sweeps import sweep

SAMPLED = {"device": "cpu", "temperature": 1, "max_new_tokens": 8, "max_batch_size": 2}


@pytest.fixture
def interrupted(batch, echo):
    tracebacks = []  # kept, as a notebook does

    def interrupted(*arguments, **keywords):
        """Ends after two rows."""
        echo.hooks[echo.calls + 3] = interrupt
        with pytest.raises(KeyboardInterrupt) as caught:
            batch(*arguments, **keywords)
        tracebacks.append(caught)

    return interrupted


def answer_until_killed(model):
    calls, outcome = count(), AnswerJob.outcome
    AnswerJob.outcome = lambda *given: os.kill(os.getpid(), signal.SIGKILL) if next(calls) == 5 else outcome(*given)
    run_batch("rows.jsonl", "out.jsonl", model=model, **SAMPLED)


def test_after_sigkill_the_same_call_resumes(photos, checkpoint):
    write_rows(Path("rows.jsonl"), questions(6) * 2)
    model = checkpoint("mllama")
    assert run(answer_until_killed, model).returncode == -signal.SIGKILL
    assert Path("out.jsonl.part").read_text() and not Path("out.jsonl").exists()
    assert counts(run_batch("rows.jsonl", "out.jsonl", model=model, **SAMPLED)) == (7, 5, 0)
    run_batch("rows.jsonl", "whole.jsonl", model=model, **SAMPLED)
    assert table("out.jsonl") == table("whole.jsonl") and column("out.jsonl", "id") == [*range(6)] * 2
    assert not Path("out.jsonl.part").exists()


@pytest.mark.parametrize("output", ["out.jsonl", "out.csv", "out.parquet", ".txt"])
@pytest.mark.parametrize("overwrite", [False, True])
def test_an_interrupted_run_answers_only_the_rest(batch, interrupted, output, overwrite):
    interrupted("photos", output, overwrite=overwrite)
    assert not Path(output).exists()
    assert counts(batch("photos", output, overwrite=overwrite)) == (1, 2, 0)
    captions = [file.read_text().strip() for file in sorted(Path("photos").rglob("*.txt"))]
    assert (captions or column(output)) == ["1", "2", "4"]


def test_answers_behind_a_long_one_are_saved(batch, echo, interrupted):
    echo.hooks[1] = Future
    interrupted("photos", "out.csv")
    assert counts(batch("photos", "out.csv")) == (2, 1, 0) and column("out.csv") == ["4", "2", "5"]


def test_a_higher_limit_redoes_only_the_cut_rows(batch, echo):
    echo.lengths = {1: 7, 2: 9}
    assert batch("photos", "out.csv").cut == 2
    assert column("out.csv", "finish_reason") == ["stop", "length", "length"]
    for limit in (5, 3):
        assert batch("photos", "out.csv", max_new_tokens=limit).new == 0
    assert counts(batch("photos", "out.csv", max_new_tokens=8)) == (2, 1, 0)
    assert counts(batch("photos", "out.csv", max_new_tokens=None)) == (1, 2, 0)
    assert column("out.csv") == ["1", "4" * 7, "6" * 9] and column("out.csv", "finish_reason") == ["stop"] * 3


def test_a_cut_caption_is_never_saved(batch, echo, caplog):
    echo.lengths = {1: 7}
    assert counts(batch("photos", ".txt")) == (2, 0, 1) and "`max_new_tokens`" in caplog.text
    assert not Path("photos/b é.txt").exists()
    assert counts(batch("photos", ".txt", max_new_tokens=7)) == (1, 2, 0)
    assert counts(batch("photos", ".txt", overwrite=True)) == (2, 0, 1)
    assert Path("photos/b é.txt").read_text() == "4444444\n"


@pytest.mark.parametrize("keywords", [{}, {"max_new_tokens": 9}], ids=str)
def test_answers_outlast_the_absence_of_the_pictures_disk(batch, echo, keywords):
    write_pdf("photos/scan.pdf", [WIDE, TALL])
    write_rows(Path("rows.jsonl"), [*questions(3), {"id": 3, "image": "photos/scan.pdf", "question": "What?"}])
    echo.lengths = {0: 7}
    batch("rows.jsonl", "out.jsonl")
    before = table("out.jsonl")
    Path("photos").rename("unplugged")
    assert counts(batch("rows.jsonl", "out.jsonl", **keywords)) == (0, 5, 0) and table("out.jsonl") == before
    with pytest.raises(InputError, match=r"out\.jsonl stays"):
        batch("rows.jsonl", "out.jsonl", overwrite=True)
    Path("unplugged").rename("photos")
    assert counts(batch("rows.jsonl", "out.jsonl")) == (0, 5, 0) and table("out.jsonl") == before


def test_rows_whose_pictures_were_removed_stay(batch, echo):
    batch("photos", "out.csv")
    first, *others = table("out.csv")
    Path("photos/a.png").rename("a.png")
    for _ in range(2):
        assert batch("photos", "out.csv").removed == 1 and table("out.csv") == [*others, first]
    Path("out.csv").unlink()
    assert counts(batch("photos", "out.csv")) == (0, 2, 0) and table("out.csv") == others
    Path("a.png").rename("photos/a.png")
    assert counts(batch("photos", "out.csv")) == (0, 3, 0) and table("out.csv") == [first, *others]


def test_a_picture_removed_during_a_pause_keeps_its_row(batch, interrupted):
    interrupted("photos", "out.csv")
    Path("photos/a.png").unlink()
    batch("photos", "out.csv")
    assert table("out.csv")[-1] == {"image": "a.png", "answer": "1", "finish_reason": "stop", "error": ""}


@pytest.mark.parametrize(
    ("prompts", "listed", "answered"),
    [
        ("ac", "acb", "132"),  # removed
        ("axc", "axc", "143"),  # edited
        ("xabc", "xabc", "4123"),  # added
        ("cba", "cba", "321"),  # sorted
        ("xyc", "xycab", "45312"),  # other data
    ],
)
def test_only_an_edit_takes_a_row_out_of_the_table(batch, echo, prompts, listed, answered):
    for letters in ("abc", prompts):
        batch(write_rows(Path("rows.csv"), [{"prompt": letter} for letter in letters]), "out.csv")
    assert (column("out.csv", "prompt"), column("out.csv")) == (list(listed), list(answered))


def test_rows_that_ask_the_same_keep_their_own_answers(batch, echo):
    for ids in ("abc", "bc"):
        batch(write_rows(Path("rows.csv"), [{"id": letter, "prompt": "Hi"} for letter in ids]), "out.csv")
    assert (column("out.csv", "id"), column("out.csv")) == (list("bca"), list("231"))


def test_a_second_run_answers_what_is_new_changed_or_failed(batch, echo):
    Path("photos/d.png").write_text("half a download")
    assert counts(batch("photos", "out.jsonl")) == (3, 0, 1)
    for name in ("0.png", "a.png", "d.png"):
        SMALL.save(f"photos/{name}")
    assert counts(batch("photos", "out.jsonl")) == (3, 2, 0)
    assert dict(zip(column("out.jsonl", "image"), column("out.jsonl"), strict=True)) == {
        "0.png": "6",
        "a.png": "4",
        "b é.png": "2",
        "d.png": "5",
        str(Path("more/c.png")): "3",
    }


def test_a_picture_that_became_unreadable_keeps_its_answer_beside_the_error(batch, echo):
    batch("photos", "out.jsonl")
    Path("photos/a.png").write_bytes(b"")
    assert counts(batch("photos", "out.jsonl")) == (0, 2, 1)
    assert column("out.jsonl") == ["1", "2", "3"] and "a.png" in column("out.jsonl", "error")[0]


def test_an_overwrite_that_cannot_start_loses_nothing(batch, echo):
    batch("photos", "out.csv")
    echo.hooks[4] = interrupt
    with pytest.raises(KeyboardInterrupt):
        batch("photos", "out.csv", prompt="Who?", overwrite=True)
    assert counts(batch("photos", "out.csv")) == (0, 3, 0)


@pytest.mark.parametrize(
    "other",
    [
        {"prompt": "Who?"},
        {"system": "Be brief."},
        {"temperature": 0.5},
        {"temperature": None},
        {"seed": 1},
        {"dtype": "bfloat16"},
        {"bits": 8},
        {"longest_edge": 32},
        {"json_schema": {}},
        {"split": "train"},
        {"columns": {"videos": None}},
    ],
    ids=str,
)
def test_other_settings_are_refused_and_lose_nothing(batch, interrupted, checkpoint, other):
    interrupted("photos", "out.csv", model=checkpoint("mllama"))
    before = files()
    with pytest.raises(InputError, match=f"had `{next(iter(other))}` "):
        batch("photos", "out.csv", model=checkpoint("mllama"), **other)
    assert files() == before


def test_another_input_or_model_is_refused_but_another_batch_size_is_not(batch, echo, checkpoint):
    model = shutil.copytree(checkpoint("mllama"), "model")
    batch("photos", "out.csv", model=model)
    with pytest.raises(InputError, match="'photos', not"):
        batch("photos/more", "out.csv", model=model)
    with pytest.raises(InputError, match="had `model`"):
        batch("photos", "out.csv", model=checkpoint("smolvlm"))
    assert batch("./photos/", "out.csv", model=model, max_batch_size=2).kept == 3
    os.utime(next(Path("model").glob("*.safetensors")), (2e9, 2e9))  # trained again
    with pytest.raises(InputError, match="saved 2033"):
        batch("photos", "out.csv", model=model)
    assert batch("photos", "out.csv", model=model, overwrite=True).new == 3


def test_a_loaded_model_resumes_until_it_is_changed(batch, load):
    model, processor = load("mllama")
    model = get_peft_model(model, lora_config(model))
    pair = (model, processor)
    batch("photos", "out.csv", model=pair)
    assert batch("photos", "out.csv", model=pair).kept == 3
    with model.disable_adapter(), pytest.raises(InputError, match="had `model`"):
        batch("photos", "out.csv", model=pair)
    with torch.no_grad():
        next(weight for weight in model.parameters() if weight.requires_grad).add_(1e-4)
    with pytest.raises(InputError, match="had `model`"):
        batch("photos", "out.csv", model=pair)


@pytest.mark.parametrize("revision", [None, "main"])
def test_a_run_stays_with_the_commit_that_it_started_with(batch, hub, alone, revision):
    old, new = "a" * 40, "b" * 40
    hub("mllama", old)
    model = {"model": "tiny/mllama", "device": "cpu"}
    batch("photos", "out.jsonl", revision=revision, **model)
    for file in hub("mllama", new).glob("*.safetensors"):
        save_file({name: -tensor for name, tensor in load_file(file).items()}, file)
    WIDE.save("photos/z.png")
    assert counts(batch("photos", "out.jsonl", revision=revision, **model)) == (1, 3, 0)
    assert column("out.jsonl")[-1] == alone(WIDE)
    with pytest.raises(InputError, match=f"had `revision` '{old}', not '{new}'"):
        batch("photos", "out.jsonl", revision=new, **model)
    assert batch("photos", "out.jsonl", revision=old, **model).kept == 4
    batch("photos", "out.jsonl", revision=revision, overwrite=True, **model)
    assert column("out.jsonl")[-1] != alone(WIDE)


def test_an_adapter_does_not_resume_on_a_base_that_changed(batch, echo, hub, load):
    hub("mllama", "a" * 40)
    model, _ = load("mllama")
    model.name_or_path = "tiny/mllama"
    get_peft_model(model, lora_config(model)).save_pretrained("adapter", save_embedding_layers=False)
    batch("photos", "out.csv", model="adapter")
    assert batch("photos", "out.csv", model="adapter").kept == 3
    hub("mllama", "b" * 40)
    with pytest.raises(InputError, match="had `base_model`"):
        batch("photos", "out.csv", model="adapter")


def test_a_finished_run_loads_no_model_even_in_a_moved_folder(batch, monkeypatch):
    Path("work").mkdir()
    Path("photos").rename("work/photos")
    batch("work/photos", "work/out.csv")
    Path("work").rename("moved")
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    assert counts(batch("moved/photos", "moved/out.csv")) == (0, 3, 0)


def test_an_edited_output_is_kept_and_a_deleted_one_frees_its_name(batch, echo):
    batch("photos", "out.csv")
    SMALL.save("photos/d.png")
    echo.hooks[4] = lambda: Path("out.csv").write_text("my corrections")
    for _ in ("during a run", "before one"):
        with pytest.raises(InputError, match=r"out\.csv exists"):
            batch("photos", "out.csv")
    assert Path("out.csv").read_text() == "my corrections"
    Path("out.csv").unlink()
    assert batch("photos", "out.csv").kept == 4
    Path("out.csv").unlink()
    assert batch("photos", "out.csv", prompt="Who?").new == 4


def test_two_runs_cannot_share_an_output(batch):
    with open_ledger(ledger_of(Path("out.csv"))), pytest.raises(InputError, match="Another run"):
        batch("photos", "out.csv")


@pytest.mark.parametrize("suffix", sweep(["jsonl", "parquet"], "parquet"))
def test_memory_does_not_grow_with_the_rows(batch, echo, monkeypatch, suffix):
    monkeypatch.setattr(AnswerJob, "check", lambda _: None)
    monkeypatch.setattr("mm_models.batch.outputs.GROUP_ROWS", 50)
    peaks = []
    for total in (10, 200, 1000):  # the first pays for imports
        write_rows(Path("rows.csv"), [{"prompt": f"{number} " * 500} for number in range(total)])
        tracemalloc.start()
        assert batch("rows.csv", f"{total}.{suffix}").new == total
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[2] < 1.3 * peaks[1]
