from functools import cache

import pytest
import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM

from tests.checkpoints import FAMILIES
from tests.parallel.runs import Run, add_adapters_too_late, train, train_and_save
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

# The three kinds of QK norm: shared by the heads, one for each head, and across heads. Two have picture answers.
NORMS = ["bagel", "chameleon_anole", "molmo_e"]
DATA_PARALLEL = [
    *(f"ddp {name} checkpointing" for name in [*NORMS, "mllama", "janus_pro_hf"]),
    "ddp bagel lora",
    "ddp smolvlm lora vision",
    *(f"zero2 {name}" for name in [*NORMS, "mllama"]),
    *(f"zero2 {name} lora checkpointing" for name in NORMS),
    *(f"zero3 {name} early" for name in [*NORMS, "mllama"]),
    *(f"zero3 {name} lora" for name in NORMS),
    "zero3 janus_pro_hf checkpointing",
    "zero3 mllama lora checkpointing",
    "zero3 smolvlm lora vision",
]
MIXED_PRECISION = ["zero2 bagel bf16", "zero3 janus_pro_hf bf16 early"]
TENSOR_PARALLEL = [
    *(f"tp {name} lora" for name in [*FAMILIES, "molmo_e"]),
    *(f"tp {name} accumulation" for name in NORMS),
    *(f"tp+zero2 {name} checkpointing" for name in NORMS),
    *(f"tp+zero2 {name} lora" for name in NORMS),
]
# Every mode, family and option, and each kind of norm split.
PAIRS = [
    "ddp janus_pro_hf checkpointing",
    "ddp smolvlm lora vision",
    "zero2 mllama",
    "zero3 molmo_e early",
    "tp molmo_e accumulation",
    "tp+zero2 chameleon_anole checkpointing",
    "tp+zero2 bagel lora",
]


@pytest.fixture(scope="module")
def alone(tmp_path_factory, checkpoint):
    @cache
    def alone(name, options):
        return train(checkpoint(name), tmp_path_factory.mktemp("alone"), options).model.state_dict()

    return alone


@pytest.mark.parametrize("text", sweep([*DATA_PARALLEL, *TENSOR_PARALLEL], *PAIRS))
def test_two_ranks_save_what_one_process_learns(text, ranks, data_ranks, alone, checkpoint, load, tiny, tmp_path):
    run = Run(text)
    held = (ranks if "tp" in run.mode else data_ranks).run(train_and_save, text, checkpoint(run.checkpoint), tmp_path)
    start = tiny(run.checkpoint)[0]
    if "lora" in run.options:
        saved = PeftModel.from_pretrained(load(run.checkpoint)[0], tmp_path).state_dict()
        changes = [weight for name, weight in saved.items() if "lora_B" in name]
    else:
        saved = AutoModelForCausalLM.from_pretrained(tmp_path).state_dict()
        changes = [saved[name] - weight for name, weight in start.state_dict().items()]

    torch.testing.assert_close(saved, alone(run.checkpoint, run.options & {"lora", "vision"}), atol=1e-5, rtol=0)
    assert max(change.abs().max() for change in changes) > 1e-3
    whole = next(w for name, w in start.named_parameters() if "language_model" in name and "up_proj" in name).numel()
    assert held == [{"tp": whole // 2, "tp+zero2": whole // 2, "zero3": 0}.get(run.mode, whole)] * 2


@pytest.mark.parametrize("text", sweep(MIXED_PRECISION, "zero2 bagel bf16"))
def test_mixed_precision_does_not_round_the_autoencoder(text, data_ranks, checkpoint, tiny, tmp_path):
    data_ranks.run(train_and_save, text, checkpoint(Run(text).checkpoint), tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32).model
    start = tiny(Run(text).checkpoint)[0].model
    torch.testing.assert_close(saved.autoencoder.state_dict(), start.autoencoder.state_dict(), atol=0, rtol=0)
    assert any(not torch.equal(weight, weight.bfloat16().float()) for weight in start.autoencoder.parameters())


def test_adapters_that_deepspeed_has_dropped_are_reported(ranks, checkpoint, tmp_path):
    messages = ranks.run(add_adapters_too_late, checkpoint("bagel"), tmp_path)
    assert all("has dropped the adapters" in message for message in messages)
