"""Base configs. They keep a checkpoint's published keys as they are, and derive the layers' specs from them."""

import copy
from typing import Any, ClassVar

from transformers import PreTrainedConfig

from ..checkpoints.source import Source
from ..errors import CheckpointError, InputError
from ..integrations.transformers_models import HasOneBackend, NamesItsBackend
from ..layers.attention import AttentionSpec
from ..layers.decoder import DecoderSpec
from ..layers.rotary import Llama3Scaling, Rotary
from ..layers.vit import VitSpec
from ..processing.tokenizer_files import read_token_ids


class Section(PreTrainedConfig):
    """A config that is saved with every key it was read with, its `model_type` included."""

    def to_dict(self) -> dict[str, Any]:
        return super().to_dict() | {"model_type": self.model_type}

    def to_diff_dict(self) -> dict[str, Any]:
        # Nested configs would lose the keys that equal our defaults, which are not transformers' defaults.
        sections = {name: getattr(self, name).to_diff_dict() for name in self.sub_configs}
        return super().to_diff_dict() | sections

    def refuse_unless(self, **supported: Any) -> None:
        """Refuse a variant that no published checkpoint uses, instead of computing something else."""
        for key, value in supported.items():
            if getattr(self, key, value) != value:
                raise unsupported(f"{key}={getattr(self, key)!r}", repr(value))


def unsupported(variant: str, published: str) -> InputError:
    return InputError(
        f"{variant} is not supported; published checkpoints have {published}. "
        "Where transformers has its own classes for this model, mm_models.unregister() gives them back."
    )


class DecoderConfig(Section, NamesItsBackend):
    """Llama's keys, with Llama's defaults."""

    model_type = "llama"

    vocab_size: int = 32000
    hidden_size: int = 4096
    intermediate_size: int = 11008
    num_hidden_layers: int = 32
    num_attention_heads: int = 32
    num_key_value_heads: int | None = None
    head_dim: int | None = None
    hidden_act: str = "silu"
    max_position_embeddings: int = 2048
    rms_norm_eps: float = 1e-6
    rope_parameters: dict[str, Any] | None = None
    attention_bias: bool = False
    mlp_bias: bool = False

    def __post_init__(self, **published: Any) -> None:
        self.num_key_value_heads = self.num_key_value_heads or self.num_attention_heads
        self.head_dim = self.head_dim or self.hidden_size // self.num_attention_heads
        super().__post_init__(**published)

    @property
    def layer_types(self) -> list[str]:
        """Without it, transformers builds a sliding cache wherever it finds `sliding_window`, even an unused one."""
        return ["full_attention"] * self.num_hidden_layers

    @layer_types.setter
    def layer_types(self, stated: list[str] | None) -> None:
        if others := set(stated or ()) - {"full_attention"}:
            raise unsupported(f"layer_types={others.pop()!r}", "full attention in every layer")

    def decoder_spec(self) -> DecoderSpec:
        assert self.num_key_value_heads and self.head_dim
        heads = (self.num_attention_heads, self.num_key_value_heads, self.head_dim)
        return DecoderSpec(
            embedding_rows=self.vocab_size,
            depth=self.num_hidden_layers,
            attention=AttentionSpec(self.hidden_size, *heads, self.attention_bias, self.attention_bias),
            rotary=read_rotary(self.rope_parameters or {}, self.head_dim),
            mlp_width=self.intermediate_size,
            norm_eps=self.rms_norm_eps,
            activation=self.hidden_act,
            mlp_bias=self.mlp_bias,
        )


def read_rotary(parameters: dict[str, Any], head_dim: int) -> Rotary:
    kind = parameters.get("rope_type", "default")
    if kind == "default":
        return Rotary(head_dim, parameters["rope_theta"])
    if kind != "llama3":
        raise unsupported(f"Rotary scaling {kind!r}", "'default' or 'llama3'")
    scaling = Llama3Scaling(**{name: parameters[name] for name in Llama3Scaling.__dataclass_fields__})
    return Rotary(head_dim, parameters["rope_theta"], scaling)


class SiglipSection(Section):
    """SigLIP's keys."""

    hidden_size: int = 1152
    intermediate_size: int = 3072
    num_hidden_layers: int = 12
    num_attention_heads: int = 16
    image_size: int = 224
    patch_size: int = 32
    hidden_act: str = "gelu_pytorch_tanh"
    layer_norm_eps: float = 1e-6

    def vit_spec(self) -> VitSpec:
        return VitSpec(
            width=self.hidden_size,
            depth=self.num_hidden_layers,
            heads=self.num_attention_heads,
            mlp_width=self.intermediate_size,
            patch_size=self.patch_size,
            grid_side=self.image_size // self.patch_size,
            activation=self.hidden_act,
            norm_eps=self.layer_norm_eps,
        )


class MultimodalConfig(Section, HasOneBackend):
    """A family's config. Its `get_text_config()` is a `DecoderConfig`."""

    # What `architectures` says in the published checkpoints, and so in saved ones.
    architecture: ClassVar[str]
    # Fields that hold a token's id, and that token. Published configs lack them or have them wrong.
    token_names: ClassVar[dict[str, str]] = {}
    # The fields that leave out the weights which only drawing needs.
    without_drawing: ClassVar[dict[str, Any]] = {}
    # The keys that name code. An export's entry module sets them. A checkpoint's own name code that we would not save.
    remote_code: ClassVar[dict[str, Any]] = {"auto_map": {}}

    eos_token_id: int | list[int] | None = None
    pad_token_id: int | None = None
    tie_word_embeddings: bool | None = None  # by default, as the text section says
    original_vocab_size: int | None = None  # set if resizing may have given the head rows for `input_only_ids`

    def __post_init__(self, **published: Any) -> None:
        for name, section in self.sub_configs.items():
            if not isinstance(value := getattr(self, name), PreTrainedConfig):
                setattr(self, name, section(**(value or {})))
        published.pop("custom_pipelines", None)
        super().__post_init__(**(published | copy.deepcopy(self.remote_code)))
        if self.tie_word_embeddings is None:
            self.tie_word_embeddings = bool(getattr(self.get_text_config(), "tie_word_embeddings", False))

    def to_diff_dict(self) -> dict[str, Any]:
        return super().to_diff_dict() | self.remote_code | {"architectures": [self.architecture]}

    @property
    def context_length(self) -> int:
        return self.get_text_config().max_position_embeddings

    def set_vocab_size(self, size: int) -> None:
        self.get_text_config().vocab_size = size

    @property
    def placeholder_ids(self) -> list[int]:
        """The tokens that pictures fill."""
        return [] if self.image_token_id is None else [self.image_token_id]

    @property
    def marker_ids(self) -> list[int]:
        """The image tokens that the model needs to know, placeholders included."""
        return self.placeholder_ids

    @property
    def input_only_ids(self) -> list[int]:
        """The markers for which the published head has no row."""
        vocab_size = self.original_vocab_size or self.get_text_config().vocab_size
        return [marker for marker in self.marker_ids if marker >= vocab_size]

    def token_id(self, field: str) -> int:
        if (token_id := getattr(self, field)) is None:
            raise InputError(
                f"config.{field} is not set. Set it to the id of {self.token_names.get(field, 'that token')!r}."
            )
        return token_id

    @classmethod
    def from_dict(cls, config_dict: dict[str, Any], **keywords: Any) -> Any:
        """Every route from a file to a config passes here."""
        if other := cls.other_model(config_dict):
            raise CheckpointError(
                f"This is a {other} checkpoint. It shares the model type {cls.model_type!r}, but is a model that "
                "mm_models does not run. Use its authors' code, without importing mm_models."
            )
        if config_dict.get("architectures"):
            # TRL and others load `getattr(transformers, architectures[0])`, which must be a class that gives ours.
            config_dict = config_dict | {"architectures": ["AutoModelForImageTextToText"]}
        return super().from_dict(config_dict, **keywords)

    @classmethod
    def other_model(cls, published: dict[str, Any]) -> str | None:
        """The name of another model, if these keys are its config and only the model type is this family's."""
        return None

    @classmethod
    def read_checkpoint(cls, source: Source) -> dict[str, Any]:
        """The fields that the checkpoint's other files know better than its config.json."""
        ids = read_token_ids(source, cls.token_names.values())
        return {field: ids[name] for field, name in cls.token_names.items() if name in ids} | cls.read_tensors(source)

    @classmethod
    def read_tensors(cls, source: Source) -> dict[str, Any]:
        return {}

    @classmethod
    def recognises(cls, source: Source) -> bool:
        """Whether a checkpoint whose config.json names no model type belongs to this family."""
        return False
