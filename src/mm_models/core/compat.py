"""Every private name of another library that we use, and every difference between transformers releases."""

import inspect
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from importlib import import_module
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    EncoderNoRepeatNGramLogitsProcessor,
    EncoderRepetitionPenaltyLogitsProcessor,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    PreTrainedConfig,
    PreTrainedModel,
    RepetitionPenaltyLogitsProcessor,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming
from transformers.modeling_outputs import BaseModelOutputWithPast

from .layout import CheckpointLayout, Transform, name_pattern
from .source import Source

# What `generate` and model outputs call the key-value cache.
CACHE_NAME = "cache" if "cache" in inspect.signature(BaseModelOutputWithPast).parameters else "past_key_values"


def attention_backend(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def mark_dynamic(tensors: Iterable[Tensor], dim: int) -> None:
    """Have `torch.compile` serve every size of this dimension with one graph."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)


def keep_4bit_weights_as_loaded(model: PreTrainedModel) -> None:
    """On some CPUs bitsandbytes repacks weights at their first use, and fails on widths such as SigLIP's 4304."""
    for module in model.modules():
        if hasattr(module, "support_avx512bf16_for_cpu"):
            module.support_avx512bf16_for_cpu = False


def read_config_file(config_class: Any, name: Any, file: str, **keywords: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """`get_config_dict` for a file other than config.json."""
    return config_class._get_config_dict(name, _configuration_file=file, **keywords)


class RecastOperation(ConversionOps):
    """A `Recast` in one direction. It names its results in full, since releases differ in when they rename them."""

    def __init__(self, tails: Sequence[str], source_tails: Sequence[str], apply: Transform, undo: Transform) -> None:
        self.tails, self.source_tails, self.apply, self.undo = tails, source_tails, apply, undo

    def convert(
        self, tensors: dict[str, list[Tensor]], source_patterns: list[str], full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        results = self.apply(*(tensors[pattern][0] for pattern in source_patterns))
        stem = full_layer_name.removesuffix(self.tails[0])
        return {stem + tail: result for tail, result in zip(self.tails, results, strict=True)}

    @property
    def reverse_op(self) -> "RecastOperation":
        return RecastOperation(self.source_tails, self.tails, self.undo, self.apply)


def conversions(layout: CheckpointLayout) -> list[Any]:
    """The layout as transformers' weight transforms. Patterns end where a dotted component ends."""

    def source(name: str) -> str:
        return name_pattern(name) + r"(?!\w)"

    def target(name: str) -> str:
        return name_pattern(name, r"\1") + r"(?!\w)"

    transforms = [WeightRenaming(source(published), target(ours)) for published, ours in layout.renames.items()]
    for recast in layout.recasts:
        sources = [source(f"{recast.prefix}.{tail}") for tail in recast.published]
        targets = [target(f"{recast.prefix}.{tail}") for tail in recast.ours]
        operation = RecastOperation(recast.ours, recast.published, recast.load, recast.save)
        transforms.append(WeightConverter(sources, targets, [operation]))
    return transforms


def load_with_layout(model: PreTrainedModel, layout: CheckpointLayout) -> None:
    """transformers looks conversions up by class name right after it builds a model, but ours depend on the config."""
    register_checkpoint_conversion_mapping(type(model).__name__, conversions(layout), overwrite=True)


def save_with_layout(model: PreTrainedModel, layout: CheckpointLayout) -> None:
    model._weight_conversions = conversions(layout)


class NamesItsBackend(PreTrainedConfig):
    """No model is built from a text section, so nothing sets its backend. TRL expects a string there."""

    @property
    def _attn_implementation(self) -> str:
        return self._attn_implementation_internal or "sdpa"

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        PreTrainedConfig._attn_implementation.fset(self, value)


class PrivateModelHooks(PreTrainedModel):
    """Routes transformers' private extension points to methods of ours."""

    def set_attn_implementation(self, attn_implementation: str | dict[str, str], **_: Any) -> None:
        """One backend serves the whole model. transformers would check each section against its own list."""
        if isinstance(attn_implementation, dict):
            attn_implementation = attn_implementation.get("", attention_backend(self.config))
        self.config._attn_implementation = self.get_correct_attn_implementation(attn_implementation)

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        return []

    def check_loaded(self, missing: Iterable[str], misshapen: Iterable[Any], failed: dict[str, str]) -> None:
        raise NotImplementedError

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        if checkpoint_files and expected_keys is None:  # adapters come with expected keys
            source = Source.of(load_config.pretrained_model_name_or_path, load_config.download_kwargs)
            checkpoint_files = [*checkpoint_files, *model.extra_weight_files(checkpoint_files, source)]
        return PreTrainedModel._load_pretrained_model(model, state_dict, checkpoint_files, load_config, expected_keys)

    @staticmethod
    def _finalize_model_loading(model: Any, load_config: Any, loading_info: Any) -> Any:
        misshapen = () if load_config.ignore_mismatched_sizes else loading_info.mismatched_keys
        model.check_loaded(loading_info.missing_keys, misshapen, loading_info.conversion_errors)
        return PreTrainedModel._finalize_model_loading(model, load_config, loading_info)

    def _set_gradient_checkpointing(self, enable: bool = True, *arguments: Any, **keywords: Any) -> None:
        super()._set_gradient_checkpointing(enable, *arguments, **keywords)
        for module in self.modules():
            # The reentrant kind loses the gradients of tensors that reach a layer inside its Step.
            if function := getattr(module, "_gradient_checkpointing_func", None):
                module._gradient_checkpointing_func = partial(function, use_reentrant=False)


class WideScores(LogitsProcessor):
    """Lets a processor that indexes the scores by the prompt's ids meet image ids beyond the head."""

    def __init__(self, processor: LogitsProcessor, width: int) -> None:
        self.processor, self.width = processor, width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        classes = scores.shape[-1]
        return self.processor(input_ids, F.pad(scores, (0, max(0, self.width - classes))))[:, :classes]


class HookedGenerationMixin(GenerationMixin):
    """transformers decides that a model can generate by finding "GenerationMixin" in the name of a base class."""

    def _get_logits_processor(self, *arguments: Any, **keywords: Any) -> LogitsProcessorList:
        indexing = (
            RepetitionPenaltyLogitsProcessor,
            NoRepeatNGramLogitsProcessor,
            EncoderRepetitionPenaltyLogitsProcessor,
            EncoderNoRepeatNGramLogitsProcessor,
        )
        width = self.model.language_model.spec.embedding_rows
        processors = super()._get_logits_processor(*arguments, **keywords)
        return LogitsProcessorList(WideScores(p, width) if isinstance(p, indexing) else p for p in processors)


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
