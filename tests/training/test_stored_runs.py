"""Run folders that commit c89624b wrote, in format 2. Never make stored_runs.zip anew.

It holds `data/`, and the command below on the tiny SmolVLM, once `finished/` and once `stopped/` after three steps.
The model's path was replaced by $BASE.

    mm-models finetune data/data.jsonl --rank 1 --held-out 1 --arguments FILE  # {max_steps: 4, save_steps: 2}
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

import mm_models
from tests.training.helpers import saved, stopped_after

pytestmark = pytest.mark.slow


@pytest.fixture
def finetune(checkpoint, workspace):
    shutil.unpack_archive(Path(__file__).with_name("stored_runs.zip"), workspace)
    for file in workspace.rglob("*.json"):
        file.write_text(file.read_text(encoding="utf-8").replace("$BASE", str(checkpoint("smolvlm"))), encoding="utf-8")
    usual = {"model": checkpoint("smolvlm"), "rank": 1, "held_out": 1, "arguments": {"max_steps": 4, "save_steps": 2}}
    return lambda output, **keywords: mm_models.finetune("data/data.jsonl", output, **usual | keywords)


def test_a_finished_run_opens_with_its_figures(finetune):
    result = finetune("finished", resume=True)
    assert (result.steps, result.summary["format"]) == (4, 2)
    assert (result.before["loss"], result.after["loss"]) == pytest.approx((5.3074, 5.2706), abs=1e-4)
    assert mm_models.load(result)[0].peft_config["default"].r == 1


def test_a_stopped_run_resumes_to_the_weights_that_it_would_have_had(finetune):
    with pytest.raises(ValueError, match="had rank 1, not 2"):
        finetune("stopped", resume=True, rank=2)
    with stopped_after(3):  # now in today's format, it keeps its held-out rows
        finetune("stopped", resume=True)
    result = finetune("stopped", resume=True)
    torch.testing.assert_close(saved(result.folder), saved(Path("finished")))
    assert (result.before["loss"], result.after["loss"]) == pytest.approx((5.3074, 5.2706), abs=1e-4)


def test_a_run_of_a_later_format_is_refused(finetune):
    summary = Path("stopped/finetune.json")
    summary.write_text(json.dumps(json.loads(summary.read_text()) | {"format": 99}))
    with pytest.raises(ValueError, match="newer mm_models"):
        finetune("stopped", resume=True)
