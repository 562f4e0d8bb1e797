"""The commands on a machine with GPUs: where they put a model, and what they say when it does not fit."""

import gc
import sys
import warnings

import pytest
import torch
from transformers import AutoModelForCausalLM

from mm_models import Chat
from mm_models.checkpoints import placement
from mm_models.checkpoints.quantizer import LowBits
from mm_models.cli.main import main
from mm_models.hub import estimate
from mm_models.hub.estimate import Job, Precision
from mm_models.hub.loading import Checkpoint
from tests.checkpoints import FAMILIES
from tests.conversations import WIDE
from tests.devices.pretend.hardware import T4, allocated, hardware
from tests.devices.pretend.ledger import ledger

SHORT = ("--max-new-tokens", 4, "--temperature", 0)


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """arguments -> (exit code or error line, what was printed, the warnings)."""
    monkeypatch.chdir(tmp_path)
    WIDE.save("photo.png")

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, *capsys.readouterr()

    return run


@pytest.fixture
def no_workspaces(monkeypatch):
    """They would dwarf a tiny model."""
    for module in (placement, estimate):
        monkeypatch.setattr(module, "WORKSPACES", 0)
    monkeypatch.setattr("transformers.modeling_utils.caching_allocator_warmup", lambda *_: None)  # assumes 1.2 GiB


@pytest.mark.parametrize("name", FAMILIES)
def test_ask_needs_no_network_and_answers_as_the_cpu_does(run, checkpoint, tiny, name):
    wanted = Chat(*tiny(name)).ask("What?", WIDE, max_new_tokens=4, do_sample=False)
    options = ("--model", checkpoint(name), "--dtype", "float32", *SHORT)
    assert run("ask", "What?", "photo.png", *options)[:2] == (0, wanted + "\n")
    assert ledger.captures == (2 if name == "mllama" else 1) and ledger.replays == ledger.captures + 3


@pytest.mark.filterwarnings("ignore:The model was trained at", "always:The slower plain layers")
@pytest.mark.parametrize(("name", "options"), [("janus_pro", ()), ("bagel", ("--steps", 2))])
def test_an_old_gpu_draws_in_float16(run, checkpoint, tmp_path, name, options):
    with hardware.changed(capability=T4):
        assert Checkpoint.find(checkpoint(name)).model().dtype == torch.float16
        code, _, said = run("draw", "a pear", "--model", checkpoint(name), "--size", 32, "--output", "a.png", *options)
    assert code == 0 and "plain layers" in said
    assert (tmp_path / "a.png").exists() and ledger.attention


def test_a_model_that_fits_one_gpu_is_not_spread(checkpoint):
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = Checkpoint.find(checkpoint("bagel")).model()
    assert {weight.device for weight in model.parameters()} == {torch.device("cuda:0")}


@pytest.mark.parametrize("count", [1, 2])
def test_an_automatic_map_leaves_room_to_work(checkpoint, tiny, no_workspaces, monkeypatch, count):
    """The weights alone would just fit."""
    gc.collect()  # accelerate's hooks keep an earlier case's model in a cycle, and its memory counted
    model = tiny("bagel")[0]
    weights = sum(tensor.nbytes for tensor in model.state_dict().values())
    working = weights // 5  # a tiny model's own is larger than its weights
    monkeypatch.setattr(type(model.model), "working_memory", lambda *_: working)
    size = (weights + working // 2) // count
    assert weights / 10 < working < size / 2  # more than transformers would leave by itself, and less than our cap
    with hardware.changed(count=count, memory=size):
        spread = AutoModelForCausalLM.from_pretrained(checkpoint("bagel"), dtype="float32", device_map="auto")
        # The first of two stays empty: transformers keeps it for the largest offloaded layer.
        assert 0 < max(allocated[index] for index in range(count)) <= size - working
    assert "cpu" in spread.hf_device_map.values()


def test_the_callers_own_limits_stand(checkpoint):
    limits = {0: 0, 1: 0, 2: 2**30}
    model = AutoModelForCausalLM.from_pretrained(checkpoint("smolvlm"), device_map="sequential", max_memory=limits)
    assert {weight.device.index for weight in model.parameters()} == {2}


def test_out_of_memory_is_foretold_and_names_what_to_try(run, checkpoint, no_workspaces):
    found = Checkpoint.find(checkpoint("smolvlm"))
    half = found.fit(found.config(), "cuda:2").estimate.peak(Job.ANSWER, Precision(torch.bfloat16))
    with hardware.changed(memory=half // 4):
        error, _, warning = run("ask", "What?", "photo.png", "--model", found.name, "--device", "cuda:2", *SHORT)
    assert "in bfloat16, on Pretend GPU" in warning and "That does not fit" in warning
    assert error.startswith("Error: Out of memory while asking for")
    assert "--longest-edge" in error and "--bits 8 or 4" in error and "--batch-size" not in error


@pytest.mark.parametrize("bits", [8, 4])
def test_bits_take_the_estimated_memory_on_one_gpu_or_several(checkpoint, no_workspaces, bits):
    found = Checkpoint.find(checkpoint("molmo_o"))
    size = found.fit(found.config(), "cuda:2").estimate.weights(Precision(torch.bfloat16, bits))
    model = found.model("cuda:2", bits=bits)
    assert sum(tensor.nbytes for tensor in model.state_dict().values()) == size
    assert {tensor.device.index for tensor in (*model.parameters(), *model.buffers())} == {2}
    assert model.lm_head.quantized.scales.shape[1] == 1
    room = dict.fromkeys(range(3), size * 3 // 4)
    spread = AutoModelForCausalLM.from_pretrained(
        found.name, dtype=torch.bfloat16, quantization_config=LowBits(bits), device_map="auto", max_memory=room
    )
    assert len({weight.device.index for weight in spread.parameters()} - {None}) > 1
    ids = torch.arange(8)[None]
    with torch.no_grad():
        expected = model(ids.to(model.device)).logits.cpu()
        torch.testing.assert_close(spread(ids.to(spread.device)).logits.cpu(), expected)


def test_info_adds_up_the_gpus_for_answers_but_not_for_training(run, checkpoint, no_workspaces):
    found = Checkpoint.find(checkpoint("chameleon_anole"))
    whole = found.fit(found.config(), "auto").estimate.peak(Job.ANSWER, Precision(torch.float32))
    for count, fits in ((1, False), (3, True)):
        with hardware.changed(count=count, memory=whole - 1):
            code, printed, _ = run("info", found.name)
        assert (code, printed.count("Pretend GPU")) == (0, count)
        assert ("To answer here: --dtype float32" in printed) == fits
        assert "To fine-tune all weights here: --dtype float32" not in printed
