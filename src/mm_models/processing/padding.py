"""Moving the padding of token batches."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor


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
