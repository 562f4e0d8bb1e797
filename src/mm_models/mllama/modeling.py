"""Llama 3.2 Vision: a picture takes one token of the text, and is read by cross-attention layers between Llama's."""

from collections.abc import Sequence
from itertools import count
from typing import Any

import torch
from torch import Tensor, nn

from ..core.causal_lm import MultimodalForCausalLM
from ..core.model import Embedded, MultimodalModel, Tokens
from ..core.request_state import attach_state
from ..core.workload import Workload
from ..layers.attention import Attention
from ..layers.decoder import Decoder
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..processing.image_batch import EncodedImage, ImageGeometry, PreparedImage
from .configuration import LAYOUT, MMMllamaConfig
from .cross_attention import CrossAttentionBlock, CrossAttentionStep, cached_images, visible_spans
from .vision import TiledTower

KEY_COUNTS = "image_key_counts"  # in the request's state: how many image keys each token brought


class MMMllamaModel(MultimodalModel):
    config_class = MMMllamaConfig
    layout = LAYOUT

    def __init__(self, config: MMMllamaConfig) -> None:
        super().__init__(config)
        spec = config.text_config.decoder_spec()
        vision = config.vision_config
        # The KV cache has the self-attention layers. The keys of pictures are part of each request's state.
        self_index, cross_index = count(), count()
        layers = [
            CrossAttentionBlock(spec, next(cross_index))
            if index in config.text_config.cross_attention_layers
            else spec.block(Attention(spec.attention, next(self_index)))
            for index in range(spec.depth)
        ]
        self.self_attention_layers = next(self_index)
        self.cross_attention_layers = next(cross_index)
        self.language_model = Decoder(spec, layers)
        self.vision_model = TiledTower(vision)
        self.connector = nn.Linear(vision.hidden_size * (1 + len(vision.intermediate_layers_indices)), spec.width)
        self.post_init()

    @property
    def workload(self) -> Workload:
        vision = self.config.vision_config
        return Workload(vision.max_num_tiles * vision.vit_spec().grid_side ** 2, photo_tokens=1)

    def image_token_count(self, geometry: ImageGeometry) -> int:
        return 1

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        return self.vision_model(images, self.backend)

    def embed(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Embedded:
        """The embeddings stay as they are. The step gains the pictures, and the span of them that each token sees."""
        state = attach_state(step.cache, self.self_attention_layers)
        cached = cached_images(state, self.cross_attention_layers)
        if not images:
            if not cached:
                return Embedded(tokens.embeds, step)
            start, stop = visible_spans(state.read(KEY_COUNTS, tokens.attention_mask.shape[1]))
            spans = Visibility.spans(start[:, tokens.past :], stop[:, tokens.past :], cached[0][0].shape[2])
            return Embedded(tokens.embeds, CrossAttentionStep(**vars(step), image_visibility=spans, cached=cached))

        vectors = self.connect(images)  # for each picture (keys, width)
        key_counts = tokens.image_index.new_tensor([*map(len, vectors), 0])[tokens.image_index]  # (batch, length)
        start, stop = visible_spans(state.record(KEY_COUNTS, key_counts, tokens.past), tokens.opens_sequence)
        keys = torch.arange(int(stop.max()), device=stop.device)
        total, new = stop[:, -1:], key_counts.sum(1, keepdim=True)  # (batch, 1)
        step = CrossAttentionStep(
            **vars(step),
            image_visibility=Visibility.spans(start[:, tokens.past :], stop[:, tokens.past :], len(keys)),
            cached=cached,
            new_vectors=torch.cat(vectors),
            new_places=(total - new <= keys) & (keys < total),
            state=None if step.cache is None else state,
        )
        return Embedded(tokens.embeds, step)

    def image_key_count(self, geometry: ImageGeometry) -> int:
        return geometry.views * (self.config.vision_config.vit_spec().grid_side ** 2 + 1)

    def image_keys_and_values(self, images: Sequence[EncodedImage]) -> list[tuple[Tensor, Tensor]]:
        vectors = torch.cat(self.connect(images))
        layers = [layer for layer in self.language_model.layers if isinstance(layer, CrossAttentionBlock)]
        return [layer.cross_attn.keys_and_values(vectors) for layer in layers]


class MMMllamaForCausalLM(MultimodalForCausalLM):
    config_class = MMMllamaConfig
    base_class = MMMllamaModel

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        # Meta samples without top-k; transformers would add 50.
        return ({"top_k": 0} if published.get("do_sample") else {}) | super().generation_settings(published)
