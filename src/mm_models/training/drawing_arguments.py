"""The further `TrainingArguments` of DPO and GRPO on pictures. Their names are TRL's, where it has one."""

import math
from dataclasses import dataclass

from transformers import TrainingArguments

from ..errors import InputError
from ..generation.drawing import check_options
from ..generation.sampling import Sampler


@dataclass
class DrawingDPOConfig(TrainingArguments):
    beta: float = 0.1

    def __post_init__(self) -> None:
        check_positive(self, "beta")
        super().__post_init__()


@dataclass
class DrawingGRPOConfig(TrainingArguments):
    """Batch sizes count pictures."""

    num_generations: int = 8
    num_iterations: int = 1
    epsilon: float = 0.2
    beta: float = 0.0
    scale_rewards: str = "group"  # whose standard deviation divides an advantage; or "batch"
    reward_weights: list[float] | None = None
    # These go to `generate_images`, and only if the user gives them.
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    num_inference_steps: int = 14
    noise_level: float = 1.3
    sde_window_size: int = 2

    def __post_init__(self) -> None:
        check_positive(self, "epsilon", "noise_level")
        check_options(
            {name: getattr(self, name) for name in ("num_inference_steps", "sde_window_size")}, {"beta": self.beta}
        )
        if self.scale_rewards not in ("group", "batch"):
            raise InputError(f"scale_rewards is 'group' or 'batch', not {self.scale_rewards!r}.")
        Sampler([], True, self.temperature, self.top_p, self.top_k)  # refuses these
        if self.sde_window_size > self.num_inference_steps:
            raise InputError("sde_window_size cannot exceed num_inference_steps.")
        super().__post_init__()


SAMPLING = ("temperature", "top_p", "top_k", "num_inference_steps", "noise_level", "sde_window_size")


def check_positive(arguments: TrainingArguments, *names: str) -> None:
    for name in names:
        if not 0 < (value := getattr(arguments, name)) < math.inf:
            raise InputError(f"{name} must be a positive number, not {value}.")
