"""transformers' `generate`."""

import inspect
import math
from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import (
    EncoderNoRepeatNGramLogitsProcessor,
    EncoderRepetitionPenaltyLogitsProcessor,
    GenerationConfig,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    MinNewTokensLengthLogitsProcessor,
    MinPLogitsWarper,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)
from transformers.generation.candidate_generator import PromptLookupCandidateGenerator
from transformers.modeling_outputs import BaseModelOutputWithPast

# What `generate` and model outputs call the KV cache.
CACHE_NAME = "cache" if "cache" in inspect.signature(BaseModelOutputWithPast).parameters else "past_key_values"

INDEXING_BY_THE_PROMPT = (
    RepetitionPenaltyLogitsProcessor,
    NoRepeatNGramLogitsProcessor,
    EncoderRepetitionPenaltyLogitsProcessor,
    EncoderNoRepeatNGramLogitsProcessor,
)


class WideScores(LogitsProcessor):
    """Lets a processor that indexes the scores by the prompt's ids meet image ids beyond the head."""

    def __init__(self, processor: LogitsProcessor, width: int) -> None:
        self.processor, self.width = processor, width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        vocab_size = scores.shape[-1]
        return self.processor(input_ids, F.pad(scores, (0, max(0, self.width - vocab_size))))[:, :vocab_size]


class NoSampledPlaceholders(LogitsProcessor):
    """Reward training reads samples back, and there a placeholder could not be told from a missing picture."""

    def __init__(self, token_ids: Sequence[int]) -> None:
        self.token_ids = token_ids

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        scores = scores.clone()
        for token_id in self.token_ids:
            scores[:, token_id : token_id + 1] -= 1e3  # never sampled, unless a caller forces it
        return scores


def is_plain_sampling(processor: Any) -> bool:
    """Whether a few numbers of the generation config say all that this logits processor does."""
    if isinstance(processor, WideScores):
        return type(processor.processor) is RepetitionPenaltyLogitsProcessor
    warpers = (TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper, MinPLogitsWarper)
    return type(processor) in (*warpers, MinNewTokensLengthLogitsProcessor, NoSampledPlaceholders)


class HookedGenerationMixin(GenerationMixin):
    """transformers decides that a model can generate by finding "GenerationMixin" in the name of a base class."""

    def _get_logits_processor(
        self, generation_config: GenerationConfig, *arguments: Any, **keywords: Any
    ) -> LogitsProcessorList:
        if generation_config.do_sample:
            given = keywords.get("logits_processor") or []
            keywords["logits_processor"] = [NoSampledPlaceholders(self.config.placeholder_ids), *given]
        processors = super()._get_logits_processor(generation_config, *arguments, **keywords)
        width = self.model.language_model.spec.embedding_rows
        return LogitsProcessorList(
            WideScores(p, width) if isinstance(p, INDEXING_BY_THE_PROMPT) else p for p in processors
        )

    def _get_candidate_generator(self, *arguments: Any, **keywords: Any) -> Any:
        """Prompt lookup scores what it copies from the prompt, which may be an image id beyond the head."""
        generator = super()._get_candidate_generator(*arguments, **keywords)
        if isinstance(generator, PromptLookupCandidateGenerator):
            score = generator.logits_processor
            width = self.model.language_model.spec.embedding_rows
            generator.logits_processor = lambda ids, scores: F.pad(
                score(ids, scores), (0, width - scores.shape[-1]), value=-math.inf
            )
        return generator

    def _valid_auto_compile_criteria(self, model_kwargs: dict[str, Any], generation_config: GenerationConfig) -> bool:
        """Unasked, a static cache would be compiled on a GPU, into dozens of graphs. `optimize` captures one."""
        asked = generation_config.compile_config is not None
        return asked and super()._valid_auto_compile_criteria(model_kwargs, generation_config)

    def resolve_generation(
        self, prompt: Tensor, constraints: Sequence[Any], **options: Any
    ) -> tuple[GenerationConfig, LogitsProcessorList]:
        """The settings and the logits processors that `generate` would use for this prompt (1, length)."""
        config, _ = self._prepare_generation_config(None, **options)
        config.validate()
        length = prompt.shape[1]
        config.max_length = length + config.max_new_tokens
        self._prepare_special_tokens(config, True, device=prompt.device)
        with torch.no_grad():
            return config, self._get_logits_processor(
                config,
                input_ids_seq_length=length,
                encoder_input_ids=prompt,
                logits_processor=LogitsProcessorList(constraints),
                device=prompt.device,
            )
