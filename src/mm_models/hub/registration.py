"""Makes transformers' Auto classes and pipelines give our classes, reversibly."""

import os
from collections.abc import Mapping, MutableMapping
from contextlib import ExitStack
from functools import wraps
from typing import Any

from transformers import (
    CONFIG_MAPPING,
    PROCESSOR_MAPPING,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoModelForMultimodalLM,
    AutoModelForPreTraining,
    AutoProcessor,
)
from transformers.pipelines import PIPELINE_REGISTRY

from ..checkpoints.source import Source
from ..integrations.transformers_auto import auto_model_table, auto_table, keep_pipeline_tasks
from .chat_pipeline import ChatPipeline
from .defaults import DEFAULT_DRAWING_MODEL, DEFAULT_EDITING_MODEL, DEFAULT_MODEL
from .families import FAMILIES, family_of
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

undo = ExitStack()


def register() -> None:
    """`import mm_models` has done this already. It is needed only after `unregister()`."""
    unregister()
    for family in FAMILIES:
        for config in family.configs:
            override(auto_table(CONFIG_MAPPING), {config.model_type: config})
            override(auto_table(PROCESSOR_MAPPING), {config: family.processor})
            override(auto_model_table(AutoModel), {config: family.model.base_class})
            for auto_class in FULL_MODEL_CLASSES:
                override(auto_model_table(auto_class), {config: family.model})
    choose_processors_by_model_type()
    register_pipelines()


def unregister() -> None:
    """Give the Auto classes and pipelines back to transformers. Objects that are already loaded keep working."""
    undo.close()


def override(table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> None:
    for key, value in entries.items():
        if key in table:
            undo.callback(table.__setitem__, key, table[key])
        else:
            undo.callback(table.pop, key, None)
        table[key] = value


def choose_processors_by_model_type() -> None:
    """AutoProcessor goes by a class name in the checkpoint, which would pair our models with others' processors."""
    stock = vars(AutoProcessor)["from_pretrained"]

    @wraps(stock.__func__)
    def from_pretrained(cls: type, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        if family := family_of(Source.of(pretrained_model_name_or_path, keywords)):
            return family.processor.from_pretrained(pretrained_model_name_or_path, **keywords)
        return stock.__func__(cls, pretrained_model_name_or_path, **keywords)

    AutoProcessor.from_pretrained = classmethod(from_pretrained)
    undo.callback(setattr, AutoProcessor, "from_pretrained", stock)


def register_pipelines() -> None:
    tasks = PIPELINE_REGISTRY.supported_tasks
    for task, (pipeline, model) in PIPELINES.items():
        entry = {"impl": pipeline, "pt": (AutoModelForImageTextToText,), "type": "multimodal"}
        override(tasks, {task: entry | {"default": {"model": (model, "main")}}})
    override(tasks, {"image-text-to-text": tasks["image-text-to-text"] | {"impl": ChatPipeline}})
    undo.callback(keep_pipeline_tasks(list(PIPELINES)))
