"""GRPO and DPO on pictures: two processes learn what one does."""

import warnings

import datasets
import pytest
import torch
from PIL import ImageStat

import mm_models
from tests.checkpoints import DRAWING
from tests.sweeps import sweep
from tests.training.helpers import BLUE, RED, saved

pytestmark = pytest.mark.slow


def red(image):
    return ImageStat.Stat(image).mean[0]


def learn_drawing(objective, model, output, batch_size, arguments, dtype="float32"):
    """The adapter after one step on four pairs, or on one group of four pictures."""
    keywords = {}
    data = [{"prompt": f"pear {n}", "chosen": RED.rotate(n), "rejected": BLUE.rotate(n)} for n in range(4)]
    arguments = {"max_steps": 1, "optim": "sgd", "warmup_steps": 0, "gradient_accumulation_steps": 1} | arguments
    if objective == "grpo":
        data, keywords = ["a pear"], {"rewards": [red], "size": None if "anole" in str(model) else "32"}
        arguments |= {"num_generations": 4, "beta": 0.1}
    keywords |= {"task": "draw", "samples": 0, "dtype": dtype, "learning_rate": 0.1, "batch_size": batch_size}
    with pytest.MonkeyPatch.context() as patch, warnings.catch_warnings():
        warnings.filterwarnings("ignore", "The model was trained at")
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", output.parent / "cache")
        return saved(mm_models.finetune(data, output, model=model, arguments=arguments, **keywords).folder)


@pytest.mark.parametrize(
    ("name", "objective"), sweep([(name, own) for name in DRAWING for own in ("grpo", "dpo")], ("bagel", "grpo"))
)
def test_two_processes_learn_what_one_does(data_ranks, checkpoint, tmp_path, name, objective):
    wanted = learn_drawing(objective, checkpoint(name), tmp_path / "one", 4, {})
    assert max(weight.abs().max() for key, weight in wanted.items() if "lora_B" in key) > 1e-4
    found, _ = data_ranks.run(learn_drawing, objective, checkpoint(name), tmp_path / "two", 2, {})
    torch.testing.assert_close(found, wanted, atol=1e-6, rtol=1e-3)
