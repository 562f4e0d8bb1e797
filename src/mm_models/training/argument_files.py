"""The YAML file of a run's `TrainingArguments`."""

from dataclasses import fields
from difflib import get_close_matches
from pathlib import Path
from typing import Any

import yaml
from transformers import TrainingArguments

from ..errors import InputError, require_extra

NOT_SUPPORTED = {
    "output_dir": "pass --output",
    "resume_from_checkpoint": "pass --resume",
    "push_to_hub": "pass --push",
    "hub_token": "it would be saved with the settings, so run `hf auth login`",
    "remove_unused_columns": "the collator needs every column",
    "label_smoothing_factor": "training never holds all the logits that it needs",
    "logging_nan_inf_filter": "it would hide a loss that is not a number",
}


def read_arguments(path: Path) -> dict[str, Any]:
    """Which of TRL's further arguments apply is known only when the data has been read."""
    try:
        given = yaml.safe_load(path.read_bytes()) or {}
    except (yaml.YAMLError, RecursionError) as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(given, dict):
        raise InputError(f"{path} must hold lines such as 'learning_rate: 1e-4'.")
    defaults = defaults_of(TrainingArguments)
    if given.keys() - defaults.keys():
        require_extra("train", "Fine-tuning", "trl")
        from trl import DPOConfig, GRPOConfig

        defaults = defaults_of(DPOConfig) | defaults_of(GRPOConfig) | defaults
    for name, value in given.items():
        if name not in defaults:
            hints = [f" Did you mean {close}?" for close in get_close_matches(str(name), defaults, n=1)]
            raise InputError(f"{path}: TrainingArguments has no {name}.{''.join(hints)}")
        if name in NOT_SUPPORTED and value:
            raise InputError(f"{path}: leave out {name}; {NOT_SUPPORTED[name]}.")
    return {name: typed(value, defaults[name], f"{path}: {name}") for name, value in given.items() if value is not None}


def defaults_of(arguments_class: type[TrainingArguments]) -> dict[str, object]:
    return {argument.name: argument.default for argument in fields(arguments_class) if argument.init}


def typed(value: object, default: object, where: str) -> object:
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
