"""OpenAI's ways to shift the logits, which transformers lacks."""

from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class Penalties:
    """A logits processor for one answer. Only the answer's own tokens are penalised, not the prompt's."""

    frequency: float
    presence: float
    bias: dict[int, float]
    prompt_length: int | None = None

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.prompt_length is None:
            self.prompt_length = input_ids.shape[1]
        answer = input_ids[:, self.prompt_length :]
        counts = torch.zeros_like(scores).scatter_add(1, answer, scores.new_ones(answer.shape))
        scores = scores - self.frequency * counts - self.presence * (counts > 0)
        scores[:, list(self.bias)] += scores.new_tensor(list(self.bias.values()))
        return scores
