"""SmolVLM, as the registries know it."""

from ..core.family import Family
from .configuration import MMSmolVLMConfig
from .modeling import MMSmolVLMForCausalLM
from .processing import MMSmolVLMProcessor

SMOLVLM = Family("smolvlm", (MMSmolVLMConfig,), MMSmolVLMForCausalLM, MMSmolVLMProcessor)
