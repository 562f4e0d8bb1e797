"""The list of families, and which of them a checkpoint belongs to."""

from dataclasses import dataclass
from importlib.metadata import entry_points
from typing import Any

import transformers

from ..bagel.configuration import MMBagelConfig
from ..bagel.modeling import MMBagelForCausalLM
from ..bagel.processing import MMBagelProcessor
from ..chameleon.configuration import MMChameleonConfig
from ..chameleon.modeling import MMChameleonForCausalLM
from ..chameleon.processing import MMChameleonProcessor
from ..checkpoints.source import Source
from ..core.causal_lm import MultimodalForCausalLM
from ..core.config import MultimodalConfig
from ..errors import InputError
from ..janus_pro.configuration import MMJanusConvertedConfig, MMJanusProConfig
from ..janus_pro.modeling import MMJanusProForCausalLM
from ..janus_pro.processing import MMJanusProProcessor
from ..mllama.configuration import MMMllamaConfig
from ..mllama.modeling import MMMllamaForCausalLM
from ..mllama.processing import MMMllamaProcessor
from ..molmo.configuration import MMMolmoConfig
from ..molmo.modeling import MMMolmoForCausalLM
from ..molmo.processing import MMMolmoProcessor
from ..processing.processor import MultimodalProcessor
from ..processing.settings import OWN_FILE
from ..smolvlm.configuration import MMSmolVLM2Config, MMSmolVLMConfig
from ..smolvlm.modeling import MMSmolVLMForCausalLM
from ..smolvlm.processing import MMSmolVLMProcessor


@dataclass(frozen=True)
class Family:
    """What a family hands to the registries."""

    name: str
    configs: tuple[type[MultimodalConfig], ...]  # one for each published model type
    model: type[MultimodalForCausalLM]
    processor: type[MultimodalProcessor[Any]]


BUILT_IN = (
    Family("smolvlm", (MMSmolVLMConfig, MMSmolVLM2Config), MMSmolVLMForCausalLM, MMSmolVLMProcessor),
    Family("janus_pro", (MMJanusProConfig, MMJanusConvertedConfig), MMJanusProForCausalLM, MMJanusProProcessor),
    Family("chameleon", (MMChameleonConfig,), MMChameleonForCausalLM, MMChameleonProcessor),
    Family("bagel", (MMBagelConfig,), MMBagelForCausalLM, MMBagelProcessor),
    Family("mllama", (MMMllamaConfig,), MMMllamaForCausalLM, MMMllamaProcessor),
    Family("molmo", (MMMolmoConfig,), MMMolmoForCausalLM, MMMolmoProcessor),
)
FAMILIES = list(BUILT_IN)
ENTRY_POINTS = "mm_models.families"


def add_family(family: Family) -> None:
    """It replaces an outside family of the same name, so that a notebook's cell can run twice."""
    others = [other for other in FAMILIES if other in BUILT_IN or other.name != family.name]
    taken = {config.model_type: other.name for other in others for config in other.configs}
    for config in family.configs:
        if config.model_type in taken:
            raise InputError(
                f"The model type {config.model_type!r} belongs to the family {taken[config.model_type]!r}. "
                f"Give {config.__name__} a model_type of its own."
            )
    stock_names = dir(transformers)
    for ours in (*family.configs, family.model, family.model.base_class, family.processor):
        if ours.__name__ in stock_names:
            raise InputError(
                f"transformers has a class named {ours.__name__} and would mistake yours for it. Rename it."
            )
    FAMILIES[:] = [*others, family]


def add_installed_families() -> None:
    """Those that packages declare as entry points. The commands have no other way to learn of them."""
    for entry_point in entry_points(group=ENTRY_POINTS):
        add_family(entry_point.load())


def family_of_type(model_type: str) -> Family | None:
    return next((family for family in FAMILIES for config in family.configs if config.model_type == model_type), None)


def family_of(source: Source) -> Family | None:
    """For a checkpoint, an adapter or a saved processor."""
    base = source.base()
    if model_type := source.model_type() or source.json(OWN_FILE).get("model_type") or base.model_type():
        return family_of_type(model_type)
    return next((family for family in FAMILIES if any(config.recognises(base) for config in family.configs)), None)
