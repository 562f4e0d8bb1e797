"""The settings files of the BAGEL and Molmo sets, cut down to the keys that matter."""

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
}
# As in the real checkpoint, one ViT layer too many is stated, and half the side of the latent table.
SIGLIP = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 144,
    "patch_size": 6,
}
BAGEL = {
    "config.json": {
        "model_type": "bagel",
        "auto_map": {"AutoConfig": "their_code.Config"},
        "llm_config": QWEN,
        "vit_config": SIGLIP,
        "vae_config": {"z_channels": 4, "ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1},
        "max_latent_size": 5,
        "vit_max_num_patch_per_side": 24,
    },
    "llm_config.json": QWEN,
    "vit_config.json": SIGLIP,
    "generation_config.json": {"do_sample": True, "repetition_penalty": 1.05, "top_k": 20, "eos_token_id": [474, 472]},
    "tokenizer_config.json": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
}


def molmo(decoder, crop, vit_heads, margin, max_crops):
    vit = {
        "image_default_input_size": [crop, crop],
        "image_emb_dim": 32,
        "image_num_heads": vit_heads,
        "image_head_dim": 32 // vit_heads,
        "image_mlp_dim": 64,
        "image_num_layers": 10,
    }
    return {
        "config.json": {"model_type": "molmo", "embedding_size": 512, "vision_backbone": vit, **decoder},
        "preprocessor_config.json": {
            "processor_class": "MolmoProcessor",
            "base_image_input_size": [crop, crop],
            "overlap_margins": [margin, margin],
            "max_crops": max_crops,
            "image_mean": [0.48145466, 0.4578275, 0.40821073],
            "image_std": [0.26862954, 0.26130258, 0.27577711],
        },
        "tokenizer_config.json": {"eos_token": "<|endoftext|>"},
    }


DENSE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "layer_norm_eps": 1e-6}
QWEN_LIKE = {"intermediate_size": 192, "num_key_value_heads": 2, "qkv_bias": True, "rope_theta": 1e6}
OLMO_LIKE = {"intermediate_size": 176, "attention_layer_norm": True, "norm_after": True, "rope_theta": 5e5}
EXPERTS = {
    "block_type": "moe",
    "d_model": 64,
    "n_layers": 2,
    "n_heads": 4,
    "mlp_ratio": 1,
    "moe_num_experts": 8,
    "moe_top_k": 3,
    "attention_layer_norm": True,
}
FILES = {
    "bagel": BAGEL,
    "molmo_d": molmo(DENSE | QWEN_LIKE, crop=336, vit_heads=2, margin=4, max_crops=12),
    "molmo_o": molmo(DENSE | OLMO_LIKE, crop=112, vit_heads=4, margin=2, max_crops=6),
    "molmo_e": molmo(EXPERTS, crop=112, vit_heads=4, margin=2, max_crops=6),
}
