"""The settings files of the BAGEL and Molmo sets, with every published key that a library or a reader might act on."""

QWEN = {
    "model_type": "qwen2",
    "vocab_size": 512,
    "hidden_size": 64,
    "intermediate_size": 112,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "rope_theta": 1e6,
    "hidden_act": "silu",
    "rms_norm_eps": 1e-6,
    "qk_norm": True,
    "attention_dropout": 0.0,
    "max_position_embeddings": 32768,
    # Stated but switched off. transformers' caches act on it all the same.
    **{"sliding_window": 131072, "use_sliding_window": False, "max_window_layers": 3},
    **{"bos_token_id": 472, "eos_token_id": 474, "tie_word_embeddings": False},
    **{"torch_dtype": "bfloat16", "use_cache": True},
}
# As in the real checkpoint, one ViT layer too many is stated, and half the side of the latent table.
SIGLIP = {
    "hidden_size": 48,
    "intermediate_size": 80,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "image_size": 144,
    "patch_size": 6,
    "num_channels": 3,
    "model_type": "siglip_vision_model",
}
BAGEL = {
    "config.json": {
        "model_type": "bagel",
        "auto_map": {"AutoConfig": "their_code.Config"},
        "llm_config": QWEN,
        "vit_config": SIGLIP,
        "vae_config": {"z_channels": 4, "downsample": 8, "ch": 32, "ch_mult": [1, 1, 2, 2], "num_res_blocks": 1},
        "architectures": ["BagelForConditionalGeneration"],
        **{"visual_gen": True, "visual_und": True, "interpolate_pos": False},
        **{"latent_patch_size": 2, "connector_act": "gelu_pytorch_tanh", "timestep_shift": 1.0},
        "torch_dtype": "bfloat16",
        "max_latent_size": 5,
        "vit_max_num_patch_per_side": 24,
    },
    "llm_config.json": QWEN,
    "vit_config.json": SIGLIP,
    "generation_config.json": {
        **{"do_sample": True, "temperature": 0.7, "top_p": 0.8, "top_k": 20, "repetition_penalty": 1.05},
        **{"bos_token_id": 472, "pad_token_id": 472, "eos_token_id": [474, 472]},
    },
    "tokenizer_config.json": {"eos_token": "<|im_end|>", "pad_token": "<|endoftext|>"},
}


COMMON = {
    **{"layer_norm_type": "rms", "clip_qkv": None, "weight_tying": False, "use_position_ids": True, "use_cache": True},
    "auto_map": {"AutoConfig": "their_code.Config", "AutoModelForCausalLM": "their_code.Model"},
}


def molmo(decoder, crop, vit_heads, margin, max_crops, generation=None):
    vit = {
        "image_default_input_size": [crop, crop],
        "image_emb_dim": 32,
        "image_num_heads": vit_heads,
        "image_head_dim": 32 // vit_heads,
        "image_mlp_dim": 64,
        "image_num_layers": 10,
        "image_num_key_value_heads": vit_heads,
        "image_num_pos": (crop // 14) ** 2 + 1,
        **{"image_patch_size": 14, "image_mlp_activations": "quick_gelu", "image_norm_eps": 1e-5},
    }
    return {
        "config.json": {"model_type": "molmo", "embedding_size": 512, "vision_backbone": vit, **COMMON, **decoder},
        "generation_config.json": {"_from_model_config": True, **(generation or {})},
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
DENSE |= {"max_position_embeddings": 4096, "tie_word_embeddings": False, "torch_dtype": "float32"}
DENSE |= {"architectures": ["MolmoForCausalLM"]}
QWEN_LIKE = {"intermediate_size": 192, "num_key_value_heads": 2, "qkv_bias": True, "rope_theta": 1e6}
QWEN_LIKE |= {"vocab_size": 512, "attention_layer_norm": False, "norm_after": False}
OLMO_LIKE = {"intermediate_size": 176, "attention_layer_norm": True, "norm_after": True, "rope_theta": 5e5}
OLMO_LIKE |= {"vocab_size": 464, "num_key_value_heads": None, "qkv_bias": False}
EXPERTS = {
    "block_type": "moe",
    "d_model": 64,
    "n_layers": 2,
    "n_heads": 4,
    "mlp_ratio": 1,
    "moe_num_experts": 8,
    "moe_top_k": 3,
    **{"vocab_size": 468, "additional_vocab_size": 128, "pad_token_id": 1, "vit_layers": [-2, -9]},
    **{"head_dim": None, "n_kv_heads": None, "mlp_hidden_size": None, "qkv_bias": False, "norm_after": False},
    **{"max_position_embeddings": 32768, "max_sequence_length": 4096, "rope_theta": 1e4, "layer_norm_eps": 1e-5},
    **{"query_pre_attn_scalar": 224, "residual_dropout": 0.1, "architectures": ["OLMoForCausalLM"]},
    "attention_layer_norm": True,
}
FILES = {
    "bagel": BAGEL,
    "molmo_d": molmo(DENSE | QWEN_LIKE, crop=336, vit_heads=2, margin=4, max_crops=12),
    "molmo_o": molmo(DENSE | OLMO_LIKE, crop=112, vit_heads=4, margin=2, max_crops=6),
    "molmo_e": molmo(
        EXPERTS, crop=112, vit_heads=4, margin=2, max_crops=6, generation={"eos_token_id": 467, "pad_token_id": 1}
    ),
}
