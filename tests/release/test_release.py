"""Programs written against the first release still run, and what it saved still opens. See record.py."""

import json
import shutil
from functools import reduce

import pytest
import torch
from peft import PeftModel
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models
from tests.release.record import HERE, commands, last_logits, parameters

SURFACE = json.loads((HERE / "surface.json").read_text())
SAVED_FAMILIES = ["smolvlm", "janus_pro_hf", "chameleon_anole", "bagel", "mllama", "molmo_o"]
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def breaks(then, now):
    """How a call that fitted the parameters `then` can fail `now`."""
    kinds = {kind for kind, _ in now.values()}
    by_position = [name for name, (kind, _) in now.items() if kind == "POSITIONAL_OR_KEYWORD"]
    for index, (name, (kind, default)) in enumerate(then.items()):
        if kind.startswith("VAR_"):
            if kind not in kinds:
                yield f"*{name} is gone"
        elif name not in now:
            if "VAR_KEYWORD" not in kinds or (kind != "KEYWORD_ONLY" and "VAR_POSITIONAL" not in kinds):
                yield f"{name} is gone"
        elif kind == "POSITIONAL_OR_KEYWORD" and by_position[index : index + 1] != [name]:
            yield f"{name} has moved"
        elif default not in ("required", now[name][1]):
            yield f"the default of {name} has changed"
    if not any(kind.startswith("VAR_") for kind, _ in then.values()):
        added = {name: default for name, (kind, default) in now.items() if not kind.startswith("VAR_")}
        yield from (f"{name} is newly required" for name in added.keys() - then.keys() if added[name] == "required")


def test_the_public_names_and_their_arguments_remain():
    assert set(SURFACE["names"]) <= set(mm_models.__all__)
    now = {name: parameters(reduce(getattr, name.split("."), mm_models)) for name in SURFACE["calls"]}
    assert [f"{name}: {fault}" for name, then in SURFACE["calls"].items() for fault in breaks(then, now[name])] == []


def test_a_broken_signature_is_noticed():
    then = parameters(lambda a, b=1, *, c=2, d=3: None)
    found = list(breaks(then, parameters(lambda a, e, b=1, *, c=4: None)))
    assert found == ["b has moved", "the default of c has changed", "d is gone", "e is newly required"]


def test_the_commands_keep_their_arguments_and_flags():
    now = commands()
    for name, then in SURFACE["commands"].items():
        assert now[name]["arguments"][: len(then["arguments"])] == then["arguments"], name
        assert set(then["flags"]) <= set(now[name]["flags"]), name


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    shutil.unpack_archive(HERE / "saved.zip", folder := tmp_path_factory.mktemp("release"))
    return folder


@pytest.mark.parametrize("name", SAVED_FAMILIES)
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
