"""transformers' loading and saving of weights."""

from collections.abc import Iterable, Sequence
from typing import Any

from torch import Tensor
from transformers import (
    PreTrainedModel,
)
from transformers.conversion_mapping import register_checkpoint_conversion_mapping
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from ..checkpoints.layout import CheckpointLayout, Transform, name_pattern
from ..checkpoints.source import Source


def read_config_file(config_class: Any, name: Any, file: str, **keywords: Any) -> tuple[dict[str, Any], dict[str, Any]]:
    """`get_config_dict` for a file other than config.json."""
    return config_class._get_config_dict(name, _configuration_file=file, **keywords)


class ConversionOperation(ConversionOps):
    """A `TensorConversion` in one direction. It names its results in full: releases rename them at different times."""

    def __init__(self, tails: Sequence[str], source_tails: Sequence[str], apply: Transform, undo: Transform) -> None:
        self.tails, self.source_tails, self.apply, self.undo = tails, source_tails, apply, undo

    def convert(
        self, tensors: dict[str, list[Tensor]], source_patterns: list[str], full_layer_name: str, **_: Any
    ) -> dict[str, Tensor]:
        results = self.apply(*(tensors[pattern][0] for pattern in source_patterns))
        stem = full_layer_name.removesuffix(self.tails[0])
        return {stem + tail: result for tail, result in zip(self.tails, results, strict=True)}

    @property
    def reverse_op(self) -> "ConversionOperation":
        return ConversionOperation(self.source_tails, self.tails, self.undo, self.apply)


def conversions(layout: CheckpointLayout) -> list[Any]:
    """The layout as transformers' weight transforms. Patterns end where a dotted component ends."""

    def source(name: str) -> str:
        return name_pattern(name) + r"(?!\w)"

    def target(name: str) -> str:
        return name_pattern(name, r"\1") + r"(?!\w)"

    transforms = [WeightRenaming(source(published), target(ours)) for published, ours in layout.renames.items()]
    for conversion in layout.conversions:
        sources = [source(f"{conversion.prefix}.{tail}") for tail in conversion.published]
        targets = [target(f"{conversion.prefix}.{tail}") for tail in conversion.ours]
        operation = ConversionOperation(conversion.ours, conversion.published, conversion.load, conversion.save)
        transforms.append(WeightConverter(sources, targets, [operation]))
    return transforms


def load_with_layout(model: PreTrainedModel, layout: CheckpointLayout) -> None:
    """transformers looks conversions up by class name right after it builds a model, but ours depend on the config."""
    register_checkpoint_conversion_mapping(type(model).__name__, conversions(layout), overwrite=True)


def save_with_layout(model: PreTrainedModel, layout: CheckpointLayout) -> None:
    model._weight_conversions = conversions(layout)


class LoadingHooks(PreTrainedModel):
    """Routes transformers' private extension points to methods of ours."""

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
