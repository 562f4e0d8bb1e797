"""Runs an `mm-models` command in a process that gets SIGKILL at a chosen moment."""

import os
import signal
from pathlib import Path

import torch
from transformers import Trainer

from mm_models.cli.main import app


def die_after(owner, name, moment):
    """`moment` gets the call's arguments. If it returns a file, only half of that has reached the disk."""
    original = getattr(owner, name)

    def call(*arguments, **keywords):
        result = original(*arguments, **keywords)
        if reached := moment(*arguments):
            if isinstance(reached, Path):
                os.truncate(reached, reached.stat().st_size // 2)
            os.kill(os.getpid(), signal.SIGKILL)
        return result

    setattr(owner, name, call)


def arrange_kill(moment, step):
    if moment == "step":
        die_after(Trainer, "training_step", lambda trainer, *_: trainer.state.global_step == step)
    elif moment == "checkpoint":
        die_after(torch, "save", lambda _, file: Path(file).match(f"checkpoint-{step}/optimizer.pt") and Path(file))
    else:
        weights = "adapter_model.safetensors"
        die_after(Trainer, "save_model", lambda trainer, *to: not to and Path(trainer.args.output_dir, weights))


def command(words, moment, step):
    arrange_kill(moment, step)
    app(words)
