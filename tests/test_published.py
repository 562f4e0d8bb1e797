"""The real sizes, without the real weights. The configs are others' files, so they lie outside the repository."""

import json
import os
from pathlib import Path

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.core_model_loading import revert_weight_conversion

REFERENCE = Path(os.environ.get("MM_MODELS_REFERENCE", Path(__file__).parents[2] / "shared" / "conformance"))
FOLDERS = sorted(path.parent for path in REFERENCE.glob("published/*/shapes.json"))


def published_shapes(model):
    model.save_as(model.layout)
    return {name: list(tensor.shape) for name, tensor in revert_weight_conversion(model, model.state_dict()).items()}


@pytest.mark.parametrize("folder", FOLDERS, ids=lambda folder: folder.name)
def test_the_published_tensors_fill_the_model_exactly(folder, tmp_path):
    shapes = json.loads((folder / "shapes.json").read_text())
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(folder))
    assert published_shapes(model) == shapes

    hollow = {name: torch.empty(shape, device="meta") for name, shape in shapes.items()}
    converted = {name: tensor.shape for name, tensor in model.layout.converted(hollow).items()}
    assert converted == {name: tensor.shape for name, tensor in model.state_dict().items()}

    model.config.save_pretrained(tmp_path)
    with torch.device("meta"):
        assert published_shapes(AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(tmp_path))) == shapes
