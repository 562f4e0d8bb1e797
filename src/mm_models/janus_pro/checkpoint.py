"""Janus-Pro's tensor names, in DeepSeek's layout and in the converted one."""

from ..checkpoints.layout import CheckpointLayout, reshape, siglip_renames, split, under
from ..layers.stored import StoredOnly, affine_shapes
from .configuration import JanusSpec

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
