"""Molmo's config and published tensor names. The dense models and MolmoE differ in both, under one model type."""

from dataclasses import replace
from typing import Any

from ..checkpoints.layout import CheckpointLayout, join, reshape, split, under
from ..core.config import DecoderConfig, MultimodalConfig, Section
from ..layers.decoder import DecoderSpec
from ..layers.vit import VitSpec

END_OF_TEXT, PATCH = "<|endoftext|>", "<im_patch>"


class MolmoVisionSection(Section):
    """Published dense configs have no such section; these defaults are their ViT."""

    image_default_input_size: list[int] | tuple[int, ...] = (336, 336)
    image_patch_size: int = 14
    image_emb_dim: int = 1024
    image_num_heads: int = 16
    image_head_dim: int = 64
    image_mlp_dim: int = 4096
    image_num_layers: int = 23
    image_mlp_activations: str = "quick_gelu"
    image_norm_eps: float = 1e-5

    def vit_spec(self) -> VitSpec:
        side = self.image_default_input_size[0] // self.image_patch_size
        self.refuse_unless(image_num_key_value_heads=self.image_num_heads, image_num_pos=side**2 + 1)
        sizes = (self.image_emb_dim, self.image_num_layers, self.image_num_heads, self.image_mlp_dim)
        arithmetic = (self.image_mlp_activations, self.image_norm_eps)
        return VitSpec(*sizes, self.image_patch_size, side, *arithmetic, head_dim=self.image_head_dim)


class MMMolmoConfig(MultimodalConfig):
    model_type = "molmo"
    sub_configs = {"vision_backbone": MolmoVisionSection}
    token_names = {"image_token_id": PATCH, "eos_token_id": END_OF_TEXT}

    vision_backbone: MolmoVisionSection = None  # type: ignore[assignment]
    vit_layers: list[int] | tuple[int, ...] = (-2, -9)
    image_token_id: int | None = None
    embedding_size: int = 50304  # rows of the head
    additional_vocab_size: int = 128  # further rows of the embedding
    max_position_embeddings: int = 4096
    layer_norm_eps: float = 1e-5
    rope_theta: float = 10000.0
    qkv_bias: bool = False
    attention_layer_norm: bool = False
    norm_after: bool = False

    def __post_init__(self, **published: Any) -> None:
        self.tie_word_embeddings = self.tie_word_embeddings or published.get("weight_tying", False)
        super().__post_init__(**published)

    @property
    def marker_ids(self) -> list[int]:
        """The authors add five in a row: the grid's start and end, the patch, the row's end and the prompt's own."""
        return [] if self.image_token_id is None else list(range(self.image_token_id - 2, self.image_token_id + 3))

    def set_vocab_size(self, size: int) -> None:
        self.embedding_size = self.vocab_size = size

    @property
    def has_experts(self) -> bool:
        return getattr(self, "block_type", None) == "moe"

    @property
    def architecture(self) -> str:  # type: ignore[override]
        return "OLMoForCausalLM" if self.has_experts else "MolmoForCausalLM"

    def get_text_config(self, *_: Any, **__: Any) -> DecoderConfig:
        """Either set of keys as Llama's. Both state twice the MLP's width."""
        stated = vars(self).get
        width = stated("d_model") or stated("hidden_size", 4096)
        twice_mlp = stated("mlp_hidden_size") or stated("mlp_ratio", 0) * width or stated("intermediate_size", 11008)
        return DecoderConfig(
            vocab_size=self.embedding_size,
            hidden_size=width,
            intermediate_size=int(twice_mlp) // 2,
            num_hidden_layers=stated("n_layers") or stated("num_hidden_layers", 32),
            num_attention_heads=stated("n_heads") or stated("num_attention_heads", 32),
            num_key_value_heads=stated("n_kv_heads") or stated("num_key_value_heads"),
            max_position_embeddings=self.max_position_embeddings,
            rms_norm_eps=self.layer_norm_eps,
            rope_theta=self.rope_theta,
        )

    def decoder_spec(self) -> DecoderSpec:
        self.refuse_unless(layer_norm_type="rms", clip_qkv=None)
        spec = self.get_text_config().decoder_spec()
        return replace(
            spec,
            embedding_rows=self.embedding_size + self.additional_vocab_size,
            attention=replace(spec.attention, qkv_bias=self.qkv_bias),
            norm_after=self.norm_after,
        )

    @property
    def feature_blocks(self) -> list[int]:
        """The ViT blocks whose outputs are joined, in that order."""
        return [range(self.vision_backbone.image_num_layers)[layer] for layer in self.vit_layers]


LAYERS = "model.language_model.layers.*"
DENSE_BLOCK = {
    "att_proj": "self_attn.att_proj",
    "attn_out": "self_attn.o_proj",
    "q_norm": "self_attn.q_norm",
    "k_norm": "self_attn.k_norm",
    "attn_norm": "input_layernorm",
    "ff_norm": "post_attention_layernorm",
    "ff_proj": "mlp.ff_proj",
    "ff_out": "mlp.down_proj",
}
EXPERT_BLOCK = {
    "attn.attn_norm": "input_layernorm",
    "attn": "self_attn",
    "self_attn.attn_out": "self_attn.o_proj",
    "mlp.ff_norm": "post_attention_layernorm",
    "mlp.gate": "mlp.router",
}
PROJECTIONS = {f"w{part}": f"{part}_proj" for part in "qkvo"}
VIT_BLOCK = {
    "attention": "self_attn",
    **under("self_attn", PROJECTIONS),
    "feed_forward.w1": "mlp.fc1",
    "feed_forward.w2": "mlp.fc2",
    "attention_norm": "input_layernorm",
    "ffn_norm": "post_attention_layernorm",
}
VISION = {
    "model.vision_backbone.image_vit": "model.vision_model",
    "model.vision_model.transformer.resblocks": "model.vision_model.layers",
    **under("model.vision_model.layers.*", VIT_BLOCK),
    "model.vision_backbone": "model.connector",
    **under("model.connector", {"image_pooling_2d": "pooling", "image_projector": "projector"}),
    **under("model.connector.pooling", PROJECTIONS),
    **under("model.connector.projector", {"w1": "gate_proj", "w3": "up_proj", "w2": "down_proj"}),
}


def molmo_layout(config: MMMolmoConfig) -> CheckpointLayout:
    renames = {
        **({} if config.has_experts else {"model.transformer.ff_out": "lm_head"}),
        "model.transformer": "model.language_model",
        **under("model.language_model", {"wte": "embed_tokens", "blocks": "layers", "ln_f": "norm"}),
        **under(LAYERS, EXPERT_BLOCK if config.has_experts else DENSE_BLOCK),
        **VISION,
    }
    spec = config.decoder_spec()
    patch = config.vision_backbone.image_patch_size
    heads = spec.attention
    rows = {"q": heads.heads * heads.head_dim, **dict.fromkeys("kv", heads.key_heads * heads.head_dim)}
    tables = {"embedding": config.embedding_size, "new_embedding": config.additional_vocab_size}
    conversions = [
        join("model.language_model.embed_tokens", tables, "weight"),
        *(
            split(f"{LAYERS}.self_attn", f"att_proj.{kind}", {f"{part}_proj.{kind}": n for part, n in rows.items()})
            for kind in ("weight", "bias")
        ),
        reshape(
            "model.vision_model.patch_embedding", "weight", "weight", "width (y x c) -> width c y x", y=patch, x=patch
        ),
    ]
    if not config.has_experts:
        halves = dict.fromkeys(("up_proj.weight", "gate_proj.weight"), spec.mlp_width)  # up comes first
        conversions.append(split(f"{LAYERS}.mlp", "ff_proj.weight", halves))
    return CheckpointLayout(renames, conversions)
