"""Chameleon, as the registries know it."""

from ..core.family import Family
from .configuration import MMChameleonConfig
from .modeling import MMChameleonForCausalLM
from .processing import MMChameleonProcessor

CHAMELEON = Family("chameleon", (MMChameleonConfig,), MMChameleonForCausalLM, MMChameleonProcessor)
