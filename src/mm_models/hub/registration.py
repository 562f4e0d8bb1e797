"""Makes transformers' Auto classes and pipelines give our classes, reversibly."""

import os
from typing import Any

from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForPreTraining,
)

from ..checkpoints.source import Source
from ..core.model import MultimodalModel
from ..integrations.accelerate import adapt_fsdp
from ..integrations.patching import Patches
from ..integrations.transformers_auto import (
    announce_to_server,
    choose_processors,
    refuse_our_inputs,
    register_classes,
    register_pipelines,
)
from ..integrations.trl import adapt_trl
from ..processing.processor import MultimodalProcessor
from .chat_pipeline import ChatPipeline
from .defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL, DEFAULT_MODEL
from .families import FAMILIES, Family, add_family, family_of
from .pipelines import ImageToImage, ImageToText, TextToImage

FULL_MODEL_CLASSES = (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForPreTraining,
)
PIPELINES = {
    "image-to-text": (ImageToText, DEFAULT_MODEL),
    "text-to-image": (TextToImage, DEFAULT_DRAWING_MODEL),
    "image-to-image": (ImageToImage, DEFAULT_EDITING_MODEL),
}

patches = Patches()


def register() -> None:
    """Make the Auto classes and pipelines give our classes again after `unregister()`. `import mm_models` does so."""
    unregister()
    for family in FAMILIES:
        models = {AutoModel: family.model.base_class} | dict.fromkeys(FULL_MODEL_CLASSES, family.model)
        for config in family.configs:
            register_classes(patches, config, family.processor, models)
            announce_to_server(patches, config.model_type, family.model)
            refuse_our_inputs(patches, config.model_type, str(config.architecture))
    choose_processors(patches, load_processor)
    common = {"pt": (AutoModelForImageTextToText,), "type": "multimodal"}
    entries = {
        task: common | {"impl": pipeline, "default": {"model": (model, "main")}}
        for task, (pipeline, model) in PIPELINES.items()
    }
    register_pipelines(patches, entries | {"image-text-to-text": {"impl": ChatPipeline}})
    adapt_trl(patches, MultimodalProcessor)
    patches.after_import("accelerate.accelerator", lambda module: adapt_fsdp(patches, MultimodalModel, module))


def unregister() -> None:
    """Give the Auto classes and pipelines back to transformers. Objects that are already loaded keep working.

    Example:
        ```python
        mm_models.unregister()
        stock = AutoModelForImageTextToText.from_pretrained("HuggingFaceTB/SmolVLM-256M-Instruct")
        mm_models.register()
        ```
    """
    patches.close()


def register_family(family: Family) -> None:
    """Add a family from outside the package, and `register()` it with the others.

    Args:
        family: Its name, configs, model and processor. It replaces an outside family of the same name.

    Example:
        ```python
        mm_models.register_family(mm_models.Family("pear", (PearConfig,), PearForCausalLM, PearProcessor))
        ```
    """
    add_family(family)
    register()


def load_processor(name: str | os.PathLike[str], keywords: dict[str, Any]) -> Any:
    """None for a checkpoint of no family."""
    source = Source.of(name, keywords)
    family = family_of(source)
    return family and family.processor.from_pretrained(name, **{**keywords, **source.options})
