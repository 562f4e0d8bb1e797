"""BAGEL's published tensor names. Each layer's `*_moe_gen` tensors become one block, `generation`."""

from ..checkpoints.layout import CheckpointLayout, reshape, siglip_renames, under

SECOND_SET = [
    *(f"self_attn.{name}" for name in ("q_proj", "k_proj", "v_proj", "o_proj", "q_norm", "k_norm")),
    *("mlp", "input_layernorm", "post_attention_layernorm"),
]
RENAMES = {
    "language_model.lm_head": "lm_head",
    "language_model.model": "model.language_model",
    "model.language_model.norm_moe_gen": "model.language_model.generation",
    **under("model.language_model", {f"layers.*.{name}_moe_gen": f"layers.*.generation.{name}" for name in SECOND_SET}),
    "vit_model.vision_model": "model.vision_model",
    **siglip_renames("model.vision_model"),
    "connector": "model.connector.mlp",
    "vit_pos_embed.pos_embed": "model.connector.positions.table",
    "latent_pos_embed.pos_embed": "model.generation.positions.table",
    "time_embedder.mlp.0": "model.generation.time.fc1",
    "time_embedder.mlp.2": "model.generation.time.fc2",
    "vae2llm": "model.generation.latent_proj",
    "llm2vae": "model.generation.velocity_proj",
    "encoder": "model.autoencoder.encoder",
    "decoder": "model.autoencoder.decoder",
}


def bagel_layout(patch_size: int) -> CheckpointLayout:
    # The authors' linear layer over channel-last patches is a convolution.
    pattern = "width (y x c) -> width c y x"
    patches = reshape("model.vision_model.patch_embedding", "weight", "weight", pattern, y=patch_size, x=patch_size)
    return CheckpointLayout(RENAMES, [patches])
