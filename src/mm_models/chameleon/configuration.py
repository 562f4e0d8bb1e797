"""Chameleon's config and tensor names. The decoder's keys are at the top level, beside the whole vocabulary."""

from typing import Any

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.source import Source
from ..core.config import DecoderConfig, MultimodalConfig, Section
from ..errors import InputError
from ..layers.autoencoder import ConvSpec

BOS, EOS, PAD, PLACEHOLDER = "<s>", "</s>", "<pad>", "<image>"
BOI, EOI, END_OF_TURN = "<racm3:break>", "<eoss>", "<reserved08706>"
CODE_PREFIX = "IMGIMG"
CODE_DIGITS = str.maketrans("0123456789", "ABCDEFGHIJ")
LAYOUT = CheckpointLayout(
    {
        "model.embed_tokens": "model.language_model.embed_tokens",
        "model.layers": "model.language_model.layers",
        "model.norm": "model.language_model.norm",
        "model.vqmodel": "model.autoencoder",
        "model.autoencoder.quantize.embedding": "model.autoencoder.codebook",
    }
)


class ChameleonCodeSection(Section):
    model_type = "chameleon_vqgan"

    num_embeddings: int = 8192
    embed_dim: int = 256
    latent_channels: int = 256
    resolution: int = 512
    base_channels: int = 128
    channel_multiplier: list[int] | tuple[int, ...] = (1, 1, 2, 2, 4)
    num_res_blocks: int = 2
    attn_resolutions: list[int] | None = None

    def conv_spec(self) -> ConvSpec:
        self.refuse_unless(double_latent=False)
        levels = range(len(self.channel_multiplier))
        attending = tuple(level for level in levels if self.resolution >> level in (self.attn_resolutions or ()))
        multipliers = tuple(self.channel_multiplier)
        return ConvSpec(self.base_channels, multipliers, self.num_res_blocks, self.latent_channels, attending)


class MMChameleonConfig(MultimodalConfig, DecoderConfig):
    model_type = "chameleon"
    architecture = "ChameleonForConditionalGeneration"
    sub_configs = {"vq_config": ChameleonCodeSection}
    token_names = {
        "bos_token_id": BOS,
        "eos_token_id": EOS,
        "pad_token_id": PAD,
        "image_token_id": PLACEHOLDER,
        "boi_token_id": BOI,
        "eoi_token_id": EOI,
    }

    vocab_size: int = 65536
    max_position_embeddings: int = 4096
    rms_norm_eps: float = 1e-5
    swin_norm: bool = False
    vq_config: ChameleonCodeSection = None  # type: ignore[assignment]
    vocabulary_map: dict[str, int] | None = None
    has_vq_decoder: bool | None = None  # a checkpoint's tensors decide
    bos_token_id: int | None = None
    image_token_id: int | None = None
    boi_token_id: int | None = None
    eoi_token_id: int | None = None

    def __post_init__(self, **published: Any) -> None:
        if self.has_vq_decoder is None:
            self.has_vq_decoder = self.boi_token_id is not None  # only the configs of models that draw name it
        known = self.vocabulary_map or {}
        self.update({field: known[name] for field, name in self.token_names.items() if name in known})
        super().__post_init__(**published)

    @classmethod
    def other_model(cls, published: dict[str, Any]) -> str | None:
        has_its_class = "ChameleonXLLMXForConditionalGeneration" in (published.get("architectures") or ())
        return "Lumina-mGPT" if has_its_class or "mask_image_logits" in published else None

    @classmethod
    def read_tensors(cls, source: Source) -> dict[str, Any]:
        names = source.tensor_names()
        return {"has_vq_decoder": any(".decoder.conv_in." in name for name in names)} if names else {}

    @property
    def vocabulary(self) -> dict[str, int]:
        if not self.vocabulary_map:
            raise InputError("config.vocabulary_map is empty, so image codes cannot be told from text.")
        return self.vocabulary_map

    def code_token_ids(self) -> list[int]:
        """The token of each row of the codebook."""
        codes = range(self.vq_config.num_embeddings)
        return [self.vocabulary[f"{CODE_PREFIX}{str(code).translate(CODE_DIGITS)}Z"] for code in codes]

    def non_text_token_ids(self) -> list[int]:
        """What Meta keeps out of a text answer. Tokens that a user has added come after Meta's, and are text."""
        words = {index for name, index in self.vocabulary.items() if is_text(name)}
        return [index for index in range(min(max(self.vocabulary.values()) + 1, self.vocab_size)) if index not in words]


def is_text(token: str) -> bool:
    return token in ("<", EOS) or not token.startswith(("<", CODE_PREFIX))
