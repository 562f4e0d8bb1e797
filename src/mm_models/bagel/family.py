"""BAGEL, as the registries know it."""

from ..core.family import Family
from .configuration import MMBagelConfig
from .modeling import MMBagelForCausalLM
from .processing import MMBagelProcessor

BAGEL = Family("bagel", (MMBagelConfig,), MMBagelForCausalLM, MMBagelProcessor)
