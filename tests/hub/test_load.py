"""`load`, and the loaded pairs that every job takes in place of a name."""

import pytest
import torch
from peft import get_peft_model

import mm_models
from mm_models.errors import InputError
from mm_models.hub.loading import Checkpoint


def test_load_gives_a_model_and_its_processor_with_the_chosen_settings(checkpoint):
    model, processor = mm_models.load(checkpoint("smolvlm"), device="cpu", dtype="bfloat16", longest_edge=32)
    assert (type(model), model.dtype) == (mm_models.MMSmolVLMForCausalLM, torch.bfloat16)
    assert processor.settings.longest_edge == 32


def test_a_precision_that_cannot_be_given_is_refused(checkpoint, tmp_path):
    for part in mm_models.load(checkpoint("smolvlm"), device="cpu", bits=4):
        part.save_pretrained(tmp_path)
    with pytest.raises(InputError, match="saved with 4 bits"):
        mm_models.load(tmp_path, bits=8)
    with pytest.raises(InputError, match="not 'int8'"):
        mm_models.load(checkpoint("smolvlm"), dtype="int8")


@pytest.mark.parametrize("device", ["gpu", "cuda:99", 99])
def test_a_device_that_is_not_there_is_named(checkpoint, device):
    with pytest.raises(InputError, match=f"no device {device!r}"):
        mm_models.load(checkpoint("smolvlm"), device=device)


def test_a_device_may_be_torchs_own(checkpoint):
    assert mm_models.load(checkpoint("smolvlm"), device=torch.device("cpu"))[0].device.type == "cpu"


def test_a_loaded_pair_stands_for_a_name_and_is_not_changed(load, checkpoint):
    model, processor = load("smolvlm")
    adapted = get_peft_model(model, mm_models.lora_config(model))
    found = Checkpoint.find((adapted, processor))
    assert (found.name, found.commit, found.family.name) == (str(checkpoint("smolvlm")), None, "smolvlm")
    assert found.model() is found.inference_model() is adapted
    assert found.processor(longest_edge=None) is processor
    assert (found.processor(longest_edge=32).settings.longest_edge, processor.settings.longest_edge) == (32, 64)
    assert found.skeleton().config.context_length == model.config.context_length


@pytest.mark.parametrize("option", [{"device": "cpu"}, {"dtype": "float32"}, {"bits": 8}])
def test_an_option_that_cannot_apply_to_a_loaded_pair_is_refused(tiny, option):
    found = Checkpoint.find(tiny("smolvlm"))
    for method in (found.model, found.inference_model):
        with pytest.raises(InputError, match=f"`{next(iter(option))}` cannot apply"):
            method(**option)


def test_only_a_hub_name_takes_a_revision(tiny, checkpoint):
    for model in (tiny("smolvlm"), checkpoint("smolvlm")):
        with pytest.raises(InputError, match="`revision`"):
            Checkpoint.find(model, "main")


def test_what_is_no_pair_is_refused(tiny):
    model, processor = tiny("smolvlm")
    for wrong in (model, (processor, model), (model.model, processor), (model, processor.tokenizer), None):
        with pytest.raises(InputError):
            Checkpoint.find(wrong)


def test_a_folder_may_be_named_from_the_home_folder(checkpoint, monkeypatch):
    folder = checkpoint("smolvlm")
    monkeypatch.setenv("HOME", str(folder.parent))
    assert mm_models.load(f"~/{folder.name}", device="cpu")[0].name_or_path == str(folder)
