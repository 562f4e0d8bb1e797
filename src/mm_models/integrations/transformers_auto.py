"""transformers' Auto classes and pipeline registry."""

from collections.abc import Callable, Sequence
from functools import partial
from importlib import import_module
from typing import Any


def auto_table(mapping: Any) -> dict[Any, Any]:
    """What has been registered with one of transformers' lazy Auto mappings. There is no public way to undo that."""
    return mapping._extra_content


def auto_model_table(auto_class: Any) -> dict[Any, Any]:
    return auto_table(auto_class._model_mapping)


def keep_pipeline_tasks(tasks: Sequence[str]) -> Callable[[], None]:
    """Stop newer releases from redirecting or refusing these tasks before they ask the registry. Returns the undo."""
    pipelines: Any = import_module("transformers.pipelines")
    resolve = getattr(pipelines, "_resolve_deprecated_task", None)
    if resolve is None:
        return lambda: None
    pipelines._resolve_deprecated_task = lambda task: task if task in tasks else resolve(task)
    return partial(setattr, pipelines, "_resolve_deprecated_task", resolve)
