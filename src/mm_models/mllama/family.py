"""Mllama, as the registries know it."""

from ..core.family import Family
from .configuration import MMMllamaConfig
from .modeling import MMMllamaForCausalLM
from .processing import MMMllamaProcessor

MLLAMA = Family("mllama", (MMMllamaConfig,), MMMllamaForCausalLM, MMMllamaProcessor)
