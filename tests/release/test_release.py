"""What each release saved still opens, and gives the logits that it gave then. See record.py."""

import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models
from mm_models.hub.export import export_checkpoint
from tests.hub.mock_hub import mock_hub
from tests.release.record import HERE, PRIVATE_ROW, last_logits
from tests.sweeps import sweep

SAVED_FAMILIES = ["smolvlm", "janus_pro_hf", "chameleon_anole", "bagel", "mllama", "molmo_o"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module", params=["models_1", "models_2"])
def saved(request, tmp_path_factory):
    shutil.unpack_archive(HERE / f"{request.param}.zip", folder := tmp_path_factory.mktemp(request.param))
    return folder


@pytest.mark.parametrize("name", sweep(SAVED_FAMILIES, "smolvlm", "bagel", "molmo_o"))
def test_its_processors_and_adapters_give_their_logits(saved, load, name):
    expected = load_file(saved / "logits.safetensors")
    processor, adapter = AutoProcessor.from_pretrained(saved / "processors" / name), saved / "adapters" / name
    model, other = load(name)[0], load(name)[0]
    assert_close(last_logits(model, processor), expected[f"processors/{name}"], **CLOSE)
    other.load_adapter(adapter)
    for adapted in (PeftModel.from_pretrained(model, adapter), other):
        assert_close(last_logits(adapted, processor), expected[f"adapters/{name}"], **CLOSE)


@pytest.mark.parametrize("trust_remote_code", [False, True])
def test_its_export_gives_its_logits(saved, trust_remote_code):
    model = AutoModelForCausalLM.from_pretrained(
        saved / "export", dtype=torch.float32, trust_remote_code=trust_remote_code
    )
    processor = AutoProcessor.from_pretrained(saved / "export", trust_remote_code=trust_remote_code)
    assert_close(last_logits(model, processor), load_file(saved / "logits.safetensors")["export"], **CLOSE)


@pytest.mark.parametrize("kind", ["checkpoint", "4-bit", "8-bit"])
def test_its_plain_and_quantised_models_give_their_logits(saved, kind):
    model = AutoModelForCausalLM.from_pretrained(saved / kind, dtype=torch.float32, device_map="cpu")
    processor = AutoProcessor.from_pretrained(saved / "processors" / "smolvlm")
    assert_close(last_logits(model, processor), load_file(saved / "logits.safetensors")[kind], **CLOSE)


def test_its_card_is_shared_without_the_row_that_it_quotes_and_without_paths(saved, checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(checkpoint("smolvlm"), "smolvlm")
    adapter = shutil.copytree(saved / "adapters" / "smolvlm", tmp_path / "adapter")
    old = (adapter / "README.md").read_text(encoding="utf-8")
    assert all(PRIVATE_ROW[key] in old for key in ("question", "answer")) == saved.name.startswith("models_2")
    card = ModelCard(old + "\n## Thanks\n\nAdded by hand.\n")
    card.data.mm_models["training"]["deepspeed"] = "/home/jane/zero.json"
    card.save(adapter / "README.md")

    export_checkpoint("adapter", tmp_path / "export")
    with mock_hub(tmp_path / "home") as hub:
        mm_models.push_to_hub(adapter, "adapter")
    pushed = hub.repositories["tester/adapter"].files["README.md"].decode()
    assert "Added by hand." in pushed
    for shared in (pushed, (tmp_path / "export" / "README.md").read_text(encoding="utf-8")):
        assert not any(private in shared for private in ("passport", "Jane", "/home"))
        assert "`zero.json`" in shared and "## Measured results" in shared
        assert ModelCard(shared).data.mm_models["results"] == card.data.mm_models["results"]
