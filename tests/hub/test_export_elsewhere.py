"""Exports in a process that cannot import mm_models. Starting it is the cost, so one process serves every test."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import mm_models
from mm_models.hub.cards import CHECKPOINT_LINE
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import MIXED, WIDE
from tests.hub import elsewhere
from tests.hub.mock_hub import mock_hub
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

DRAWING_OPTIONS = {"bagel": {"num_inference_steps": 2, "height": 96, "width": 96}}


USUAL = ["smolvlm", "chameleon_anole"]


@pytest.fixture(
    scope="module", params=sweep([USUAL, [*FAMILIES, "smolvlm2"]], USUAL), ids=["two families", "all families"]
)
def names(request):
    return request.param


@pytest.fixture(scope="module")
def work(tiny, checkpoint, names, tmp_path_factory):
    work = tmp_path_factory.mktemp("elsewhere")
    for name in names:
        mm_models.export(*tiny(name), work / name)
    mm_models.export(*mm_models.load(checkpoint("molmo_o"), device="cpu", dtype="float32", bits=4), work / "4-bit")
    WIDE.save(work / "photo.jpg")
    return work


@pytest.fixture(scope="module")
def jobs(names):
    drawing = {name: DRAWING_OPTIONS.get(name, {}) for name in DRAWING}
    return {
        name: {"messages": MIXED, "picture": WIDE, "drawing": drawing.get(name), "edits": name in EDITING}
        for name in names
    }


@pytest.fixture(scope="module")
def there(work, jobs):
    with mock_hub(work / "home") as hub:
        mm_models.push_to_hub(work / "chameleon_anole", "tester/anole", private=False)
        card = hub.repositories["tester/anole"].files["README.md"].decode()
        local_card = (work / "smolvlm" / "README.md").read_text()
        assert CHECKPOINT_LINE in local_card and CHECKPOINT_LINE not in card
        shutil.copy(work / "photo.jpg", work / "smolvlm")
        torch.save({"exports": jobs, "cards": {".": card, "smolvlm": local_card}}, work / "jobs.pt")
        environment = {key: value for key, value in os.environ.items() if not key.upper().endswith("_PROXY")}
        environment = {key: value for key, value in environment.items() if not key.startswith(("HF_", "HUGGING"))}
        environment |= {"HF_HOME": str(work / "home"), "HF_ENDPOINT": hub.address, "HF_HUB_DISABLE_TELEMETRY": "1"}
        command = [sys.executable, Path(elsewhere.__file__).resolve()]
        child = subprocess.run(command, cwd=work, env=environment, capture_output=True, text=True, input="")
    assert child.returncode == 0, child.stderr[-5000:]
    return torch.load(work / "results.pt", weights_only=False)


@pytest.fixture(scope="module")
def here(checkpoint, jobs):
    """The same calls on the original checkpoints, with the library."""
    return {name: elsewhere.use(checkpoint(name), **job) for name, job in jobs.items()}


def test_the_exports_own_code_gives_the_same_logits_and_answers(there, here, names):
    for name in names:
        assert all(module.startswith("transformers_modules.") for module in there[name]["modules"])
        assert torch.equal(there[name]["logits"], here[name]["logits"]), name
        assert there[name]["caption"] == here[name]["caption"] and there[name]["reply"] == here[name]["reply"]


def test_a_model_with_4_bits_gives_the_same_logits(there, checkpoint):
    small = mm_models.load(checkpoint("molmo_o"), device="cpu", dtype="float32", bits=4)
    torch.testing.assert_close(there["logits with 4 bits"], elsewhere.logits(*small, MIXED))


def test_it_draws_the_same_pictures(there, here, names):
    for name in names:
        assert len(there[name]["pictures"]) == (name in DRAWING) + (name in EDITING)
        assert there[name]["pictures"] == here[name]["pictures"], name


def test_saving_it_again_gives_a_folder_that_loads_there_and_here(there, here, work, names):
    for name in names:
        assert torch.equal(there[name]["logits when saved again"], here[name]["logits"]), name
        model, processor = elsewhere.load(work / f"{name}-saved")
        assert type(model).__module__.startswith("mm_models.")
        assert torch.equal(elsewhere.logits(model, processor, MIXED), here[name]["logits"]), name


def test_a_processor_saved_alone_and_the_base_model_load(there):
    assert there["processor alone"] == "MMSmolVLMProcessor" and there["base model"] == "MMChameleonModel"


def test_the_cards_examples_run_from_the_hub_and_in_the_folder(there, work):
    assert there["printed by cards"].count("\n") >= 2
    assert mm_models.read_picture(work / "drawn.png").size == (64, 64)
