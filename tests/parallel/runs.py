"""Three steps of training, written once for one process and for several."""

import os
from dataclasses import dataclass

import pytest
import torch
from accelerate.state import AcceleratorState
from peft import get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM, AutoProcessor, Trainer, TrainerCallback, TrainingArguments
from transformers.integrations.deepspeed import unset_hf_deepspeed_config

import mm_models
from tests.conversations import ONE_PICTURE, SMALL, TEXT_ONLY, TWO_PICTURES, assistant, user

MODES = {
    "ddp": None,
    "zero2": {"zero": 2},
    "zero3": {"zero": 3},
    "tp": {"tensor_parallel": 2},
    "tp+zero2": {"tensor_parallel": 2, "zero": 2},
}


@dataclass(frozen=True)
class Run:
    """Written as "mode checkpoint option...". `train` reads the options."""

    text: str

    @property
    def mode(self):
        return self.text.split()[0]

    @property
    def checkpoint(self):
        return self.text.split()[1]

    @property
    def options(self):
        return frozenset(self.text.split()[2:])


class SeedEachStep(TrainerCallback):
    """A step has at most one picture answer, which then gets the same noise on whichever rank it lands."""

    def on_step_begin(self, args, state, control, **_):
        torch.manual_seed(state.global_step)


def rows(can_draw):
    """The two rows of each step differ in kind."""
    text, one, two = ([*asked, assistant("A pear, I think.")] for asked in (TEXT_ONLY, ONE_PICTURE, TWO_PICTURES))
    drawn = [user("Draw a pear."), assistant(SMALL)] if can_draw else one
    return [{"messages": messages} for messages in (text, one, drawn, text, two, drawn)]


def scaled_down(config):
    """With DeepSpeed's default sizes a tiny model is one bucket and is never partitioned, which hides every fault."""
    sizes = {"reduce_bucket": 20_000, "allgather_bucket": 200_000, "stage3_prefetch_bucket": 20_000}
    config["zero_optimization"] |= {f"{name}_size": size for name, size in sizes.items()}
    config["zero_optimization"] |= {"stage3_param_persistence_threshold": 1000, "stage3_max_reuse_distance": 0}
    return config


def common_arguments(options):
    return {
        "gradient_checkpointing": "checkpointing" in options,
        "bf16": "bf16" in options,
        "max_steps": 3,
        "optim": "sgd",
        "learning_rate": 0.2,
        "lr_scheduler_type": "constant",
        "train_sampling_strategy": "sequential",
        "remove_unused_columns": False,
        "save_strategy": "no",
        "disable_tqdm": True,
        "use_cpu": True,
    }


def train(folder, output, options, settings=None, rows_per_step=2):
    """Returns the trainer. `settings` are those of `deepspeed_config`."""
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_DEEPSPEED", None)
    unset_hf_deepspeed_config()

    def arguments(model):
        accumulated = 2 if "accumulation" in options and rows_per_step > 1 else 1
        return TrainingArguments(
            output,
            deepspeed=settings and scaled_down(mm_models.deepspeed_config(model, **settings)),
            per_device_train_batch_size=rows_per_step // accumulated,
            gradient_accumulation_steps=accumulated,
            **common_arguments(options),
        )

    # ZeRO-3 partitions a model while it loads, if its arguments exist by then.
    early = arguments(AutoConfig.from_pretrained(folder)) if "early" in options else None
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    processor = AutoProcessor.from_pretrained(folder)
    if "lora" in options:
        torch.manual_seed(0)
        parts = "vision" if "vision" in options else None
        model = get_peft_model(model, mm_models.lora_config(model, parts, r=4))
    trainer = Trainer(
        model,
        early or arguments(model),
        mm_models.ConversationCollator(processor),
        rows(processor.can_draw),
        callbacks=[SeedEachStep()],
    )
    trainer.train()
    return trainer


def train_and_save(text, folder, output):
    """On each of two ranks. Returns how many elements the rank holds of the decoder's first MLP projection."""
    run = Run(text)
    trainer = train(folder, output, run.options, MODES[run.mode], rows_per_step=2 if "tp" in run.mode else 1)
    trainer.save_model()
    weights = trainer.model.named_parameters()
    return next(w.numel() for name, w in weights if "language_model" in name and "up_proj" in name)


def add_adapters_too_late(folder, output):
    with pytest.raises(ValueError) as refusal:
        train(folder, output, {"early", "lora"}, MODES["tp"])
    return str(refusal.value)
