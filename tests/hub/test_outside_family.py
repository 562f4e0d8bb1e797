"""The family that the manual's "Adding a family" writes."""

import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, AutoProcessor

import mm_models
from mm_models.hub.families import BUILT_IN, FAMILIES
from mm_models.hub.loading import Checkpoint
from tests.checkpoint_files.helpers import logits, stored_tensors
from tests.test_docs import EXAMPLE

PAGE = Path(__file__).parents[2] / "docs" / "contributing" / "adding-a-family.md"


@pytest.fixture
def pear(tiny, checkpoint, tmp_path):
    names = {"__name__": __name__}
    exec(EXAMPLE.search(PAGE.read_text("utf-8"))[2], names)
    config = names["PearConfig"](**tiny("smolvlm")[0].config.to_dict() | {"model_type": "pear"})
    model, processor = names["PearForCausalLM"](config), names["PearProcessor"].from_pretrained(checkpoint("smolvlm"))
    for part in (model.eval(), processor):
        part.save_pretrained(tmp_path / "pear")
    yield SimpleNamespace(family=names["PEAR"], model=model, processor=processor, folder=tmp_path / "pear")
    FAMILIES[:] = BUILT_IN
    mm_models.register()


def test_the_auto_classes_load_it_from_its_own_names(pear):
    assert {"projector.2.weight", "llm.norm.weight"} <= stored_tensors(pear.folder).keys()
    model, processor = AutoModelForCausalLM.from_pretrained(pear.folder), AutoProcessor.from_pretrained(pear.folder)
    assert (type(model), type(processor)) == (pear.family.model, pear.family.processor)
    assert type(AutoModel.from_pretrained(pear.folder)) is pear.family.model.base_class
    assert_close(logits(model, processor), logits(pear.model, pear.processor))


def test_the_commands_find_it_by_its_entry_point(pear, tmp_path, monkeypatch):
    FAMILIES[:] = BUILT_IN
    with pytest.raises(ValueError, match="is a 'pear' model"):
        Checkpoint.find(pear.folder)
    (package := tmp_path / "site" / "my_package-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Name: my_package\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[mm_models.families]\npear = my_package:PEAR\n")
    monkeypatch.syspath_prepend(package.parent)
    monkeypatch.setitem(sys.modules, "my_package", SimpleNamespace(PEAR=pear.family, __spec__=None))
    found = Checkpoint.find(pear.folder)
    assert_close(logits(found.model("cpu", "float32"), found.processor()), logits(pear.model, pear.processor))


def test_export_refuses_it_with_the_remedy(pear, tmp_path):
    with pytest.raises(ValueError, match="save_pretrained"):
        mm_models.export(pear.model, pear.processor, tmp_path / "export")
    assert not (tmp_path / "export").exists()


def test_it_cannot_take_anothers_model_type_or_class_name(pear):
    family = pear.family
    mm_models.register_family(family)
    assert [*BUILT_IN, family] == FAMILIES
    with pytest.raises(ValueError, match="'idefics3' belongs to the family 'smolvlm'"):
        mm_models.register_family(
            mm_models.Family("pear", (mm_models.MMSmolVLMConfig,), family.model, family.processor)
        )
    with pytest.raises(ValueError, match="class named LlavaProcessor"):
        mm_models.register_family(
            mm_models.Family("pear", family.configs, family.model, type("LlavaProcessor", (), {}))
        )
