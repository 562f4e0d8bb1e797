"""Molmo: CLIP reads overlapping crops, and their pooled cells are added to the placeholders' embeddings."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from transformers import GenerationConfig

from ..checkpoints.layout import CheckpointLayout
from ..core.causal_lm import MultimodalForCausalLM
from ..core.model import Embedded, MultimodalModel, Tokens
from ..core.workload import Workload
from ..layers.attention import Attention
from ..layers.decoder import Decoder, DecoderSpec
from ..layers.norms import AcrossHeadsRMSNorm
from ..layers.step import Step
from ..processing.image_batch import EncodedImage, ImageGeometry, PreparedImage, fill_slots
from .configuration import MMMolmoConfig, molmo_layout
from .experts import Experts
from .tiling import Tiling
from .vision import ClipTower, PoolingConnector


def decoder_layer(config: MMMolmoConfig, spec: DecoderSpec, index: int) -> nn.Module:
    heads = spec.attention
    widths = [count * heads.head_dim for count in (heads.heads, heads.key_heads)] if config.attention_layer_norm else []
    attention = Attention(heads, index, *(AcrossHeadsRMSNorm(width, spec.norm_eps) for width in widths))
    experts = Experts(spec, config.moe_num_experts, config.moe_top_k) if config.has_experts else None
    return spec.block(attention, experts)


class MMMolmoModel(MultimodalModel):
    config_class = MMMolmoConfig
    has_independent_views = True

    def __init__(self, config: MMMolmoConfig) -> None:
        super().__init__(config)
        spec = config.decoder_spec()
        vit = config.vision_backbone.vit_spec()
        self.language_model = Decoder(spec, [decoder_layer(config, spec, index) for index in range(spec.depth)])
        self.vision_model = ClipTower(vit, config.feature_blocks)
        self.connector = PoolingConnector(vit, vit.width * len(config.vit_layers), spec.mlp_width, spec.width)
        self.post_init()

    @property
    def layout(self) -> CheckpointLayout:
        return molmo_layout(self.config)

    @property
    def workload(self) -> Workload:
        patches = 13 * self.config.vision_backbone.vit_spec().grid_side ** 2  # 4 x 3 crops and the overview
        return Workload(patches, patches // 6)  # four make a cell, and the crops overlap

    def image_token_count(self, geometry: ImageGeometry) -> int:
        tiling = Tiling(*geometry.details)
        return (tiling.side // 2) ** 2 + math.prod(tiling.stitched_shape)  # the overview's cells, then the tiles'

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        features = self.vision_model(torch.cat([image.pixels for image in images]), self.backend)
        return list(features.split([image.geometry.views for image in images]))

    def connect(self, images: Sequence[EncodedImage]) -> list[Tensor]:
        return [self.connector(image.features, Tiling(*image.geometry.details), self.backend) for image in images]

    def embed(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Embedded:
        if not images:
            return Embedded(tokens.embeds, step)
        added = fill_slots(torch.zeros_like(tokens.embeds), tokens.image_index >= 0, self.connect(images))
        return Embedded(tokens.embeds + added, step)


class MMMolmoForCausalLM(MultimodalForCausalLM):
    config_class = MMMolmoConfig
    base_class = MMMolmoModel

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        return super().generation_settings(published) | {"pad_token_id": self.config.eos_token_id}

    def generate_from_batch(
        self, batch: Mapping[str, Tensor], generation_config: GenerationConfig | None = None, **keywords: Any
    ) -> Any:
        """The model card's call. `batch` holds `processor.process(...)`, with a batch dimension; -1 pads its ids."""
        ids = batch["input_ids"]
        inputs: dict[str, Any] = {"attention_mask": batch.get("attention_mask", (ids >= 0).long())}
        if batch.get("images") is not None:
            inputs |= {"pixel_values": batch["images"], "image_sizes": batch["image_sizes"].clamp(min=0)}
        return self.generate(ids.clamp(min=0), generation_config, **inputs, **keywords)
