"""Steps of `Trainer` on pretend GPUs, against the same steps on the CPU."""

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import get_peft_model, get_peft_model_state_dict
from transformers import Trainer, TrainingArguments

from mm_models import ConversationCollator, lora_config
from tests.checkpoints import DRAWING, FAMILIES
from tests.devices.pretend.hardware import hardware
from tests.devices.test_conformance import device_map
from tests.parallel.runs import SeedEachStep, rows
from tests.parallel.test_drawing import learn_drawing


@pytest.fixture(autouse=True)
def fresh_accelerator():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


def lora_step(model, processor, output, pack=False, **arguments):
    """The adapter after one step on a batch of text, a picture and, where the model draws, a picture answer."""
    AcceleratorState._reset_state(reset_partial_state=True)
    torch.manual_seed(0)
    model = get_peft_model(model, lora_config(model, r=2))
    settings = {"max_steps": 1, "optim": "sgd", "learning_rate": 0.2, "save_strategy": "no", "disable_tqdm": True}
    args = TrainingArguments(output, remove_unused_columns=False, **settings | arguments)
    batch = rows(processor.can_draw)[:3]
    Trainer(model, args, ConversationCollator(processor, pack=pack), batch, callbacks=[SeedEachStep()]).train()
    return get_peft_model_state_dict(model, save_embedding_layers=False)


@pytest.mark.parametrize("name", [*FAMILIES, "molmo_e"])
def test_a_lora_step_on_one_gpu_or_spread_over_three_is_the_cpus(on_gpu, tiny, tmp_path, name):
    wanted = lora_step(*on_gpu(name, device_map="cpu"), tmp_path, use_cpu=True)
    with hardware.changed(count=1):
        alone = lora_step(*on_gpu(name, device_map="cpu"), tmp_path, gradient_checkpointing=True)
    spread = lora_step(*on_gpu(name, device_map=device_map(tiny(name)[0], (0, 1, 2))), tmp_path)
    assert max(weight.abs().max() for key, weight in wanted.items() if "lora_B" in key) > 1e-3
    for found in (alone, spread):
        assert all(weight.is_cuda for weight in found.values())
        torch.testing.assert_close(found, wanted, atol=1e-5, rtol=0, check_device=False)


@pytest.mark.parametrize("name", [*FAMILIES, "molmo_e"])
def test_a_packed_step_in_mixed_precision_points_the_same_way(on_gpu, tmp_path, name):
    def update(adapter):
        return torch.cat([weight.flatten().cpu() for key, weight in adapter.items() if "lora_B" in key])

    wanted = lora_step(*on_gpu(name, device_map="cpu"), tmp_path, use_cpu=True)
    with hardware.changed(count=1):
        found = lora_step(*on_gpu(name, device_map="cuda:0", dtype=torch.bfloat16), tmp_path, pack=True, bf16=True)
    assert torch.cosine_similarity(update(found), update(wanted), dim=0) > 0.9


@pytest.mark.filterwarnings("ignore:The model was trained at")
@pytest.mark.parametrize("objective", ["grpo", "dpo"])
@pytest.mark.parametrize("name", DRAWING)
def test_drawing_learns_on_a_gpu_what_it_learns_on_the_cpu(checkpoint, tmp_path, name, objective):
    def learnt(output, dtype="float32", **arguments):
        AcceleratorState._reset_state(reset_partial_state=True)
        adapter = learn_drawing(objective, checkpoint(name), tmp_path / output, 4, arguments, dtype)
        return torch.cat([weight.flatten() for key, weight in adapter.items() if "lora_B" in key])

    wanted = learnt("cpu", use_cpu=True)
    with hardware.changed(count=1):
        found = learnt("gpu", bf16=False, gradient_checkpointing=True, dataloader_num_workers=0)
        # With rounded weights other codes would be sampled, and their gradient would point elsewhere.
        dtype = "bfloat16" if objective == "dpo" or name == "bagel" else "float32"
        mixed = learnt("mixed", dtype, bf16=True, dataloader_num_workers=0)
    assert torch.cosine_similarity(found, wanted, dim=0) > 0.999
    assert torch.cosine_similarity(mixed, wanted, dim=0) > 0.9
