"""The metrics and rewards for drawn pictures: a user's function, a model's yes or no, and CLIP-style scorers."""

import math
from collections.abc import Callable, Iterable, Sequence
from itertools import islice
from typing import Any, NamedTuple

import torch
from PIL import Image
from transformers import (
    MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING,
    AutoConfig,
    AutoModelForZeroShotImageClassification,
    AutoProcessor,
)

from ..data.collator import Processor
from ..errors import InputError, checked_device
from ..generation.judge import Question, judge_inputs, yes_probabilities
from ..hub.cards import public_name
from ..hub.estimate import MAX_BATCH_TOKENS
from ..hub.loading import Checkpoint
from ..hub.machine import best_device
from .examples import Example
from .functions import UserFunction
from .predictions import in_eval_mode

JUDGE = "judge"
LOGIT_DIVISOR = 26  # Flow-GRPO's, which brings PickScore to about 1
CLIP_BATCH = 16


class Drawn(NamedTuple):
    image: Image.Image
    example: Example  # the row that asked for it


Scorer = Callable[[Sequence[Drawn]], list[float]]


class OwnModel(NamedTuple):
    """The one that `judge` means."""

    load: Callable[[], Any]
    processor: Processor


class PictureMetric:
    """Finding one reads no weights."""

    name: str
    needs_own_model = False

    def check(self, example: Example, own: Processor) -> None:
        """Raises if it could not score this row's pictures."""

    def load(self, own: OwnModel, device: str | None) -> Scorer:
        raise NotImplementedError


class FunctionMetric(PictureMetric):
    def __init__(self, function: UserFunction) -> None:
        self.function, self.name = function, function.name

    def load(self, own: OwnModel, device: str | None) -> Scorer:
        # A copy, since a function may draw on its picture or shrink it.
        return lambda drawn: [float(self.function(image.copy(), example)) for image, example in drawn]


class Judge(PictureMetric):
    def __init__(self, model: str | None) -> None:
        self.checkpoint = None if model is None else Checkpoint.find(model)
        self.processor: Processor | None = None
        self.name = JUDGE if model is None else f"{JUDGE}:{public_name(model)}"
        self.needs_own_model = model is None

    def processor_beside(self, own: Processor) -> Processor:
        """Another model's pictures are lowered as the own model's are."""
        if self.checkpoint and self.processor is None:
            self.processor = self.checkpoint.processor(longest_edge=own.settings.longest_edge)
        return self.processor or own

    def check(self, example: Example, own: Processor) -> None:
        Question.of(example.prompt).check(self.processor_beside(own))

    def load(self, own: OwnModel, device: str | None) -> Scorer:
        model = self.checkpoint.model(device, draws=False) if self.checkpoint else own.load()
        processor = self.processor_beside(own.processor)

        def score(drawn: Sequence[Drawn]) -> list[float]:
            questions = [Question.of(example.prompt).about(image) for image, example in drawn]
            size = max(MAX_BATCH_TOKENS // judge_inputs(processor, questions[:1])["input_ids"].shape[1], 1)
            with in_eval_mode(model):
                return [own for some in batches(questions, size) for own in yes_probabilities(model, processor, some)]

        return score


class ClipScore(PictureMetric):
    """The logit of a picture and its prompt, from any model that transformers has for zero-shot classification."""

    def __init__(self, model: str) -> None:
        self.model, self.name = model, public_name(model)
        config = AutoConfig.from_pretrained(model, trust_remote_code=False)
        if type(config) not in MODEL_FOR_ZERO_SHOT_IMAGE_CLASSIFICATION_MAPPING:
            raise InputError(
                f"{model} is a {config.model_type!r} model, and no scorer like CLIP. To ask it yes or no, name it as "
                f"{JUDGE}:{model}."
            )
        self.processor = AutoProcessor.from_pretrained(model, trust_remote_code=False)
        self.text_length = config.text_config.max_position_embeddings

    def load(self, own: OwnModel, device: str | None) -> Scorer:
        placed = {"device_map": checked_device(device) or best_device(), "dtype": torch.float32}
        model = AutoModelForZeroShotImageClassification.from_pretrained(self.model, **placed)
        # SigLIP was trained on padded texts, and the others do not mind.
        spelling = {"padding": "max_length", "truncation": True, "max_length": self.text_length}

        @torch.no_grad()
        def logits(drawn: Sequence[Drawn]) -> list[float]:
            prompts = [example.question for _, example in drawn]
            texts = self.processor.tokenizer(prompts, **spelling, split_special_tokens=True, return_tensors="pt")
            pictures = self.processor.image_processor([image for image, _ in drawn], return_tensors="pt")
            return model(**texts.to(model.device), **pictures.to(model.device)).logits_per_image.diagonal().tolist()

        return lambda drawn: [logit / LOGIT_DIVISOR for some in batches(drawn, CLIP_BATCH) for logit in logits(some)]


def checked_scores(name: str, scorer: Scorer, drawn: Sequence[Drawn]) -> list[float]:
    scores = scorer(drawn)
    for score, (_, example) in zip(scores, drawn, strict=True):
        if not math.isfinite(score):
            raise InputError(f"{name} gave {score} in row {example.number}.")
    return scores


def batches(items: Iterable[Any], size: int) -> Iterable[list[Any]]:
    remaining = iter(items)
    return iter(lambda: list(islice(remaining, size)), [])
