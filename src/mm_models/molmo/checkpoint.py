"""The published tensor names of the dense Molmos and of MolmoE."""

from ..checkpoints.layout import CheckpointLayout, join, reshape, split, under
from .configuration import MMMolmoConfig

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
    spec, patch = config.decoder_spec(), config.vision_backbone.image_patch_size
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
