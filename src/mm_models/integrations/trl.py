"""TRL's trainers, whose ideas of where pictures are differ from ours in three places.

TRL has no hooks for these, so its classes are wrapped once it is imported. With others' processors the wrappers do
nothing.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import wraps
from types import ModuleType
from typing import Any

from ..errors import InputError
from ..layers.loss import IGNORED
from ..processing.image_batch import Purpose, unpack_images
from ..processing.processor import MultimodalProcessor
from .patching import Patches


def adapt_trl(patches: Patches) -> None:
    patches.after_import("trl.trainer.sft_trainer", lambda module: adapt_sft(patches, module))
    patches.after_import("trl.trainer.grpo_trainer", lambda module: adapt_rewards(patches, module.GRPOTrainer))
    patches.after_import("trl.trainer.rloo_trainer", lambda module: adapt_rewards(patches, module.RLOOTrainer))


def adapt_sft(patches: Patches, module: ModuleType) -> None:
    """SFTTrainer passes pictures on only if the rows have an `images` column. Ours hold them in their messages."""
    stock = module.SFTTrainer.__init__

    @wraps(stock)
    def init(trainer: Any, *arguments: Any, **keywords: Any) -> None:
        call = inspect.signature(stock).bind(trainer, *arguments, **keywords)
        given = call.arguments
        names = [name for name in ("train_dataset", "eval_dataset") if given.get(name) is not None]
        may_be_ours = isinstance(given.get("processing_class"), MultimodalProcessor | None)
        if may_be_ours and any(has_images_in_messages(given[name]) for name in names):
            given |= {name: with_images_column(given[name]) for name in names}
        stock(*call.args, **call.kwargs)
        is_stock_collator = isinstance(trainer.data_collator, module.DataCollatorForVisionLanguageModeling)
        if is_stock_collator and isinstance(trainer.processing_class, MultimodalProcessor):
            head = trainer.model.get_output_embeddings()
            trainer.data_collator = TextLabels(trainer.data_collator, head.out_features)

    patches.set_attribute(module.SFTTrainer, "__init__", init)


def has_images_in_messages(data: Any) -> bool:
    """Of a stream, only the first row is looked at."""
    if isinstance(data, Mapping):
        return any(map(has_images_in_messages, data.values()))
    first: Mapping[str, Any] = next(iter(data), {})
    if "messages" not in first or "images" in first or "image" in first:
        return False
    rows = data if hasattr(data, "__len__") else [first]
    contents = (message.get("content") for row in rows for message in row["messages"])
    parts = (part for content in contents if isinstance(content, list) for part in content)
    return any(isinstance(part, Mapping) and part.get("type") == "image" for part in parts)


def with_images_column(data: Any) -> Any:
    """The column is empty: TRL then hands the messages to the processor as they are."""
    if isinstance(data, Mapping):
        return {name: with_images_column(split) for name, split in data.items()}
    if {"images", "image"} & next(iter(data), {}).keys():
        return data
    if hasattr(data, "__len__"):
        return data.add_column("images", [[]] * len(data))
    return data.map(lambda row: {"images": []})


class TextLabels:
    """TRL labels every token and scores it with the text head, which lacks Mllama's and Molmo's image tokens."""

    def __init__(self, collator: Callable[[Any], Any], head_rows: int) -> None:
        self.collator, self.head_rows = collator, head_rows

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> Any:
        batch = self.collator(rows)
        images = unpack_images(batch.get("pixel_values"), batch.get("image_sizes"))
        if any(image.geometry.purpose == Purpose.TARGET for image in images):
            raise InputError("TRL cannot learn an answer that is a picture. Use Trainer with ConversationCollator.")
        batch["labels"] = batch["labels"].masked_fill(batch["labels"] >= self.head_rows, IGNORED)
        return batch


def adapt_rewards(patches: Patches, trainer_class: Any) -> None:
    """GRPO and RLOO cut `image_sizes` by each row's number of pictures. Ours has one entry a row, so they get 1."""
    stock_generate = trainer_class._generate_and_score_completions
    stock_score = trainer_class._get_per_token_logps_and_entropies

    def one_a_row(trainer: Any, inputs: dict[str, Any]) -> dict[str, Any]:
        if not isinstance(trainer.processing_class, MultimodalProcessor) or inputs.get("num_images") is None:
            return inputs
        return inputs | {"num_images": [1] * len(inputs["num_images"])}

    @wraps(stock_generate)
    def generate(trainer: Any, *arguments: Any, **keywords: Any) -> dict[str, Any]:
        return one_a_row(trainer, stock_generate(trainer, *arguments, **keywords))

    @wraps(stock_score)
    def score(trainer: Any, *arguments: Any, **keywords: Any) -> Any:
        return stock_score(trainer, *arguments, **one_a_row(trainer, keywords))

    patches.set_attribute(trainer_class, "_generate_and_score_completions", generate)
    patches.set_attribute(trainer_class, "_get_per_token_logps_and_entropies", score)
