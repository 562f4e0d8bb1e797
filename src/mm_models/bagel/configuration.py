"""BAGEL's config and published tensor names. Two published sizes are wrong, so they are read from the tensors."""

import json
import math
import os
import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from ..checkpoints.layout import CheckpointLayout, reshape, siglip_renames, under
from ..checkpoints.source import Source
from ..core.config import DecoderConfig, MultimodalConfig, Section, SiglipSection
from ..integrations.transformers_loading import read_config_file
from ..layers.autoencoder import ConvSpec
from ..layers.decoder import DecoderSpec
from ..layers.vit import VitSpec

TEXT_START, TEXT_END, PAD = "<|im_start|>", "<|im_end|>", "<|endoftext|>"
BLOCK_START, BLOCK_END = "<|vision_start|>", "<|vision_end|>"
PATCH_SLOT, LATENT_SLOT = "<|image_pad|>", "<|vision_pad|>"
MAIN_FILE, VAE_FILE = "ema.safetensors", "ae.safetensors"


class ResizeLimits(NamedTuple):
    stride: int
    longest: int
    shortest: int


class QwenSection(DecoderConfig):
    model_type = "qwen2"

    max_position_embeddings: int = 32768


class BagelVitSection(SiglipSection):
    model_type = "siglip_vision_model"


class BagelVaeSection(Section):
    z_channels: int = 16
    ch: int = 128
    ch_mult: list[int] | tuple[int, ...] = (1, 2, 4, 4)
    num_res_blocks: int = 2
    scale_factor: float = 0.3611
    shift_factor: float = 0.1159

    def conv_spec(self) -> ConvSpec:
        return ConvSpec(self.ch, tuple(self.ch_mult), self.num_res_blocks, self.z_channels)


class MMBagelConfig(MultimodalConfig):
    model_type = "bagel"
    architecture = "BagelForConditionalGeneration"
    sub_configs = {"llm_config": QwenSection, "vit_config": BagelVitSection, "vae_config": BagelVaeSection}
    without_drawing = {"visual_gen": False}
    token_names = {
        "eos_token_id": TEXT_END,
        "pad_token_id": PAD,
        "text_start_token_id": TEXT_START,
        "block_start_token_id": BLOCK_START,
        "block_end_token_id": BLOCK_END,
        "image_token_id": PATCH_SLOT,
        "latent_token_id": LATENT_SLOT,
    }

    llm_config: QwenSection = None  # type: ignore[assignment]
    vit_config: BagelVitSection = None  # type: ignore[assignment]
    vae_config: BagelVaeSection = None  # type: ignore[assignment]
    visual_gen: bool = True  # False leaves out the generation weights and the VAE
    visual_und: bool = True  # False leaves out the ViT
    latent_patch_size: int = 2
    vit_max_num_patch_per_side: int = 70
    connector_act: str = "gelu_pytorch_tanh"
    timestep_shift: float = 1.0  # in training
    # The real sizes have keys of their own. The published keys stay as they are, so nothing is corrected twice.
    stored_vit_layers: int | None = None  # published checkpoints: one fewer than vit_config says
    latent_table_side: int = 64  # whatever max_latent_size says
    transformers_weights: str | None = None  # names the main file where no index does; never saved
    text_start_token_id: int | None = None
    block_start_token_id: int | None = None
    block_end_token_id: int | None = None
    image_token_id: int | None = None
    latent_token_id: int | None = None

    def get_text_config(self, *_: Any, **__: Any) -> QwenSection:
        return self.llm_config

    @property
    def placeholder_ids(self) -> list[int]:
        return [token_id for token_id in (self.image_token_id, self.latent_token_id) if token_id is not None]

    @property
    def marker_ids(self) -> list[int]:
        return self.placeholder_ids + ([] if self.block_end_token_id is None else [self.block_end_token_id])

    def decoder_spec(self) -> DecoderSpec:
        self.llm_config.refuse_unless(use_sliding_window=False)
        spec = self.llm_config.decoder_spec()
        return replace(spec, attention=replace(spec.attention, qkv_bias=True, output_bias=False))

    def vit_spec(self) -> VitSpec:
        spec = self.vit_config.vit_spec()
        return replace(spec, depth=self.stored_vit_layers or spec.depth - 1)

    @property
    def latent_limits(self) -> ResizeLimits:
        stride = self.vae_config.conv_spec().stride * self.latent_patch_size
        return ResizeLimits(stride, stride * self.latent_table_side, stride * self.latent_table_side // 2)

    @property
    def vit_limits(self) -> ResizeLimits:
        return ResizeLimits(self.vit_config.patch_size, self.vit_config.image_size, 16 * self.vit_config.patch_size)

    @classmethod
    def recognises(cls, source: Source) -> bool:
        return all(map(source.has, ("llm_config.json", "vit_config.json")))

    @classmethod
    def get_config_dict(cls, name: str | os.PathLike[str], **keywords: Any) -> tuple[dict[str, Any], dict[str, Any]]:
        """Older downloads have a config.json that is not JSON. The authors read only the two files beside it."""
        source = Source.of(name, keywords)
        if source.model_type() or not cls.recognises(source):
            return super().get_config_dict(name, **keywords)
        language, unused = read_config_file(cls, name, "llm_config.json", **keywords)
        vit = source.json("vit_config.json")
        shapes = source.shapes(VAE_FILE)
        config = {
            "model_type": cls.model_type,
            "architectures": [cls.architecture],
            "llm_config": language,
            "vit_config": vit,
            "vae_config": vae_sizes(shapes),
        }
        return config | {"vit_max_num_patch_per_side": vit["image_size"] // vit["patch_size"]}, unused

    def save_pretrained(self, save_directory: str | os.PathLike[str], *arguments: Any, **keywords: Any) -> None:
        """Also writes the two files that the authors read. Their transformers 4 knows only `rope_theta`."""
        language = self.llm_config.to_diff_dict()
        language["rope_theta"] = language["rope_parameters"]["rope_theta"]
        Path(save_directory).mkdir(parents=True, exist_ok=True)
        for file, keys in {"llm_config.json": language, "vit_config.json": self.vit_config.to_diff_dict()}.items():
            Path(save_directory, file).write_text(json.dumps(keys, indent=2, sort_keys=True) + "\n", encoding="utf-8")
        super().save_pretrained(save_directory, *arguments, **keywords)

    @classmethod
    def read_tensors(cls, source: Source) -> dict[str, Any]:
        listed = source.weight_files()
        shapes = {name: shape for file in listed or [MAIN_FILE] for name, shape in source.shapes(file).items()}
        found: dict[str, Any] = {"transformers_weights": MAIN_FILE} if shapes and not listed else {}
        if layers := count(shapes, r"vit_model\.vision_model\.encoder\.layers\.(\d+)\."):
            found["stored_vit_layers"] = layers
        if table := shapes.get("latent_pos_embed.pos_embed"):
            found["latent_table_side"] = math.isqrt(table[0])
        return found


def count(shapes: Mapping[str, tuple[int, ...]], numbered: str) -> int:
    return max((int(match[1]) + 1 for name in shapes if (match := re.match(numbered, name))), default=0)


def vae_sizes(shapes: Mapping[str, tuple[int, ...]]) -> dict[str, Any]:
    if not shapes:
        return {}
    base = shapes["encoder.conv_in.weight"][0]
    levels = count(shapes, r"encoder\.down\.(\d+)\.")
    return {
        "z_channels": shapes["decoder.conv_in.weight"][1],
        "ch": base,
        "ch_mult": [shapes[f"encoder.down.{level}.block.0.conv1.weight"][0] // base for level in range(levels)],
        "num_res_blocks": count(shapes, r"encoder\.down\.0\.block\.(\d+)\."),
    }


# Each layer's `*_moe_gen` tensors become one block, `generation`.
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
