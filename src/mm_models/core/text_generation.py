"""transformers' `generate`, with the authors' defaults and our checks of the prompt."""

from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers import GenerationConfig, LogitsProcessorList, SuppressTokensLogitsProcessor

from ..errors import ContextLengthError, InputError, cannot_draw
from ..integrations.transformers_generation import CACHE_NAME, HookedGenerationMixin
from ..processing.batching import pad_on_the_left
from ..processing.image_batch import pack_images, unpack_images
from ..processing.processor import is_drawing
from .config import MultimodalConfig
from .model import MultimodalModel
from .placeholders import uncached_claims

# Saved in generation_config.json. A file that has it holds our settings, or the user's changes to them.
FORMAT_KEY, FORMAT_VERSION = "mm_models_format", 1

Constraint = Callable[[Tensor, Tensor], Tensor]  # a logits processor: ids and scores to scores


class TextGenerationMixin(HookedGenerationMixin):
    config: MultimodalConfig
    model: MultimodalModel
    generation_config: GenerationConfig

    def generation_settings(self, published: dict[str, Any]) -> dict[str, Any]:
        """A checkpoint's settings, completed or corrected to what the family's authors run."""
        fields = {"bos_token_id", "eos_token_id", "pad_token_id"} & self.config.token_names.keys()
        return published | {
            field: token_id for field in fields if (token_id := getattr(self.config, field)) is not None
        }

    def adopt_generation_settings(self, own_stop_tokens: int | list[int] | None = None) -> None:
        """The checkpoint's `own_stop_tokens` end an answer, and so do the family's."""
        # Training with gradient checkpointing leaves it off, and the tower would then run again for every token.
        self.generation_config.use_cache = True
        if getattr(self.generation_config, FORMAT_KEY, None) is not None:
            return
        published = {key: value for key, value in self.generation_config.to_diff_dict().items() if key[0] != "_"}
        settings = self.generation_settings(published)
        stop_tokens = list(dict.fromkeys([*listed(settings.get("eos_token_id")), *listed(own_stop_tokens)]))
        if stop_tokens:
            settings["eos_token_id"] = stop_tokens if len(stop_tokens) > 1 else stop_tokens[0]
        self.generation_config = GenerationConfig(**settings, **{FORMAT_KEY: FORMAT_VERSION})

    def sampling_options(self, options: dict[str, Any]) -> dict[str, Any]:
        """A call's options, with the defaults that depend on them."""
        return options

    def text_constraints(self) -> list[Constraint]:
        """Logits processors that every text answer needs. Each adds a fixed bias, and reads no ids."""
        if self.config.original_vocab_size is None:
            return []
        # The head has grown over tokens that are only read.
        return [SuppressTokensLogitsProcessor(self.config.input_only_ids, device=self.device)]

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *arguments: Any,
        generation_mode: str | None = None,
        **keywords: Any,
    ) -> Any:
        """transformers' `generate`. Prompts may be padded on either side."""
        if is_drawing(generation_mode):
            return self.generate_image_tokens(keywords.pop("input_ids", inputs), generation_config, **keywords)
        constraints = LogitsProcessorList([*self.text_constraints(), *(logits_processor or [])])
        options = self.sampling_options(keywords)
        return self.generate_freely(inputs, generation_config, constraints, *arguments, **options)

    def generate_freely(self, inputs: Tensor | None, *arguments: Any, **keywords: Any) -> Any:
        """`generate` without the family's `text_constraints`."""
        prompt = keywords.pop("input_ids", inputs)
        embeds = keywords.get("inputs_embeds")
        mask = keywords.get("attention_mask")
        cache = keywords.get("cache") if keywords.get("cache") is not None else keywords.get("past_key_values")
        past = 0 if cache is None else int(cache.get_seq_length())
        ids = prompt if embeds is None else self.model.marker_ids_in(embeds)
        if ids is not None:
            keywords |= self.check_prompt(ids, mask, keywords.get("pixel_values"), keywords.get("image_sizes"), past)
        if mask is None or mask[:, -1].all():
            return super().generate(prompt, *arguments, **keywords)
        if past or embeds is not None or keywords.get("position_ids") is not None:
            raise InputError("With a cache, inputs_embeds or position_ids, prompts must be padded on the left.")
        shifted, keywords["attention_mask"] = pad_on_the_left(prompt, mask)
        output = super().generate(shifted, *arguments, **keywords)
        sequences = getattr(output, "sequences", output)
        sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(len(sequences) // len(prompt), dim=0)
        return output

    def check_prompt(
        self, ids: Tensor, mask: Tensor | None, pixel_values: Tensor | None, image_sizes: Tensor | None, past: int = 0
    ) -> dict[str, Tensor | None]:
        """Refuse a prompt that is too long or lacks pictures. Returns its pictures, less those that a cache holds."""
        visible = torch.ones_like(ids, dtype=torch.bool) if mask is None else mask.to(ids.device) != 0
        if (length := int(visible.sum(1).max())) > self.config.context_length:
            raise ContextLengthError(
                f"The prompt has {length} tokens, but the model's context is {self.config.context_length}."
            )
        repeated = past if visible.shape[1] == ids.shape[1] else 0  # after a cache, the ids may be the new ones alone
        visible = visible[:, -ids.shape[1] :]
        images = given = unpack_images(pixel_values, image_sizes)
        if repeated:
            kept = uncached_claims(self.model.placeholders(ids, visible), self.model.claims(given), repeated)
            images = [given[index] for index in kept]
        self.model.match_images(ids[:, repeated:], visible[:, repeated:], images, past > 0, checked=False)
        if len(images) == len(given):
            return {}
        assert pixel_values is not None
        packed = {name: tensor.to(pixel_values.device) for name, tensor in pack_images(images, len(ids)).items()}
        return {"pixel_values": None, "image_sizes": None, **packed}

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        # `generate` accepts the inputs of `forward` only if it finds the name "kwargs" here.
        inputs = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        if inputs.get(CACHE_NAME) is not None and not kwargs.get("is_first_iteration"):
            inputs.pop("pixel_values", None)
        inputs.pop("tokenizer", None)  # meant for the stop strings
        return inputs | {"prompt_checked": True}

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
        """With a static cache `generate` would expand the mask. Visibility is derived from the plain one."""
        return attention_mask

    def generate_images(self, *arguments: Any, **keywords: Any) -> Any:
        raise cannot_draw(type(self).__name__)

    def generate_image_tokens(
        self, input_ids: Tensor, generation_config: GenerationConfig | None, **keywords: Any
    ) -> Tensor:
        """What `generate(generation_mode="image")` returns, in the families for which transformers has that call."""
        if "image" not in self.output_modalities:
            raise cannot_draw(type(self).__name__)
        raise InputError("This model draws with model.generate_images(**inputs), not with generate.")

    def generate_batch(self, *_: Any, **__: Any) -> NoReturn:
        raise InputError(
            "transformers' continuous batching cannot run this model. Use mm_models.Engine, which does the same and "
            "takes pictures, or pass a padded batch to generate."
        )

    init_continuous_batching = continuous_batching_context_manager = generate_batch


def listed(token_ids: int | list[int] | None) -> list[int]:
    return [token_ids] if isinstance(token_ids, int) else list(token_ids or [])
