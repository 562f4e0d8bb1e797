import copy
import json
import re
import shutil
import sys
import zipfile
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PromptTuningConfig, get_peft_model
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoProcessor, pipeline
from transformers.dynamic_module_utils import get_imports
from typer.testing import CliRunner

import mm_models
from mm_models.cli.main import app
from mm_models.hub.families import FAMILIES as REGISTERED
from mm_models.hub.remote_code import ENTRY, entry_source, flatten
from tests.checkpoints import FAMILIES
from tests.conversations import MIXED, WIDE
from tests.hub.elsewhere import load as load_folder
from tests.hub.elsewhere import logits
from tests.sweeps import sweep


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def command(*arguments):
    return CliRunner().invoke(app, ["export", *map(str, arguments)], catch_exceptions=False)


def with_lora(model, **options):
    torch.manual_seed(0)
    return get_peft_model(model, mm_models.lora_config(model, r=2, lora_alpha=1, init_lora_weights=False, **options))


def assert_same_logits(folder, model, processor):
    found, expected = logits(*load_folder(folder), MIXED), logits(model, processor, MIXED)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def assert_merges_and_is_unchanged(model, processor, folder):
    before = copy.deepcopy(model.state_dict()), model.config.to_dict(), processor.files, logits(model, processor, MIXED)
    mm_models.export(model, processor, folder)
    torch.testing.assert_close(model.state_dict(), before[0], rtol=0, atol=0)
    assert (model.config.to_dict(), processor.files) == before[1:3]
    assert torch.equal(logits(model, processor, MIXED), before[3])
    assert not (folder / "adapter_config.json").exists()
    assert_same_logits(folder, model, processor)


@pytest.mark.parametrize("name", sweep(FAMILIES, "molmo_o", "bagel"))
def test_an_adapter_is_merged_and_the_callers_model_is_unchanged(name, load, tmp_path):
    model, processor = load(name)
    assert_merges_and_is_unchanged(with_lora(model), processor, tmp_path / "out")


@pytest.mark.parametrize(
    "options",
    [{"use_dora": True}, {"modules_to_save": ["lm_head", "connector"]}, {"trainable_token_indices": [40, 41]}],
)
def test_other_kinds_of_adapter_are_merged(options, load, tmp_path):
    model, processor = load("smolvlm")
    adapted = with_lora(model, **options)
    for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
        parameter.data += torch.randn_like(parameter) * 0.05
    assert_merges_and_is_unchanged(adapted, processor, tmp_path / "out")


def test_an_adapter_that_transformers_added_is_merged(load, tmp_path):
    model, processor = load("smolvlm")
    model.add_adapter(LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    assert_merges_and_is_unchanged(model, processor, tmp_path / "out")


def test_what_cannot_be_exported_is_refused(load, tiny, tmp_path):
    model, processor = load("smolvlm")
    with pytest.raises(ValueError, match="needs MMSmolVLMProcessor, not MMMllamaProcessor"):
        mm_models.export(model, tiny("mllama")[1], tmp_path / "out")
    with pytest.raises(ValueError, match="not a full model"):
        mm_models.export(model.model, processor, tmp_path / "out")
    sizes = {"token_dim": 64, "num_layers": 2, "num_attention_heads": 4}
    prompted = get_peft_model(model, PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2, **sizes))
    with pytest.raises(ValueError, match="cannot be merged"):
        mm_models.export(prompted, processor, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_the_library_needs_no_remote_code_for_an_export_and_saves_it_plain(load, checkpoint, tmp_path):
    model, _ = load("smolvlm")
    model.generation_config.repetition_penalty = 1.25
    processor = AutoProcessor.from_pretrained(checkpoint("smolvlm"), longest_edge=32)
    describe = pipeline("image-to-text", model=str(mm_models.export(with_lora(model), processor, tmp_path / "out")))
    assert type(describe.model) is mm_models.MMSmolVLMForCausalLM and describe(WIDE, max_new_tokens=2)
    assert describe.processor.settings == processor.settings
    assert describe.model.generation_config.repetition_penalty == 1.25
    for part in (describe.model, describe.processor):
        part.save_pretrained(tmp_path / "plain")
    assert not any(ENTRY.encode() in content for content in contents(tmp_path / "plain").values())


@pytest.mark.parametrize(("name", "keywords"), [("chameleon", {}), ("bagel", {"visual_gen": False})])
def test_a_model_without_its_drawing_weights_does_not_claim_to_draw(name, keywords, load, tmp_path):
    model, processor = load(name, **keywords)
    folder = mm_models.export(model, processor, tmp_path / "out")
    assert not any(b"text-to-image" in (folder / file).read_bytes() for file in ("README.md", "config.json"))
    assert_same_logits(folder, model, processor)


@pytest.mark.parametrize("name", sweep(["smolvlm", "bagel"], "smolvlm"))
def test_the_command_merges_an_adapter(name, load, tmp_path):
    model, processor = load(name)
    (adapted := with_lora(model)).save_pretrained(tmp_path / "adapter")
    command(tmp_path / "adapter", tmp_path / "out")
    assert_same_logits(tmp_path / "out", adapted, processor)


@pytest.mark.parametrize("stored", sweep([torch.float32, torch.bfloat16, torch.float16], torch.float16))
def test_the_command_keeps_the_stored_precision_whatever_the_config_says(stored, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("smolvlm"), tmp_path / "base")
    weights = {name: tensor.to(stored) for name, tensor in load_file(base / "model.safetensors").items()}
    save_file(weights, base / "model.safetensors")
    config = json.loads((base / "config.json").read_text())
    (base / "config.json").write_text(json.dumps(config | {"dtype": "bfloat16"}))
    command(base, tmp_path / "out")
    torch.testing.assert_close(load_file(tmp_path / "out" / "model.safetensors"), weights, rtol=0, atol=0)
    with_lora(AutoModelForCausalLM.from_pretrained(base, dtype=torch.float32)).save_pretrained(tmp_path / "adapter")
    command(tmp_path / "adapter", tmp_path / "out")
    assert {tensor.dtype for tensor in load_file(tmp_path / "out" / "model.safetensors").values()} == {stored}


def test_an_export_replaces_an_export_and_leaves_nothing_of_it(tiny, tmp_path):
    (tmp_path / "out").mkdir()
    mm_models.export(*tiny("mllama"), tmp_path / "out")
    mm_models.export(*tiny("smolvlm"), tmp_path / "out")
    assert [path.name for path in tmp_path.iterdir()] == ["out"]
    assert contents(tmp_path / "out") == contents(mm_models.export(*tiny("smolvlm"), tmp_path / "new" / "nested"))


@pytest.mark.parametrize("is_export", [False, True])
def test_a_users_files_are_deleted_only_on_request(is_export, tiny, checkpoint, tmp_path):
    folder = mm_models.export(*tiny("smolvlm"), tmp_path / "out") if is_export else tmp_path
    (folder / "notes.txt").write_text("mine")
    before = contents(folder)
    with pytest.raises(FileExistsError, match=r"holds notes\.txt.*`overwrite=True`"):
        mm_models.export(*tiny("smolvlm"), folder)
    with pytest.raises(FileExistsError):
        command(checkpoint("smolvlm"), folder)
    assert contents(folder) == before
    command(checkpoint("smolvlm"), folder, "--overwrite")
    assert not (folder / "notes.txt").exists() and (folder / "model.safetensors").exists()


def test_overwriting_spares_files_the_working_folder_and_the_source(checkpoint, tmp_path, monkeypatch):
    base = shutil.copytree(checkpoint("smolvlm"), tmp_path / "models" / "base")
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    before = contents(tmp_path)
    refusals = {
        ".": "in use",
        "..": "in use",
        base: "made from",
        base.parent: "made from",
        base / "config.json": "file",
    }
    for folder, reason in refusals.items():
        with pytest.raises((ValueError, OSError), match=reason):
            command(base, folder, "--overwrite")
    assert contents(tmp_path) == before


@pytest.mark.parametrize("existed", [False, True])
@pytest.mark.parametrize("moment", ["writing", "swapping"])
def test_an_interrupted_export_leaves_things_as_they_were(existed, moment, tiny, tmp_path, monkeypatch):
    if existed:
        mm_models.export(*tiny("mllama"), tmp_path / "out")
    before, names, rename = contents(tmp_path), list(tmp_path.iterdir()), Path.rename

    def interrupt(*_, **__):
        raise KeyboardInterrupt

    if moment == "writing":  # the weights are on disk by then
        monkeypatch.setattr(mm_models.MMSmolVLMProcessor, "save_pretrained", interrupt)
    else:
        monkeypatch.setattr(Path, "rename", lambda path, to: interrupt() if path.name == "new" else rename(path, to))
    with pytest.raises(KeyboardInterrupt):
        mm_models.export(*tiny("smolvlm"), tmp_path / "out")
    assert contents(tmp_path) == before and list(tmp_path.iterdir()) == names


@pytest.mark.parametrize("family", REGISTERED, ids=lambda family: family.name)
def test_the_flattened_code_is_complete_and_needs_only_what_the_card_names(family, tmp_path):
    code = flatten(ENTRY, entry_source(family, family.configs[0], family.processor.can_draw))
    assert "kernels__triton__attention_kernels.py" in code  # reached only by an import inside a function
    packages = set()
    for file, text in code.items():
        (tmp_path / file).write_text(text, encoding="utf-8")
        packages.update(get_imports(tmp_path / file))
        assert {f"{module}.py" for module in re.findall(r"^\s*from \.(\S*) import", text, re.MULTILINE)} <= code.keys()
    come_along = {"huggingface_hub", "jinja2", "numpy", "safetensors", "tokenizers"}  # with transformers and torch
    assert packages - sys.stdlib_module_names - come_along <= {"torch", "transformers", "einops", "PIL"}


def test_the_code_is_found_in_a_wheel(tmp_path, monkeypatch):
    build = pytest.importorskip("hatchling.build")
    monkeypatch.chdir(Path(__file__).parents[2])
    source = entry_source(REGISTERED[0], REGISTERED[0].configs[0], False)
    expected = flatten(ENTRY, source)
    with zipfile.ZipFile(tmp_path / build.build_wheel(str(tmp_path))) as wheel:
        monkeypatch.setattr("mm_models.hub.remote_code.files", lambda package: zipfile.Path(wheel, f"{package}/"))
        assert flatten(ENTRY, source) == expected
