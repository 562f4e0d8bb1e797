"""transformers' configs and models: attention backends, the vocabulary and gradient checkpointing."""

from functools import partial
from typing import Any

from transformers import PreTrainedConfig, PreTrainedModel, initialization
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging

from ..errors import InputError

logger = logging.get_logger("transformers.mm_models")

# Other names for exact attention, which programs written for transformers ask for.
SERVED_BY_SDPA = ("flash_attention_2", "flash_attention_3", "flash_attention_4", "flex_attention")


def declare_causal(model_class: type) -> None:
    """For label smoothing, `Trainer` shifts the labels only if it finds the model's class name in this table."""
    MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_class.__name__] = model_class.__name__


def declare_tied(model_class: type[PreTrainedModel], weights: dict[str, str]) -> None:
    """Under `tie_word_embeddings`, each key shares the weight that its value names."""
    model_class._tied_weights_keys = weights


def resize_head(model: PreTrainedModel, rows: int) -> None:
    """The public method gives the head and the embedding the same size."""
    head = model.get_output_embeddings()
    resized = model._get_resized_lm_head(head, rows, mean_resizing=False)
    model.set_output_embeddings(resized.requires_grad_(head.weight.requires_grad))


def attention_backend(config: PreTrainedConfig) -> str:
    return config._attn_implementation


def our_backend(requested: str | None) -> str:
    if requested in SERVED_BY_SDPA:
        logger.warning_once(
            f'attn_implementation="{requested}" runs as "sdpa", which computes the same and picks a fused kernel.'
        )
        return "sdpa"
    return requested or "sdpa"


def one_backend(requested: str | dict[str, str]) -> str:
    """transformers also takes a backend for each section of the config."""
    backends = set(map(our_backend, requested.values() if isinstance(requested, dict) else [requested]))
    if len(backends) != 1:
        raise InputError(f"One attn_implementation serves the whole model. Name one, instead of {requested}.")
    return backends.pop()


class HasOneBackend(PreTrainedConfig):
    """Loading sets the backend here, by whichever route."""

    @PreTrainedConfig._attn_implementation.setter
    def _attn_implementation(self, value: Any) -> None:
        PreTrainedConfig._attn_implementation.fset(self, one_backend(value) if isinstance(value, dict) else value)


class NamesItsBackend(PreTrainedConfig):
    """No model is built from a text section, so nothing sets its backend. TRL expects a string there."""

    _attn_implementation = PreTrainedConfig._attn_implementation.getter(
        lambda config: config._attn_implementation_internal or "sdpa"
    )


class ModelHooks(PreTrainedModel):
    """Its subclass has a `check_backend`."""

    _supports_sdpa = True

    def set_attn_implementation(self, attn_implementation: str | dict[str, str], **_: Any) -> None:
        """transformers would check each section against its own list."""
        self.config._attn_implementation = self.get_correct_attn_implementation(one_backend(attn_implementation))

    def get_correct_attn_implementation(self, requested_attention: str | None, is_init_check: bool = False) -> str:
        backend = our_backend(requested_attention)
        self.check_backend(backend)
        return backend

    def _init_weights(self, module: Any) -> None:
        """A model that was built on the meta device gets its fixed tables here."""
        super()._init_weights(module)
        if hasattr(module, "initial_table"):
            initialization.copy_(module.table, module.initial_table())

    def _check_and_adjust_attn_implementation(self, attn_implementation: str | None, *_: Any, **__: Any) -> str:
        """transformers would look for the named package, or download a kernel."""
        return self.get_correct_attn_implementation(attn_implementation)

    def _set_gradient_checkpointing(self, enable: bool = True, *arguments: Any, **keywords: Any) -> None:
        super()._set_gradient_checkpointing(enable, *arguments, **keywords)
        for module in self.modules():
            # The reentrant kind loses the gradients of tensors that reach a layer inside its Step.
            if function := getattr(module, "_gradient_checkpointing_func", None):
                module._gradient_checkpointing_func = partial(function, use_reentrant=False)
