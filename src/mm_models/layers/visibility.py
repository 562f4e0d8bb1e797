"""Who attends to whom, as three integer vectors instead of a square mask."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query q sees key k when start[q] <= k < stop[q] and q < expiry[k]. A query that sees nothing yields zeros."""

    start: Tensor  # (batch, queries)
    stop: Tensor  # (batch, queries)
    expiry: Tensor  # (batch, keys); 0 hides a key from every query
    memo: dict[Any, Any] = field(default_factory=dict, init=False, repr=False)

    @classmethod
    def causal(cls, real: Tensor, queries: int) -> "Visibility":
        """The last `queries` tokens each see themselves and the earlier ones for which `real` (batch, keys) holds."""
        batch, keys = real.shape
        stop = torch.arange(keys - queries + 1, keys + 1, device=real.device).repeat(batch, 1)
        # No real token can see padding on the right. Leaving it visible keeps the pattern plainly causal.
        trailing = real.flip(1).cumsum(1).flip(1) == 0
        return cls(torch.zeros_like(stop), stop, (real | trailing) * queries)

    @classmethod
    def spans(cls, start: Tensor, stop: Tensor, keys: int) -> "Visibility":
        """Each query sees its whole span of keys."""
        batch, queries = start.shape
        return cls(start, stop, start.new_full((batch, keys), queries))

    @classmethod
    def packed(cls, lengths: Tensor) -> "Visibility":
        """Sequences of the given lengths lie end to end in one row, and each sees all of itself."""
        ends = lengths.cumsum(0)
        start, stop = (edge.repeat_interleave(lengths)[None] for edge in (ends - lengths, ends))
        return cls.spans(start, stop, start.shape[1])

    def restarting(self, opens: Tensor) -> "Visibility":
        """No query sees past the latest token for which `opens` (batch, queries) holds."""
        start = (torch.arange(self.queries, device=opens.device) * opens).cummax(1).values
        return Visibility(self.start.maximum(start), self.stop, self.expiry)

    @property
    def queries(self) -> int:
        return self.start.shape[1]

    @property
    def keys(self) -> int:
        return self.expiry.shape[1]

    def dense(self) -> Tensor:  # (batch, queries, keys)
        q = torch.arange(self.queries, device=self.start.device)[:, None]
        k = torch.arange(self.keys, device=self.start.device)
        return (self.start[..., None] <= k) & (k < self.stop[..., None]) & (q < self.expiry[:, None])

    def derived(self, derive: Callable[["Visibility"], Derived]) -> Derived:
        """`derive(self)`, computed once and shared by all layers."""
        if derive not in self.memo:
            self.memo[derive] = derive(self)
        return self.memo[derive]
