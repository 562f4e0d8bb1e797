"""Positions and visibility in a sequence of text and picture blocks.

A block is a picture's slots between its two markers. It sees all of itself and has one position. A noisy block is
seen by nothing after it, and does not advance the position.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import Cache

from ..core.cache import recall, remember
from ..layers.step import Step
from ..layers.visibility import Visibility

# A token's notes in the cache.
ADVANCES, NOISY = 1, 2


def with_markers(owner: Tensor) -> Tensor:
    """Spread each slot's picture index (batch, length) to the markers on both sides."""
    padded = F.pad(owner, (1, 1), value=-1)
    return padded.unfold(1, 3, 1).amax(-1)


def arrange(step: Step, real: Tensor, block: Tensor, noisy: Tensor, dropped: Tensor, notes_slot: int) -> Step:
    """`real` covers cached and new tokens, the others only new ones: (batch, length).

    `block` numbers the blocks and is -1 elsewhere. `dropped` marks hidden tokens that still take a position.
    """
    length = block.shape[1]
    past = real.shape[1] - length
    ends = (block < 0) | (block != F.pad(block[:, 1:], (0, 1), value=-1))  # a text token is a block by itself
    advances = (real[:, past:] & ends & ~noisy) | dropped
    notes = remember(step.cache, notes_slot, past, advances * ADVANCES + noisy * NOISY)
    steps = notes & ADVANCES
    positions = (steps.cumsum(1) - steps)[:, past:]

    following = torch.arange(1, length + 1, device=block.device)
    block_stop = torch.where(ends, following, length).flip(1).cummin(1).values.flip(1)
    assert step.visibility is not None
    expiry = torch.where(notes & NOISY > 0, F.pad(block_stop, (past, 0)), step.visibility.expiry)
    return replace(step, positions=positions, visibility=Visibility(step.visibility.start, past + block_stop, expiry))


def advancing(cache: Cache, notes_slot: int) -> Tensor:
    """Which cached tokens (batch, length) moved the position on."""
    return recall(cache, notes_slot) & ADVANCES > 0
