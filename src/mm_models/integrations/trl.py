"""TRL's trainers in users' programs. Their ideas of where pictures are differ from ours, and they have no hooks.

Only their constructors are wrapped, and with others' processors the wrappers do nothing.
"""

import copy
import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial, wraps
from importlib import import_module
from types import ModuleType
from typing import Any

from ..errors import InputError
from .patching import Patches

Row = Mapping[str, Any]
USE_TRAINER = "Use Trainer with ConversationCollator."


def adapt_trl(patches: Patches, processor_class: type) -> None:
    def wrap(name: str, module: ModuleType) -> None:
        trainer_class = getattr(module, f"{name}Trainer")
        stock = trainer_class.__init__

        @wraps(stock)
        def init(trainer: Any, *arguments: Any, **keywords: Any) -> None:
            call = inspect.signature(stock).bind(trainer, *arguments, **keywords)
            given = call.arguments
            data = {key: given[key] for key in ("train_dataset", "eval_dataset") if given.get(key) is not None}
            may_be_ours = isinstance(given.get("processing_class"), processor_class | None)
            if name == "SFT" and may_be_ours and any(map(has_images_in_messages, splits(data))):
                given |= with_images_column(data)
            stock(*call.args, **call.kwargs)
            if not isinstance(trainer.processing_class, processor_class):
                return
            if name in ("GRPO", "RLOO"):
                keep_pictures_by_row(trainer)
            elif type(trainer.data_collator).__name__.startswith("DataCollatorForVision"):
                if any(map(has_tools, splits(data))):
                    raise InputError(f"TRL would leave out the `tools` of rows with pictures. {USE_TRAINER}")
                vocab_size = trainer.model.get_output_embeddings().out_features
                trainer.data_collator = partial(text_answers, trainer.data_collator, vocab_size)

        patches.set_attribute(trainer_class, "__init__", init)

    for name in ("SFT", "DPO", "GRPO", "RLOO"):
        patches.after_import(f"trl.trainer.{name.lower()}_trainer", partial(wrap, name))


def splits(data: Any) -> list[Any]:
    return [split for value in data.values() for split in splits(value)] if isinstance(data, Mapping) else [data]


def has_image(messages: Iterable[Row]) -> bool:
    parts = (part for message in messages if isinstance(message.get("content"), list) for part in message["content"])
    return any(isinstance(part, Mapping) and part.get("type") == "image" for part in parts)


def has_tools(data: Any) -> bool:
    """A stream cannot be read ahead, so there the column is enough."""
    return "tools" in next(iter(data), {}) and (not hasattr(data, "__len__") or any(data["tools"]))


def has_images_in_messages(data: Any) -> bool:
    """Of a stream, only the first row is looked at."""
    first: Row = next(iter(data), {})
    if "messages" not in first or "images" in first or "image" in first:
        return False
    return any(has_image(row["messages"]) for row in (data if hasattr(data, "__len__") else [first]))


def with_images_column(data: Any) -> Any:
    """SFTTrainer passes pictures on only if there is such a column. If it is empty, the messages stay as they are."""
    if isinstance(data, Mapping):
        return {name: with_images_column(split) for name, split in data.items()}
    if {"images", "image"} & next(iter(data), {}).keys():
        return data
    if hasattr(data, "__len__"):
        return data.add_column("images", [[]] * len(data))
    return data.map(lambda _: {"images": []})


def text_answers(collate: Callable[[Any], Any], vocab_size: int, rows: Sequence[Row]) -> Any:
    """TRL labels every token and scores it with the text head, which lacks Mllama's and Molmo's image tokens."""
    columns = (row.get(name) for row in rows for name in ("messages", "completion", "chosen", "rejected"))
    if has_image(m for column in columns if isinstance(column, list) for m in column if m["role"] == "assistant"):
        raise InputError(f"TRL cannot learn an answer that is a picture. {USE_TRAINER}")
    batch = collate(rows)
    if "labels" in batch:
        batch["labels"] = batch["labels"].masked_fill(batch["labels"] >= vocab_size, -100)
    return batch


def grpo_trainer(model: Any, **keywords: Any) -> Any:
    """For `finetune`. TRL would load a full model's reference by name, which may by now stand for other weights."""
    module = import_module("trl.trainer.grpo_trainer")
    with Patches() as patches:
        patches.set_attribute(module, "create_model_from_path", lambda *_, **__: copy.deepcopy(model))
        trainer = module.GRPOTrainer(model, **keywords)
    keep_pictures_by_row(trainer)
    return trainer


def keep_pictures_by_row(trainer: Any) -> None:
    """Our `pixel_values` and `image_sizes` have one entry for each row, whatever number of pictures it has."""
    if hasattr(trainer, "_get_image_inputs"):
        trainer._get_image_inputs = partial(with_empty_rows, trainer._get_image_inputs)
    else:
        count_one_picture_a_row(trainer)


def with_empty_rows(prepare: Callable[..., dict[str, Any]], images: Sequence[Any], input_ids: Any) -> dict[str, Any]:
    """From 1.21 on, GRPO and RLOO leave out the rows that have no picture."""
    inputs, has_pictures = prepare(images, input_ids), list(map(bool, images))
    for name in ("pixel_values", "image_sizes"):
        if name in inputs and len(inputs[name]) < len(images):
            whole = inputs[name].new_zeros(len(images), *inputs[name].shape[1:])
            whole[has_pictures] = inputs[name]
            inputs[name] = whole
    return inputs


def count_one_picture_a_row(trainer: Any) -> None:
    """In 1.20, they cut `image_sizes` by each row's number of pictures, so they are told that it is 1."""
    generate = trainer._generate_and_score_completions
    score = trainer._get_per_token_logps_and_entropies

    def one_a_row(inputs: dict[str, Any]) -> dict[str, Any]:
        return inputs if inputs.get("num_images") is None else inputs | {"num_images": [1] * len(inputs["num_images"])}

    trainer._generate_and_score_completions = lambda *given, **keywords: one_a_row(generate(*given, **keywords))
    trainer._get_per_token_logps_and_entropies = lambda *given, **keywords: score(*given, **one_a_row(keywords))
