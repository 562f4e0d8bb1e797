"""The base model: embed the tokens, merge the pictures, decode. It has no text head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..checkpoints.pretrained import Pretrained
from ..errors import InputError
from ..integrations.transformers_generation import CACHE_NAME
from ..integrations.transformers_models import attention_backend
from ..layers.decoder import Decoder
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..processing.image_batch import Encode, PreparedImage, assign_slots, encode_distinct, fill_slots, unpack_images


class Tokens(NamedTuple):
    """The new tokens of a forward pass."""

    ids: Tensor  # (batch, length); -1 where only embeddings were given
    embeds: Tensor  # (batch, length, width)
    real: Tensor  # (batch, past + length); False for padding

    @property
    def past(self) -> int:
        return self.real.shape[1] - self.ids.shape[1]


class ImageTargets(NamedTuple):
    """What the model should produce at the slots of pictures."""

    slots: Tensor  # (batch, length)
    values: Tensor  # (True slots, ...), in order


class Embedded(NamedTuple):
    embeds: Tensor
    step: Step
    targets: ImageTargets | None = None


@dataclass
class MultimodalOutput(BaseModelOutputWithPast):
    image_targets: ImageTargets | None = None


class MultimodalModel(Pretrained):
    """A family builds `language_model`, `vision_model`, `connector` and, to draw, `autoencoder`.

    It then writes `compute_image_features`, and overrides `embed` unless features simply replace the placeholders.
    """

    language_model: Decoder
    # If set, it answers for `compute_image_features`, and calls it for the pictures that it does not know.
    feature_store: Callable[[Sequence[PreparedImage], Encode], list[Tensor]] | None = None

    @property
    def backend(self) -> str:
        return attention_backend(self.config)

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        """Each picture through the vision tower or the autoencoder. Nothing here is random or depends on the text."""
        raise NotImplementedError

    def features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        if (store := self.feature_store) is None:
            return encode_distinct(images, self.compute_image_features)
        return encode_distinct(images, lambda distinct: store(distinct, self.compute_image_features))

    def embed(self, tokens: Tokens, images: Sequence[PreparedImage], step: Step) -> Embedded:
        """The decoder's input. `step` arrives causal, with one position for each real token."""
        if not images:
            return Embedded(tokens.embeds, step)
        vectors = self.connect(self.features(images))
        slots = self.image_slots(tokens, images, vectors) >= 0
        return Embedded(fill_slots(tokens.embeds, slots, vectors), step)

    def connect(self, features: Sequence[Tensor]) -> list[Tensor]:
        """Each picture's features (tokens, channels) through the connector, in one call."""
        return list(self.connector(torch.cat(list(features))).split([len(feature) for feature in features]))

    def image_slots(self, tokens: Tokens, images: Sequence[PreparedImage], vectors: Sequence[Tensor]) -> Tensor:
        """For each token, the index of the picture whose vector it takes, or -1."""
        is_placeholder = tokens.ids == self.config.token_id("image_token_id")
        return assign_slots(is_placeholder, images, [len(vector) for vector in vectors])

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        output_hidden_states: bool | None = None,
        output_attentions: bool | None = None,
        return_dict: bool | None = None,
        **family_inputs: Any,
    ) -> MultimodalOutput | tuple[Any, ...]:
        """`cache` and `past_key_values` are two releases' names for the same thing."""
        cache = cache if cache is not None else past_key_values
        if self.training and torch.is_grad_enabled() and self.language_model.layers[0].gradient_checkpointing:
            cache = None  # a layer that runs twice would fill it twice
        elif cache is None and (not self.training if use_cache is None else use_cache):
            cache = DynamicCache()
        tokens = self.read_tokens(input_ids, inputs_embeds, attention_mask, cache)
        length = tokens.ids.shape[1]
        visibility = Visibility.causal(tokens.real, length)
        if position_ids is not None and attention_mask is None and not tokens.past:
            visibility = visibility.restarting(position_ids == 0)  # how transformers packs sequences into one row
        step = Step(
            backend=self.backend,
            visibility=visibility,
            positions=(tokens.real.cumsum(1)[:, -length:] - 1).clamp(min=0),
            cache=cache,
            attentions=[] if output_attentions else None,
        )
        embeds, step, targets = self.embed(tokens, unpack_images(pixel_values, image_sizes), step, **family_inputs)
        if position_ids is not None:
            step = replace(step, positions=position_ids)
        layer_inputs: list[Tensor] = []  # not passed itself: accelerate's hooks would copy it
        hidden = self.language_model(embeds, step, layer_inputs.append if output_hidden_states else None)
        output = MultimodalOutput(
            last_hidden_state=hidden,
            hidden_states=(*layer_inputs, hidden) if output_hidden_states else None,
            attentions=None if step.attentions is None else tuple(step.attentions),
            image_targets=targets,
            **{CACHE_NAME: cache},
        )
        return output.to_tuple() if return_dict is False else output

    def read_tokens(
        self, ids: Tensor | None, embeds: Tensor | None, mask: Tensor | None, cache: Cache | None
    ) -> Tokens:
        if embeds is None:
            if ids is None:
                raise InputError("Pass input_ids or inputs_embeds.")
            embeds = self.get_input_embeddings()(ids)
        batch, length = embeds.shape[:2]
        keys = length + (0 if cache is None else int(cache.get_seq_length()))
        if mask is not None and mask.shape != (batch, keys):
            raise InputError(
                f"attention_mask has shape {tuple(mask.shape)}, but cached and new tokens together are {(batch, keys)}."
            )
        ids = torch.full((batch, length), -1) if ids is None else ids
        real = torch.ones(batch, keys, dtype=torch.bool, device=embeds.device) if mask is None else mask != 0
        return Tokens(ids.to(embeds.device), embeds, real.to(embeds.device))

    def get_input_embeddings(self) -> nn.Module:
        return self.language_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.language_model.embed_tokens = value
