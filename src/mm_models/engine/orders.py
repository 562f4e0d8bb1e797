"""What callers ask of the engine. An order pickles, so that each rank of a sharded model makes the same job of it."""

from typing import Any, NamedTuple

import torch

from ..core.causal_lm import MultimodalForCausalLM
from ..generation.drawing import DrawingSteps, steps_of
from ..generation.judge import Question, best_drawings
from ..processing.processor import MultimodalProcessor
from .drawings import Drawing
from .prompt import Prompt
from .request import TextRequest
from .scoring import Candidate, ScoreRequest


class TextOrder(NamedTuple):
    prompt: Prompt
    options: dict[str, Any]
    adapter: str | None

    def job(self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any]) -> TextRequest:
        return TextRequest(model, processor, *self)


class ScoreOrder(NamedTuple):
    prompt: Prompt
    branches: list[Candidate]
    adapter: str | None
    choices: list[str] | None = None  # the branches' texts, if the result is to be a `Choice`

    def job(self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any]) -> ScoreRequest:
        return ScoreRequest(model, *self)


class DrawingOrder(NamedTuple):
    options: dict[str, Any]  # of `generate_images`, with its inputs
    seed: int
    adapter: str | None
    best_of: int = 1
    question: Question | None = None  # with `best_of`

    def job(self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any]) -> Drawing:
        return Drawing(self.steps(model, processor), self.adapter)

    def steps(self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any]) -> DrawingSteps:
        options = self.options | ({"processor": processor} if self.options.get("think") else {})
        if self.question is not None:
            return best_drawings(model, processor, self.question, range(self.seed, self.seed + self.best_of), options)
        seeds = range(self.seed, self.seed + options.get("num_images_per_prompt", 1))
        return steps_of(model, options | {"generator": [torch.Generator().manual_seed(seed) for seed in seeds]})
