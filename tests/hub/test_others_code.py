"""Libraries that choose a model's class for themselves."""

import math

import pytest
import torch
import transformers
from datasets import Dataset
from trl import DPOConfig, DPOTrainer
from trl.trainer.utils import create_model_from_path

import mm_models
from mm_models.errors import InputError
from tests.checkpoint_files.helpers import STOCK, stock_class
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE, SMALL
from tests.sweeps import sweep


@pytest.fixture(scope="module")
def saved(load, tmp_path_factory):
    """name -> a folder whose config.json names the published class, as real ones do."""

    def saved(name):
        folder = tmp_path_factory.mktemp(name)
        for part in load(name):
            part.save_pretrained(folder)
        return folder

    return saved


@pytest.mark.parametrize("name", sweep(FAMILIES, "bagel", "smolvlm"))
def test_trl_and_the_server_of_transformers_load_our_class(saved, tiny, name):
    folder, (model, processor) = str(saved(name)), tiny(name)
    assert type(create_model_from_path(folder)) is type(model)
    manager = pytest.importorskip("transformers.cli.serving.model_manager")
    if hasattr(manager, "ModelLoader"):  # older releases have no loader without a server
        served, its_processor = manager.ModelLoader(device="cpu").load_model_and_processor(folder)
        assert (type(served), type(its_processor)) == (type(model), type(processor))
        assert manager.ModelLoader.get_model_modality(served.config, its_processor).name == "MULTIMODAL"


@pytest.mark.slow
def test_dpo_without_lora_starts_at_its_reference(saved, tmp_path):
    folder = saved("smolvlm")
    rows = {key: [[{"role": "assistant", "content": key}]] for key in ("chosen", "rejected")}
    rows |= {"prompt": [[{"role": "user", "content": "What is this?"}]], "images": [[SMALL]]}
    arguments = DPOConfig(
        str(tmp_path), use_cpu=True, bf16=False, max_steps=1, max_length=None, save_strategy="no", report_to="none"
    )
    model = transformers.AutoModelForCausalLM.from_pretrained(folder)
    trainer = DPOTrainer(model, args=arguments, train_dataset=Dataset.from_dict(rows))
    assert trainer.train().training_loss == pytest.approx(math.log(2), abs=1e-4)


@pytest.mark.parametrize("name", STOCK)
def test_a_named_class_given_our_inputs_names_both_remedies(checkpoint, tiny, name):
    stock = stock_class(name).from_pretrained(checkpoint(name), dtype=torch.float32)
    inputs = tiny(name)[1].apply_chat_template(ONE_PICTURE, **ENCODE)
    for call in (stock, stock.generate):
        with pytest.raises(
            InputError, match=rf"\A.*AutoModelForImageTextToText.*transformers\.{STOCK[name]}Processor\.\Z"
        ):
            call(**inputs)
    assert hasattr(transformers, f"{STOCK[name]}Processor")


def test_unregister_leaves_the_named_classes_and_the_servers_table_as_they_were():
    stock, names = stock_class("smolvlm"), transformers.models.auto.modeling_auto.MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    guarded = stock.forward
    try:
        mm_models.unregister()
        assert stock.forward is guarded.__wrapped__ and "generate" not in vars(stock) and "bagel" not in names
    finally:
        mm_models.register()
