"""Tiny seeded checkpoints in the published layouts: the ten conformance sets, and a SmolVLM."""

import json
from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import Idefics3Config, Idefics3ForConditionalGeneration, PreTrainedTokenizerFast

from mm_models.hub.families import FAMILIES as REGISTERED
from mm_models.integrations.deepspeed import import_only_when_used
from tests.conformance import seeded, settings

SETS_FOLDER = Path(__file__).parent / "conformance" / "sets"
SETS = sorted(folder.name for folder in SETS_FOLDER.iterdir())

# A registered family is tested on the checkpoint of its own name, unless a better one is named here.
PREFERRED = {"janus_pro": "janus_pro_hf", "chameleon": "chameleon_anole", "molmo": "molmo_o"}
FAMILIES = [PREFERRED.get(family.name, family.name) for family in REGISTERED]
DRAWING = [name for name, family in zip(FAMILIES, REGISTERED, strict=True) if family.processor.can_draw]
EDITING = [name for name, family in zip(FAMILIES, REGISTERED, strict=True) if family.processor.can_edit]
ALL = ["smolvlm", *SETS]


def build(name, folder):
    folder = Path(folder)
    if name == "smolvlm":
        return build_smolvlm(folder)
    if name == "smolvlm2":
        return as_smolvlm2(build_smolvlm(folder))
    seeded.build_checkpoint(SETS_FOLDER / name, folder)
    for file, content in settings.FILES.get(name, {}).items():
        (folder / file).write_text(json.dumps(content))
    return folder


def as_smolvlm2(folder):
    """With the keys in which the published SmolVLM2 differs, and 8 frames for its 64."""
    config = json.loads((folder / "config.json").read_text())
    config |= {"model_type": "smolvlm", "architectures": ["SmolVLMForConditionalGeneration"]}
    config |= {"pad_token_id": 128002, "use_cache": False}
    config["vision_config"]["model_type"] = "smolvlm_vision"
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("preprocessor_config.json", "processor_config.json"):
        keys = json.loads((folder / name).read_text().replace("Idefics3", "SmolVLM"))
        if "size" in keys:
            keys["video_sampling"] = {"fps": 1, "max_frames": 8, "video_size": {"longest_edge": 32}}
        (folder / name).write_text(json.dumps(keys))
    return folder


@import_only_when_used()
def build_smolvlm(folder):
    """Written by transformers' own Idefics3, with one token for each byte."""
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    backend = Tokenizer(models.BPE({symbol: index for index, symbol in enumerate(alphabet)}, []))
    backend.pre_tokenizer, backend.decoder = pre_tokenizers.ByteLevel(add_prefix_space=False), decoders.ByteLevel()
    tags = [f"<row_{row}_col_{column}>" for row in range(1, 7) for column in range(1, 7)]
    markers = [
        "<|im_start|>",
        "<|im_end|>",
        "<end_of_utterance>",
        "<fake_token_around_image>",
        "<global-img>",
        "<image>",
    ]
    backend.add_special_tokens([*markers, *tags])
    named = {"bos_token": "<|im_start|>", "eos_token": "<end_of_utterance>", "pad_token": "<|im_end|>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, **named)
    tokenizer.save_pretrained(folder)

    sizes = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 4}
    text = {"model_type": "llama", "vocab_size": 304, "num_key_value_heads": 2, "max_position_embeddings": 2048}
    config = Idefics3Config(
        text_config=sizes | text | {"pad_token_id": tokenizer.pad_token_id},
        vision_config=sizes | {"image_size": 32, "patch_size": 8},
        image_token_id=tokenizer.convert_tokens_to_ids("<image>"),
        pad_token_id=tokenizer.pad_token_id,
        tie_word_embeddings=False,
    )
    model = Idefics3ForConditionalGeneration(config)
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            is_scale = "norm" in name and name.endswith("weight")
            parameter.copy_(seeded.weight(name, parameter.shape, mean=float(is_scale), std=0.12))
    model.save_pretrained(folder)
    pictures = {
        "image_processor_type": "Idefics3ImageProcessor",
        "processor_class": "Idefics3Processor",
        "size": {"longest_edge": 64},
        "max_image_size": {"longest_edge": 32},
        "image_mean": [0.5] * 3,
        "image_std": [0.5] * 3,
    }
    (folder / "preprocessor_config.json").write_text(json.dumps(pictures))
    (folder / "processor_config.json").write_text(
        json.dumps({"image_seq_len": 4, "processor_class": "Idefics3Processor"})
    )
    return folder
