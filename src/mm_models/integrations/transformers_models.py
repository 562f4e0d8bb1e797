"""transformers' configs and models: the attention backend, and gradient checkpointing."""

from functools import partial
from typing import Any

from transformers import (
    PreTrainedConfig,
    PreTrainedModel,
)

from ..layers.attend import check_backend


def attention_backend(config: PreTrainedConfig) -> str:
    return config._attn_implementation


class NamesItsBackend(PreTrainedConfig):
    """No model is built from a text section, so nothing sets its backend. TRL expects a string there."""

    @property
    def _attn_implementation(self) -> str:
        return self._attn_implementation_internal or "sdpa"

    @_attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        PreTrainedConfig._attn_implementation.fset(self, value)


class ModelHooks(PreTrainedModel):
    _supports_sdpa = True

    def set_attn_implementation(self, attn_implementation: str | dict[str, str], **_: Any) -> None:
        """One backend serves the whole model. transformers would check each section against its own list."""
        if isinstance(attn_implementation, dict):
            attn_implementation = attn_implementation.get("", attention_backend(self.config))
        self.config._attn_implementation = self.get_correct_attn_implementation(attn_implementation)

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        backend = requested_attention or "sdpa"
        check_backend(backend)
        return backend

    def _set_gradient_checkpointing(self, enable: bool = True, *arguments: Any, **keywords: Any) -> None:
        super()._set_gradient_checkpointing(enable, *arguments, **keywords)
        for module in self.modules():
            # The reentrant kind loses the gradients of tensors that reach a layer inside its Step.
            if function := getattr(module, "_gradient_checkpointing_func", None):
                module._gradient_checkpointing_func = partial(function, use_reentrant=False)
