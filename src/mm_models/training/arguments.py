"""The `TrainingArguments` that follow from a recipe, its data and the machine."""

import math
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import TrainingArguments
from transformers.integrations import get_reporting_integration_callbacks

from ..core.workload import saved_numbers
from ..errors import InputError, checked_device, require_extra
from ..hub.estimate import CHECKPOINTING_FROM
from ..integrations.transformers_trainer import under_current_names, use_one_device
from .objectives import Objective
from .recipe import Recipe, defaults_of

EPOCHS = 3
MIN_STEPS = 30
SHORT_RUN_STEPS = 100
MAX_WORKERS = 4
AMPLE = 2  # times the memory of the weights and the activations


def base_arguments(recipe: Recipe) -> dict[str, Any]:
    """The arguments that do not depend on the data."""
    if (device := checked_device(recipe.device)) is None:
        on_cpu = bool(recipe.arguments.get("use_cpu")) or not torch.accelerator.is_available()
    else:
        on_cpu = torch.device(device).type == "cpu"
    on_cuda = not on_cpu and torch.cuda.is_available()
    defaults = {
        "warmup_steps": 0.05,
        "save_total_limit": 2,
        "report_to": "none",
        "logging_first_step": True,
        "logging_nan_inf_filter": False,
        "dataloader_pin_memory": on_cuda,
        "ddp_find_unused_parameters": False,  # the models give every weight a gradient on every rank
    }
    if on_cuda:
        # A GPU would wait for pictures to be decoded and resized. On a CPU, workers only take cores from the model.
        ranks = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
        defaults["dataloader_num_workers"] = min(MAX_WORKERS, (os.cpu_count() or 1) // ranks)
    if on_cuda and not recipe.arguments.keys() & {"bf16", "fp16"}:
        defaults["bf16" if torch.cuda.is_bf16_supported(including_emulation=False) else "fp16"] = True
    # Without use_cpu, CPU ranks each believe that they are alone.
    return defaults | dict(recipe.arguments) | {"use_cpu": on_cpu, "remove_unused_columns": False}


def early_arguments(recipe: Recipe) -> dict[str, Any]:
    """Those that can be checked before the data is read, since they do not depend on held-out rows or on TRL."""
    known = defaults_of(TrainingArguments).keys() - {"load_best_model_at_end", "save_strategy"}
    return {name: value for name, value in base_arguments(recipe).items() if name in known}


def fitted_arguments(
    objective: Objective, rows: int, max_tokens: int, processes: int, evaluates: bool, checkpoints: bool
) -> dict[str, Any]:
    """All arguments, for this many training rows of at most `max_tokens` tokens."""
    recipe = objective.recipe
    given = objective.defaults | base_arguments(recipe)
    batch, accumulation, rows_per_step = objective.step_size(max_tokens, processes)
    steps_per_epoch = math.ceil(rows / rows_per_step)
    epochs = given.get("num_train_epochs", max(EPOCHS, math.ceil(MIN_STEPS / steps_per_epoch)))
    steps = given["max_steps"] if given.get("max_steps", 0) > 0 else math.ceil(epochs * steps_per_epoch)
    interval = min(500, math.ceil(steps / 10))
    rates = objective.learning_rates
    defaults = {
        "learning_rate": rates.full if recipe.full else rates.short_lora if steps < SHORT_RUN_STEPS else rates.lora,
        "per_device_train_batch_size": batch,
        "per_device_eval_batch_size": batch,
        "gradient_accumulation_steps": accumulation,
        "num_train_epochs": epochs,
        "logging_steps": math.ceil(interval / 10),
        "save_steps": given.get("eval_steps", interval),
        "eval_steps": given.get("save_steps", interval),
        "data_seed": given.get("seed", TrainingArguments.seed),
    }
    if checkpoints:
        defaults["gradient_checkpointing"] = True
    return objective.completed(defaults | evaluation_arguments(objective, given, evaluates) | given, steps)


def needs_checkpointing(objective: Objective, skeleton: Any, max_tokens: int, device: torch.device) -> bool:
    """Computing each block twice takes a third more time. The usual LoRA run is spared it on a GPU with ample room."""
    recipe, decoder = objective.recipe, skeleton.model.language_model
    if (parameters := skeleton.num_parameters()) < CHECKPOINTING_FROM:
        return False
    is_usual = type(objective) is Objective and not (recipe.full or recipe.shards_weights or "vision" in recipe.parts)
    if device.type != "cuda" or not is_usual:
        return True
    tokens = objective.step_size(max_tokens, 1).batch * max_tokens
    numbers = parameters + tokens * len(decoder.layers) * saved_numbers(decoder)
    return AMPLE * numbers * (4 if recipe.dtype == "float32" else 2) > torch.cuda.mem_get_info(device)[0]


def evaluation_arguments(objective: Objective, given: Mapping[str, Any], evaluates: bool) -> dict[str, Any]:
    """When `Trainer` evaluates, and how it tells the best checkpoint."""
    saves = given.get("save_strategy", "steps")
    needs_best = saves == "best" or given.get("load_best_model_at_end") or "metric_for_best_model" in given
    usual = evaluates and (needs_best or objective.evaluates_while_training)
    strategy = given.get("eval_strategy", ("steps" if saves == "best" else saves) if usual else "no")
    if not evaluates and (needs_best or strategy != "no" or given.get("eval_on_start")):
        raise InputError("`arguments` asks for evaluation, but no rows are held out. Pass `held_out` or `eval_data`.")
    if not needs_best:
        return {"eval_strategy": strategy}
    if "no" in (strategy, saves):
        raise InputError("To find the best checkpoint, neither eval_strategy nor save_strategy may be 'no'.")
    figures = (objective.figure, *objective.other_figures)
    if (figure := given.get("metric_for_best_model", objective.figure)).removeprefix("eval_") not in figures:
        raise InputError(f"metric_for_best_model must be one of {', '.join(figures)}, not {figure!r}.")
    return {"eval_strategy": strategy, "metric_for_best_model": figure}


def build_arguments(
    arguments_class: type[TrainingArguments], output: Path, arguments: Mapping[str, Any], device: str | None
) -> TrainingArguments:
    """This also joins the launcher's other ranks."""
    try:
        args = arguments_class(str(output), **under_current_names(arguments))
        get_reporting_integration_callbacks(args.report_to)
    except (ValueError, TypeError) as error:
        raise InputError(f"The training arguments cannot be used: {error}") from None
    if "tensorboard" in args.report_to:
        require_extra("tensorboard", "Logging to TensorBoard", "tensorboard")
    wanted = torch.device(device or args.device)
    if wanted.type != args.device.type:
        raise InputError(f"Trainer cannot train on {device} here. Set `device` to cpu or {args.device.type}.")
    if args.world_size == 1:
        use_one_device(args, args.device if wanted.index is None or wanted.type == "cpu" else wanted)
    elif device and wanted.index is not None:
        raise InputError("Under a launcher each process has its own device. Choose them with CUDA_VISIBLE_DEVICES.")
    return args
