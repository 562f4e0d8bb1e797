"""The full model: a base model, a text head and the loss."""

import os
from typing import Any, ClassVar, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_outputs import CausalLMOutputWithPast

from ..checkpoints.layout import CheckpointLayout
from ..checkpoints.pretrained import pinned
from ..checkpoints.source import Source
from ..errors import InputError
from ..integrations.transformers_generation import CACHE_NAME
from ..integrations.transformers_models import declare_causal, declare_tied
from ..layers.loss import IGNORED, next_token_pairs, summed_cross_entropy
from ..processing.image_batch import Purpose, unpack_images
from .config import MultimodalConfig
from .image_features import ImageFeaturesMixin
from .model import ImageTargets, MultimodalModel, Resizable, is_any
from .ranks import keep_ranks_in_step, state_to_save
from .text_generation import TextGenerationMixin


class MultimodalForCausalLM(Resizable, ImageFeaturesMixin, TextGenerationMixin):
    base_class: ClassVar[type[MultimodalModel]]
    # The modules, as patterns of their names, that serve drawing more than anything else.
    drawing_modules: ClassVar[tuple[str, ...]] = (r"model\.(.*\.)?generation",)
    accepts_loss_kwargs = True

    def __init_subclass__(cls, **keywords: Any) -> None:
        super().__init_subclass__(**keywords)
        declare_causal(cls)
        declare_tied(cls, {"lm_head.weight": "model.language_model.embed_tokens.weight"})

    def __init__(self, config: MultimodalConfig) -> None:
        super().__init__(config)
        self.model = self.base_class(config)
        spec = self.model.language_model.spec
        rows = spec.embedding_rows if config.tie_word_embeddings else config.get_text_config().vocab_size
        self.lm_head = nn.Linear(spec.width, rows, bias=False)
        self.post_init()
        self.adopt_generation_settings()
        keep_ranks_in_step(self)

    @property
    def layout(self) -> CheckpointLayout:
        return self.model.layout

    def extra_weight_files(self, files: list[str], source: Source) -> list[str]:
        return self.model.extra_weight_files(files, source)

    @classmethod
    def from_pretrained(
        cls, pretrained_model_name_or_path: str | os.PathLike[str] | None, *arguments: Any, **keywords: Any
    ) -> Self:
        if (name := pretrained_model_name_or_path) is not None:
            name, keywords = pinned(Source.of(name, keywords), keywords)
        loaded = super().from_pretrained(name, *arguments, **keywords)
        if keywords.get("generation_config") is None and name is not None:
            # From the files: without one, transformers takes the text section's stop token, which is often Llama's.
            source = Source.of(name, keywords)
            stated = source.json("generation_config.json")
            if not stated and source.model_type():
                stated = source.json("config.json")
            (loaded[0] if isinstance(loaded, tuple) else loaded).adopt_generation_settings(stated.get("eos_token_id"))
        return loaded

    def save_pretrained(self, *arguments: Any, **keywords: Any) -> None:
        keywords["state_dict"] = state_to_save(self, keywords.get("state_dict"))
        super().save_pretrained(*arguments, **keywords)

    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Tensor | None = None,
        pixel_values: Tensor | None = None,
        image_sizes: Tensor | None = None,
        labels: Tensor | None = None,
        *,
        inputs_embeds: Tensor | None = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        cache: Cache | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor | None = None,
        num_items_in_batch: int | Tensor | None = None,
        return_dict: bool | None = None,
        **base_inputs: Any,
    ) -> CausalLMOutputWithPast | tuple[Any, ...]:
        """Logits for the last `logits_to_keep` positions (0: all), and the loss if there are labels.

        `shift_labels` may stand for `labels`: at each position, the token that should follow it. With labels and
        gradients on, there are no logits unless `logits_to_keep` asks for them.
        """
        shift_labels = base_inputs.pop("shift_labels", None)  # in the signature, `Trainer` would demand it
        has_labels = labels is not None or shift_labels is not None
        if self.training and not has_labels:
            refuse_outside_loss(pixel_values, image_sizes)
        output = self.model(
            input_ids,
            attention_mask,
            pixel_values,
            image_sizes,
            inputs_embeds=inputs_embeds,
            position_ids=position_ids,
            cache=cache if cache is not None else past_key_values,
            use_cache=False if use_cache is None and has_labels else use_cache,
            return_dict=True,
            **base_inputs,
        )
        hidden = output.last_hidden_state
        targets = output.image_targets
        loss = logits = None
        if shift_labels is not None:
            loss = self.loss(*unshifted(hidden, shift_labels.to(hidden.device), targets), num_items_in_batch)
        elif labels is not None:
            loss = self.loss(hidden, labels.to(hidden.device), targets, num_items_in_batch)
        if not has_labels or logits_to_keep is not None or not torch.is_grad_enabled():
            kept = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
            logits = self.text_logits(hidden[:, kept])
        result = CausalLMOutputWithPast(
            loss=loss,
            logits=logits,
            hidden_states=output.hidden_states,
            attentions=output.attentions,
            **{CACHE_NAME: output.get(CACHE_NAME)},
        )
        return result if self.model.option("return_dict", return_dict) else result.to_tuple()

    def text_logits(self, hidden: Tensor) -> Tensor:
        logits = self.lm_head(hidden)
        # A tied head also has the embedding's rows for tokens that are only read.
        return logits[..., : self.config.get_text_config().vocab_size] if self.config.tie_word_embeddings else logits

    def loss(self, hidden: Tensor, labels: Tensor, targets: ImageTargets | None, items: int | Tensor | None) -> Tensor:
        """The mean over labelled tokens. `items` is their number in all the batches that `Trainer` accumulates."""
        total, count = self.text_loss(hidden, labels)
        return total / divisor(items, count, total)

    def text_loss(self, hidden: Tensor, labels: Tensor) -> tuple[Tensor, int]:
        """The summed cross-entropy, and the number of labels. Image tokens that are only read do not count."""
        vocab_size = self.config.get_text_config().vocab_size
        labels = labels.masked_fill(is_any(labels, self.config.input_only_ids), IGNORED)
        states, wanted = next_token_pairs(hidden, labels)
        if (wanted >= vocab_size).any():
            raise InputError(
                f"A label is token {int(wanted.max())}, but the model can write only the first {vocab_size}. After "
                "adding tokens, call model.resize_token_embeddings(len(processor.tokenizer))."
            )
        return summed_cross_entropy(self.text_logits, states, wanted, vocab_size), len(wanted)


def divisor(items: int | Tensor | None, count: int, total: Tensor) -> int | Tensor:
    return max(count, 1) if items is None else torch.as_tensor(items).to(total.device).clamp(min=1)


def unshifted(
    hidden: Tensor, shift_labels: Tensor, targets: ImageTargets | None
) -> tuple[Tensor, Tensor, ImageTargets | None]:
    """The arguments of `loss` for labels that are already shifted. The last label needs a position of its own."""
    if targets is not None:
        targets = targets._replace(slots=F.pad(targets.slots, (0, 1)))
    return F.pad(hidden, (0, 0, 0, 1)), F.pad(shift_labels, (1, 0), value=IGNORED), targets


def refuse_outside_loss(pixel_values: Tensor | None, image_sizes: Tensor | None) -> None:
    """A loss that others compute from the text logits would teach the model to write placeholders."""
    if any(image.geometry.purpose == Purpose.TARGET for image in unpack_images(pixel_values, image_sizes)):
        raise InputError(
            "Picture answers are learnt by the model's own loss, so it needs the labels. "
            "Leave out label_smoothing_factor and compute_loss_func."
        )
