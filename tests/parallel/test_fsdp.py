"""`Trainer` with FSDP2 on two CPU ranks, whose batches differ in kind."""

import pytest
import torch
from accelerate import DistributedType
from accelerate.state import AcceleratorState, PartialState
from peft import PeftModel, get_peft_model
from torch.distributed.fsdp import FSDPModule
from transformers import AutoModelForCausalLM, AutoProcessor, Trainer, TrainingArguments

import mm_models
from mm_models.layers import loss
from tests.checkpoints import FAMILIES
from tests.parallel.runs import SeedEachStep, common_arguments, rows
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

EXACT = [
    *FAMILIES,
    "molmo_e checkpointing",
    "bagel lora checkpointing",
    "mllama lora recomputing",
    "janus_pro_hf recomputing lean",
]
MIXED_PRECISION = ["bagel bf16", "chameleon_anole lora bf16"]


def allow_fsdp_on_cpus(patch):
    """torch shards on CPUs too, but accelerate asks it to only on accelerators."""
    stock = AcceleratorState.__init__

    def init(state, *arguments, fsdp_plugin=None, **keywords):
        stock(state, *arguments, fsdp_plugin=fsdp_plugin, **keywords)
        if fsdp_plugin is not None:
            state.distributed_type = PartialState._shared_state["distributed_type"] = DistributedType.FSDP
            state.fsdp_plugin = fsdp_plugin
            if state.mixed_precision != "no":
                fsdp_plugin.set_mixed_precision(state.mixed_precision)

    patch.setattr(AcceleratorState, "__init__", init)


def train(folder, output, options, sharded):
    AcceleratorState._reset_state(reset_partial_state=True)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder)
    if "lora" in options:
        torch.manual_seed(0)
        model = get_peft_model(model, mm_models.lora_config(model, r=4))
    settings = {"activation_checkpointing": "recomputing" in options, "cpu_ram_efficient_loading": "lean" in options}
    args = TrainingArguments(
        output,
        **({"fsdp": True, "fsdp_config": {"version": 2} | settings} if sharded else {}),
        per_device_train_batch_size=1 if sharded else 2,
        **common_arguments(options),
    )
    collator = mm_models.ConversationCollator(processor)
    trainer = Trainer(model, args, collator, rows(processor.can_draw), callbacks=[SeedEachStep()])
    trainer.train()
    return trainer


def train_sharded(text, folder, output):
    """On each rank. Returns the units, the share that the rank holds of them, and what the autoencoder computed in."""
    dtypes = set()

    def note_dtype(module, inputs):
        if isinstance(module, torch.nn.GroupNorm):
            dtypes.add(str(module.weight.dtype))

    with pytest.MonkeyPatch.context() as patch, torch.nn.modules.module.register_module_forward_pre_hook(note_dtype):
        allow_fsdp_on_cpus(patch)
        patch.setenv("FSDP_CPU_RAM_EFFICIENT_LOADING", "false")  # the arguments set it for the whole process
        patch.setattr(loss, "LOGITS_PER_CHUNK", 2**12)  # so the ranks pass the head a different number of times
        trainer = train(folder, output, text.split()[1:], sharded=True)
        trainer.save_model()
    weights = [weight for name, weight in trainer.model.named_parameters() if "autoencoder" not in name]
    share = sum(weight.to_local().numel() for weight in weights) / sum(weight.numel() for weight in weights)
    return sum(isinstance(module, FSDPModule) for module in trainer.model.modules()), share, sorted(dtypes)


@pytest.fixture
def learnt(data_ranks, checkpoint, load, tmp_path):
    """text -> the weights that two ranks saved, those of one process in float32, and the autoencoders' dtypes."""

    def learnt(text):
        name, *options = text.split()
        output = tmp_path / "sharded"
        results = data_ranks.run(train_sharded, text, checkpoint(name), output)
        for units, share, dtypes in results:
            assert units == 1 + len(load(name)[0].model.language_model.layers)
            assert 0.4 < share < 0.6
            assert dtypes in ([], ["torch.float32"])
        if "lora" in options:
            saved = PeftModel.from_pretrained(load(name)[0], output)
        else:
            saved = AutoModelForCausalLM.from_pretrained(output, dtype=torch.float32)
        alone = train(checkpoint(name), tmp_path, {"lora"} & set(options), sharded=False).model
        return saved.state_dict(), alone.state_dict(), [dtypes for *_, dtypes in results]

    return learnt


def update(weights, start):
    """Of an adapter, whose B starts at zero, or else of the whole model."""
    adapter = [weight for name, weight in weights.items() if "lora_B" in name]
    return torch.cat([change.flatten() for change in adapter or [weights[name] - start[name] for name in start]])


@pytest.mark.parametrize("text", sweep(EXACT, "molmo_e checkpointing", "janus_pro_hf recomputing lean"))
def test_two_ranks_save_what_one_process_learns(text, learnt, tiny):
    saved, wanted, _ = learnt(text)
    torch.testing.assert_close(saved, wanted, atol=1e-5, rtol=0)
    assert update(saved, tiny(text.split()[0])[0].state_dict()).abs().max() > 1e-3


@pytest.mark.parametrize("text", sweep(MIXED_PRECISION, "chameleon_anole lora bf16"))
def test_mixed_precision_learns_the_same_way_with_a_float32_autoencoder(text, learnt, tiny):
    start = tiny(text.split()[0])[0].state_dict()
    saved, wanted, dtypes = learnt(text)
    assert torch.cosine_similarity(update(saved, start), update(wanted, start), dim=0) > 0.9
    assert dtypes == [["torch.float32"]] * 2
