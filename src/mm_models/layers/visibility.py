"""Who attends to whom, as three integer vectors instead of a square mask."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TypeVar

import torch
from torch import Tensor

Derived = TypeVar("Derived")
Plan = Callable[[Tensor, Tensor, Tensor], Tensor]  # attends under one visibility


@dataclass(frozen=True, eq=False)
class Visibility:
    """Query q sees key k when start[q] <= k < stop[q] and q < expiry[k]. A query that sees nothing yields zeros."""

    start: Tensor  # (batch, queries)
    stop: Tensor  # (batch, queries)
    expiry: Tensor  # (batch, keys); 0 hides a key from every query

    @classmethod
    def causal(cls, attention_mask: Tensor, queries: int) -> "Visibility":
        """The last `queries` tokens each see themselves and the earlier ones that the mask (batch, keys) keeps."""
        batch, keys = attention_mask.shape
        stop = torch.arange(keys - queries + 1, keys + 1, device=attention_mask.device).repeat(batch, 1)
        # No token of a prompt can see padding on the right. Leaving it visible keeps the pattern plainly causal.
        trailing = attention_mask.flip(1).cumsum(1).flip(1) == 0
        return cls(torch.zeros_like(stop), stop, (attention_mask | trailing) * queries)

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

    def restarting(self, opens: Tensor | None) -> "Visibility":
        """No query sees past the latest token for which `opens` (batch, queries) holds."""
        if opens is None:
            return self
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
        memo = vars(self).setdefault("memo", {})  # not a field: libraries that walk a model's inputs rebuild those
        if derive not in memo:
            memo[derive] = derive(self)
        return memo[derive]
