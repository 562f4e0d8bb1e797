"""Loading published checkpoints strictly, and saving in their layout."""

import copy
import os
from collections.abc import Iterable, Mapping
from typing import Any, Self

import torch
from torch import Tensor
from transformers import PreTrainedConfig

from ..errors import CheckpointError
from ..integrations.bitsandbytes import keep_4bit_weights_as_loaded
from ..integrations.huggingface_hub import explaining_push
from ..integrations.transformers_loading import LoadingHooks, load_with_layout, save_with_layout
from ..integrations.transformers_models import ModelHooks
from .adapters import check_adapter_keys, check_after_loading
from .layout import CheckpointLayout
from .source import Source

FAULTS_SHOWN = 8
TEXT_HEAD = r"(^|\.)lm_head\.weight$"


class Pretrained(LoadingHooks, ModelHooks):
    """What a family's base model and its full model have in common."""

    base_model_prefix = "model"
    input_modalities = ("image", "text")
    supports_gradient_checkpointing = True
    left_out: tuple[str, ...] = ()  # patterns of the published tensors that this model was built without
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
        if self.base_model is self:
            self._keys_to_ignore_on_load_unexpected |= {TEXT_HEAD, *self.left_out}
        else:
            load_with_layout(self.base_model, CheckpointLayout())  # or its conversions would be applied after ours
            self._keys_to_ignore_on_load_unexpected -= {TEXT_HEAD}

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

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        """Writes the published tensor names. Quantised tensors cannot be fused or reshaped, so they keep ours."""
        if self.base_model is self:  # no published checkpoint lacks a text head
            save_with_layout(self, CheckpointLayout())
        else:
            save_with_layout(
                self, self.layout.with_our_names() if getattr(self, "is_quantized", False) else self.layout
            )
        super().save_pretrained(*arguments, **keywords)

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *arguments: Any, **keywords: Any) -> Any:
        """Also takes what `save_pretrained` wrote, which is how `Trainer` resumes and returns to its best model."""
        own = self.state_dict().keys()
        if not state_dict.keys() <= own and (converted := self.layout.converted(state_dict)).keys() <= own:
            state_dict = converted
        return super().load_state_dict(state_dict, *arguments, **keywords)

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
