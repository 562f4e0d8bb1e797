"""Conversations to training batches."""

from collections.abc import Mapping, Sequence
from random import Random
from typing import Any

import torch
from torch import Tensor

from ..errors import InputError
from ..layers.loss import IGNORED
from ..processing.processor import MultimodalProcessor


class ConversationCollator:
    """Labels the assistant's turns and nothing else. Each row is {"messages": ...}, with "images" if parts name none.

    With `drop_conditioning`, picture answers sometimes lose their prompt, so that guidance keeps working. Other
    keywords go to `apply_chat_template`.
    """

    def __init__(
        self,
        processor: MultimodalProcessor[Any],
        max_length: int | None = None,
        drop_conditioning: bool = False,
        **keywords: Any,
    ) -> None:
        self.processor, self.drop_conditioning = processor, drop_conditioning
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
        return {**batch, "labels": batch["input_ids"].masked_fill(~answers, IGNORED)}

    def chance(self, rows: Sequence[Mapping[str, Any]]) -> Random:
        """Seeded by torch, whose state `Trainer` sets, and varies between workers."""
        return Random(int(torch.randint(2**62, ())))
