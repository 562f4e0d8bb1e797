"""Encoded rows to one padded batch."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ..errors import InputError
from .pieces import Row


@dataclass(frozen=True)
class BatchOptions:
    """The tokenizer keywords that a processor accepts. Tensors are always padded."""

    padding: bool | str | None = None
    padding_side: str | None = None
    pad_to_multiple_of: int | None = None
    truncation: bool | str | None = None
    truncation_side: str | None = None
    max_length: int | None = None
    return_tensors: str | None = None
    return_assistant_tokens_mask: bool = False

    def __post_init__(self) -> None:
        allowed: dict[str, tuple[Any, ...]] = {
            "padding": (None, False, True, "longest", "max_length", "do_not_pad"),
            "padding_side": (None, "left", "right"),
            "truncation": (None, False, True, "longest_first", "only_first", "do_not_truncate"),
            "truncation_side": (None, "left", "right"),
            "return_tensors": (None, "pt", "np"),
        }
        for name, values in allowed.items():
            if getattr(self, name) not in values:
                raise InputError(f"{name} must be one of {values}, not {getattr(self, name)!r}.")
        if self.max_length is not None and self.max_length < 1:
            raise InputError(f"max_length must be positive, not {self.max_length}.")
        if self.padding == "max_length" and self.max_length is None:
            raise InputError("padding='max_length' needs max_length.")

    @property
    def cuts(self) -> bool:
        """As with tokenizers, a max_length truncates unless truncation is switched off."""
        return self.max_length is not None and self.truncation not in (False, "do_not_truncate")


def stack_rows(rows: Sequence[Row], options: BatchOptions, pad_id: int, default_side: str) -> dict[str, Any]:
    """input_ids, attention_mask and, if asked for, assistant_masks."""
    length = max(len(row.ids) for row in rows)
    if options.padding == "max_length":
        length = max(length, options.max_length or 0)
    length += -length % (options.pad_to_multiple_of or 1)
    pads = options.return_tensors is not None or options.padding not in (None, False, "do_not_pad")

    def padded(values: Sequence[int], filler: int) -> list[int]:
        padding = [filler] * (length - len(values)) * pads
        whole = [*padding, *values] if (options.padding_side or default_side) == "left" else [*values, *padding]
        return list(map(int, whole))

    columns = {
        "input_ids": [padded(row.ids, pad_id) for row in rows],
        "attention_mask": [padded(row.visible, 0) for row in rows],
    }
    if options.return_assistant_tokens_mask:
        columns["assistant_masks"] = [padded(row.answer, 0) for row in rows]
    if options.return_tensors is None:
        return columns
    return {name: torch.tensor(values, dtype=torch.long) for name, values in columns.items()}
