"""Janus-Pro, as the registries know it."""

from ..core.family import Family
from .configuration import MMJanusConvertedConfig, MMJanusProConfig
from .modeling import MMJanusProForCausalLM
from .processing import MMJanusProProcessor

JANUS_PRO = Family("janus_pro", (MMJanusProConfig, MMJanusConvertedConfig), MMJanusProForCausalLM, MMJanusProProcessor)
