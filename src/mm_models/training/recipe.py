"""What a user asks of a fine-tuning run."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..errors import InputError


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """None leaves a choice to the run."""

    model: str
    data: str
    reading: Mapping[str, Any] = field(default_factory=dict)  # keywords of `load_conversations`
    eval_data: str | None = None
    eval_split: str | None = None
    held_out: int | None = None
    metrics: Sequence[str] = ()
    rewards: Sequence[str] = ()
    max_new_tokens: int | None = None
    sample_prompts: Sequence[str] = ()
    samples: int | None = None  # how many held-out prompts are drawn at each checkpoint
    full: bool = False
    parts: Sequence[str] | None = None
    rank: int | None = None
    bits: int | None = None
    dtype: str | None = None
    device: str | None = None
    longest_edge: int | None = None
    max_length: int | None = None
    pack: bool = False
    feature_cache: Path | None = None
    no_feature_cache: bool = False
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
        if self.feature_cache and self.no_feature_cache:
            raise InputError("Pass either --feature-cache or --no-feature-cache.")
        if not all(prompt.strip() for prompt in self.sample_prompts):
            raise InputError("A --sample-prompt is empty.")
        for name in ("learning_rate", "num_train_epochs"):
            if not 0 < self.arguments.get(name, 1) < math.inf:
                raise InputError(f"{name} must be a positive number, not {self.arguments[name]}.")
        for name in ("per_device_train_batch_size", "gradient_accumulation_steps"):
            if self.arguments.get(name, 1) < 1:
                raise InputError("The batch size and gradient_accumulation_steps must be at least 1.")
