"""TRL's trainers on text answers."""

import math

import pytest
import torch
from datasets import Dataset
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from mm_models import ConversationCollator, lora_config
from tests.checkpoints import FAMILIES
from tests.training.helpers import ANSWERS, BLUE, RED, TEXT_ROWS, cheap

pytestmark = [pytest.mark.slow, pytest.mark.parametrize("name", FAMILIES)]

ARGUMENTS = {
    "use_cpu": True,
    "bf16": False,
    "max_steps": 3,
    "learning_rate": 2e-3,
    "per_device_train_batch_size": 2,
    "logging_steps": 1,
    "save_strategy": "no",
    "max_length": None,
    "disable_tqdm": True,
    "report_to": "none",
}
PROMPT = [{"role": "user", "content": "What is this?"}]


def answer(text):
    return [{"role": "assistant", "content": text}]


def losses(trainer):
    trainer.train()
    return [entry["loss"] for entry in trainer.state.log_history if "loss" in entry]


def test_sft_on_completions_starts_from_our_loss_and_lowers_it(name, load, tmp_path):
    model, processor = load(name)
    processor = cheap(processor)
    with torch.no_grad():
        ours = model(**ConversationCollator(processor)(TEXT_ROWS[:2])).loss.item()
    data = Dataset.from_dict(
        {"prompt": [PROMPT] * 2, "completion": list(map(answer, ANSWERS[:2])), "images": [[RED], [BLUE]]}
    )
    args = SFTConfig(str(tmp_path), **ARGUMENTS)
    first, *_, last = losses(
        SFTTrainer(model, args, train_dataset=data, processing_class=processor, peft_config=lora_config(model))
    )
    if name != "smolvlm":  # there TRL also labels the line break that follows the end of the turn
        assert first == pytest.approx(ours, rel=1e-5)
    assert last < first


def test_dpo_learns_to_prefer_the_chosen_answers(name, load, tmp_path):
    model, processor = load(name)
    data = Dataset.from_dict(
        {
            "prompt": [PROMPT] * 2,
            "chosen": list(map(answer, ANSWERS[:2])),
            "rejected": [answer("Nothing at all.")] * 2,
            "images": [[RED], [BLUE]],
        }
    )
    args = DPOConfig(str(tmp_path), **ARGUMENTS)
    first, *_, last = losses(
        DPOTrainer(
            model, args=args, train_dataset=data, processing_class=cheap(processor), peft_config=lora_config(model)
        )
    )
    assert first == pytest.approx(math.log(2), abs=1e-4)  # the adapter starts as the reference
    assert last < first - 0.05
