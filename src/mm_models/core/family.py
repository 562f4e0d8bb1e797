"""What a family hands to the registries."""

from dataclasses import dataclass
from typing import Any

from .causal_lm import MultimodalForCausalLM
from .config import MultimodalConfig
from .processor import MultimodalProcessor


@dataclass(frozen=True)
class Family:
    name: str
    configs: tuple[type[MultimodalConfig], ...]  # one for each published model type
    model: type[MultimodalForCausalLM]
    processor: type[MultimodalProcessor[Any]]
