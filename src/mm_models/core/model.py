"""The base model: embed the tokens, merge the pictures, decode. It has no text head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers import Cache, DynamicCache
from transformers.modeling_outputs import BaseModelOutputWithPast

from ..checkpoints.pretrained import Pretrained
from ..checkpoints.quantizer import widen
from ..errors import InputError
from ..integrations.transformers_generation import CACHE_NAME
from ..integrations.transformers_models import attention_backend, resize_head
from ..kernels.cpu.packed_linear import PackedLinear
from ..layers.decoder import Decoder
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..processing.image_batch import (
    Encode,
    EncodedImage,
    ImageGeometry,
    PreparedImage,
    encode_distinct,
    fill_slots,
    unpack_images,
)
from .config import MultimodalConfig
from .image_features import ImageFeaturesMixin
from .placeholders import Claim, assign_placeholders, refuse_unfilled
from .workload import Workload, answering_memory, drawing_memory


class Tokens(NamedTuple):
    """The new tokens of a forward pass."""

    ids: Tensor  # (batch, length); where only embeddings were given, -1 for all but image tokens
    embeds: Tensor  # (batch, length, width)
    attention_mask: Tensor  # (batch, past + length); False for padding
    image_index: Tensor  # (batch, length): which picture fills each token, or -1
    opens_sequence: Tensor | None  # (batch, length), where position_ids may pack several sequences into a row

    @property
    def past(self) -> int:
        return self.attention_mask.shape[1] - self.ids.shape[1]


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


class Resizable(Pretrained):
    """In some families the embedding has more rows than the head, for tokens that are only read."""

    def get_input_embeddings(self) -> nn.Module:
        return self.base_model.language_model.embed_tokens

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.base_model.language_model.embed_tokens = value

    def resize_token_embeddings(
        self, new_num_tokens: int | None = None, pad_to_multiple_of: int | None = None, mean_resizing: bool = True
    ) -> nn.Module:
        """The head gets `new_num_tokens` rows. The embedding keeps its further ones, as the published layout needs."""
        if new_num_tokens is None and pad_to_multiple_of is None:
            return self.get_input_embeddings()
        if not isinstance(pad_to_multiple_of, int | None):
            raise InputError(f"pad_to_multiple_of must be a whole number, not {pad_to_multiple_of!r}.")
        decoder = self.base_model.language_model
        before = self.config.get_text_config().vocab_size
        extra_rows = decoder.spec.embedding_rows - before
        size = new_num_tokens or before
        size += -size % (pad_to_multiple_of or 1)
        if extra_rows and self.config.original_vocab_size is None:
            self.config.original_vocab_size = before
        for table in filter(None, (self.get_input_embeddings(), self.get_output_embeddings())):
            widen(table)
        embedding = super().resize_token_embeddings(size + extra_rows, mean_resizing=mean_resizing)
        if extra_rows and self.get_output_embeddings() is not None and not self.config.tie_word_embeddings:
            resize_head(self, size)
        self.config.set_vocab_size(size)
        decoder.spec = replace(decoder.spec, embedding_rows=size + extra_rows)
        return embedding


class MultimodalModel(Resizable, ImageFeaturesMixin):
    """A family builds `language_model`, `vision_model`, `connector` and, to draw, `autoencoder`.

    It writes `image_token_count` and `compute_image_features`, and overrides `embed` unless features simply replace
    the placeholders.
    """

    config: MultimodalConfig
    language_model: Decoder
    cross_attention_layers = 0
    # Whether a picture's features are those of its views, one after another, so that they can be computed in parts.
    has_independent_views = False
    # Whether every picture is one view of the same size, and whether a picture's pixels are all that must be known.
    has_one_image_size = False
    needs_image_sizes = True
    # If set, it answers for `compute_image_features`, and calls it for the pictures that it does not know.
    feature_store: Callable[[Sequence[PreparedImage], Encode], list[Tensor]] | None = None

    @property
    def backend(self) -> str:
        chosen = attention_backend(self.config)
        first = next((layer for layer in self.language_model.modules() if isinstance(layer, nn.Linear)), None)
        return "native" if chosen == "sdpa" and isinstance(first, PackedLinear) else chosen

    @property
    def workload(self) -> Workload:
        """Only the estimates of memory read it."""
        return Workload()

    def working_memory(self, width: int) -> int:
        return max(answering_memory(self, width), drawing_memory(self, width))

    def image_token_count(self, geometry: ImageGeometry) -> int:
        """How many placeholders such a picture fills."""
        raise NotImplementedError

    def compute_image_features(self, images: Sequence[PreparedImage]) -> list[Tensor]:
        """Each picture through the vision tower or the autoencoder. Nothing here is random or depends on the text."""
        raise NotImplementedError

    def embed(self, tokens: Tokens, images: Sequence[EncodedImage], step: Step) -> Embedded:
        """The decoder's input. `step` arrives causal, with one position for each token."""
        if not images:
            return Embedded(tokens.embeds, step)
        return Embedded(fill_slots(tokens.embeds, tokens.image_index >= 0, self.connect(images)), step)

    def patch_states(self, images: Sequence[EncodedImage]) -> Tensor | None:
        """The vision tower's output (views, patches, channels), where transformers' model returns that."""
        return None

    def image_positions(self, tokens: int) -> int:
        """How many positions a picture of so many tokens takes, its markers included."""
        return tokens

    def image_key_count(self, geometry: ImageGeometry) -> int:
        """How many keys such a picture gives to each cross-attention layer."""
        return 0

    def image_keys_and_values(self, images: Sequence[EncodedImage]) -> list[tuple[Tensor, Tensor]]:
        """For each cross-attention layer, those of all these pictures: (keys, key heads, head_dim).

        Pictures with no token between them form a group. A token sees the latest group, as far as that has come.
        """
        raise NotImplementedError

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
        prompt_checked: bool = False,
        **family_inputs: Any,
    ) -> MultimodalOutput | tuple[Any, ...]:
        """`cache` and `past_key_values` are two releases' names for the same thing.

        `prompt_checked` is for decoding loops: a placeholder that has no picture was generated, and is an ordinary
        token.
        """
        cache = self.cache_to_fill(cache if cache is not None else past_key_values, use_cache)
        past = 0 if cache is None else int(cache.get_seq_length())
        prepared = unpack_images(pixel_values, image_sizes)
        tokens = self.read_tokens(
            input_ids, inputs_embeds, attention_mask, position_ids, past, prepared, prompt_checked
        )
        images = self.encode(prepared)

        attentions: list[Tensor] | None = [] if self.option("output_attentions", output_attentions) else None
        step = replace(self.causal_step(tokens, position_ids), cache=cache, attentions=attentions)
        embeds, step, targets = self.embed(tokens, images, step, **family_inputs)

        keeps_states = self.option("output_hidden_states", output_hidden_states)
        layer_inputs: list[Tensor] = []  # not passed itself: accelerate's hooks would copy it
        hidden = self.language_model(embeds, step, layer_inputs.append if keeps_states else None)
        output = MultimodalOutput(
            last_hidden_state=hidden,
            hidden_states=(*layer_inputs, hidden) if keeps_states else None,
            attentions=None if step.attentions is None else tuple(step.attentions),
            image_targets=targets,
            **{CACHE_NAME: cache},
        )
        return output if self.option("return_dict", return_dict) else output.to_tuple()

    def causal_step(self, tokens: Tokens, position_ids: Tensor | None = None) -> Step:
        visibility = Visibility.causal(tokens.attention_mask, tokens.ids.shape[1]).restarting(tokens.opens_sequence)
        positions = tokens.attention_mask.cumsum(1)[:, tokens.past :] - 1 if position_ids is None else position_ids
        return Step(self.backend, visibility, positions)

    def option(self, name: str, given: bool | None) -> bool:
        """As in transformers, the config decides what a call leaves open."""
        return getattr(self.config, name, True) if given is None else given

    def cache_to_fill(self, cache: Cache | None, use_cache: bool | None) -> Cache | None:
        if self.training and torch.is_grad_enabled() and self.language_model.layers[0].gradient_checkpointing:
            return None  # a layer that runs twice would fill it twice
        if cache is None and (use_cache or (not self.training and self.option("use_cache", use_cache))):
            return DynamicCache()
        return cache

    def read_tokens(
        self,
        ids: Tensor | None,
        embeds: Tensor | None,
        mask: Tensor | None,
        position_ids: Tensor | None,
        past: int,
        images: Sequence[PreparedImage | EncodedImage],
        checked: bool,
    ) -> Tokens:
        if embeds is None:
            if ids is None:
                raise InputError("Pass input_ids or inputs_embeds.")
            embeds = self.get_input_embeddings()(ids)
        batch, length = embeds.shape[:2]
        device = embeds.device
        if mask is not None and mask.shape != (batch, past + length):
            raise InputError(
                f"attention_mask has shape {tuple(mask.shape)}, but cached and new tokens together are "
                f"{(batch, past + length)}."
            )
        if mask is None:
            mask = torch.ones(batch, past + length, dtype=torch.bool, device=device)
        else:
            mask = mask.to(device) != 0
        image_index = torch.full((batch, length), -1, device=device)
        if checked and not images:  # a decoding step, which should not wait for the device
            ids = image_index if ids is None else ids.to(device)
        else:
            ids = self.marker_ids_in(embeds) if ids is None else ids.to(device)
            image_index = self.match_images(ids, mask[:, past:], images, past > 0, checked)
        opens = None
        if position_ids is not None and not past:
            # Padding may have any position. A hidden marker stands for a picture that training has dropped.
            opens = (position_ids.to(device) == 0) & (mask | is_any(ids, self.config.marker_ids))
        return Tokens(ids, embeds, mask, image_index, opens)

    def match_images(
        self, ids: Tensor, mask: Tensor, images: Sequence[PreparedImage | EncodedImage], continues: bool, checked: bool
    ) -> Tensor:
        """Which picture fills each token. Raises unless placeholders and pictures correspond."""
        is_placeholder = self.placeholders(ids, mask)
        image_index = assign_placeholders(is_placeholder, self.claims(images))
        writes_placeholders = self.config.image_token_id not in self.config.input_only_ids
        allow_lone = writes_placeholders and (continues or bool(images))
        if not checked and not (allow_lone and ids.shape[1] == 1):
            refuse_unfilled(is_placeholder, image_index, allow_lone)
        return image_index

    def placeholders(self, ids: Tensor, mask: Tensor) -> Tensor:
        return is_any(ids, self.config.placeholder_ids) & mask

    def claims(self, images: Sequence[PreparedImage | EncodedImage]) -> list[Claim]:
        if images:
            self.config.token_id("image_token_id")  # explains a config that lacks it
        return [Claim(image.row, self.image_token_count(image.geometry)) for image in images]

    @torch.no_grad()
    def marker_ids_in(self, embeds: Tensor) -> Tensor:
        """The ids of the image tokens among embeddings (batch, length, width), and -1 for the others."""
        ids = torch.full(embeds.shape[:2], -1, device=embeds.device)
        for marker in self.config.marker_ids:
            embedding = self.get_input_embeddings()(ids.new_full((1, 1), marker))
            ids = ids.masked_fill((embeds == embedding.to(embeds)).all(-1), marker)
        return ids

    def encode(self, images: Sequence[PreparedImage]) -> list[EncodedImage]:
        def through_the_store(distinct: Sequence[PreparedImage]) -> list[Tensor]:
            store = self.feature_store
            return store(distinct, self.compute_image_features) if store else self.compute_image_features(distinct)

        features = encode_distinct(images, through_the_store) if images else []
        return [EncodedImage(image.row, own, image.geometry) for image, own in zip(images, features, strict=True)]

    def connect(self, images: Sequence[EncodedImage]) -> list[Tensor]:
        """Each picture to look at, from its features to what the decoder reads: (tokens, width)."""
        features = [image.features for image in images]
        return list(self.connector(torch.cat(features)).split([len(own) for own in features]))


def is_any(ids: Tensor, wanted: Sequence[int]) -> Tensor:
    """`torch.isin` without copying `wanted` to the device, which would wait for it."""
    found = torch.zeros_like(ids, dtype=torch.bool)
    for token_id in wanted:
        found |= ids == token_id
    return found
