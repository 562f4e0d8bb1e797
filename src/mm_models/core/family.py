"""What a family hands to the registries."""

from dataclasses import dataclass
from typing import Any

from ..processing.processor import MultimodalProcessor
from .causal_lm import MultimodalForCausalLM
from .config import MultimodalConfig


@dataclass(frozen=True)
class Family:
    name: str
    configs: tuple[type[MultimodalConfig], ...]  # one for each published model type
    model: type[MultimodalForCausalLM]
    processor: type[MultimodalProcessor[Any]]
