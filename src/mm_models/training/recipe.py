"""What a user asks of a fine-tuning run, and the `TrainingArguments` that follow from it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import torch
import yaml
from transformers import TrainingArguments

from ..errors import InputError
from .rows import ROWS_PER_STEP

LORA_RATE, FULL_RATE = 3e-4, 2e-5
SHORT_RUN_RATE, SHORT_RUN_STEPS = 1e-3, 100  # at the usual rate, an adapter would not get far enough
EPOCHS, FEWEST_STEPS = 3, 30
CHECKPOINTING_FROM = 10**9  # parameters
NOT_SUPPORTED = {
    "output_dir": "pass --output",
    "resume_from_checkpoint": "pass --resume",
    "push_to_hub": "pass --push",
    "hub_token": "it would be saved with the settings, so run `hf auth login`",
    "remove_unused_columns": "the collator needs every column",
    "label_smoothing_factor": "training never holds all the logits that it needs",
}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """None leaves a choice to the run."""

    model: str
    data: str
    reading: Mapping[str, Any] = field(default_factory=dict)  # keywords of `load_conversations`
    eval_data: str | None = None
    eval_split: str | None = None
    held_out: int | None = None
    full: bool = False
    parts: Sequence[str] | None = None
    rank: int | None = None
    bits: int | None = None
    dtype: str | None = None
    longest_edge: int | None = None
    max_length: int | None = None
    feature_cache: Path | None = None
    tensor_parallel: int = 1
    zero: int = 0
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `TrainingArguments`; they win over our defaults

    def __post_init__(self) -> None:
        if self.full and (self.bits or self.rank):
            raise InputError("--bits and --rank are for LoRA, so they cannot be combined with --full.")
        if self.bits and (self.tensor_parallel > 1 or self.zero == 3):
            raise InputError("--bits cannot be combined with --tensor-parallel or --zero 3.")
        if self.held_out is not None and (self.eval_data or self.eval_split):
            raise InputError("Pass either --held-out, or --eval-data and --eval-split.")
        for name in ("learning_rate", "num_train_epochs"):
            if not 0 < self.arguments.get(name, 1) < math.inf:
                raise InputError(f"{name} must be a positive number, not {self.arguments[name]}.")


def read_arguments(path: Path) -> dict[str, Any]:
    """A YAML file of `TrainingArguments`."""
    try:
        given = yaml.safe_load(path.read_bytes()) or {}
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold lines such as 'learning_rate: 1e-4'.")
    defaults = {argument.name: argument.default for argument in fields(TrainingArguments) if argument.init}
    for name, value in given.items():
        if name not in defaults:
            hints = [f" Did you mean {close}?" for close in get_close_matches(str(name), defaults, n=1)]
            raise InputError(f"{path}: TrainingArguments has no {name}.{''.join(hints)}")
        if name in NOT_SUPPORTED and value:
            raise InputError(f"{path}: leave out {name}; {NOT_SUPPORTED[name]}.")
    return {name: typed(value, defaults[name], f"{path}: {name}") for name, value in given.items() if value is not None}


def typed(value: Any, default: Any, where: str) -> Any:
    """YAML reads 1e-4 as text, and the strategy `no` as False."""
    if isinstance(default, str) and value is False:
        return "no"
    if isinstance(default, bool) and not isinstance(value, bool):
        raise InputError(f"{where} must be true or false, not {value!r}.")
    if type(default) in (int, float) and type(value) not in (int, float):
        try:
            number = float(str(value))
        except ValueError:
            raise InputError(f"{where} must be a number, not {value!r}.") from None
        return int(number) if number.is_integer() else number
    return value


def base_arguments(recipe: Recipe) -> dict[str, Any]:
    """The arguments that do not depend on the data."""
    on_cpu = recipe.arguments.get("use_cpu") or not torch.accelerator.is_available()
    defaults = {
        "warmup_steps": 0.05,
        "save_total_limit": 2,
        "report_to": "none",
        "use_cpu": bool(on_cpu),  # without it, CPU ranks each believe that they are alone
        "dataloader_pin_memory": not on_cpu and torch.cuda.is_available(),
        "ddp_find_unused_parameters": False,  # the models give every weight a gradient on every rank
    }
    if not on_cpu and torch.cuda.is_available() and not recipe.arguments.keys() & {"bf16", "fp16"}:
        defaults["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    return defaults | dict(recipe.arguments) | {"remove_unused_columns": False}


def fitted_arguments(
    recipe: Recipe, rows: int, batch_size: int, processes: int, evaluates: bool, parameters: int
) -> dict[str, Any]:
    """All arguments, for this many training rows of which `batch_size` fit in memory."""
    given = base_arguments(recipe)
    batch = given.get("per_device_train_batch_size", batch_size)
    if batch < 1 or (accumulation := given.get("gradient_accumulation_steps", max(1, ROWS_PER_STEP // batch))) < 1:
        raise InputError("The batch size and gradient_accumulation_steps must be at least 1.")
    steps_per_epoch = math.ceil(rows / (batch * accumulation * processes))
    epochs = given.get("num_train_epochs", max(EPOCHS, math.ceil(FEWEST_STEPS / steps_per_epoch)))
    steps = given["max_steps"] if given.get("max_steps", 0) > 0 else math.ceil(epochs * steps_per_epoch)
    interval = min(500, math.ceil(steps / 10))
    defaults = {
        "learning_rate": FULL_RATE if recipe.full else SHORT_RUN_RATE if steps < SHORT_RUN_STEPS else LORA_RATE,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": epochs,
        "logging_steps": math.ceil(interval / 10),
        "save_steps": given.get("eval_steps", interval),
        "eval_strategy": given.get("save_strategy", "steps") if evaluates else "no",
        "eval_steps": given.get("save_steps", interval),
        "data_seed": given.get("seed", TrainingArguments.seed),
    }
    return defaults | ({"gradient_checkpointing": True} if parameters >= CHECKPOINTING_FROM else {}) | given
