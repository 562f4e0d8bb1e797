"""transformers' loading and saving of weights. Its table of conversions is global, and ours depend on the config."""

from collections.abc import Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from pathlib import Path
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from ..checkpoints.layout import CheckpointLayout, Transform, name_pattern
from ..checkpoints.source import Source
from ..checkpoints.weight_files import read_tensors

IS_LOADING = ContextVar("is_loading", default=False)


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


def transforms(layout: CheckpointLayout) -> list[Any]:
    """The layout as transformers' weight transforms. Patterns end where a dotted component ends."""

    def source(name: str) -> str:
        return name_pattern(name) + r"(?!\w)"

    def target(name: str) -> str:
        return name_pattern(name, r"\1") + r"(?!\w)"

    found = [WeightRenaming(source(published), target(ours)) for published, ours in layout.all_renames.items()]
    for conversion in layout.conversions:
        sources = [source(f"{conversion.prefix}.{tail}") for tail in conversion.published]
        targets = [target(f"{conversion.prefix}.{tail}") for tail in conversion.ours]
        operation = ConversionOperation(conversion.ours, conversion.published, conversion.load, conversion.save)
        found.append(WeightConverter(sources, targets, [operation]))
    return found


class LoadingHooks(PreTrainedModel):
    """Routes transformers' private extension points to methods of ours."""

    # In half precision an autoencoder picks other codes, or overflows. It is small, so it stays in float32.
    _keep_in_fp32_modules_strict = ["autoencoder"]
    _keys_to_ignore_on_load_unexpected: Iterable[str]

    @property
    def layout(self) -> CheckpointLayout:
        raise NotImplementedError

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        return []

    def for_quantizer(self, published: dict[str, Tensor]) -> dict[str, Tensor]:
        raise NotImplementedError

    def check_loaded(self, missing: Iterable[str], misshapen: Iterable[Any], failed: dict[str, str]) -> None:
        raise NotImplementedError

    def keep_on_one_device(self, modules: Iterable[Any]) -> None:
        self._no_split_modules = {type(module).__name__ for module in modules}

    def expect_unused(self, patterns: Iterable[str], but_not: Iterable[str] = ()) -> None:
        """Checkpoints may hold tensors of these patterns. `post_init` has copied the base model's patterns."""
        self._keys_to_ignore_on_load_unexpected = {*self._keys_to_ignore_on_load_unexpected, *patterns} - {*but_not}

    def save_as(self, layout: CheckpointLayout) -> None:
        self._weight_conversions = transforms(layout)

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: Any, *arguments: Any, **keywords: Any) -> Self:
        """Unless told otherwise, newer releases swap layers on a GPU for code that they download."""
        if keywords.get("use_kernels") is None:
            keywords["use_kernels"] = keywords.get("kernel_config") is not None
        earlier = IS_LOADING.set(True)
        try:
            return super().from_pretrained(pretrained_model_name_or_path, *arguments, **keywords)
        finally:
            IS_LOADING.reset(earlier)

    @classmethod
    def is_remote_code(cls) -> bool:
        """For other code, a thread downloads a safetensors copy of pickled weights, and keeps the program running."""
        return IS_LOADING.get() or super().is_remote_code()

    @staticmethod
    def _load_pretrained_model(
        model: Any, state_dict: Any, checkpoint_files: Any, load_config: Any, expected_keys: Any = None
    ) -> Any:
        files = list(checkpoint_files or ())
        if expected_keys is None:  # otherwise it is an adapter, which has our names by now
            if files:
                source = Source.of(load_config.pretrained_model_name_or_path, load_config.download_kwargs)
                files += model.extra_weight_files(files, source)
            if load_config.is_quantized:
                # A quantiser has conversions of its own, and a tensor passes through only one. So ours come first.
                stored = {name: tensor for file in files for name, tensor in read_tensors(Path(file)).items()}
                state_dict, files = model.for_quantizer(state_dict or stored), []
            else:
                mapping = [*load_config.weight_mapping, *transforms(model.layout)]
                load_config = replace(load_config, weight_mapping=mapping)
        return PreTrainedModel._load_pretrained_model(model, state_dict, files or None, load_config, expected_keys)

    @staticmethod
    def _finalize_model_loading(model: Any, load_config: Any, loading_info: Any) -> Any:
        missing = set(loading_info.missing_keys)
        for tied in model.all_tied_weights_keys.items():
            if not loading_info.missing_keys.issuperset(tied):  # either of the two will do
                missing.difference_update(tied)
        misshapen = () if load_config.ignore_mismatched_sizes else loading_info.mismatched_keys
        model.check_loaded(missing, misshapen, loading_info.conversion_errors)
        return PreTrainedModel._finalize_model_loading(model, load_config, loading_info)
