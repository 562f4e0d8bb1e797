"""peft. It is optional and slow to import, so nothing here imports it until an adapter is loaded."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from functools import wraps
from importlib import import_module
from tempfile import TemporaryDirectory
from types import ModuleType
from typing import Any

from torch import Tensor, nn

from ..errors import InputError, require_extra
from .bitsandbytes import import_without_download
from .patching import Patches

# The other ways to start read or change the base weights.
STARTS_WITHOUT_WEIGHTS = (True, False, "gaussian", "eva")


def peft(submodule: str = "") -> Any:
    """Not an import statement, for which transformers would demand the package of everyone who loads an export."""
    require_extra("train", "An adapter", "peft")
    import_without_download()  # peft imports it to see whether a layer is quantised
    return import_module(f"peft{submodule}")


def config_from(keys: Mapping[str, Any]) -> Any:
    return peft().PeftConfig.from_peft_type(**keys)


def is_target(config: Any, module: str) -> bool:
    return bool(peft(".tuners.tuners_utils").check_target_module_exists(config, module))


def setting_for(module: str, patterns: Mapping[str, Any] | None, default: Any) -> Any:
    """What a LoRA config's `rank_pattern` or `alpha_pattern` says of this module."""
    return (patterns or {}).get(peft(".utils.other").get_pattern_key(list(patterns or ()), module), default)


def for_load_adapter(tensors: Mapping[str, Tensor], config: Any, adapter_name: str) -> dict[str, Tensor]:
    """transformers' `load_adapter` misses DoRA's magnitudes and, in older releases, modules saved whole."""

    def in_memory(name: str) -> str:
        for module in getattr(config, "modules_to_save", None) or ():
            if match := re.search(rf"(^|\.){re.escape(module)}\.", name):
                return f"{name[: match.end()]}modules_to_save.{adapter_name}.{name[match.end() :]}"
        return f"{name}.weight" if name.endswith("lora_magnitude_vector") else name

    return {in_memory(name): tensor for name, tensor in tensors.items()}


def translating(load: Callable[..., Any]) -> Callable[..., Any]:
    """`PeftModel.from_pretrained` or `load_adapter`, given a translated copy if the adapter has others' names."""
    signature = inspect.signature(load)

    @wraps(load)
    def call(*arguments: Any, **keywords: Any) -> Any:
        bound = signature.bind(*arguments, **keywords)
        given = bound.arguments
        hub_options = given.get("kwargs", {})
        model = given["model"] if "model" in given else given["self"].get_base_model()
        translate = getattr(model, "translated_adapter", None)
        if translate is None or given.get("key_mapping"):
            return load(*arguments, **keywords)
        if (adapter := translate(given["model_id"], given.get("config"), hub_options)) is None:
            return load(*arguments, **keywords)
        with TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            adapter.save(folder)
            given["model_id"] = folder
            given.pop("config", None)
            hub_options.pop("subfolder", None)
            return load(*bound.args, **bound.kwargs)

    return call


def translate_adapters(module: ModuleType) -> None:
    """peft builds an adapter's layers from its config before it calls any method of the model, so there is no hook."""
    module.PeftModel.from_pretrained = classmethod(translating(module.PeftModel.from_pretrained.__func__))
    module.PeftModel.load_adapter = translating(module.PeftModel.load_adapter)


def pass_over_stored_layers(module: ModuleType) -> None:
    """A `StoredOnly` module's parts are named as layers are, such as `q_proj`, and peft refuses them as targets."""
    inject = module.BaseTuner.inject_adapter

    @wraps(inject)
    def inject_adapter(tuner: Any, model: nn.Module, *arguments: Any, **keywords: Any) -> None:
        with Patches() as meanwhile:
            for owner in [part for part in model.modules() if getattr(part, "is_stored_only", False)]:
                meanwhile.set_attribute(owner, "_modules", {})
            inject(tuner, model, *arguments, **keywords)

    module.BaseTuner.inject_adapter = inject_adapter


def adapt_quantized_layers(module: ModuleType) -> None:
    """peft takes a `QuantizedLinear` for a plain layer, and would take its codes for weights."""
    inject = module.BaseTuner.inject_adapter

    @wraps(inject)
    def inject_adapter(tuner: Any, model: nn.Module, adapter_name: str, *arguments: Any, **keywords: Any) -> None:
        if any(hasattr(layer, "widen") for layer in model.modules()):
            widen_what_is_saved_whole(model, tuner.peft_config[adapter_name])
        inject(tuner, model, adapter_name, *arguments, **keywords)
        for layer in model.modules():
            if isinstance(layer, module.BaseTunerLayer) and hasattr(layer.get_base_layer(), "widen"):
                widen_before_merging(type(layer))

    module.BaseTuner.inject_adapter = inject_adapter


def widen_what_is_saved_whole(model: Any, config: Any) -> None:
    """That is `modules_to_save`, and a head or an embedding that is adapted."""
    if config.peft_type != "LORA" or config.init_lora_weights not in STARTS_WITHOUT_WEIGHTS:
        raise InputError(
            "Weights in 8 or 4 bits take LoRA and DoRA adapters that start at random, and this one needs the weights "
            "themselves. Load the model without `bits`, or call model.dequantize() first."
        )
    for name, module in model.named_modules():
        is_table = name.endswith(("lm_head", "embed_tokens"))
        is_adapted_table = is_table and (is_target(config, name) or config.trainable_token_indices)
        if is_adapted_table or name.endswith(tuple(config.modules_to_save or ())):
            for layer in module.modules():
                if hasattr(layer, "widen"):
                    layer.widen()


def widen_before_merging(layer_class: Any) -> None:
    """Rounding the sum again would lose most of an adapter, whose changes are smaller than a code's step."""
    merge = layer_class.merge
    if hasattr(merge, "widens"):
        return

    @wraps(merge)
    def widen_and_merge(layer: Any, *arguments: Any, **keywords: Any) -> None:
        if hasattr(layer.get_base_layer(), "widen"):
            warnings.warn("Merging an adapter dequantises its layers, which then take more memory.", stacklevel=1)
            layer.get_base_layer().widen()
        merge(layer, *arguments, **keywords)

    widen_and_merge.widens = True  # type: ignore[attr-defined]
    layer_class.merge = widen_and_merge


# They affect only our models, which outlive `unregister()`, so they are never undone.
Patches().after_import("peft.peft_model", translate_adapters)
Patches().after_import("peft.tuners.tuners_utils", pass_over_stored_layers)
Patches().after_import("peft.tuners.tuners_utils", adapt_quantized_layers)
