"""Conversations to training batches."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..layers.loss import IGNORED
from ..processing.image_batch import pack_images, unpack_images
from .aliases import Processor

PADDING_KEYWORDS = ("padding", "padding_side", "pad_to_multiple_of")


class ConversationCollator:
    """Labels the assistant's turns and nothing else. Each row is {"messages": ...}, with "images" if parts name none.

    With `drop_conditioning`, picture answers sometimes lose their prompt, so that guidance keeps working. With `pack`,
    the rows lie end to end in a batch of one, which gives the same loss without padding. Other keywords go to
    `apply_chat_template`.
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
        self.processor, self.drop_conditioning, self.pack = processor, drop_conditioning, pack
        self.keywords = {"max_length": max_length, "padding_side": "right", **keywords}

    def __call__(self, rows: Sequence[Mapping[str, Any]]) -> dict[str, Tensor]:
        if not all("messages" in row for row in rows):
            raise InputError("Each row needs 'messages'. With Trainer, set remove_unused_columns=False.")
        batch = self.processor.apply_chat_template(
            [row["messages"] for row in rows],
            images=[row.get("images") for row in rows],
            tokenize=True,
            return_dict=True,
            return_tensors="pt",
            return_assistant_tokens_mask=True,
            drop_conditioning=self.chance(rows) if self.drop_conditioning else None,
            **self.keywords,
        )
        answers = batch.pop("assistant_masks").bool()
        if not (answered := answers.any(1)).all():
            raise InputError(f"Row {int(answered.long().argmin())} has no assistant message to learn from.")
        padded = {**batch, "labels": batch["input_ids"].masked_fill(~answers, IGNORED)}
        return packed(padded) if self.pack else padded

    def chance(self, rows: Sequence[Mapping[str, Any]]) -> Random:
        """Seeded by torch, whose state `Trainer` sets, and varies between workers."""
        return Random(int(torch.randint(2**62, ())))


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
    images = [image._replace(row=0) for image in unpack_images(batch.get("pixel_values"), batch.get("image_sizes"))]
    return {name: values[in_row][None] for name, values in columns.items()} | pack_images(images, 1)
