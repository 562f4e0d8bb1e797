"""Molmo, as the registries know it."""

from ..core.family import Family
from .configuration import MMMolmoConfig
from .modeling import MMMolmoForCausalLM
from .processing import MMMolmoProcessor

MOLMO = Family("molmo", (MMMolmoConfig,), MMMolmoForCausalLM, MMMolmoProcessor)
