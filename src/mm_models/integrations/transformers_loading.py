"""transformers' loading and saving of weights. Its table of conversions is global, and ours depend on the config."""

from collections.abc import Callable, Iterable, Sequence
from contextvars import ContextVar
from dataclasses import replace
from typing import Any, Self

from torch import Tensor
from transformers import PreTrainedModel
from transformers.core_model_loading import ConversionOps, WeightConverter, WeightRenaming

from .transformers_quantizers import QuantizerHooks

Transform = Callable[..., Sequence[Tensor]]
ADAPTER_NAME = "_adapter_model_path"  # a key of `adapter_kwargs`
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


def name_pattern(name: str, index: str = r"(\d+)") -> str:
    return "^" + name.replace(".", r"\.").replace("*", index)


def transforms(layout: Any) -> list[Any]:
    """A `CheckpointLayout` as transformers' weight transforms. Patterns end where a dotted component ends."""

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
    """Routes transformers' private extension points to `layout`, `weights_to_load` and `check_loaded`."""

    # In half precision an autoencoder picks other codes, or overflows. It is small, so it stays in float32.
    _keep_in_fp32_modules_strict = ["autoencoder"]
    _keys_to_ignore_on_load_unexpected: Iterable[str]

    def keep_on_one_device(self, modules: Iterable[Any]) -> None:
        self._no_split_modules = {type(module).__name__ for module in modules}

    def expect_unused(self, patterns: Iterable[str], but_not: Iterable[str] = ()) -> None:
        """Checkpoints may hold tensors of these patterns. `post_init` has copied the base model's patterns."""
        self._keys_to_ignore_on_load_unexpected = {*self._keys_to_ignore_on_load_unexpected, *patterns} - {*but_not}

    def save_as(self, layout: Any) -> None:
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
            state_dict, files = model.weights_to_load(state_dict, files, load_config)
            if not load_config.is_quantized:
                mapping = [*load_config.weight_mapping, *transforms(model.layout)]
                load_config = replace(load_config, weight_mapping=mapping)
            elif isinstance(load_config.hf_quantizer, QuantizerHooks):
                expected_keys = []  # their memory would be reserved, and our quantised weights are there already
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
