"""Llama 3.2 Vision: a picture takes one token of the text, and is read by cross-attention layers between Llama's."""

from collections.abc import Sequence
from dataclasses import replace
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..checkpoints.layout import CheckpointLayout
from ..core.cache import remember, side_layer
from ..core.causal_lm import MultimodalForCausalLM
from ..core.model import Embedded, MultimodalModel, Tokens
from ..layers.attention import Attention
from ..layers.decoder import Decoder
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..processing.image_batch import PreparedImage, assign_slots
from .checkpoint import LAYOUT
from .configuration import MMMllamaConfig
from .cross_attention import CrossAttentionBlock, Sight, visible_spans
from .vision import TiledTower


class MMMllamaModel(MultimodalModel):
    config_class = MMMllamaConfig

    def __init__(self, config: MMMllamaConfig) -> None:
        super().__init__(config)
        spec, vision = config.text_config.decoder_spec(), config.vision_config
        crosses = [index in config.text_config.cross_attention_layers for index in range(spec.depth)]
        # In the cache the self-attention layers come first, because its length is read from slot 0.
        self.cross_slots, self.notes_slot = range(spec.depth - sum(crosses), spec.depth), spec.depth
        self_slots, cross_slots = count(), iter(self.cross_slots)
        layers = [
            CrossAttentionBlock(spec, next(cross_slots))
            if cross
            else spec.block(Attention(spec.attention, next(self_slots)))
            for cross in crosses
        ]
        self.language_model = Decoder(spec, layers)
        self.vision_model = TiledTower(vision)
        self.connector = nn.Linear(vision.hidden_size * (1 + len(vision.intermediate_layers_indices)), spec.width)
        self.post_init()

    @property
    def layout(self) -> CheckpointLayout:
        return LAYOUT

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        return self.vision_model(images, self.backend)

    def embed(self, tokens: Tokens, images: Sequence[PreparedImage], step: Step) -> Embedded:
        vectors = self.connect(self.features(images)) if images else []
        key_counts = torch.zeros_like(tokens.ids)
        if images:
            owner = assign_slots(tokens.ids == self.config.image_token_index, images, [1] * len(images))
            key_counts = owner.new_tensor([*map(len, vectors), 0])[owner]
        spans = visible_spans(remember(step.cache, self.notes_slot, tokens.past, key_counts))
        start, stop = (edge[:, tokens.past :] for edge in spans)
        cached = (
            [] if step.cache is None else [side_layer(step.cache, slot).get_seq_length() for slot in self.cross_slots]
        )
        if images:
            keys, total = torch.arange(int(stop.max()), device=stop.device), stop[:, -1:]
            places = (keys >= total - key_counts.sum(1, keepdim=True)) & (keys < total)
            step = replace(step, context=Sight(Visibility.spans(start, stop, len(keys)), torch.cat(vectors), places))
        elif any(cached):
            step = replace(step, context=Sight(Visibility.spans(start, stop, cached[0])))
        return Embedded(tokens.embeds, step)


class MMMllamaForCausalLM(MultimodalForCausalLM):
    config_class = MMMllamaConfig
    base_class = MMMllamaModel

    def generation_defaults(self) -> dict[str, Any]:
        # Meta samples without top-k; transformers would add 50.
        return super().generation_defaults() | ({"top_k": 0} if self.generation_config.do_sample else {})
