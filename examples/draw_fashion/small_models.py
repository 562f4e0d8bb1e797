"""A small Janus-Pro and a small BAGEL with random weights, built from configs."""

from fashion import EDIT, ITEMS, JUDGE_QUESTION, QUESTION
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from torch import nn
from transformers import PreTrainedModel, PreTrainedTokenizerFast, ProcessorMixin

import mm_models

CONTEXT = 256
DECODER = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "max_position_embeddings": CONTEXT}
VIT = {"hidden_size": 64, "num_attention_heads": 2, "num_hidden_layers": 1}
JANUS_SIDE, BAGEL_SIDE = 28, 32


def small_janus_pro() -> tuple[PreTrainedModel, ProcessorMixin]:
    """An image is 7x7 codes out of 256."""
    tokenizer = byte_tokenizer(mm_models.MMJanusProProcessor)
    config = mm_models.MMJanusConvertedConfig(
        text_config=DECODER | {"num_hidden_layers": 3, "vocab_size": len(tokenizer)},
        vision_config=VIT | {"image_size": JANUS_SIDE, "patch_size": 4, "mlp_ratio": 2.0},
        vq_config={
            "base_channels": 32,
            "channel_multiplier": [1, 1, 1],
            "num_res_blocks": 0,
            "latent_channels": 32,
            "num_embeddings": 256,
            "projection_dim": 128,
        },
        **token_ids(mm_models.MMJanusConvertedConfig, tokenizer),
    )
    processor = mm_models.MMJanusProProcessor(
        tokenizer, image_size=JANUS_SIDE, num_image_tokens=49, use_default_system_prompt=False, context_length=CONTEXT
    )
    return initialised(mm_models.MMJanusProForCausalLM(config)), processor


def small_bagel() -> tuple[PreTrainedModel, ProcessorMixin]:
    """An image is 4x4 patches, each of 2x2 latents with 4 channels."""
    tokenizer = byte_tokenizer(mm_models.MMBagelProcessor)
    config = mm_models.MMBagelConfig(
        llm_config=DECODER | {"num_hidden_layers": 4, "vocab_size": len(tokenizer)},
        vit_config=VIT | {"image_size": BAGEL_SIDE, "patch_size": 8, "intermediate_size": 128},
        vae_config={
            "ch": 32,
            "ch_mult": [1, 1, 1],
            "num_res_blocks": 0,
            "z_channels": 4,
            "scale_factor": 1.0,
            "shift_factor": 0.0,
        },
        stored_vit_layers=VIT["num_hidden_layers"],
        vit_max_num_patch_per_side=4,
        latent_table_side=4,
        **token_ids(mm_models.MMBagelConfig, tokenizer),
    )
    processor = mm_models.MMBagelProcessor(
        tokenizer, latent_limits=config.latent_limits, vit_limits=config.vit_limits, context_length=CONTEXT
    )
    model = initialised(mm_models.MMBagelForCausalLM(config))
    # The usual sinusoids are made for 64 places a side, and hardly tell four apart.
    for part in (model.model.generation, model.model.connector):
        part.positions.table.normal_(std=0.5)
    return model, processor


def byte_tokenizer(family: type[ProcessorMixin]) -> PreTrainedTokenizerFast:
    """Bytes, and one token for each of our phrases.

    So all prompts are equally long. Janus-Pro's unconditional prompt keeps the length, which would betray the item.
    """
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    tokenizer = Tokenizer(models.BPE({byte: index for index, byte in enumerate(alphabet)}, merges=[]))
    tokenizer.pre_tokenizer, tokenizer.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tokenizer.add_tokens([*ITEMS, QUESTION, EDIT, *JUDGE_QUESTION.split("{prompt}"), "yes", "no", ", ", "\n\n"])
    controls = [family.start_token, family.pad_token, family.image_token, *family.control_tokens]
    tokenizer.add_special_tokens([token for token in controls if token])
    return PreTrainedTokenizerFast(tokenizer_object=tokenizer)


def token_ids(config_class: type, tokenizer: PreTrainedTokenizerFast) -> dict[str, int]:
    return {field: tokenizer.convert_tokens_to_ids(token) for field, token in config_class.token_names.items()}


def initialised(model: PreTrainedModel) -> PreTrainedModel:
    """torch's own initialisation follows each layer's width. transformers' fixed 0.02 suits only wide ones."""
    for module in model.modules():
        if isinstance(module, nn.Linear | nn.Conv2d):
            module.reset_parameters()
        elif isinstance(module, nn.Embedding):
            nn.init.normal_(module.weight, std=0.5)
    return model
