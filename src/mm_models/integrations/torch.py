"""torch."""

from collections.abc import Iterable

import torch
from torch import Tensor


def mark_dynamic(tensors: Iterable[Tensor], dim: int) -> None:
    """Have `torch.compile` serve every size of this dimension with one graph."""
    for tensor in tensors:
        torch._dynamo.maybe_mark_dynamic(tensor, dim)
