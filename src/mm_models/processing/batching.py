"""Encoded rows to one batch: the tokenizer's keywords, truncation and padding."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ..errors import InputError
from .pieces import ImagePart, Piece, Row, Text
from .settings import ALWAYS_DONE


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


GROUPS = ("processor_kwargs", "common_kwargs", "text_kwargs", "images_kwargs", "videos_kwargs", "audio_kwargs")
# These can change nothing here, whatever their value.
WITHOUT_EFFECT = ("load_audio_from_video", "sampling_rate", "verbose")
# These are accepted when they ask for what we do anyway.
FIXED = {
    **dict.fromkeys((*ALWAYS_DONE, "do_convert_rgb", "do_pad", "return_attention_mask"), True),
    **dict.fromkeys(("return_token_type_ids", "return_mm_token_type_ids", "return_offsets_mapping"), False),
}
SOUND = ("audio", "audios")


def flattened(keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords with those of `text_kwargs` and the other groups among them."""
    flat = {key: value for key, value in keywords.items() if key not in GROUPS}
    for group in GROUPS:
        for key, value in flattened(keywords[group]).items() if keywords.get(group) else ():
            if flat.setdefault(key, value) is not value and flat[key] != value:
                raise InputError(f"{key} is given twice: as {flat[key]!r}, and in {group} as {value!r}.")
    return flat


def without_harmless(keywords: Mapping[str, Any]) -> dict[str, Any]:
    for key in SOUND:
        if not is_empty(keywords.get(key)):
            raise InputError(f"{key} cannot be read: these models take no sound.")
    for key, value in FIXED.items():
        if keywords.get(key) not in (None, value):
            raise InputError(f"{key}={keywords[key]!r} is not supported. Leave it out.")
    return {key: value for key, value in keywords.items() if key not in (*WITHOUT_EFFECT, *FIXED, *SOUND)}


def is_empty(value: Any) -> bool:
    return value is None or (isinstance(value, list | tuple) and all(map(is_empty, value)))


# What a picture counts as, in characters, when deciding how much of a prompt to read.
IMAGE_WEIGHT = 4096


def clipped(pieces: list[Piece], characters: int, side: str) -> list[Piece] | None:
    """About this many characters, with the rest cut from that side. None if the prompt is no longer than that."""
    kept: list[Piece] = []
    for piece in pieces if side == "right" else reversed(pieces):
        weight = len(piece.text) if isinstance(piece, Text) else IMAGE_WEIGHT if isinstance(piece, ImagePart) else 1
        if weight > characters:
            if isinstance(piece, Text):
                start = 0 if side == "right" else weight - characters
                kept.append(replace(piece, text=piece.text[start : start + characters]))
            return kept if side == "right" else kept[::-1]
        kept.append(piece)
        characters -= weight
    return None


def truncated(row: Row, length: int, side: str, where: str, needs_answer: bool) -> Row:
    """At most `length` tokens, with the rest cut from that side."""
    start = 0 if side == "right" else max(0, len(row.ids) - length)
    stop = start + length
    for image in row.images:
        if image.start < start < image.stop or image.start < stop < image.stop:
            beside, through = image.start, image.stop
            if side == "left":
                beside, through = len(row.ids) - image.stop, len(row.ids) - image.start
            raise InputError(
                f"{where}: max_length={length} falls inside a picture. Use at least {through} to keep it, or at "
                f"most {beside} to drop it."
            )
    if needs_answer and not any(row.answer[start:stop]):
        from_kept_end = row.answer if side == "right" else row.answer[::-1]
        needed = f"at least {from_kept_end.index(True) + 1}" if any(row.answer) else f"more than {len(row.ids)}"
        raise InputError(f"{where}: max_length={length} leaves no answer token. That takes {needed}.")
    images = [
        image._replace(start=image.start - start, stop=image.stop - start)
        for image in row.images
        if start <= image.start and image.stop <= stop
    ]
    return Row(row.ids[start:stop], row.answer[start:stop], row.visible[start:stop], images)


def pad_on_the_left(input_ids: Tensor, keep: Tensor) -> tuple[Tensor, Tensor]:
    """Move each row's kept tokens to its right end, in order. Returns the ids and their attention mask."""
    order = keep.long().argsort(dim=1, stable=True)
    return input_ids.gather(1, order), keep.long().gather(1, order)


def stack_prompts(prompts: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Batches of (ids, tokens to keep) as one left-padded batch that is no wider than its longest row."""
    length = max(int(keep.sum(1).max()) for _, keep in prompts)
    shifted = [pad_on_the_left(ids, keep) for ids, keep in prompts]
    ids, mask = (
        torch.cat([F.pad(part, (length - part.shape[1], 0)) for part in parts]) for parts in zip(*shifted, strict=True)
    )
    return ids * mask, mask


def end_with(ids: Tensor, attention_mask: Tensor, token_id: int) -> tuple[Tensor, Tensor]:
    """Append the token to each left-padded row that does not end in it."""
    keep = torch.cat([attention_mask, ids[:, -1:] != token_id], dim=1)
    ids, mask = pad_on_the_left(F.pad(ids, (0, 1), value=token_id), keep)
    return ids, mask.bool()
