"""Janus-Pro's configs and tensor names, in DeepSeek's layout and in the converted one. Both give the same model."""

import os
from dataclasses import dataclass
from typing import Any

from ..checkpoints.layout import CheckpointLayout, reshape, siglip_renames, split, under
from ..checkpoints.source import Source
from ..core.config import DecoderConfig, MultimodalConfig, Section
from ..errors import InputError
from ..layers.autoencoder import ConvSpec
from ..layers.stored import StoredOnly, affine_shapes
from ..layers.vit import VitSpec

BOS, EOS, PAD = (
    "<\uff5cbegin\u2581of\u2581sentence\uff5c>",
    "<\uff5cend\u2581of\u2581sentence\uff5c>",
    "<\uff5c\u2581pad\u2581\uff5c>",
)
BOI, EOI, PLACEHOLDER = "<begin_of_image>", "<end_of_image>", "<image_placeholder>"


@dataclass(frozen=True)
class JanusSpec:
    vit: VitSpec
    aligner_depth: int
    conv: ConvSpec
    codes: int
    code_width: int  # in the autoencoder
    embedding_shape: tuple[int, int]  # of the decoder's own table of codes
    code_aligner_depth: int
    head_width: int
    head_codes: int


def conv_spec(base_channels: int, multipliers: tuple[int, ...], blocks: int, latent_channels: int) -> ConvSpec:
    coarsest = len(multipliers) - 1
    return ConvSpec(base_channels, multipliers, blocks, latent_channels, (coarsest,), decoder_counts_from_coarsest=True)


class JanusConfigBase(MultimodalConfig):
    token_names = {"image_token_id": PLACEHOLDER, "boi_token_id": BOI, "eos_token_id": EOS, "pad_token_id": PAD}

    image_token_id: int | None = None
    boi_token_id: int | None = None

    def spec(self) -> JanusSpec:
        raise NotImplementedError

    @classmethod
    def from_pretrained(cls, pretrained_model_name_or_path: str | os.PathLike[str], **keywords: Any) -> Any:
        """Either class reads either layout."""
        converted = "vq_config" in Source.of(pretrained_model_name_or_path, keywords).json("config.json")
        fitting = MMJanusConvertedConfig if converted else MMJanusProConfig
        if not issubclass(cls, fitting):
            return fitting.from_pretrained(pretrained_model_name_or_path, **keywords)
        return super().from_pretrained(pretrained_model_name_or_path, **keywords)


class MMJanusProConfig(JanusConfigBase):
    """DeepSeek's layout. Each section but the language model's is {"cls": ..., "params": ...}."""

    model_type = "multi_modality"
    architecture = "MultiModalityCausalLM"
    sub_configs = {"language_config": DecoderConfig}

    language_config: DecoderConfig = None  # type: ignore[assignment]
    vision_config: dict[str, Any] | None = None
    aligner_config: dict[str, Any] | None = None
    gen_vision_config: dict[str, Any] | None = None
    gen_aligner_config: dict[str, Any] | None = None
    gen_head_config: dict[str, Any] | None = None

    def get_text_config(self, *_: Any, **__: Any) -> DecoderConfig:
        return self.language_config

    @classmethod
    def other_model(cls, published: dict[str, Any]) -> str | None:
        if "vision_und_enc_config" in published:
            return "JanusFlow"
        return "DeepSeek-VL" if published.get("vision_config") and "gen_vision_config" not in published else None

    def spec(self) -> JanusSpec:
        """The authors' code fixes the sizes of SigLIP-large and of VQ-16."""
        sections = (self.vision_config, self.aligner_config, self.gen_vision_config, self.gen_aligner_config)
        vision, aligner, table, code_aligner, head = (
            (section or {}).get("params", {}) for section in (*sections, self.gen_head_config)
        )
        if (tower := vision.get("model_name", "siglip_large_patch16_384")) != "siglip_large_patch16_384":
            raise InputError(f"The vision tower {tower!r} is not supported; Janus-Pro has siglip_large_patch16_384.")
        selected = vision.get("select_layer", -1)
        depth = min(24, selected if selected > 0 else 25 + selected)
        return JanusSpec(
            vit=VitSpec(1024, depth, 16, 4096, 16, vision.get("image_size", 384) // 16, "gelu", 1e-6),
            aligner_depth=aligner.get("depth", 2),
            conv=conv_spec(128, (1, 1, 2, 2, 4), 2, 256),
            codes=16384,
            code_width=8,
            embedding_shape=(table.get("image_token_size", 16384), table.get("n_embed", 8)),
            code_aligner_depth=code_aligner.get("depth", 2),
            head_width=head.get("image_token_embed", self.language_config.hidden_size),
            head_codes=head.get("image_token_size", 16384),
        )


class JanusVisionSection(Section):
    model_type = "janus_vision_model"

    hidden_size: int = 1024
    num_hidden_layers: int = 24
    num_attention_heads: int = 16
    mlp_ratio: float = 4.0
    patch_size: int = 16
    image_size: int = 384
    hidden_act: str = "gelu"
    layer_norm_eps: float = 1e-6
    depth: int = 2  # of the aligner

    def vit_spec(self) -> VitSpec:
        self.refuse_unless(use_qk_norm=False, attention_bias=True)
        sizes = (self.hidden_size, self.num_hidden_layers, self.num_attention_heads)
        patches = (self.patch_size, self.image_size // self.patch_size)
        return VitSpec(*sizes, int(self.hidden_size * self.mlp_ratio), *patches, self.hidden_act, self.layer_norm_eps)


class JanusCodeSection(Section):
    model_type = "janus_vqgan"

    base_channels: int = 128
    channel_multiplier: list[int] | tuple[int, ...] = (1, 1, 2, 2, 4)
    num_res_blocks: int = 2
    latent_channels: int = 256
    embed_dim: int = 8
    num_embeddings: int = 16384
    num_hidden_layers: int = 2  # of the code aligner
    projection_dim: int = 2048


class MMJanusConvertedConfig(JanusConfigBase):
    """The layout that transformers' conversion script writes."""

    model_type = "janus"
    architecture = "JanusForConditionalGeneration"
    sub_configs = {"text_config": DecoderConfig, "vision_config": JanusVisionSection, "vq_config": JanusCodeSection}

    text_config: DecoderConfig = None  # type: ignore[assignment]
    vision_config: JanusVisionSection = None  # type: ignore[assignment]
    vq_config: JanusCodeSection = None  # type: ignore[assignment]

    def spec(self) -> JanusSpec:
        vq = self.vq_config
        return JanusSpec(
            vit=self.vision_config.vit_spec(),
            aligner_depth=self.vision_config.depth,
            conv=conv_spec(vq.base_channels, tuple(vq.channel_multiplier), vq.num_res_blocks, vq.latent_channels),
            codes=vq.num_embeddings,
            code_width=vq.embed_dim,
            embedding_shape=(vq.num_embeddings, vq.embed_dim),
            code_aligner_depth=vq.num_hidden_layers,
            head_width=vq.projection_dim,
            head_codes=vq.num_embeddings,
        )


CONVERTED_LAYOUT = CheckpointLayout(
    {
        "model.aligner": "model.connector",
        "model.generation_embeddings": "model.generation.embedding",
        "model.generation_aligner": "model.generation.aligner",
        "model.generation_head.proj_out": "model.generation.head.fc1",
        "model.generation_head.vision_head": "model.generation.head.fc2",
        "model.vqmodel": "model.autoencoder",
        "model.autoencoder.quantize.embedding": "model.autoencoder.codebook",
        **siglip_renames("model.vision_model", "projection_layer"),
    }
)


def original_layout(spec: JanusSpec) -> CheckpointLayout:
    tower = {
        "patch_embed.proj": "patch_embedding",
        "norm": "post_layernorm",
        "blocks": "layers",
        "layers.*.norm1": "layers.*.input_layernorm",
        "layers.*.norm2": "layers.*.post_attention_layernorm",
        "layers.*.attn": "layers.*.self_attn",
        "layers.*.self_attn.proj": "layers.*.self_attn.o_proj",
    }
    middle = {"mid.0": "mid.block_1", "mid.1": "mid.attn_1", "mid.2": "mid.block_2"}
    renames = {
        "language_model.lm_head": "lm_head",
        "language_model.model": "model.language_model",
        "vision_model.vision_tower.attn_pool": "model.unused.attn_pool",
        "vision_model.vision_tower": "model.vision_model",
        **under("model.vision_model", tower),
        **aligner_renames("aligner", "model.connector", spec.aligner_depth),
        **aligner_renames("gen_aligner", "model.generation.aligner", spec.code_aligner_depth),
        "gen_embed": "model.generation.embedding",
        "gen_head.output_mlp_projector": "model.generation.head.fc1",
        "gen_head.vision_head": "model.generation.head.fc2",
        "gen_vision_model.quantize.codebook_used": "model.unused.codebook_used",
        "gen_vision_model": "model.autoencoder",
        "model.autoencoder.quantize.embedding": "model.autoencoder.codebook",
        **under("model.autoencoder.encoder", {"conv_blocks": "down", "down.*.res": "down.*.block", **middle}),
        **under("model.autoencoder.decoder", {"conv_blocks": "up", "up.*.res": "up.*.block", **middle}),
    }
    attention = "model.vision_model.layers.*.self_attn"
    conversions = [
        reshape("model.vision_model", "pos_embed", "position_embedding.weight", "1 patch c -> patch c"),
        *(
            split(attention, f"qkv.{kind}", {f"{part}_proj.{kind}": spec.vit.width for part in "qkv"})
            for kind in ("weight", "bias")
        ),
    ]
    return CheckpointLayout(renames, conversions)


def aligner_renames(published: str, ours: str, depth: int) -> dict[str, str]:
    """The authors' numbering counts the activations too."""
    names = ["fc1", *(f"hidden_layers.{index}" for index in range(depth - 1))]
    return {f"{published}.layers.{2 * index}": f"{ours}.{name}" for index, name in enumerate(names)}


def unused_tensors(spec: JanusSpec) -> StoredOnly:
    """SigLIP's pooling head and a training statistic, which only DeepSeek's layout has."""
    width, inner = spec.vit.width, spec.vit.mlp_width
    pool = affine_shapes(q=(width, width), kv=(2 * width, width), proj=(width, width), norm=(width,))
    pool |= affine_shapes(**{"mlp.fc1": (inner, width), "mlp.fc2": (width, inner)}) | {"latent": (1, 1, width)}
    return StoredOnly({f"attn_pool.{name}": shape for name, shape in pool.items()} | {"codebook_used": (65536,)})
