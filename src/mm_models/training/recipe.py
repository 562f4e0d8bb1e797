"""What a user asks of a fine-tuning run, and the mistakes that show without reading anything."""

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from difflib import get_close_matches
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import yaml
from transformers import TrainingArguments

from ..errors import InputError
from ..evaluation.selection import Metrics, chosen_metrics
from ..generation.drawing_request import drawing_settings
from ..hub.loading import ModelSource
from ..processing.messages import as_list
from .drawing_arguments import DrawingDPOConfig, DrawingGRPOConfig

NOT_SUPPORTED = {
    "output_dir": "pass `output`",
    "resume_from_checkpoint": "pass `resume`",
    "push_to_hub": "pass `push`",
    "hub_token": "it would be saved with the settings, so run `hf auth login`",
    "remove_unused_columns": "the collator needs every column",
    "label_smoothing_factor": "training never holds all the logits that it needs",
    "logging_nan_inf_filter": "it would hide a loss that is not a number",
}
SHORTCUTS = {
    "epochs": "num_train_epochs",
    "learning_rate": "learning_rate",
    "batch_size": "per_device_train_batch_size",
    "report_to": "report_to",
    "reward_weights": "reward_weights",
}
MINIMUMS = {"held_out": 0, "samples": 0, "rank": 1, "max_length": 1, "max_new_tokens": 1, "tensor_parallel": 1}


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """The keywords of `finetune`. None leaves a choice to the run."""

    model: ModelSource
    data: Any
    revision: str | None = None
    data_options: Mapping[str, Any] = field(default_factory=dict)
    eval_data: Any = None
    eval_split: str | None = None
    held_out: int | None = None
    metrics: Sequence[Any] = ()
    rewards: Sequence[Any] = ()
    max_new_tokens: int | None = None
    sample_prompts: Sequence[str] = ()
    samples: int | None = None
    drawing: Mapping[str, Any] = field(default_factory=dict)  # options of `generate_images`
    quote_rows: bool = False
    full: bool = False
    parts: Sequence[str] = ()
    rank: int | None = None
    bits: int | None = None
    dtype: str | None = None
    device: str | None = None
    longest_edge: int | None = None
    num_frames: int | None = None
    fps: float | None = None
    max_length: int | None = None
    pack: bool | None = None
    feature_cache: str | os.PathLike[str] | bool | None = None
    tensor_parallel: int = 1
    zero: int = 0
    arguments: Mapping[str, Any] = field(default_factory=dict)  # of `TrainingArguments`; they win over our defaults

    @classmethod
    def of(cls, keywords: Mapping[str, Any]) -> Self:
        given = {entry.name: keywords[entry.name] for entry in fields(cls) if entry.name != "drawing"}
        scales = {"guidance_scale": keywords["guidance"], "image_guidance_scale": keywords["image_guidance"]}
        given["drawing"] = drawing_settings(keywords["size"], **scales)
        given |= {name: as_list(given[name]) for name in ("metrics", "rewards", "sample_prompts")}
        given["parts"] = [part.strip() for names in as_list(given["parts"]) for part in names.split(",")]
        given["dtype"] = given["dtype"] and str(given["dtype"]).removeprefix("torch.")
        given["device"] = None if given["device"] in (None, "auto") else str(given["device"])
        overrides = {name: keywords[keyword] for keyword, name in SHORTCUTS.items() if keywords[keyword] is not None}
        given["arguments"] = read_arguments(given["arguments"] or {}, overrides)
        return cls(**given)

    def __post_init__(self) -> None:
        for name, minimum in MINIMUMS.items():
            if (value := getattr(self, name)) is not None and not (isinstance(value, int) and value >= minimum):
                raise InputError(f"`{name}` must be a whole number of at least {minimum}, not {value!r}.")
        if self.full and (self.bits or self.rank):
            raise InputError("`bits` and `rank` are for LoRA, so they cannot be combined with `full`.")
        if self.bits and self.shards_weights:
            raise InputError("`bits` cannot be combined with `tensor_parallel` or `zero=3`.")
        if self.held_out is not None and self.has_eval_data:
            raise InputError("Pass either `held_out`, or `eval_data` and `eval_split`.")
        if not all(prompt.strip() for prompt in self.sample_prompts):
            raise InputError("One of `sample_prompts` is empty.")
        for name in ("learning_rate", "num_train_epochs"):
            if not 0 < self.arguments.get(name, 1) < math.inf:
                raise InputError(f"{name} must be a positive number, not {self.arguments[name]}.")
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            if self.arguments.get(name, 1) < 1:
                raise InputError("The batch size and gradient_accumulation_steps must be at least 1.")
        if (weights := self.arguments.get("reward_weights")) is not None:
            are_numbers = all(type(weight) in (int, float) and math.isfinite(weight) for weight in as_list(weights))
            if not (isinstance(weights, list | tuple) and are_numbers and len(weights) == len(set(self.rewards))):
                raise InputError(f"`reward_weights` must list one number for each of the `rewards`, not {weights!r}.")

    @cached_property
    def chosen_rewards(self) -> Metrics:
        rewards = chosen_metrics(self.rewards)
        if rewards.of_answers and rewards.of_pictures:
            names = rewards.of_answers[0].name, rewards.of_pictures[0].name
            raise InputError("The reward {} scores answers and {} pictures. A run trains one kind.".format(*names))
        return rewards

    @cached_property
    def chosen_metrics(self) -> Metrics:
        """For the held-out rows. With none, each row chooses."""
        metrics = chosen_metrics(self.metrics) if self.metrics else self.chosen_rewards
        if metrics.of_pictures and (self.zero or self.tensor_parallel > 1):
            raise InputError(f"{metrics.of_pictures[0].name} cannot be combined with `zero` or `tensor_parallel`.")
        return metrics

    @property
    def has_eval_data(self) -> bool:
        return self.eval_data is not None or self.eval_split is not None

    @property
    def shards_weights(self) -> bool:
        return self.tensor_parallel > 1 or self.zero == 3


def read_arguments(given: object, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """From a dict or a YAML file. Which further arguments apply is known only when the data has been read."""
    where = "`arguments`"
    if isinstance(given, str | os.PathLike):
        where = str(given)
        try:
            given = yaml.safe_load(Path(given).expanduser().read_bytes()) or {}
        except (yaml.YAMLError, RecursionError) as error:
            raise InputError(f"{where} is not valid YAML: {error}") from None
    if not isinstance(given, Mapping):
        raise InputError(f"{where} must be a dict, or a YAML file of lines such as 'learning_rate: 1e-4'.")
    given = {**given, **overrides}
    if "num_train_epochs" in overrides:
        given.pop("max_steps", None)  # or it would win
    defaults = defaults_of(TrainingArguments)
    if given.keys() - defaults.keys():
        from trl import DPOConfig, GRPOConfig

        for further in (GRPOConfig, DPOConfig, DrawingGRPOConfig, DrawingDPOConfig):
            defaults = defaults_of(further) | defaults
    for name, value in given.items():
        if name not in defaults:
            hints = [f" Did you mean {close}?" for close in get_close_matches(str(name), defaults, n=1)]
            raise InputError(f"{where}: TrainingArguments has no {name}.{''.join(hints)}")
        if name in NOT_SUPPORTED and value:
            raise InputError(f"{where}: leave out {name}; {NOT_SUPPORTED[name]}.")
    return {name: typed(value, defaults[name], name) for name, value in given.items() if value is not None}


def defaults_of(arguments_class: type[TrainingArguments]) -> dict[str, object]:
    return {argument.name: argument.default for argument in fields(arguments_class) if argument.init}


def typed(value: object, default: object, name: str) -> object:
    """YAML reads 1e-4 as text, and the strategy `no` as False."""
    if isinstance(default, str) and value is False:
        return "no"
    if isinstance(default, bool) and not isinstance(value, bool):
        raise InputError(f"{name} must be true or false, not {value!r}.")
    if type(default) in (int, float) and type(value) not in (int, float):
        try:
            number = float(str(value))
        except ValueError:
            raise InputError(f"{name} must be a number, not {value!r}.") from None
        return int(number) if number.is_integer() else number
    return value
