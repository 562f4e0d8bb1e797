"""Loading published checkpoints and adapters strictly, and saving in the published layout."""

import copy
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..errors import CheckpointError, InputError, require_extra
from ..integrations.bitsandbytes import import_without_download, keep_4bit_weights_as_loaded
from ..integrations.deepspeed import import_only_when_used
from ..integrations.huggingface_hub import explaining_push
from ..integrations.peft import for_load_adapter
from ..integrations.transformers_loading import ADAPTER_NAME, LoadingHooks
from ..integrations.transformers_models import ModelHooks
from ..layers.attend import check_backend
from .adapter_names import with_our_names
from .adapters import CONFIG_FILE, Adapter, check_adapter_keys, check_after_loading
from .layout import CheckpointLayout
from .placement import AUTOMATIC_MAPS, room_for_weights
from .quantized import for_quantizer, with_our_skips
from .quantized_formats import StoredFormat
from .quantizer import LowBitQuantizer, LowBits, widen_for_plain_weights
from .source import HUB_OPTIONS, Source
from .weight_files import DAMAGE, TensorFiles, check_weight_files, follow_umask

MAX_FAULTS_SHOWN = 8
TEXT_HEAD = r"(^|\.)lm_head\.weight$"
# Configs have attributes of these names too, but as keywords they say how to load.
LOADING_KEYWORDS = ("dtype", "torch_dtype", "quantization_config", "distributed_config", "fusion_config")


def pinned(source: Source, keywords: Mapping[str, Any]) -> tuple[str, dict[str, Any]]:
    """The name and keywords with which `from_pretrained` reads exactly this source, and an adapter's base."""
    others = {key: value for key, value in keywords.items() if key not in HUB_OPTIONS}
    given = others.get("adapter_kwargs") or {}
    if given.get(ADAPTER_NAME):  # the Auto classes have put the base's newest commit in the adapter's place
        adapter = Source.of(given[ADAPTER_NAME], {**source.options, "revision": None, **given})
        source = adapter if adapter.json(CONFIG_FILE).get("revision") else source
    if source.has(CONFIG_FILE):
        require_extra("train", "An adapter", "peft")  # transformers would load the base model alone
        # Given the adapter's name, it would take one revision for both.
        others["adapter_kwargs"] = {ADAPTER_NAME: source.name, **given, **source.options}
    elif not given.get(ADAPTER_NAME):  # older releases would look for an adapter in the newest commit
        others["adapter_kwargs"] = {**given, **source.only("revision")}
    return source.base().name, {**others, **source.base().options}


class Pretrained(LoadingHooks, ModelHooks):
    """What a family's base model and its full model have in common."""

    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    left_out: tuple[str, ...] = ()  # patterns of the published tensors that this model was built without
    check_backend = staticmethod(check_backend)

    @property
    def layout(self) -> CheckpointLayout:
        raise NotImplementedError

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        return []

    @property
    def device(self) -> torch.device:
        """Where inputs belong, even if the first weights are offloaded and so lie on the meta device."""
        device = super().device
        if device.type != "meta" or not (places := getattr(self, "hf_device_map", None)):
            return device
        return torch.device(next((place for place in places.values() if place not in ("cpu", "disk")), "cpu"))

    def post_init(self) -> None:
        blocks = (module for module in self.modules() if hasattr(module, "gradient_checkpointing"))
        # A residual connection cannot cross devices. Everything but the decoder is small, and assumes one device.
        parts = (part for name, part in self.base_model.named_children() if name != "language_model")
        self.keep_on_one_device([*blocks, *(part for part in parts if next(part.children(), None) is not None)])
        super().post_init()
        self.freeze_autoencoder()
        self.register_load_state_dict_post_hook(check_after_loading)
        if self.base_model is self:
            self.expect_unused([TEXT_HEAD, *self.left_out])
        else:
            self.expect_unused([], but_not=[TEXT_HEAD])

    def freeze_autoencoder(self) -> None:
        if (autoencoder := getattr(self.base_model, "autoencoder", None)) is not None:
            autoencoder.requires_grad_(False)

    @classmethod
    def skeleton(cls, config: PreTrainedConfig) -> Self:
        """The model without weights."""
        with torch.device("meta"):
            return cls(copy.deepcopy(config))

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *arguments: Any, **keywords: Any
    ) -> Self:
        """As in transformers, except that a missing or misshapen tensor raises `CheckpointError`."""
        name = pretrained_model_name_or_path
        source = None
        if name is not None:
            name, keywords = pinned(Source.of(name, keywords), keywords)
            source = Source.of(name, keywords)
        keywords = cls.with_config(source, keywords)
        cls.translate_quantization(source, keywords)
        cls.leave_room_to_work(keywords)
        if source and keywords.get("variant") is None and keywords.get("use_safetensors") is not False:
            source.fetch_weights(getattr(keywords["config"], "transformers_weights", None))
        try:
            loaded = super().from_pretrained(name, *arguments, **keywords)
        except DAMAGE:  # the readers do not say which file they could not read
            if source and (config_file := source.on_disk("config.json")):
                check_weight_files(config_file.parent)
            raise
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.freeze_autoencoder()
        keep_4bit_weights_as_loaded(model)
        return loaded

    @classmethod
    def with_config(cls, source: Source | None, keywords: dict[str, Any]) -> dict[str, Any]:
        """The keywords with a config of their own, into which go its fields and what the checkpoint's files know."""
        config = keywords.get("config")
        if isinstance(config, PreTrainedConfig):
            config = copy.deepcopy(config)
        elif config is not None:
            config = cls.config_class.from_pretrained(config, **Source.of(config, keywords).options)
        elif source is not None:
            source.required_path("config.json")
            config = cls.config_class.from_pretrained(source.name, **source.options)
        else:
            raise InputError("Name a checkpoint, or pass config= together with state_dict=.")
        keywords = (config.read_checkpoint(source) if source else {}) | keywords
        for key in [key for key in keywords if hasattr(config, key) and key not in LOADING_KEYWORDS]:
            if key in config.sub_configs and isinstance(keywords[key], dict):
                getattr(config, key).update(keywords.pop(key))
            else:
                setattr(config, key, keywords.pop(key))
        return keywords | {"config": config}

    @classmethod
    def leave_room_to_work(cls, keywords: dict[str, Any]) -> None:
        is_ours_to_say = keywords.get("device_map") in AUTOMATIC_MAPS and keywords.get("max_memory") is None
        if is_ours_to_say and torch.cuda.is_available():
            width = 4 if keywords.get("dtype") in (torch.float32, "float32") else 2
            keywords["max_memory"] = room_for_weights(cls.skeleton(keywords["config"]).base_model.working_memory(width))

    @classmethod
    def translate_quantization(cls, source: Source | None, keywords: dict[str, Any]) -> None:
        config = keywords["config"]
        stored, asked = getattr(config, "quantization_config", None), keywords.get("quantization_config")
        if stored is None and (asked is None or isinstance(asked, LowBits)):
            return
        model = cls.skeleton(config)
        names = () if stored is None else source.tensor_names() if source else keywords.get("state_dict", ())
        if ours := StoredFormat.of(config):
            name = source.name if source else "The checkpoint"
            if asked is not None:
                raise InputError(f"{name} is quantised already, with {ours.method}. Leave out `quantization_config`.")
            if unsupported := ours.unsupported():
                raise CheckpointError(
                    f"{name} has {unsupported}, which mm_models does not read. Load the original model with `bits`, "
                    "or call mm_models.unregister() for transformers' own classes."
                )
            del config.quantization_config  # or transformers would look for that format's library
            keywords["quantization_config"] = LowBits.reading(ours, names, model.layout)
            return
        import_without_download()
        if stored is not None:  # transformers then ignores the lists of `asked`
            config.quantization_config = with_our_skips(stored, model, model.layout, names)
        else:
            keywords["quantization_config"] = with_our_skips(asked, model, model.layout)

    def weights_to_load(self, tensors: Any, files: list[str], load_config: Any) -> tuple[Any, list[str]]:
        if files:
            source = Source.of(load_config.pretrained_model_name_or_path, load_config.download_kwargs)
            files = files + self.extra_weight_files(files, source)
        if not load_config.is_quantized:
            return tensors, files
        # A quantiser has conversions of its own, and a tensor passes through only one. So ours come first.
        published = tensors or TensorFiles(map(Path, files))
        if isinstance(load_config.hf_quantizer, LowBitQuantizer):
            return load_config.hf_quantizer.weights_to_load(self, published, load_config), []
        return for_quantizer(published, self, self.layout), []

    @import_only_when_used()
    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> None:
        """Writes the published tensor names. Quantised tensors cannot be fused, and no published model lacks a head."""
        keeps_our_names = self.base_model is self or getattr(self, "is_quantized", False)
        self.save_as(CheckpointLayout() if keeps_our_names else self.layout)
        super().save_pretrained(save_directory, *arguments, **keywords)
        follow_umask(Path(save_directory))

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *arguments: Any, **keywords: Any) -> Any:
        """Also takes what `save_pretrained` wrote, which is how `Trainer` resumes and returns to its best model."""
        own = self.state_dict().keys()
        if not state_dict.keys() <= own and (converted := self.layout.converted(state_dict)).keys() <= own:
            state_dict = converted
        return super().load_state_dict(state_dict, *arguments, **keywords)

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        with explaining_push(repo_id):
            return super().push_to_hub(repo_id, **options)

    def translated_adapter(
        self, name: str | os.PathLike[str], config: Any, options: Mapping[str, Any]
    ) -> Adapter | None:
        """For `PeftModel`: the adapter under our names, or None if peft can be left to itself."""
        if not Adapter.is_in(source := Source.of(name, options)):
            return None
        adapter = Adapter.read(source, config)
        translated = with_our_names(adapter, self.skeleton(self.config), self.layout)
        return None if translated is adapter else translated

    def load_adapter(
        self,
        peft_model_id: str | os.PathLike[str] | None = None,
        adapter_name: str | None = None,
        peft_config: Any = None,
        adapter_state_dict: dict[str, Tensor] | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """As in transformers. The adapter may have been made on the published class, and must fit."""
        options = dict(getattr(keywords.get("load_config"), "download_kwargs", None) or {})
        options |= {"revision": None, **(keywords.pop("adapter_kwargs", None) or {})}  # not the base model's commit
        options |= {key: keywords.pop(key) for key in HUB_OPTIONS if key in keywords}
        if adapter_state_dict is not None and peft_config is not None:
            adapter = Adapter.of(peft_config, adapter_state_dict)
        elif peft_model_id is None:
            raise InputError("Name an adapter, or pass peft_config= together with adapter_state_dict=.")
        else:
            adapter = Adapter.read(Source.of(peft_model_id, options), peft_config)
            adapter = Adapter.of(adapter.config, adapter_state_dict or adapter.tensors)
        adapter = with_our_names(adapter, self.skeleton(self.config), self.layout)
        # Copies: the parts of a fused layer share A, and pages of a file must not be trained or overwritten.
        tensors = {name: tensor.clone() for name, tensor in adapter.tensors.items()}
        tensors = for_load_adapter(tensors, adapter.config, adapter_name or "default")
        widen_for_plain_weights(self, tensors)
        earlier = set(getattr(self, "peft_config", ()))  # older releases report their tensors as missing
        loading = super().load_adapter(None, adapter_name, adapter.config, tensors, *arguments, **keywords)
        check_adapter_keys(
            (name for name in loading.missing_keys if earlier.isdisjoint(name.split("."))), loading.unexpected_keys
        )
        return loading

    def check_loaded(self, missing: Iterable[str], misshapen: Iterable[Any], failed: dict[str, str]) -> None:
        prefix = "" if self.base_model is not self else f"{self.base_model_prefix}."
        layout = self.layout
        unfit = {layout.published_name(prefix + name) for name in failed}
        absent = {layout.published_name(prefix + name) for name in missing} - unfit
        faults = [
            *(f"{name} is missing" for name in sorted(absent)),
            *(f"{name} is incomplete or has the wrong shape" for name in sorted(unfit)),
            *(
                f"{layout.published_name(prefix + name)} has shape {list(found)} instead of {list(wanted)}"
                for name, found, wanted in sorted(misshapen)
            ),
        ]
        if faults:
            more = f"; and {len(faults) - MAX_FAULTS_SHOWN} more" if len(faults) > MAX_FAULTS_SHOWN else ""
            listed = "; ".join(faults[:MAX_FAULTS_SHOWN])
            raise CheckpointError(f"The weights of {self.name_or_path} do not fit its config: {listed}{more}.")
