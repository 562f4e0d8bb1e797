import json
import pickle
import re
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModel, AutoModelForCausalLM, pipeline

from mm_models import CheckpointError
from tests.checkpoints import FAMILIES
from tests.processes import run
from tests.sweeps import sweep


def spoiled(folder, copy, fragment, change):
    """A copy of the checkpoint in which one tensor is changed or, if `change` is None, absent. Returns its name."""
    shutil.copytree(folder, copy, dirs_exist_ok=True)
    for file in sorted(copy.glob("*.safetensors")):
        tensors = load_file(file)
        if name := next(
            (name for name in sorted(tensors) if fragment in name and name.endswith(("weight", "ing"))), None
        ):
            kept = {key: tensor.clone() for key, tensor in tensors.items() if key != name}
            save_file(kept | ({name: change(tensors[name]).clone()} if change else {}), file)
            return name
    raise AssertionError(fragment)


FAULTS = pytest.mark.parametrize("change", [None, lambda tensor: tensor[:-1]], ids=["missing", "misshapen"])
RECAST = [("molmo_o", "att_proj"), ("molmo_o", "new_embedding"), ("bagel", "patch_embedding"), ("bagel", "moe_gen")]


@FAULTS
@pytest.mark.parametrize(
    ("name", "fragment"), sweep([*((name, "norm") for name in FAMILIES), *RECAST], ("mllama", "norm"), *RECAST[:3])
)
def test_a_bad_tensor_is_named_as_the_checkpoint_names_it(checkpoint, tmp_path, name, fragment, change):
    tensor = spoiled(checkpoint(name), tmp_path, fragment, change)
    for auto_class in (AutoModelForCausalLM, AutoModel):
        with pytest.raises(CheckpointError, match=tensor):
            auto_class.from_pretrained(tmp_path)


def test_a_pipeline_does_not_fall_back_to_another_model(checkpoint, tmp_path):
    tensor = spoiled(checkpoint("mllama"), tmp_path, "norm", None)
    with pytest.raises(CheckpointError, match=tensor):
        pipeline("image-to-text", model=str(tmp_path))


def test_a_pickled_file_may_hold_only_tensors(checkpoint, tmp_path):
    shutil.copytree(checkpoint("molmo_e"), tmp_path, dirs_exist_ok=True)
    tensors = torch.load(tmp_path / "pytorch_model.bin")
    torch.save(tensors | {"note": json.JSONDecoder}, tmp_path / "pytorch_model.bin")
    with pytest.raises(pickle.UnpicklingError, match="weights_only"):
        AutoModelForCausalLM.from_pretrained(tmp_path)


@pytest.mark.parametrize("load_adapter", ["auto", "peft"])
@pytest.mark.parametrize(
    "change",
    [
        lambda tensors: {name.replace("language_model", "decoder"): value for name, value in tensors.items()},
        lambda tensors: dict(list(tensors.items())[1:]),
        lambda tensors: tensors | {next(iter(tensors)).replace(".0.", ".9."): next(iter(tensors.values())).clone()},
    ],
    ids=["none match", "one is missing", "one is extra"],
)
def test_an_adapter_that_does_not_fit_is_refused(load, tmp_path, load_adapter, change):
    get_peft_model(load("smolvlm")[0], LoraConfig(target_modules=["up_proj"])).save_pretrained(tmp_path)
    file = tmp_path / "adapter_model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(file).items()}), file)
    with pytest.raises(CheckpointError, match="adapter does not fit"):
        if load_adapter == "auto":
            AutoModelForCausalLM.from_pretrained(tmp_path)
        else:
            PeftModel.from_pretrained(load("smolvlm")[0], tmp_path)


def anonymous_memory():
    return 1024 * int(re.search(r"RssAnon:\s*(\d+)", Path("/proc/self/status").read_text())[1])


def peak_while_loading(first, folder):
    """As a multiple of the model's size."""

    def watch():
        while True:
            samples.append(anonymous_memory())
            time.sleep(0.002)

    AutoModelForCausalLM.from_pretrained(first)  # imports whatever loading needs
    samples = [anonymous_memory()]
    threading.Thread(target=watch, daemon=True).start()
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    return (max(samples) - samples[0]) / model.get_memory_footprint()


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_loading_takes_little_more_memory_than_the_model(checkpoint):
    folders = [checkpoint(name) for name in ("molmo_e", "janus_pro")]  # pickled, fused, and cast on the way
    assert run(peak_while_loading, *folders).result <= 1.2
