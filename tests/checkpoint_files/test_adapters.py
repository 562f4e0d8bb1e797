"""Adapters that peft made on the published classes run on ours, and ours on theirs. The reference is peft's merge."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, MllamaForCausalLM
from typer.testing import CliRunner

import mm_models
from mm_models import CheckpointError
from mm_models.cli.main import app
from mm_models.hub.loading import Checkpoint
from tests.checkpoint_files.helpers import STOCK, authors_modules, logits, stock_class
from tests.conversations import ENCODE, ONE_PICTURE
from tests.sweeps import sweep

SEVEN = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]
ALL_LINEAR = {"target_modules": "all-linear"}
DORA = ALL_LINEAR | {"use_dora": True}
CLOSE = {"atol": 2e-4, "rtol": 1e-4}  # merging changes the order of the sums


@pytest.fixture
def published(checkpoint):
    """name -> transformers' own model where it has one. "files:" gives modules under the files' names instead."""

    def published(name):
        if name in STOCK:
            return stock_class(name).from_pretrained(checkpoint(name), dtype=torch.float32)
        return authors_modules(checkpoint(name.removeprefix("files:")))

    return published


def trained(model, config):
    """With every weight of the adapter away from its start."""
    torch.manual_seed(0)
    adapted = get_peft_model(model, config)
    with torch.no_grad():
        for parameter in filter(lambda parameter: parameter.requires_grad, adapted.parameters()):
            parameter += 0.03 * torch.randn_like(parameter)
    return adapted


def lora(**options):
    return LoraConfig(**({"r": 2, "lora_alpha": 3} | options))


def save(adapted, base, folder):
    adapted.peft_config["default"].base_model_name_or_path = str(base)
    adapted.save_pretrained(folder)
    return folder


def merged_logits(adapted, ours, processor):
    weights = adapted.merge_and_unload().state_dict()
    return logits(type(ours).from_pretrained(None, config=ours.config, state_dict=weights, dtype="float32"), processor)


FOREIGN = [
    *((name, ALL_LINEAR) for name in [*STOCK, "files:mllama", "molmo_e", "bagel", "janus_pro"]),
    *((name, DORA) for name in ["smolvlm", "molmo_d", "bagel"]),
    *((name, {"target_modules": SEVEN}) for name in ["smolvlm", "mllama"]),
    ("mllama", {"target_modules": r".*(language_model|global_transformer).*\.(q|v)_proj"}),
    ("smolvlm", {"target_modules": r".*text_model.*_proj", "modules_to_save": ["connector", "lm_head"]}),
    ("chameleon", {"target_modules": ["q_proj", "embed_tokens"], "layers_to_transform": [1]}),
    ("molmo_d", {"target_modules": ["att_proj"], "bias": "lora_only", "modules_to_save": ["image_projector"]}),
    (
        "molmo_o",
        {
            "target_modules": ["att_proj", "ff_proj", "ff_out"],
            "rank_pattern": {"att_proj": 3},
            "alpha_pattern": {r"blocks\.1\.ff_proj": 7},
            "use_rslora": True,
        },
    ),
]
USUAL = [("smolvlm", ALL_LINEAR), ("bagel", DORA), *FOREIGN[-5:]]


@pytest.mark.parametrize(("made_on", "options"), sweep(FOREIGN, *USUAL), ids=lambda value: str(value)[:60])
def test_anothers_adapter_gives_the_merged_weights_logits(
    made_on, options, published, checkpoint, load, tiny, tmp_path
):
    name = made_on.removeprefix("files:")
    ours, processor = tiny(name)
    adapted = trained(published(made_on), lora(**options))
    folder = save(adapted, checkpoint(name), tmp_path)
    expected = merged_logits(adapted, ours, processor)
    assert not torch.allclose(expected, logits(ours, processor), atol=1e-2)
    assert_close(logits(AutoModelForCausalLM.from_pretrained(folder, dtype="float32"), processor), expected, **CLOSE)
    assert_close(logits(PeftModel.from_pretrained(load(name)[0], folder), processor), expected, **CLOSE)


def test_every_other_route_translates_too(published, checkpoint, load, tiny, tmp_path):
    ours, processor = tiny("molmo_o")
    adapted = trained(published("molmo_o"), lora(target_modules=["att_proj", "ff_proj", "wq"]))
    folder = save(adapted, checkpoint("molmo_o"), tmp_path / "adapter")
    expected = merged_logits(adapted, ours, processor)
    by_name, in_memory, second = (load("molmo_o")[0] for _ in range(3))
    by_name.load_adapter(folder, "other", local_files_only=True)
    in_memory.load_adapter(
        peft_config=LoraConfig.from_pretrained(folder),
        adapter_state_dict=load_file(folder / "adapter_model.safetensors"),
    )
    second = get_peft_model(second, mm_models.lora_config(second))
    second.load_adapter(folder, "other")
    second.set_adapter("other")
    CliRunner().invoke(app, ["export", str(folder), str(tmp_path / "export")], catch_exceptions=False)
    exported = AutoModelForCausalLM.from_pretrained(tmp_path / "export", dtype="float32")
    for model in (by_name, in_memory, second.eval(), exported, Checkpoint.find(folder).model("cpu", "float32")):
        assert_close(logits(model, processor), expected, **CLOSE)
    hidden = AutoModel.from_pretrained(folder, dtype="float32")(**processor.apply_chat_template(ONE_PICTURE, **ENCODE))
    assert_close(ours.lm_head(hidden.last_hidden_state), expected, **CLOSE)


def test_a_translated_adapter_trains_on_and_is_saved_as_ours(published, checkpoint, load, tmp_path):
    folder = save(
        trained(published("molmo_o"), lora(target_modules=["att_proj"])), checkpoint("molmo_o"), tmp_path / "a"
    )
    model, processor = load("molmo_o")
    adapted = PeftModel.from_pretrained(model, folder, is_trainable=True)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    before = logits(adapted, processor)
    adapted(**inputs, labels=inputs["input_ids"]).loss.backward()
    torch.optim.SGD(adapted.parameters(), lr=0.5).step()
    adapted.save_pretrained(tmp_path / "b")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "b", dtype="float32")
    assert_close(logits(again, processor), logits(adapted, processor))
    assert not torch.allclose(logits(again, processor), before, atol=1e-3)


def test_an_adapter_of_the_language_model_alone_is_placed(checkpoint, load, published, tiny, tmp_path):
    text_only = trained(MllamaForCausalLM.from_pretrained(checkpoint("mllama"), dtype="float32"), lora(**ALL_LINEAR))
    folder = save(text_only, checkpoint("mllama"), tmp_path)
    model, processor = load("mllama")
    found = PeftModel.from_pretrained(model, folder).merge_and_unload()
    assert_close(found.model.language_model.layers.state_dict(), text_only.merge_and_unload().model.layers.state_dict())
    assert not torch.allclose(logits(found, processor), logits(*tiny("mllama")), atol=1e-2)


def test_our_own_adapter_keeps_its_config(load, checkpoint, tmp_path):
    model, _ = load("mllama")
    config = mm_models.lora_config(model)
    folder = save(trained(model, config), checkpoint("mllama"), tmp_path)
    assert (
        PeftModel.from_pretrained(load("mllama")[0], folder).peft_config["default"].target_modules
        == config.target_modules
    )


OURS = [
    *((name, {}) for name in [*STOCK, "molmo_e", "bagel"]),
    ("molmo_d", {"use_dora": True, "alpha_pattern": {"k_proj": 9}, "use_rslora": True}),
    ("molmo_o", {"target_modules": r".*(language_model.*(q|v|gate)_proj|patch_embedding)"}),
    ("smolvlm", {"target_modules": ["o_proj"], "modules_to_save": ["connector"]}),
]


@pytest.mark.parametrize(
    ("name", "options"), sweep(OURS, ("smolvlm", {}), *OURS[-3:]), ids=lambda value: str(value)[:60]
)
def test_peft_reads_our_exported_adapter_on_the_published_class(
    name, options, published, checkpoint, load, tiny, tmp_path
):
    model, processor = load(name)
    parts = ["language"] if name == "chameleon" else ["language", "vision", "connector"]
    adapted = trained(model, mm_models.lora_config(model, parts, r=2, **options))
    arguments = ["export", str(save(adapted, checkpoint(name), tmp_path / "ours")), str(tmp_path / "theirs")]
    CliRunner().invoke(app, [*arguments, "--format", "peft"], catch_exceptions=False)
    theirs = PeftModel.from_pretrained(
        published(name), tmp_path / "theirs", config=without_task(tmp_path / "theirs"), strict_adapter_check="error"
    )
    assert_close(merged_logits(theirs, *tiny(name)), logits(adapted, processor), **CLOSE)


def without_task(folder):
    """The stand-ins for the authors' classes cannot generate."""
    config = LoraConfig.from_pretrained(folder)
    config.task_type = None
    return config


@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (IA3Config(target_modules=["attn_out"], feedforward_modules=[]), "kind IA3"),
        (lora(target_modules=["att_proj"], init_lora_weights="olora"), "changes a fused weight"),
    ],
)
def test_what_cannot_be_translated_names_the_remedy(config, reason, published, checkpoint, tmp_path):
    folder = save(trained(published("molmo_o"), config), checkpoint("molmo_o"), tmp_path)
    with pytest.raises(CheckpointError, match=f"{reason}.*Merge it"):
        AutoModelForCausalLM.from_pretrained(folder)


def test_anothers_adapter_for_a_shallower_model_is_refused(published, checkpoint, tmp_path):
    folder = save(trained(published("smolvlm"), lora(target_modules=["up_proj"])), checkpoint("smolvlm"), tmp_path)
    file = folder / "adapter_model.safetensors"
    save_file({name: tensor.clone() for name, tensor in load_file(file).items() if ".1." not in name}, file)
    with pytest.raises(CheckpointError, match=r"layers\.1\.mlp\.up_proj is missing"):
        AutoModelForCausalLM.from_pretrained(folder)


@pytest.mark.parametrize(("name", "targets"), [("molmo_o", ["q_proj", "v_proj"]), ("janus_pro", ["fc1"])])
def test_a_target_passes_over_layers_that_are_only_stored(load, name, targets):
    model, processor = load(name)
    stored, plain = list(model.state_dict()), logits(model, processor)
    adapted = get_peft_model(model, LoraConfig(target_modules=targets, init_lora_weights=False))
    assert not torch.allclose(logits(adapted, processor), plain, atol=1e-3)
    assert sorted(adapted.unload().state_dict()) == sorted(stored)


def test_only_an_adapter_is_exported_for_peft(checkpoint, tmp_path):
    result = CliRunner().invoke(app, ["export", str(checkpoint("smolvlm")), str(tmp_path / "out"), "--format", "peft"])
    assert "is not an adapter" in str(result.exception) and not (tmp_path / "out").exists()
