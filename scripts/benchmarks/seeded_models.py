"""Models at their real widths with seeded weights, as ours and as transformers' port."""

import tempfile

import torch
import transformers

import mm_models
from mm_models.hub.loading import Checkpoint
from tests.checkpoints import build


def janus(layers, large=False):
    width, inner, heads, depth = (4096, 11008, 32, 30) if large else (2048, 5632, 16, 24)
    text = {"hidden_size": width, "intermediate_size": inner, "num_attention_heads": heads, "vocab_size": 102400}
    config = mm_models.MMJanusConvertedConfig(
        text_config=text | {"num_hidden_layers": layers or depth, "max_position_embeddings": 16384},
        vision_config={"num_hidden_layers": layers or 24, "projection_dim": width},
        vq_config={"projection_dim": width, "image_token_embed_dim": width},
        tie_word_embeddings=False,
        image_token_id=100581,
        boi_token_id=100003,
        eos_token_id=100001,
        pad_token_id=100002,
    )
    return config, transformers.JanusForConditionalGeneration


def chameleon(layers):
    digits = str.maketrans("0123456789", "ABCDEFGHIJ")
    codes = [f"IMGIMG{str(code).translate(digits)}Z" for code in range(8192)]
    names = ["<s>", "<pad>", "</s>", "<unk>", *codes, "<eoss>", "<racm3:break>", "<image>"]
    names += [f"word{index}" for index in range(len(names), 65536)]
    config = mm_models.MMChameleonConfig(
        num_hidden_layers=layers or 32, vocabulary_map={n: i for i, n in enumerate(names)}
    )
    return config, transformers.ChameleonForConditionalGeneration


def mllama(layers):
    depth, tower = layers or 40, layers or 32
    scaling = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
    text = {"num_hidden_layers": depth, "cross_attention_layers": list(range(min(3, depth - 1), depth, 5))}
    kept = [index for index in (3, 7, 15, 23, 30) if index < tower] or [0]
    vision = {"num_hidden_layers": tower, "num_global_layers": max(1, tower // 4), "intermediate_layers_indices": kept}
    config = mm_models.MMMllamaConfig(
        text_config=text | {"rope_parameters": {"rope_type": "llama3", "rope_theta": 5e5, **scaling}},
        vision_config=vision | {"vision_output_dim": 1280 * (1 + len(kept))},
    )
    return config, transformers.MllamaForConditionalGeneration


def molmo(**sizes):
    """Molmo-7B-D."""
    decoder = {"hidden_size": 3584, "intermediate_size": 37888, "num_hidden_layers": 28, "embedding_size": 152064}
    decoder |= {"num_attention_heads": 28, "num_key_value_heads": 4, "qkv_bias": True, "rope_theta": 1e6}
    return mm_models.MMMolmoConfig(**decoder | sizes, layer_norm_eps=1e-6, eos_token_id=0)


def bagel(tiny=False):
    """BAGEL-7B-MoT's config, with a test checkpoint's token ids, and a processor for it."""
    with tempfile.TemporaryDirectory() as folder:
        checkpoint = Checkpoint.find(build("bagel", folder))
        config, processor = checkpoint.config(), checkpoint.processor()
    if tiny:
        return config, processor
    decoder = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
    decoder |= {"num_attention_heads": 28, "num_key_value_heads": 4, "rope_theta": 1e6}
    tower = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
    ids = {name: getattr(config, name) for name in config.token_names}
    config = mm_models.MMBagelConfig(
        llm_config=decoder, vit_config=tower | {"image_size": 980, "patch_size": 14}, **ids
    )
    limits = {name: getattr(config, name) for name in ("latent_limits", "vit_limits", "context_length")}
    return config, processor.changed(limits)


def as_qwen2(molmo):
    """transformers has no Molmo, but Molmo-7B-D's decoder is its Qwen2."""
    text = molmo.config.get_text_config()
    sizes = ("vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads")
    sizes += ("num_key_value_heads", "rms_norm_eps")
    rope = {"rope_type": "default", "rope_theta": molmo.config.rope_theta}
    config = transformers.Qwen2Config(**{name: getattr(text, name) for name in sizes}, rope_parameters=rope)
    with torch.device("meta"):
        peer = transformers.AutoModelForCausalLM.from_config(config, dtype=molmo.dtype)
    weights = {f"model.{name}": tensor for name, tensor in molmo.model.language_model.state_dict().items()}
    weights["model.embed_tokens.weight"] = weights["model.embed_tokens.weight"][: text.vocab_size]
    peer.load_state_dict(weights | {"lm_head.weight": molmo.lm_head.weight.detach()}, assign=True)
    peer.model.rotary_emb = type(peer.model.rotary_emb)(config).to(molmo.device)
    return peer.eval()


def tiny_processor(name):
    """Seeded weights give no meaning to ids, so a test checkpoint's tokenizer serves."""
    with tempfile.TemporaryDirectory() as folder:
        return transformers.AutoProcessor.from_pretrained(build(name, folder))


def seeded(config, device):
    """bfloat16 values, as the published weights are."""
    torch.manual_seed(0)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, tensor in model.to_empty(device=device).state_dict().items():
        if "tile" in name and tensor.ndim == 2:
            tensor.zero_()  # as the published tables are in the slots of padding tiles
        else:
            tensor.normal_(float("norm" in name and name.endswith("weight")), 0.02)
    getattr(model.model, "autoencoder", torch.nn.Module()).float()  # as loading leaves it
    return model.eval()


def pair(bench, config, port):
    """(ours, transformers') from the same files."""
    with tempfile.TemporaryDirectory() as folder:
        seeded(config, bench.device).save_pretrained(folder)
        placed = {"dtype": bench.dtype, "device_map": bench.device}
        ours = transformers.AutoModelForCausalLM.from_pretrained(folder, **placed)
        return ours, port.from_pretrained(folder, **placed, use_kernels=False)  # on a GPU it would download some
