"""What a model makes of a data set: its loss, its greedy answers and its drawings."""

import hashlib
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from PIL import Image
from torch import Tensor, nn
from transformers.utils.logging import tqdm

from ..core.model import MultimodalModel
from ..engine.engine import Engine
from ..errors import InputError
from ..generation.answers import MODEL_INPUTS, decode_answers
from ..layers.loss import IGNORED
from ..processing.image_batch import Encode, PreparedImage
from ..processing.processor import MultimodalProcessor
from .examples import Example, Messages
from .judgement import Metric
from .user_metric import UserMetric

Model = Any  # one of ours, or a peft model around it
Processor = MultimodalProcessor[Any]

GREEDY: dict[str, Any] = {"do_sample": False, "repetition_penalty": 1.0}
SPARE_TOKENS, OPEN_ANSWER_TOKENS = 32, 256
BATCHES_AT_ONCE = 4  # answering needs far less memory than the loss, so it takes more rows at a time


class Prediction(NamedTuple):
    answer: str | None  # None where the row asks for a picture
    is_cut: bool = False  # by the limit on its length
    prefers_chosen: bool | None = None  # in a preference row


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

    @torch.no_grad()
    def predict(self, examples: Sequence[Example], limits: Sequence[int]) -> Predictions:
        """The loss covers every answer of a conversation. Only its last is generated, with at most `limits` tokens."""
        total, labels, rows = 0.0, 0, []
        bar = tqdm(total=len(examples), desc="Evaluating", unit="row", leave=False, disable=not self.progress_bar)
        with undisturbed(self.model), bar:
            for chunk in slices(len(examples), self.batch_size * BATCHES_AT_ONCE):
                some = examples[chunk]
                with remembering_features(self.model):
                    answered = [example.prompt + example.reference for example in some if example.reference]
                    for batch in slices(len(answered), self.batch_size):
                        loss, count = self.summed_loss(answered[batch])
                        total, labels = total + loss, labels + count
                    for example, prediction in zip(some, self.answers(some, limits[chunk]), strict=True):
                        rows.append(prediction._replace(prefers_chosen=self.prefers_chosen(example)))
                bar.update(len(some))
        return Predictions(total / labels if labels else None, rows)

    def summed_loss(self, conversations: Sequence[Messages]) -> tuple[float, int]:
        """And the number of labelled tokens."""
        batch = self.processor.apply_chat_template(
            conversations,
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
            max_length=self.max_length,
            padding_side="right",
        )
        batch["labels"] = batch["input_ids"].masked_fill(~batch.pop("assistant_masks").bool(), IGNORED)
        batch = {name: tensor.to(self.model.device) for name, tensor in batch.items()}
        loss = self.model(**batch, logits_to_keep=1, num_items_in_batch=1).loss
        return loss.item(), int((batch["labels"] != IGNORED).sum())

    def prefers_chosen(self, example: Example) -> bool | None:
        """Whether the chosen answer is more probable than the rejected one."""
        if not example.rejected:
            return None
        chosen, _ = self.summed_loss([example.prompt + example.reference])
        rejected, _ = self.summed_loss([example.prompt + example.rejected])
        return chosen < rejected

    def answers(self, examples: Sequence[Example], limits: Sequence[int]) -> list[Prediction]:
        asked = [(example.prompt, limit) for example, limit in zip(examples, limits, strict=True) if example.wants_text]
        if not asked or any(map(is_partitioned, self.model.parameters())):
            answers = [self.answer_alone(prompt, limit) for prompt, limit in asked]
        else:
            with Engine(self.model, self.processor, max_batch_size=len(asked)) as engine:
                futures = [engine.submit(prompt, max_new_tokens=limit, **GREEDY) for prompt, limit in asked]
                results = [future.result() for future in futures]
            answers = [Prediction(result.text.strip(), result.finish_reason == "length") for result in results]
        remaining = iter(answers)
        return [next(remaining) if example.wants_text else Prediction(None) for example in examples]

    def answer_alone(self, prompt: Messages, limit: int) -> Prediction:
        """Under ZeRO-3 and FSDP, ranks gather each weight together, but their engines would not keep one pace."""
        inputs = self.processor.apply_chat_template(prompt, **MODEL_INPUTS).to(self.model.device)
        sequences = self.model.generate(**inputs, max_new_tokens=limit, use_cache=True, **GREEDY)
        (text,) = decode_answers(self.processor, inputs["input_ids"], sequences)
        return Prediction(text, sequences.shape[1] - inputs["input_ids"].shape[1] == limit)

    def drawings(self, examples: Sequence[Example], most: int) -> dict[int, Image.Image]:
        """For the first rows that ask for a picture, by their index."""
        wanted = [index for index, example in enumerate(examples) if example.wants_image and example.prompt][:most]
        try:
            return {index: self.draw(examples[index].prompt) for index in wanted}
        except InputError as error:
            print(f"The sheet has no drawings. {error}", file=sys.stderr)
            return {}

    def draw(self, prompt: Messages, seed: int = 0) -> Image.Image:
        inputs = self.processor.apply_chat_template(prompt, generation_mode="image", **MODEL_INPUTS)
        options = {"generator": torch.Generator().manual_seed(seed), "progress_bar": self.progress_bar}
        with undisturbed(self.model):
            return self.model.generate_images(**inputs.to(self.model.device), **options).images[0]


@contextmanager
def undisturbed(model: Model) -> Iterator[None]:
    """In eval mode and with a fixed seed, since a flow loss draws noise. Training then goes on as it would have."""
    modes = {module: module.training for module in model.modules()}
    device = model.device
    with torch.random.fork_rng([] if device.type == "cpu" else [device], device_type=device.type):
        torch.manual_seed(0)
        model.eval()
        try:
            yield
        finally:
            for module, was_training in modes.items():
                module.training = was_training


def slices(length: int, size: int) -> list[slice]:
    return [slice(start, start + size) for start in range(0, length, size)]


def answer_limit(example: Example, processor: Processor, metrics: Sequence[Metric]) -> int:
    """In tokens. An answer of more than twice the expected length is wrong by every built-in metric."""
    expected = processor.tokenizer(example.expected or "", add_special_tokens=False, split_special_tokens=True)
    limit = 2 * len(expected["input_ids"]) + SPARE_TOKENS
    is_open = example.expected is None or any(isinstance(metric, UserMetric) for metric in metrics)
    return max(limit, OPEN_ANSWER_TOKENS) if is_open else limit


@contextmanager
def remembering_features(model: nn.Module) -> Iterator[None]:
    """Features stay in memory for this block. Evaluation reads each picture twice: for the loss, and to answer."""
    base = next(module for module in model.modules() if isinstance(module, MultimodalModel))
    known: dict[str, Tensor] = {}
    store = base.feature_store

    def remembered(images: Sequence[PreparedImage], encode: Encode) -> list[Tensor]:
        keys = [picture_key(image) for image in images]
        if new := {key: image for key, image in zip(keys, images, strict=True) if key not in known}:
            unknown = list(new.values())
            # A trainer's autocast does not reach the engine's thread, and features computed without it suit both.
            with torch.autocast(unknown[0].pixels.device.type, enabled=False):
                known.update(zip(new, store(unknown, encode) if store else encode(unknown), strict=True))
        return [known[key] for key in keys]

    base.feature_store = remembered
    try:
        yield
    finally:
        base.feature_store = store


def picture_key(image: PreparedImage) -> str:
    pixels = image.pixels.detach().cpu().contiguous().flatten().view(torch.uint8).numpy()
    return repr(image.geometry) + hashlib.sha256(pixels.data).hexdigest()


def is_partitioned(weight: Tensor) -> bool:
    """By ZeRO-3 or FSDP, whose ranks must all run the same modules."""
    return hasattr(weight, "ds_id") or hasattr(weight, "placements") or not weight.numel()
