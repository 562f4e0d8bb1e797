"""Loading published checkpoints strictly, and saving in their layout."""

import copy
import os
from collections.abc import Iterable
from typing import Any, ClassVar, Self

import torch
from transformers import PreTrainedConfig

from ..layers.attend import check_backend
from .adapters import check_adapter_keys, check_after_loading
from .compat import PrivateModelHooks, keep_4bit_weights_as_loaded, load_with_layout
from .config import MultimodalConfig
from .errors import CheckpointError
from .layout import CheckpointLayout
from .pushing import explaining_push
from .source import Source

FAULTS_SHOWN = 8


class Pretrained(PrivateModelHooks):
    """What a family's base model and its full model have in common."""

    config_class: ClassVar[type[MultimodalConfig]]
    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    _supports_sdpa = True
    # In half precision an autoencoder picks other codes, or overflows. It is small, so it stays in float32.
    _keep_in_fp32_modules_strict = ["autoencoder"]

    @property
    def layout(self) -> CheckpointLayout:
        raise NotImplementedError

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
        whole = (part for part in parts if next(part.children(), None) is not None)
        self._no_split_modules = {type(module).__name__ for module in (*blocks, *whole)}
        super().post_init()
        self.freeze_autoencoder()
        self.register_load_state_dict_post_hook(check_after_loading)
        load_with_layout(self, self.layout)

    def freeze_autoencoder(self) -> None:
        if (autoencoder := getattr(self.base_model, "autoencoder", None)) is not None:
            autoencoder.requires_grad_(False)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *arguments: Any, **keywords: Any
    ) -> Self:
        """As in transformers, except that a missing or misshapen tensor raises `CheckpointError`."""
        if pretrained_model_name_or_path is not None:
            found = cls.config_class.read_checkpoint(Source.of(pretrained_model_name_or_path, keywords).base())
            keywords = found | keywords
        if isinstance(keywords.get("config"), PreTrainedConfig):
            # transformers applies keywords only to a config that it reads itself.
            config = keywords["config"] = copy.deepcopy(keywords["config"])
            own_fields = config.__dataclass_fields__.keys() - PreTrainedConfig.__dataclass_fields__.keys()
            config.update({name: keywords.pop(name) for name in own_fields & keywords.keys()})
        loaded = super().from_pretrained(pretrained_model_name_or_path, *arguments, **keywords)
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model.freeze_autoencoder()
        keep_4bit_weights_as_loaded(model)
        return loaded

    def push_to_hub(self, repo_id: str, **options: Any) -> str:
        with explaining_push(repo_id):
            return super().push_to_hub(repo_id, **options)

    def load_adapter(self, *arguments: Any, **keywords: Any) -> Any:
        earlier = set(getattr(self, "peft_config", ()))  # older releases report their tensors as missing
        loading = super().load_adapter(*arguments, **keywords)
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
            more = f"; and {len(faults) - FAULTS_SHOWN} more" if len(faults) > FAULTS_SHOWN else ""
            listed = "; ".join(faults[:FAULTS_SHOWN])
            raise CheckpointError(f"The weights of {self.name_or_path} do not fit its config: {listed}{more}.")

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        backend = requested_attention or "sdpa"
        check_backend(backend)
        return backend
