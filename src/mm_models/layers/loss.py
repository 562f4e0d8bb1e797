"""Cross-entropy that never holds the logits of a whole batch."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor
from torch.utils.checkpoint import checkpoint

IGNORED = -100
LOGITS_PER_CHUNK = 2**26  # 256 MB in float32


def summed_cross_entropy(head: Callable[[Tensor], Tensor], states: Tensor, targets: Tensor, vocab_size: int) -> Tensor:
    """The sum over states (tokens, width) and targets (tokens,). The backward pass computes each chunk again."""

    def chunk_loss(states: Tensor, targets: Tensor) -> Tensor:
        logits = head(states).float()
        return F.cross_entropy(logits, targets.to(logits.device), reduction="sum")

    size = max(1, LOGITS_PER_CHUNK // vocab_size)
    if len(states) <= size:
        return chunk_loss(states, targets)
    chunks = zip(states.split(size), targets.split(size), strict=True)
    first, *rest = (checkpoint(chunk_loss, *chunk, use_reentrant=False) for chunk in chunks)
    return sum(rest, first)


def next_token_pairs(hidden: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """Each label that is not ignored, with the state one position before it."""
    following = labels[:, 1:].to(hidden.device)
    labelled = following != IGNORED
    return hidden[:, :-1][labelled], following[labelled]


def last_stretch(marked: Tensor) -> Tensor:
    """Of each row's runs of True (batch, length), only the last."""
    stretch = (marked.long().diff(dim=1, prepend=marked.new_zeros(len(marked), 1)) == 1).cumsum(1)
    return marked & (stretch == stretch[:, -1:])
