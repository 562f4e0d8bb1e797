"""transformers' `generate`."""

import inspect
from typing import Any

import torch.nn.functional as F
from torch import Tensor
from transformers import (
    EncoderNoRepeatNGramLogitsProcessor,
    EncoderRepetitionPenaltyLogitsProcessor,
    GenerationMixin,
    LogitsProcessor,
    LogitsProcessorList,
    NoRepeatNGramLogitsProcessor,
    RepetitionPenaltyLogitsProcessor,
)
from transformers.modeling_outputs import BaseModelOutputWithPast

# What `generate` and model outputs call the key-value cache.
CACHE_NAME = "cache" if "cache" in inspect.signature(BaseModelOutputWithPast).parameters else "past_key_values"


class WideScores(LogitsProcessor):
    """Lets a processor that indexes the scores by the prompt's ids meet image ids beyond the head."""

    def __init__(self, processor: LogitsProcessor, width: int) -> None:
        self.processor, self.width = processor, width

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        classes = scores.shape[-1]
        return self.processor(input_ids, F.pad(scores, (0, max(0, self.width - classes))))[:, :classes]


class HookedGenerationMixin(GenerationMixin):
    """transformers decides that a model can generate by finding "GenerationMixin" in the name of a base class."""

    def _get_logits_processor(self, *arguments: Any, **keywords: Any) -> LogitsProcessorList:
        indexing = (
            RepetitionPenaltyLogitsProcessor,
            NoRepeatNGramLogitsProcessor,
            EncoderRepetitionPenaltyLogitsProcessor,
            EncoderNoRepeatNGramLogitsProcessor,
        )
        width = self.model.language_model.spec.embedding_rows
        processors = super()._get_logits_processor(*arguments, **keywords)
        return LogitsProcessorList(WideScores(p, width) if isinstance(p, indexing) else p for p in processors)
