"""Positions and the attention mask in a sequence of text and image blocks.

A block is a picture's slots between its two markers. It sees all of itself and has one position. A noisy block is
seen by nothing after it, and does not advance the position.
"""

from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.model import Tokens
from ..core.request_state import RequestState
from ..layers.step import Step
from ..layers.visibility import Visibility

# In the request's state, for each token.
HOLDS = "holds_position"  # 1: it is counted, but the next token has the same position. -1: the opposite
NOISY = "is_noisy"


def with_markers(image_index: Tensor) -> Tensor:
    """Spread each slot's picture index (batch, length) to the markers on both sides."""
    return F.pad(image_index, (1, 1), value=-1).unfold(1, 3, 1).amax(-1)


def arrange(step: Step, tokens: Tokens, state: RequestState, block: Tensor, noisy: Tensor, dropped: Tensor) -> Step:
    """Correct a causal step for these blocks, and for those in the cache. All three tensors are (batch, length).

    `block` numbers the blocks and is -1 elsewhere. `dropped` marks hidden tokens that still take a position.
    """
    assert step.visibility is not None and step.positions is not None
    past, length = tokens.past, block.shape[1]
    ends_block = (block < 0) | (block != F.pad(block[:, 1:], (0, 1), value=-1))  # a text token is a block by itself

    holds = state.record(HOLDS, (~ends_block | noisy).long() - dropped.long(), past)
    held = holds.cumsum(1) - holds  # (batch, past + length): by the tokens before each one
    if tokens.opens_sequence is not None:
        held = held - held.gather(1, step.visibility.start)
    positions = step.positions - held[:, past:]

    following = torch.arange(1, length + 1, device=block.device)
    block_stop = torch.where(ends_block, following, length).flip(1).cummin(1).values.flip(1)
    is_noisy = state.record(NOISY, noisy.long(), past) > 0
    expiry = torch.where(is_noisy, F.pad(block_stop, (past, 0)), step.visibility.expiry)
    return replace(step, positions=positions, visibility=Visibility(step.visibility.start, past + block_stop, expiry))


def held_positions(state: RequestState, row: int, stop: int | None = None) -> int:
    """By how much the position lags behind the count of a row's tokens, at column `stop`."""
    return int(state.per_token[HOLDS][row, :stop].sum()) if HOLDS in state.per_token else 0
