"""What a model makes of a data set: its loss, its greedy answers and its drawings."""

import hashlib
import json
import warnings
from collections import deque
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from itertools import chain, islice, starmap
from typing import Any, NamedTuple, TypeVar

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..core.model import MultimodalModel
from ..core.text_generation import listed
from ..data.collator import ConversationCollator, Processor
from ..engine.engine import Engine
from ..errors import InputError
from ..generation.answers import ANSWER_TOKENS, MODEL_INPUTS, decode_answers
from ..generation.drawing_request import DrawingRequest
from ..layers.loss import IGNORED
from ..processing.image_batch import PreparedImage
from .examples import Example, Messages
from .metrics import BUILT_IN, Metric
from .multiple_choice import candidates, likeliest_letter

Item = TypeVar("Item")
Model = Any  # one of ours, or a peft model around it

SPARE_TOKENS = 32
OPEN_ANSWER_TOKENS = 256
MAX_FEATURE_BYTES = 2**31  # the same on every rank, since ranks that share weights must run the same modules


class Prediction(NamedTuple):
    answer: str | None  # None where the row asks for a picture
    is_cut: bool = False  # by the limit on its length
    prefers_chosen: bool | None = None  # in a preference row
    probability: float | None = None  # in a multiple-choice row, of its letter
    pictures: Sequence[Mapping[str, Any]] = ()  # that were drawn to be scored: each one's seed, scores and thumbnail
    variety: float | None = None  # among them

    @classmethod
    def of_scores(cls, example: Example, logprobs: Sequence[float]) -> "Prediction":
        letter, probability = likeliest_letter(example.option_lines, logprobs)
        return cls(letter, probability=probability)

    @property
    def finish_reason(self) -> str | None:
        return None if self.answer is None else "length" if self.is_cut else "stop"


class Predictions(NamedTuple):
    loss: float | None  # the mean over all labelled tokens, if there are any
    rows: list[Prediction]


@dataclass(frozen=True)
class Predictor:
    model: Model
    processor: Processor
    batch_size: int
    max_length: int | None = None
    progress_bar: bool = False
    drawing: Mapping[str, Any] = field(default_factory=dict)  # options of `generate_images`

    @torch.no_grad()
    def predict(self, examples: Sequence[Example], max_new_tokens: int | None = None) -> Predictions:
        """The loss covers every answer of a conversation. Only its last is generated."""
        asked = [example for example in examples if example.wants_text]
        # Never less than other routes allow, or a score would not be that of the answer which they give.
        limits = [max_new_tokens or max(ANSWER_TOKENS, answer_limit(example, self.processor)) for example in asked]
        with undisturbed(self.model), remembering_features(self.model):
            loss, preferences = self.losses(examples)
            answers = iter(list(self.with_bar(self.answers(asked, limits), len(asked), "Answering")))
        rows = [next(answers) if example.wants_text else Prediction(None) for example in examples]
        rows = [row._replace(prefers_chosen=prefers) for row, prefers in zip(rows, preferences, strict=True)]
        return Predictions(loss, rows)

    def with_bar(self, items: Iterable[Item], total: int, activity: str) -> Iterable[Item]:
        return tqdm(items, total=total, desc=activity, leave=False, disable=not self.progress_bar)

    def losses(self, examples: Sequence[Example]) -> tuple[float | None, list[bool | None]]:
        total, labels = 0.0, 0
        preferences: list[bool | None] = []
        starts = range(0, len(examples), self.batch_size)
        for start in self.with_bar(starts, len(starts), "Measuring the loss"):
            some = examples[start : start + self.batch_size]
            if answered := [example.prompt + example.reference for example in some if example.reference]:
                loss, count = self.summed_loss(answered)
                total += loss
                labels += count
            preferences += map(self.prefers_chosen, some)
        return total / labels if labels else None, preferences

    def summed_loss(self, conversations: Sequence[Messages]) -> tuple[float, int]:
        """And the number of labelled tokens."""
        batch = self.collated(conversations)
        loss = self.model(**batch, logits_to_keep=1, num_items_in_batch=1).loss
        return loss.item(), int((batch["labels"] != IGNORED).sum())

    def collated(self, conversations: Sequence[Messages]) -> dict[str, Tensor]:
        batch = ConversationCollator(self.processor, self.max_length)([{"messages": row} for row in conversations])
        return {name: tensor.to(self.model.device) for name, tensor in batch.items()}

    def prefers_chosen(self, example: Example) -> bool | None:
        """Whether the chosen answer is more probable than the rejected one."""
        if not example.rejected:
            return None
        if example.wants_image:
            pair = self.collated([example.prompt + example.reference, example.prompt + example.rejected])
            chosen, rejected = self.model.picture_log_probs(pair, [example.number] * 2).tolist()
            return chosen > rejected
        chosen, _ = self.summed_loss([example.prompt + example.reference])
        rejected, _ = self.summed_loss([example.prompt + example.rejected])
        return chosen < rejected

    def answers(self, examples: Sequence[Example], limits: Sequence[int]) -> Iterator[Prediction]:
        asked = zip(examples, limits, strict=True)
        if not examples or any(map(is_partitioned, self.model.parameters())):
            yield from starmap(self.answer_alone, asked)
            return
        with Engine(self.model, self.processor) as engine:
            submitted = (
                engine.score(example.prompt, candidates(example.option_lines))
                if example.option_lines
                else engine.submit(example.prompt, max_new_tokens=limit, do_sample=False)
                for example, limit in asked
            )
            ahead: deque[Any] = deque(islice(submitted, 2 * engine.max_batch_size))  # a waiting row holds its pictures
            for example in examples:
                answer = ahead.popleft().result()
                ahead.extend(islice(submitted, 1))
                if example.option_lines:
                    yield Prediction.of_scores(example, answer)
                else:
                    yield Prediction(answer.text.strip(), answer.finish_reason == "length")

    def answer_alone(self, example: Example, limit: int) -> Prediction:
        """Under ZeRO-3 and FSDP, ranks gather each weight together, but their engines would not keep one pace."""
        if example.option_lines:
            answers = ([{"role": "assistant", "content": text}] for text in candidates(example.option_lines))
            return Prediction.of_scores(example, [-self.summed_loss([example.prompt + own])[0] for own in answers])
        inputs = self.processor.apply_chat_template(example.prompt, **MODEL_INPUTS).to(self.model.device)
        limit = min(limit, self.model.config.context_length - inputs["input_ids"].shape[1])
        sequences = self.model.generate(**inputs, max_new_tokens=limit, use_cache=True, do_sample=False)
        (text,) = decode_answers(self.processor, inputs["input_ids"], sequences)
        return Prediction(text, int(sequences[0, -1]) not in listed(self.model.generation_config.eos_token_id))

    def drawings(self, examples: Sequence[Example], count: int) -> dict[int, Image.Image]:
        """For the first rows that ask for a picture, by their index."""
        wanted = [index for index, example in enumerate(examples) if example.wants_image and example.prompt][:count]
        try:
            return {index: self.draw(examples[index].prompt) for index in wanted}
        except InputError as error:
            warnings.warn(f"The report has no drawings. {error}", stacklevel=3)
            return {}

    def draw(self, prompt: Messages, seed: int = 0) -> Image.Image:
        with undisturbed(self.model):
            request = DrawingRequest(prompt, seed=seed, settings=self.drawing)
            return request.run(self.model, self.processor, progress_bar=self.progress_bar).images[0]


@contextmanager
def undisturbed(model: Model) -> Iterator[None]:
    """In eval mode and with a fixed seed, since a flow loss draws noise. Training then goes on as it would have."""
    device = model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type), in_eval_mode(model):
        torch.manual_seed(0)
        yield


@contextmanager
def in_eval_mode(model: Model) -> Iterator[None]:
    modes = {module: module.training for module in model.modules()}
    model.eval()
    try:
        yield
    finally:
        for module, was_training in modes.items():
            module.training = was_training


def answer_limit(example: Example, processor: Processor, metrics: Sequence[Metric] = ()) -> int:
    """The tokens in which every right answer fits: twice the expected one's, with its JSON laid out over lines."""
    expected = example.expected or ""
    with suppress(ValueError, RecursionError):
        expected = json.dumps(json.loads(expected), indent=4)
    ids = processor.tokenizer(expected, add_special_tokens=False, split_special_tokens=True)["input_ids"]
    is_open = example.expected is None or any(metric.name not in BUILT_IN for metric in metrics)
    return max(2 * len(ids) + SPARE_TOKENS, OPEN_ANSWER_TOKENS if is_open else 0)


@contextmanager
def remembering_features(model: nn.Module) -> Iterator[None]:
    """Evaluation reads each picture twice, for the loss and to answer, so its features stay in memory if they fit."""
    base = next(module for module in model.modules() if isinstance(module, MultimodalModel))
    compute = base.compute_image_features
    known: dict[str, Tensor] = {}
    room = MAX_FEATURE_BYTES

    def views_of(image: PreparedImage) -> list[PreparedImage]:
        """The engine may take a picture's tiles a few at a time."""
        if not base.has_independent_views:
            return [image]
        return [PreparedImage(0, pixels, image.geometry._replace(views=1)) for pixels in image.pixels.split(1)]

    def remembered(images: Sequence[PreparedImage]) -> list[Tensor]:
        nonlocal room
        device = images[0].pixels.device
        keyed = [[(digest(view.geometry, view.pixels), view) for view in views_of(image)] for image in images]
        views = dict(chain.from_iterable(keyed))
        features = {key: known[key].to(device) for key in views if key in known}
        if new := [key for key in views if key not in known]:
            # A trainer's autocast does not reach the engine's thread, and features computed without it suit both.
            with torch.autocast(device.type, enabled=False):
                features.update(zip(new, compute([views[key] for key in new]), strict=True))
            room -= sum(features[key].nbytes for key in new)
            if room >= 0:
                known.update((key, features[key].cpu()) for key in new)
        return [torch.cat([features[key] for key, _ in own]) for own in keyed]

    base.compute_image_features = remembered  # type: ignore[method-assign]
    try:
        yield
    finally:
        del base.compute_image_features  # the class's method shows again


def digest(*values: object) -> str:
    hashed = hashlib.sha256()
    for value in values:
        if isinstance(value, Tensor):
            hashed.update(f"{value.dtype}{tuple(value.shape)}".encode())
            hashed.update(value.detach().cpu().contiguous().flatten().view(torch.uint8).numpy().data)
        else:
            hashed.update(repr(value).encode())
    return hashed.hexdigest()


def is_partitioned(weight: Tensor) -> bool:
    """By ZeRO-3 or FSDP, whose ranks must all run the same modules."""
    return hasattr(weight, "ds_id") or hasattr(weight, "placements") or not weight.numel()
