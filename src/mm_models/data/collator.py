"""Conversations to training batches."""

import json
from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from ..errors import InputError
from ..layers.loss import IGNORED
from ..processing.image_batch import PreparedImage, pack_images, unpack_images
from ..processing.messages import read_conversation
from ..processing.processor import MultimodalProcessor

PADDING_KEYWORDS = ("padding", "padding_side", "pad_to_multiple_of")
# Parts of a prompt that other formats keep beside the messages.
UNREAD_COLUMNS = ("system", "history", "choices", "options", "A", "objects", "video", "audio", "audios")

Processor = MultimodalProcessor[Any]
Row = Mapping[str, Any]


class ConversationCollator:
    """A `data_collator` for `Trainer` that labels the assistant's turns and nothing else.

    Each row has "messages", and "images" or "videos" for parts that name none. Its "tools", "documents" and
    "chat_template_kwargs" go to the chat template, and are refused if that has no place for them.

    Args:
        processor: The model's processor.
        max_length: Cuts longer rows to this many tokens. A cut inside a picture or before the answer is an error.
        drop_conditioning: Picture answers sometimes lose their prompt, so that classifier-free guidance keeps working.
        pack: Lays the rows end to end in a batch of one, which gives the same loss without padding.
        **keywords: Others of `apply_chat_template`.

    Example:
        ```python
        Trainer(model, args, train_dataset=data, data_collator=mm_models.ConversationCollator(processor))
        ```
    """

    def __init__(
        self,
        processor: Processor,
        max_length: int | None = None,
        drop_conditioning: bool = False,
        *,
        pack: bool = False,
        **keywords: Any,
    ) -> None:
        if pack and (given := [name for name in PADDING_KEYWORDS if name in keywords]):
            raise InputError(f"Packed rows have no padding. Leave out {given[0]}, or pack=True.")
        self.processor = processor
        self.drop_conditioning = drop_conditioning
        self.pack = pack
        self.keywords = {"max_length": max_length, "padding_side": "right", **keywords}

    def __call__(self, rows: Sequence[Row]) -> dict[str, Tensor]:
        if not all("messages" in row for row in rows):
            raise InputError("Each row needs 'messages'. With Trainer, set remove_unused_columns=False.")
        for row in rows:
            refuse_unread_columns(row)
        chance = self.chance(rows) if self.drop_conditioning else None
        if any(map(template_variables, rows)):  # one call takes one set of them
            batch = self.stacked([self.encode([row], chance) for row in rows])
        else:
            batch = self.encode(rows, chance)
        answers = batch.pop("assistant_masks").bool()
        if not (answered := answers.any(1)).all():
            raise InputError(f"Row {int(answered.long().argmin())} has no assistant message to learn from.")
        padded = {**batch, "labels": batch["input_ids"].masked_fill(~answers, IGNORED)}
        return packed(padded) if self.pack else padded

    def encode(self, rows: Sequence[Row], chance: Random | None) -> dict[str, Tensor]:
        return self.processor.apply_chat_template(
            [row["messages"] for row in rows],
            images=[row.get("images") for row in rows],
            videos=[row.get("videos") for row in rows],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
            drop_conditioning=chance,
            **self.keywords | template_variables(rows[0]),
        )

    def stacked(self, rows: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
        """Batches of one row each, as one batch."""
        fillers = {"input_ids": self.processor.tokenizer.pad_token_id, "attention_mask": 0, "assistant_masks": 0}
        side = self.keywords["padding_side"]
        padded = {key: pad_sequence([row[key][0] for row in rows], True, fillers[key], side) for key in fillers}
        images = [image._replace(row=index) for index, row in enumerate(rows) for image in images_of(row)]
        return padded | pack_images(images, len(rows))

    def chance(self, rows: Sequence[Row]) -> Random:
        """Seeded by torch, whose state `Trainer` sets, and varies between workers."""
        return Random(int(torch.randint(2**62, ())))


def refuse_unread_columns(row: Row) -> None:
    unread = [name for name in UNREAD_COLUMNS if row.get(name)]
    if row.get("image") is not None and not any(message.images for message in read_conversation(row["messages"])):
        unread.append("image")
    if unread:
        raise InputError(f"The model would not see a row's {unread[0]!r}. Write it into the messages, or remove it.")


def template_variables(row: Row) -> dict[str, Any]:
    """Data sets often store them as JSON, since Arrow would give every tool the parameters of all others."""
    cells = {key: row[key] for key in ("tools", "documents", "chat_template_kwargs") if row.get(key)}
    values = {key: json.loads(cell) if isinstance(cell, str) else cell for key, cell in cells.items()}
    return {**values.pop("chat_template_kwargs", {}), **values}


def images_of(batch: Mapping[str, Tensor]) -> list[PreparedImage]:
    return unpack_images(batch.get("pixel_values"), batch.get("image_sizes"))


def packed(batch: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """A batch padded on the right as one row. The model keeps its parts apart by where `position_ids` restart."""
    mask = batch["attention_mask"]  # (rows, length)
    # Only the zeros at the end are padding. Those inside a row hide a token that still takes a position.
    in_row = mask.flip(1).cumsum(1).flip(1) > 0
    columns = {
        "input_ids": batch["input_ids"],
        "attention_mask": mask,
        "position_ids": torch.arange(mask.shape[1]).expand_as(mask),
        "labels": batch["labels"].index_fill(1, torch.tensor(0), IGNORED),  # no row predicts the next one's start
    }
    images = [image._replace(row=0) for image in images_of(batch)]
    return {name: values[in_row][None] for name, values in columns.items()} | pack_images(images, 1)
