"""Matching the placeholders of a prompt with its pictures. Every route into a model passes this check."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InputError


class Claim(NamedTuple):
    """A picture's need for placeholders."""

    row: int
    tokens: int


def assign_placeholders(is_placeholder: Tensor, claims: Sequence[Claim]) -> Tensor:
    """For each token (batch, length), the index of the picture that fills it, or -1. A row's first ones are taken."""
    if claims and claims[-1].row >= len(is_placeholder):
        raise InputError(f"Got pictures for row {claims[-1].row} of a batch of {len(is_placeholder)}.")
    image_index = torch.full_like(is_placeholder, -1, dtype=torch.long)
    for row in sorted({claim.row for claim in claims}):
        wanted = [index for index, claim in enumerate(claims) if claim.row == row for _ in range(claim.tokens)]
        columns = is_placeholder[row].nonzero().flatten()
        if len(columns) < len(wanted):
            raise InputError(
                f"Row {row} has {len(columns)} image tokens for {len(wanted)} picture features. If the prompt was "
                "cut, raise max_length; otherwise use the processor of the same checkpoint."
            )
        image_index[row, columns[: len(wanted)]] = image_index.new_tensor(wanted)
    return image_index


def refuse_unfilled(is_placeholder: Tensor, image_index: Tensor, allow_lone: bool) -> None:
    """A placeholder without a picture would be answered blind. A lone one may be a word that the model wrote itself."""
    unfilled = is_placeholder & (image_index < 0)
    if allow_lone:
        pairs = is_placeholder[:, 1:] & is_placeholder[:, :-1]
        unfilled = pairs & (unfilled[:, 1:] | unfilled[:, :-1])
    if unfilled.any():
        row = int(unfilled.any(1).long().argmax())
        found, filled = int(is_placeholder[row].sum()), int((image_index[row] >= 0).sum())
        raise InputError(
            f"Row {row} has {found} image tokens, but no pixel_values for {found - filled} of them. Give the pictures "
            "to the processor, and pass the model all that it returns."
        )


def uncached_claims(is_placeholder: Tensor, claims: Sequence[Claim], past: int) -> list[int]:
    """The indices of the pictures still to be read. The caller may or may not repeat those of the `past` tokens."""
    cached, new = is_placeholder[:, :past].sum(1).tolist(), is_placeholder[:, past:].sum(1).tolist()
    kept = []
    for index, (row, tokens) in enumerate(claims):
        remaining = sum(claim.tokens for claim in claims[index:] if claim.row == row)
        if row < len(new) and remaining > new[row] and tokens <= cached[row]:
            cached[row] -= tokens
        else:
            kept.append(index)
    return kept
