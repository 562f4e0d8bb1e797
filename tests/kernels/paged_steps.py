"""One decoding step's attention on shuffled pages of odd sizes, and its textbook result."""

from typing import NamedTuple

import torch
from hypothesis import strategies as st

from mm_models.layers.rotary import Rotary, rotate


class PagedStep(NamedTuple):
    query: torch.Tensor  # (rows, heads * head_dim)
    key: torch.Tensor
    value: torch.Tensor
    cos: torch.Tensor  # (rows, head_dim)
    signed_sin: torch.Tensor
    keys: torch.Tensor  # (pages, key heads, page_size, head_dim); NaN wherever no token lies
    values: torch.Tensor
    pages: torch.Tensor
    lengths: torch.Tensor
    visible: torch.Tensor | None

    def in_float64(self):
        """The output, and the cache afterwards."""
        keys, values, outputs = self.keys.double(), self.values.double(), []
        _, key_heads, page_size, head_dim = keys.shape
        for row, length in enumerate(self.lengths.tolist()):
            query, key, value = (part[row].double().view(-1, head_dim) for part in self[:3])
            query, key = (rotate(part, self.cos[row], self.signed_sin[row]) for part in (query, key))
            token = torch.arange(length)
            page, offset = self.pages[row, token // page_size], token % page_size
            keys[page[-1], :, offset[-1]], values[page[-1], :, offset[-1]] = key, value
            seen = slice(None) if self.visible is None else self.visible[row, :length]
            own_keys, own_values = (part[page, :, offset][seen].transpose(0, 1) for part in (keys, values))
            scores = query.view(key_heads, -1, head_dim) @ own_keys.mT * head_dim**-0.5
            outputs.append((scores.softmax(-1) @ own_values).flatten())
        return torch.stack(outputs), keys, values


@st.composite
def paged_steps(draw, longest=90):
    torch.manual_seed(draw(st.integers(0, 2**16)))
    lengths = torch.tensor(draw(st.lists(st.integers(1, longest), min_size=1, max_size=3)))
    key_heads, group = draw(st.integers(1, 3)), draw(st.sampled_from([1, 2, 3, 7]))
    head_dim, page_size = draw(st.sampled_from([2, 6, 16, 22, 64, 74, 128])), draw(st.sampled_from([1, 5, 16, 128]))
    rows, width = len(lengths), -(-int(lengths.max()) // page_size) + draw(st.integers(0, 2))
    pages = torch.randperm(rows * width).view(rows, width)
    keys, values = torch.full((2, rows * width, key_heads, page_size, head_dim), torch.nan)
    for row, length in enumerate(lengths.tolist()):
        token = torch.arange(length - 1)
        for cached in (keys, values):
            cached[pages[row, token // page_size], :, token % page_size] = torch.randn(length - 1, key_heads, head_dim)
    visible = torch.rand(rows, width * page_size) < 0.6 if draw(st.booleans()) else None
    cos, sin = Rotary(head_dim, 1e4)(torch.randint(999, (rows, 1)))
    query, key, value = (torch.randn(rows, heads * key_heads * head_dim) for heads in (group, 1, 1))
    return PagedStep(query, key, value, cos[:, 0, 0], sin[:, 0, 0], keys, values, pages, lengths, visible)
