"""Loading and saving by the less usual routes, and what they must leave alone."""

import json
import os
import pickle
import shutil
import stat
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, PreTrainedModel
from transformers.conversion_mapping import get_checkpoint_conversion_mapping

import mm_models
from mm_models import CheckpointError
from mm_models.hub.loading import Checkpoint
from tests.checkpoint_files.helpers import logits, stock_class, stored_tensors
from tests.checkpoints import FAMILIES
from tests.processes import PATIENCE
from tests.sweeps import sweep

each_family = pytest.mark.parametrize("name", sweep(FAMILIES, "bagel", "molmo_o"))


@each_family
def test_a_state_dict_loads_under_our_names_or_the_published_ones(checkpoint, tiny, name):
    model, _ = tiny(name)
    for tensors in (model.state_dict(), stored_tensors(checkpoint(name))):
        again = type(model).from_pretrained(None, config=model.config, state_dict=tensors, dtype=torch.float32)
        assert_close(again.state_dict(), model.state_dict(), rtol=0, atol=0)


@each_family
def test_a_model_saved_under_our_names_loads_again(load, tmp_path, name):
    model, _ = load(name)
    model.save_pretrained(tmp_path, save_original_format=False)
    assert stored_tensors(tmp_path).keys() == model.state_dict().keys()
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32").state_dict(), model.state_dict(), rtol=0, atol=0
    )


def test_mllama_loads_as_transformers_names_it_in_memory(checkpoint, tiny, tmp_path):
    stock = stock_class("mllama").from_pretrained(checkpoint("mllama"), dtype=torch.float32)
    stock.save_pretrained(tmp_path, save_original_format=False)
    assert "model.multi_modal_projector.weight" in stored_tensors(tmp_path)
    again = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert_close(again.state_dict(), tiny("mllama")[0].state_dict(), rtol=0, atol=0)


@each_family
def test_a_model_can_be_pickled_before_and_after_it_is_saved(load, tmp_path, name):
    model, processor = load(name)
    pickle.loads(pickle.dumps(model)).save_pretrained(tmp_path / "copy")
    model.save_pretrained(tmp_path / "model")
    assert_close(stored_tensors(tmp_path / "copy"), stored_tensors(tmp_path / "model"), rtol=0, atol=0)
    assert_close(logits(pickle.loads(pickle.dumps(model)), processor), logits(model, processor), rtol=0, atol=0)


def test_two_layouts_of_one_class_load_on_two_threads(checkpoint, tiny, monkeypatch):
    names = ["molmo_o", "molmo_e"]
    expected = [tiny(name)[0].state_dict() for name in names]
    model_class = mm_models.MMMolmoForCausalLM
    # transformers patches torch while it builds a model, so the second is built once the first has left that stage.
    first_built, second_built = threading.Event(), threading.Event()
    dtype_plan = model_class._get_dtype_plan

    def between_building_and_reading(model, dtype):
        (second_built if model.config.has_experts else first_built).set()
        assert second_built.wait(PATIENCE)
        return dtype_plan(model, dtype)

    def load(name):
        assert name == names[0] or first_built.wait(PATIENCE)
        return model_class.from_pretrained(checkpoint(name), dtype=torch.float32).state_dict()

    monkeypatch.setattr(model_class, "_get_dtype_plan", between_building_and_reading)
    with ThreadPoolExecutor(2) as threads:
        assert_close(list(threads.map(load, names)), expected, rtol=0, atol=0)
    assert get_checkpoint_conversion_mapping(model_class.__name__) is None


def test_keywords_change_the_config_of_a_concrete_class(checkpoint):
    changes = {"text_config": {"rms_norm_eps": 0.5}, "output_hidden_states": True, "image_token_id": 7}
    config = mm_models.MMSmolVLMForCausalLM.from_pretrained(checkpoint("smolvlm"), **changes).config
    assert (config.text_config.rms_norm_eps, config.text_config.hidden_size) == (0.5, 64)
    assert (config.output_hidden_states, config.image_token_id) == (True, 7)


@pytest.mark.parametrize(
    ("keywords", "wanted"), [({}, False), ({"use_kernels": None}, False), ({"use_kernels": True}, True)]
)
def test_kernels_are_downloaded_only_on_request(load, monkeypatch, keywords, wanted):
    asked = []
    monkeypatch.setattr(PreTrainedModel, "set_use_kernels", lambda model, use_kernels, *_: asked.append(use_kernels))
    load("smolvlm", **keywords)
    assert asked == [wanted]


@pytest.mark.parametrize(
    ("name", "pattern"),
    [
        ("smolvlm", "model.safetensors"),
        ("mllama", "model-00002*"),
        ("mllama", "*.index.json"),
        ("bagel", "ae.safetensors"),
        ("molmo_e", "pytorch_model.bin"),
        ("smolvlm", "tokenizer.json"),
    ],
)
@pytest.mark.parametrize("share", sweep([0, 0.9], 0.9))
def test_a_truncated_file_is_named(checkpoint, tmp_path, name, pattern, share):
    (file,) = shutil.copytree(checkpoint(name), tmp_path / "copy").glob(pattern)
    os.truncate(file, int(share * file.stat().st_size))
    for load in (AutoModelForCausalLM.from_pretrained, lambda folder: Checkpoint.find(folder).model("cpu")):
        with pytest.raises((CheckpointError, OSError), match=f"{file.name} is (damaged|not valid)"):
            load(file.parent)


DEEPSEEK = {"model_type": "multi_modality", "language_config": {"hidden_size": 64}}


@pytest.mark.parametrize(
    ("keys", "other"),
    [
        (DEEPSEEK | {"vision_und_enc_config": {}, "vision_gen_enc_config": {}}, "JanusFlow"),
        (DEEPSEEK | {"vision_config": {"cls": "CLIPVisionTower"}, "aligner_config": {}}, "DeepSeek-VL"),
        ({"model_type": "chameleon", "architectures": ["ChameleonXLLMXForConditionalGeneration"]}, "Lumina-mGPT"),
        ({"model_type": "chameleon", "mask_image_logits": False}, "Lumina-mGPT"),
    ],
)
def test_another_model_of_our_type_is_refused_by_name(tmp_path, keys, other):
    (tmp_path / "config.json").write_text(json.dumps(keys))
    for load in (
        AutoConfig.from_pretrained,
        AutoModelForCausalLM.from_pretrained,
        lambda f: Checkpoint.find(f).model(),
    ):
        with pytest.raises(CheckpointError, match=f"{other} checkpoint.*authors' code"):
            load(tmp_path)


def test_a_saved_bagel_has_the_two_files_that_its_authors_read(load, checkpoint, tmp_path):
    model, processor = load("bagel")
    for part in (model, processor):
        part.save_pretrained(tmp_path)
    for file, keys in {
        "llm_config.json": ["rope_theta", "hidden_size"],
        "vit_config.json": ["num_hidden_layers"],
    }.items():
        saved, published = (json.loads((folder / file).read_text()) for folder in (tmp_path, checkpoint("bagel")))
        assert [saved[key] for key in keys] == [published[key] for key in keys]
    assert_close(
        logits(
            AutoModelForCausalLM.from_pretrained(tmp_path, dtype="float32"), AutoProcessor.from_pretrained(tmp_path)
        ),
        logits(model, processor),
    )


@pytest.mark.parametrize("umask", [0o022, 0o027], ids=oct)
def test_saved_weights_follow_the_umask(load, tmp_path, umask):
    model, processor = load("smolvlm")
    earlier = os.umask(umask)
    try:
        model.save_pretrained(tmp_path / "shards", max_shard_size="300KB")
        mm_models.export(model, processor, tmp_path / "export")
    finally:
        os.umask(earlier)
    files = list(tmp_path.glob("*/*.safetensors"))
    assert len(files) > 2 and {stat.S_IMODE(file.stat().st_mode) for file in files} == {0o666 & ~umask}
