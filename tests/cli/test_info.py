"""`info`, and the warnings that the other commands give from the same estimate."""

import re
import threading
import warnings
from types import SimpleNamespace

import psutil
import pytest
import torch
from peft import get_peft_model
from typer.testing import CliRunner

from mm_models import lora_config
from mm_models.checkpoints.source import Source
from mm_models.cli.main import app, flags_of
from mm_models.cli.reporting import explanation
from mm_models.hub.estimate import Estimate, Job, Precision
from mm_models.hub.loading import Checkpoint
from mm_models.hub.machine import Download
from tests.checkpoints import ALL
from tests.hub.mock_hub import mock_hub
from tests.sweeps import sweep
from tests.test_published import REFERENCE

WEIGHTS = re.compile(r"\.(safetensors|bin)$")


@pytest.fixture
def hub(tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        yield hub


def info(name):
    result = CliRunner().invoke(app, ["info", str(name), "--device", "cpu"], catch_exceptions=False)
    assert result.exit_code == 0
    return result.stdout


def weight_bytes(folder):
    return sum(file.stat().st_size for file in folder.iterdir() if WEIGHTS.search(file.name))


def with_free_memory(monkeypatch, size):
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=size))


@pytest.mark.parametrize(
    ("name", "abilities"),
    [
        ("smolvlm", ""),
        ("janus_pro_hf", "draw, "),
        ("chameleon", "not draw as it is published, "),
        ("chameleon_anole", "draw and edit, "),
        ("bagel", "think first, draw and edit, "),
        ("mllama", ""),
        ("molmo_e", "point, "),
    ],
)
def test_a_repository_is_described_without_fetching_its_weights(hub, checkpoint, tmp_path, name, abilities):
    hub.publish("lab/model", checkpoint(name))
    printed = info("lab/model")
    assert f"Can: answer about pictures, {abilities}be fine-tuned" in printed
    assert ("\ndraw " in printed) == ("draw" in abilities and "not" not in abilities)
    assert "not yet here" in printed
    assert Download.of(Source.of("lab/model")) == (weight_bytes(checkpoint(name)),) * 2
    assert [path for path in (tmp_path / "home").rglob("*") if WEIGHTS.search(path.name)] == []


def test_pickled_weights_are_downloaded_once_and_no_thread_converts_them(hub, checkpoint, monkeypatch):
    hub.publish("lab/model", checkpoint("molmo_e"))
    started, start = [], threading.Thread.start
    monkeypatch.setattr(threading.Thread, "start", lambda thread: (started.append(thread.name), start(thread)))
    Checkpoint.find("lab/model").model("cpu")
    assert [name for name in started if "conversion" in name] == []
    assert Download.of(Source.of("lab/model")) == (weight_bytes(checkpoint("molmo_e")), 0)


def test_a_second_format_of_the_weights_is_not_counted(hub, checkpoint):
    hub.publish("lab/model", checkpoint("smolvlm"))
    hub.repositories["lab/model"].files |= {"pytorch_model.bin": bytes(999), "onnx/model.safetensors": bytes(999)}
    assert Download.of(Source.of("lab/model")).total == weight_bytes(checkpoint("smolvlm"))


def test_an_adapter_is_described_by_its_base(load, checkpoint, tmp_path):
    model = load("janus_pro_hf")[0]
    get_peft_model(model, lora_config(model)).save_pretrained(tmp_path, save_embedding_layers=False)
    assert "\ndraw " in info(tmp_path)
    assert Download.of(Source.of(tmp_path).base()) == (weight_bytes(checkpoint("janus_pro_hf")), 0)


@pytest.mark.parametrize("name", sweep(ALL, "smolvlm", "bagel", "molmo_e"))
def test_the_weights_are_counted_exactly(load, name):
    model = load(name, dtype=torch.bfloat16)[0]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers()))
    assert Estimate(model.skeleton(model.config), on_cpu=False).weights(Precision(torch.bfloat16)) == held


@pytest.mark.parametrize("job", [Job.ANSWER, Job.LORA])
def test_quantised_weights_are_counted_and_recognised_once_saved(checkpoint, tmp_path, job):
    found = Checkpoint.find(checkpoint("smolvlm"))
    model = found.model("cpu", "bfloat16", bits=4, job=job)
    scales = [weight.quant_state.absmax for weight in model.parameters() if hasattr(weight, "quant_state")]
    held = sum(tensor.nbytes for tensor in (*model.parameters(), *model.buffers(), *scales))
    model.save_pretrained(tmp_path)
    for counted in (found, Checkpoint.find(tmp_path)):
        assert counted.fit(counted.config(), "cpu").estimate.weights(Precision(torch.bfloat16, 4), job) == held
    assert "To answer here: --bits 4\n" in info(tmp_path)


@pytest.mark.skipif(not (REFERENCE / "published").is_dir(), reason="needs the published configs")
def test_what_fits_follows_the_free_memory(monkeypatch):
    with_free_memory(monkeypatch, 20e9)
    printed = info(REFERENCE / "published" / "Janus-Pro-7B")
    assert "7.42 billion" in printed
    assert "To draw here: --dtype bfloat16, --bits 8, --bits 4\n" in printed
    assert "To fine-tune all weights here: nothing fits\n" in printed


def test_a_warning_comes_before_the_download_and_names_the_precision_that_fits(hub, checkpoint, monkeypatch):
    hub.publish("lab/model", checkpoint("janus_pro_hf"))
    found = Checkpoint.find("lab/model")
    with_free_memory(monkeypatch, found.fit(found.config(), "cpu").estimate.peak(Job.DRAW, Precision(torch.bfloat16)))
    message = 'To draw, lab/model needs .* in float32.* does not fit.* With `dtype="bfloat16"` .* will now download'
    with warnings.catch_warnings(action="error"), pytest.raises(UserWarning, match=message):
        found.inference_model("cpu", "float32")
    assert [path for path in hub.requests if WEIGHTS.search(path)] == []


def test_a_long_download_and_a_small_disk_are_announced_once(hub, checkpoint, monkeypatch):
    hub.publish("lab/model", checkpoint("smolvlm"))
    monkeypatch.setattr("mm_models.hub.machine.free_in_the_cache", lambda: 10)
    with pytest.warns(UserWarning, match="free. It will now download .* The disk has only"):
        Checkpoint.find("lab/model").model("cpu")
    with warnings.catch_warnings(action="error", category=UserWarning):
        Checkpoint.find("lab/model").model("cpu")


def test_running_out_of_host_memory_names_the_commands_own_options():
    with pytest.raises(RuntimeError) as refusal:
        torch.empty(2**60, dtype=torch.uint8)
    for error in (refusal.value, MemoryError()):
        message = explanation(error, flags_of("finetune"))
        assert message.startswith("Out of memory") and "--batch-size" in message and "--count" not in message
    assert explanation(ValueError("Choose a size that avoids running out of memory.")) is None
