"""transformers' Auto classes, pipelines and server. Its public registration cannot be undone, so we edit its tables."""

import os
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from transformers import CONFIG_MAPPING, PROCESSOR_MAPPING, AutoProcessor, Pipeline
from transformers.pipelines import PIPELINE_REGISTRY

from ..errors import InputError
from .patching import Patches


class ProcessorPipeline(Pipeline):
    """One for which `pipeline` loads the processor, and not its parts again."""

    _pipeline_calls_generate = False  # or it would take the generation options away from us
    _load_processor = True
    _load_tokenizer = _load_image_processor = _load_feature_extractor = _load_video_processor = False


def register_classes(patches: Patches, config: Any, processor: type, models: Mapping[Any, type]) -> None:
    """`models` has a class for each Auto class."""
    patches.set_items(CONFIG_MAPPING._extra_content, {config.model_type: config})
    patches.set_items(PROCESSOR_MAPPING._extra_content, {config: processor})
    for auto_class, model in models.items():
        patches.set_items(auto_class._model_mapping._extra_content, {config: model})


def is_stock(model_type: str) -> bool:
    """Whether transformers has classes of its own for it."""
    return CONFIG_MAPPING._mapping.get(model_type) is not None


def announce_to_server(patches: Patches, model_type: str, model: type) -> None:
    """`transformers serve` uses an Auto class, and passes pictures on, only for the model types in this table."""
    names = import_module("transformers.models.auto.modeling_auto").MODEL_FOR_MULTIMODAL_LM_MAPPING_NAMES
    if not is_stock(model_type):  # for its own types, transformers imports what the table names
        patches.set_items(names, {model_type: model.__name__})


def choose_processors(patches: Patches, load_ours: Callable[[str | os.PathLike[str], dict[str, Any]], Any]) -> None:
    """AutoProcessor goes by a class name in the checkpoint, which would pair our models with others' processors."""
    stock = vars(AutoProcessor)["from_pretrained"].__func__

    @wraps(stock)
    def from_pretrained(cls: type, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        ours = load_ours(pretrained_model_name_or_path, keywords)
        return stock(cls, pretrained_model_name_or_path, **keywords) if ours is None else ours

    patches.set_attribute(AutoProcessor, "from_pretrained", classmethod(from_pretrained))


def refuse_our_inputs(patches: Patches, model_type: str, architecture: str) -> None:
    """Model cards pair transformers' own class with AutoProcessor, whose pictures that class can no longer read."""

    def guarded(method: Callable[..., Any]) -> Callable[..., Any]:
        @wraps(method)
        def call(*arguments: Any, **keywords: Any) -> Any:
            if keywords.get("image_sizes") is not None:
                raise InputError(
                    f"These inputs come from a processor of mm_models, and {architecture} is transformers' own class. "
                    "Load the model with AutoModelForImageTextToText, or the processor with "
                    f"transformers.{architecture.partition('For')[0]}Processor."
                )
            return method(*arguments, **keywords)

        return call

    def guard(module: ModuleType) -> None:
        if stock := getattr(module, architecture, None):
            for name in ("forward", "generate"):
                patches.set_attribute(stock, name, guarded(getattr(stock, name)))

    if is_stock(model_type):
        patches.after_import(f"transformers.models.{model_type}.modeling_{model_type}", guard)


def register_pipelines(patches: Patches, entries: Mapping[str, Mapping[str, Any]]) -> None:
    """Each entry adds a task, or changes some keys of one that exists."""
    tasks = PIPELINE_REGISTRY.supported_tasks
    patches.set_items(tasks, {task: {**tasks.get(task, {}), **entry} for task, entry in entries.items()})
    # Newer releases redirect or refuse the tasks that they have dropped, before they ask the registry.
    pipelines = import_module("transformers.pipelines")
    if resolve := getattr(pipelines, "_resolve_deprecated_task", None):
        patches.set_attribute(
            pipelines, "_resolve_deprecated_task", lambda task: task if task in entries else resolve(task)
        )
