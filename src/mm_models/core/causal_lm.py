"""The full model: a base model, a text head, the loss and `generate`."""

from collections.abc import Callable
from typing import Any, ClassVar, Self

import torch
from torch import Tensor, nn
from transformers import Cache, GenerationConfig, LogitsProcessorList
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.pretrained import Pretrained
from ..checkpoints.source import Source
from ..errors import InputError, cannot_draw
from ..integrations.transformers_generation import CACHE_NAME, HookedGenerationMixin
from ..layers.loss import next_token_pairs, summed_cross_entropy
from ..processing.padding import pad_on_the_left
from .config import MultimodalConfig
from .model import ImageTargets, MultimodalModel
from .ranks import keep_ranks_in_step
from .shards import state_to_save

# Saved in generation_config.json. A file that has it holds our settings, or the user's changes to them.
FORMAT_KEY, FORMAT_VERSION = "mm_models_format", 1


class MultimodalForCausalLM(Pretrained, HookedGenerationMixin):
    base_class: ClassVar[type[MultimodalModel]]
    # The modules, as patterns of their names, that serve drawing more than anything else.
    drawing_modules: ClassVar[tuple[str, ...]] = (r"model\.(.*\.)?generation",)
    accepts_loss_kwargs = True

    def __init__(self, config: MultimodalConfig) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        text = config.get_text_config()
        self.lm_head = nn.Linear(text.hidden_size, text.vocab_size, bias=False)
        self.post_init()
        self.adopt_generation_defaults()
        keep_ranks_in_step(self)

    @property
    def layout(self) -> CheckpointLayout:
        return self.model.layout

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        return self.model.extra_weight_files(files, source)

    def generation_defaults(self) -> dict[str, Any]:
        """The authors' settings, where the published generation_config.json has others."""
        fields = {"bos_token_id", "eos_token_id", "pad_token_id"} & self.config.token_names.keys()
        return {field: token_id for field in fields if (token_id := getattr(self.config, field)) is not None}

    def adopt_generation_defaults(self) -> None:
        if getattr(self.generation_config, FORMAT_KEY, None) is None:
            settings = self.generation_config.to_diff_dict() | self.generation_defaults()
            settings = {key: value for key, value in settings.items() if not key.startswith("_")}
            self.generation_config: GenerationConfig = GenerationConfig(**settings, **{FORMAT_KEY: FORMAT_VERSION})

    @classmethod
    def from_pretrained(cls, *arguments: Any, **keywords: Any) -> Self:
        loaded = super().from_pretrained(*arguments, **keywords)
        if keywords.get("generation_config") is None:
            (loaded[0] if isinstance(loaded, tuple) else loaded).adopt_generation_defaults()
        return loaded

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        keywords["state_dict"] = state_to_save(self, keywords.get("state_dict"))
        super().save_pretrained(*arguments, **keywords)

    def get_input_embeddings(self) -> nn.Module:
        return self.model.get_input_embeddings()

    def set_input_embeddings(self, value: nn.Embedding) -> None:
        self.model.set_input_embeddings(value)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        return_dict: bool | None = None,
        **base_inputs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Logits for the last `logits_to_keep` positions (0: all), and the loss if there are `labels`.

        With labels and gradients on, there are no logits unless `logits_to_keep` asks for them.
        """
        output = self.model(
            input_ids,
            attention_mask,
            pixel_values,
            image_sizes,
            inputs_embeds=inputs_embeds,
            cache=cache if cache is not None else past_key_values,
            use_cache=False if use_cache is None and labels is not None else use_cache,
            **base_inputs,
        )
        hidden, loss, logits = output.last_hidden_state, None, None
        if labels is not None:
            loss = self.loss(hidden, labels.to(hidden.device), output.image_targets, num_items_in_batch)
        if labels is None or logits_to_keep is not None or not torch.is_grad_enabled():
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
            logits = self.lm_head(hidden[:, kept])
        result = CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=output.hidden_states,
            attentions=output.attentions,
            **{CACHE_NAME: output.get(CACHE_NAME)},
        )
        return result.to_tuple() if return_dict is False else result

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """The mean over labelled tokens. `items` is their number in all the batches that `Trainer` accumulates."""
        total, count = self.text_loss(hidden, labels)
        return total / divisor(items, count, total)

    def text_loss(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, int]:
        """The summed cross-entropy, and the number of labels. Image ids that the head cannot produce do not count."""
        classes = self.config.get_text_config().vocab_size
        states, wanted = next_token_pairs(hidden, labels)
        known = wanted < classes
        return summed_cross_entropy(self.lm_head, states[known], wanted[known], classes), int(known.sum())

    def text_constraints(self) -> list[Callable[[Tensor, Tensor], Tensor]]:
        """Logits processors that every text answer needs."""
        return []

    @torch.no_grad()
    def generate(
        self,
        inputs: Tensor | None = None,
        generation_config: GenerationConfig | None = None,
        logits_processor: LogitsProcessorList | None = None,
        *arguments: Any,
        **keywords: Any,
    ) -> Any:
        """transformers' `generate`. Prompts may be padded on either side."""
        constraints = LogitsProcessorList([*self.text_constraints(), *(logits_processor or [])])
        return self.generate_freely(inputs, generation_config, constraints, *arguments, **keywords)

    def generate_freely(self, inputs: Tensor | None, *arguments: Any, **keywords: Any) -> Any:
        """`generate` without the family's `text_constraints`."""
        prompt = keywords.pop("input_ids", inputs)
        if prompt is None:
            return super().generate(None, *arguments, **keywords)
        mask = keywords.get("attention_mask")
        continues = keywords.get("cache") is not None or keywords.get("past_key_values") is not None
        self.check_prompt(prompt, mask, has_images=continues or keywords.get("pixel_values") is not None)
        if mask is None or continues or mask[:, -1].all():
            return super().generate(prompt, *arguments, **keywords)
        shifted, keywords["attention_mask"] = pad_on_the_left(prompt, mask)
        output = super().generate(shifted, *arguments, **keywords)
        sequences = getattr(output, "sequences", output)
        sequences[:, : prompt.shape[1]] = prompt.repeat_interleave(len(sequences) // len(prompt), dim=0)
        return output

    def check_prompt(self, input_ids: Tensor, attention_mask: Tensor | None, has_images: bool) -> None:
        length = input_ids.shape[1] if attention_mask is None else int(attention_mask.sum(1).max())
        if length > self.config.context_length:
            raise InputError(
                f"The prompt has {length} tokens, but the model's context is {self.config.context_length}."
            )
        if (placeholder := self.config.image_token_id) is None or has_images:
            return
        # A stray placeholder may be the model's own word, if its head has one.
        allowed = int(placeholder < self.config.get_text_config().vocab_size)
        if ((input_ids == placeholder).sum(1) > allowed).any():
            raise InputError("The prompt has image tokens but no pixel_values. Pass all that the processor returned.")

    def prepare_inputs_for_generation(
        self, input_ids: Tensor, inputs_embeds: Tensor | None = None, **kwargs: Any
    ) -> dict[str, Any]:
        # `generate` accepts the inputs of `forward` only if it finds the name "kwargs" here.
        inputs = super().prepare_inputs_for_generation(input_ids, inputs_embeds=inputs_embeds, **kwargs)
        if kwargs.get("use_cache", True) and not kwargs.get("is_first_iteration"):
            inputs.pop("pixel_values", None)
        inputs.pop("tokenizer", None)  # meant for the stop strings
        return inputs

    @staticmethod
    def create_masks_for_generate(attention_mask: Tensor | None = None, **_: Any) -> Tensor | None:
        """With a static cache `generate` would expand the mask. Visibility is derived from the plain one."""
        return attention_mask

    def generate_images(self, *arguments: Any, **keywords: Any) -> Any:
        raise cannot_draw(type(self).__name__)


def divisor(items: int | Tensor | None, count: int, total: Tensor) -> int | Tensor:
    return max(count, 1) if items is None else torch.as_tensor(items).to(total.device).clamp(min=1)
