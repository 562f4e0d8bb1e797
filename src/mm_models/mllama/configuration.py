"""Llama 3.2 Vision's config and published tensor names."""

from dataclasses import replace

from ..checkpoints.layout import CheckpointLayout, under
from ..core.config import DecoderConfig, MultimodalConfig, Section
from ..layers.decoder import DecoderSpec
from ..layers.vit import VitSpec

IMAGE = "<|image|>"
EXTRA_EMBEDDING_ROWS = 8  # the first is the image token's; the head has none of them


# transformers has moved its modules since the files were written.
LAYOUT = CheckpointLayout(
    file_renames={
        "language_model.lm_head": "lm_head",
        "language_model.model": "model.language_model",
        "multi_modal_projector": "model.multi_modal_projector",
        "vision_model": "model.vision_model",
    },
    renames={
        "model.multi_modal_projector": "model.connector",
        **under("model.vision_model", {"transformer.layers": "layers", "global_transformer.layers": "global_layers"}),
    },
)


def tile_grids(max_tiles: int) -> list[tuple[int, int]]:
    """Every (rows, columns), in the order of the tile tables' rows 1, 2, ..."""
    return [(rows, columns) for rows in range(1, max_tiles + 1) for columns in range(1, max_tiles // rows + 1)]


class MllamaTextSection(DecoderConfig):
    model_type = "mllama_text_model"
    default_theta = 500000.0

    vocab_size: int = 128256
    intermediate_size: int = 14336
    num_hidden_layers: int = 40
    num_key_value_heads: int | None = 8
    max_position_embeddings: int = 131072
    rms_norm_eps: float = 1e-5
    cross_attention_layers: list[int] | tuple[int, ...] = (3, 8, 13, 18, 23, 28, 33, 38)

    def decoder_spec(self) -> DecoderSpec:
        return replace(super().decoder_spec(), embedding_rows=self.vocab_size + EXTRA_EMBEDDING_ROWS)


class MllamaVisionSection(Section):
    model_type = "mllama_vision_model"

    hidden_size: int = 1280
    intermediate_size: int = 5120
    num_hidden_layers: int = 32
    num_global_layers: int = 8
    attention_heads: int = 16
    intermediate_layers_indices: list[int] | tuple[int, ...] = (3, 7, 15, 23, 30)
    image_size: int = 560
    patch_size: int = 14
    max_num_tiles: int = 4
    hidden_act: str = "gelu"
    norm_eps: float = 1e-5

    def vit_spec(self) -> VitSpec:
        sizes = (self.hidden_size, self.num_hidden_layers, self.attention_heads, self.intermediate_size)
        patches = (self.patch_size, self.image_size // self.patch_size)
        return VitSpec(*sizes, *patches, self.hidden_act, self.norm_eps, attention_bias=False)


class MMMllamaConfig(MultimodalConfig):
    model_type = "mllama"
    architecture = "MllamaForConditionalGeneration"
    sub_configs = {"text_config": MllamaTextSection, "vision_config": MllamaVisionSection}
    attribute_map = {"image_token_id": "image_token_index"}
    token_names = {"image_token_index": IMAGE, "pad_token_id": "<|finetune_right_pad_id|>"}

    text_config: MllamaTextSection = None  # type: ignore[assignment]
    vision_config: MllamaVisionSection = None  # type: ignore[assignment]
    image_token_index: int = 128256
