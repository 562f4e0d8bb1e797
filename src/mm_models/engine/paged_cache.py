"""Keys and values in pages, and the plain attention over them, which defines what the kernels compute."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from ..core.model import MultimodalModel
from ..kernels.quantized import FP8, FP8_MAX
from ..layers.attend import attend
from ..layers.step import Step
from ..layers.varlen import has_flash
from ..layers.visibility import Visibility


class KVPool:
    """All keys and values of a decoder, on one device. A page holds the same tokens in every layer.

    Image keys have fewer layers, so each cross-attention layer takes a page's room in `stacked` self-attention layers.
    """

    def __init__(
        self, like: Tensor, layers: int, pages: int, page_size: int, stacked: int = 1, dtype: torch.dtype | None = None
    ) -> None:
        _, num_kv_heads, _, head_dim = like.shape
        self.page_size, self.stacked = page_size, stacked
        self.dtype = like.dtype  # of the arithmetic. The memory's may be FP8
        # Never cleared: a CPU gives memory only to pages that are written, and attention reads no unwritten key.
        self.memory = like.new_empty(2, layers, pages, num_kv_heads, page_size, head_dim, dtype=dtype)
        # The memory as rows of head_dim, from each layer's keys on. So the same `slots` serve all layers.
        vectors, layer_rows = self.memory.view(-1, head_dim), pages * num_kv_heads * page_size
        self.vectors_from = [vectors[index * layer_rows :] for index in range(layers)]

    def layer(self, index: int) -> tuple[Tensor, Tensor]:  # each (pages, key heads, page_size, head_dim)
        return self.memory[0, index], self.memory[1, index]

    def image_layer(self, index: int) -> tuple[Tensor, Tensor]:  # each (stacked * pages, ...)
        keys, values = self.memory[:, index * self.stacked : (index + 1) * self.stacked]
        return keys.flatten(0, 1), values.flatten(0, 1)

    def image_pages(self, pages: Tensor) -> Tensor:
        """Pages (..., n) of the pool as pages (..., n * stacked) of an `image_layer`."""
        offsets = torch.arange(self.stacked, device=pages.device) * self.memory.shape[2]
        return (pages[..., None] + offsets).flatten(-2)

    def slots(self, page: Tensor, offset: Tensor) -> Tensor:
        """Where some tokens' keys and values lie in `vectors_from`: (2, tokens, key heads)."""
        heads = self.memory.shape[3]
        keys = (page[:, None] * heads + torch.arange(heads, device=page.device)) * self.page_size + offset[:, None]
        return torch.stack([keys, keys + self.memory.shape[1:-1].numel()])

    def slots_of(self, pages: Tensor, length: int) -> Tensor:
        """Those of a sequence's first tokens."""
        token = torch.arange(length, device=pages.device)
        return self.slots(pages[token // self.page_size], token % self.page_size)

    def read(self, layer_index: int, slots: Tensor) -> tuple[Tensor, ...]:
        """Keys and values, each (1, key heads, tokens, head_dim)."""
        vectors = F.embedding(slots, self.vectors_from[layer_index])  # which is the fastest way to take rows
        return vectors.to(self.dtype).transpose(1, 2).chunk(2)

    def write(self, layer_index: int, slots: Tensor, key: Tensor, value: Tensor) -> None:
        """Takes them as `read` gives them."""
        new = torch.cat([key, value]).transpose(1, 2)
        if self.memory.dtype == FP8:
            new = new.clamp(-FP8_MAX, FP8_MAX)
        self.vectors_from[layer_index][slots] = new.to(self.memory)


class PageTable(NamedTuple):
    pages: Tensor  # (rows, max_pages)
    lengths: Tensor  # (rows,): how many keys each row has, its new one included
    used_pages: int  # by all rows together
    visible: Tensor | None = None  # (rows, max_pages * page_size): may hide some of them


# Takes the query (rows, heads * head_dim), a layer's keys and values, and the table. Returns the query's shape.
PagedAttention = Callable[[Tensor, Tensor, Tensor, PageTable], Tensor]


def plain_paged_attention(query: Tensor, keys: Tensor, values: Tensor, table: PageTable) -> Tensor:
    """Page by page, so that a short row costs no more beside a long one."""
    _, num_kv_heads, page_size, head_dim = keys.shape
    counts = (table.lengths + page_size - 1) // page_size
    row = torch.repeat_interleave(counts, output_size=table.used_pages)  # (used pages,)
    column = torch.arange(len(row), device=row.device) - (counts.cumsum(0) - counts)[row]
    page = table.pages[row, column]
    token = column[:, None] * page_size + torch.arange(page_size, device=row.device)
    seen = token < table.lengths[row, None]  # (used pages, page_size)
    if table.visible is not None:
        seen &= table.visible[row[:, None], token]

    heads = query.unflatten(1, (num_kv_heads, -1, head_dim)).float() * head_dim**-0.5
    scores = (heads[row] @ keys[page].float().mT).masked_fill(~seen[:, None, None], -torch.inf)
    peaks = heads.new_full(heads.shape[:3], -1e30)  # finite, for a row that sees nothing
    peaks.scatter_reduce_(0, row[:, None, None].expand(scores.shape[:3]), scores.amax(-1), "amax")
    weights = (scores - peaks[row, ..., None]).exp()
    totals = torch.zeros_like(peaks).index_add_(0, row, weights.sum(-1))
    seen_values = values[page].float().masked_fill_(~seen[:, None, :, None], 0)
    mixed = torch.zeros_like(heads).index_add_(0, row, weights @ seen_values)
    return (mixed / totals[..., None].clamp(min=1e-30)).flatten(1).to(query.dtype)


class DecodeCache:
    """For a step (rows, 1) with the next token of each sequence."""

    def __init__(self, pool: KVPool, table: PageTable, images: PageTable | None, attention: PagedAttention) -> None:
        self.pool, self.table, self.images, self.attention = pool, table, images, attention
        self.sees_images = None if images is None else images.lengths[:, None, None] > 0

    @cached_property
    def new_slots(self) -> Tensor:
        last = self.table.lengths - 1
        page = self.table.pages.gather(1, last[:, None] // self.pool.page_size)[:, 0]
        return self.pool.slots(page, last % self.pool.page_size)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        self.pool.write(layer_index, self.new_slots, key.transpose(0, 2), value.transpose(0, 2))
        return self.mixed(query, *self.pool.layer(layer_index), self.table)

    def attend_images(self, query: Tensor, layer_index: int) -> Tensor:
        assert self.images is not None
        return self.mixed(query, *self.pool.image_layer(layer_index), self.images)

    def mixed(self, query: Tensor, keys: Tensor, values: Tensor, table: PageTable) -> Tensor:
        mixed = self.attention(query.flatten(1).to(keys.device, self.pool.dtype), keys, values, table)
        return mixed.to(query.device)[:, None]


class Span(NamedTuple):
    """What some consecutive queries of a prefill attend to."""

    slots: Tensor  # (2, keys, key heads)
    visibility: Visibility


def join_spans(spans: Sequence[Span]) -> Span:
    """All spans' keys end to end, for one call of flash attention."""
    columns, queries, keys = [], 0, 0
    for slots, seen in spans:
        expiry = seen.expiry.clamp(0, seen.queries) + queries
        columns.append((slots, seen.start + keys, seen.stop + keys, expiry))
        queries += seen.queries
        keys += seen.keys
    slots, start, stop, expiry = (torch.cat(column, dim=1) for column in zip(*columns, strict=True))
    return Span(slots, Visibility(start, stop, expiry))


class PrefillCache:
    """For a step (1, tokens) in which pieces of several prompts lie end to end."""

    def __init__(self, pool: KVPool, backend: str, texts: Sequence[Span], images: Sequence[Span]) -> None:
        self.pool, self.backend, self.texts, self.images = pool, backend, texts, images
        self.new_slots = torch.cat([slots[:, -seen.queries :] for slots, seen in texts], dim=1)
        self.joined: dict[int, list[Span]] = {}
        self.sees_images = None
        if any(span.visibility.keys for span in images):
            self.sees_images = torch.cat([span.visibility.stop for span in images], dim=1)[..., None] > 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        self.pool.write(layer_index, self.new_slots, key, value)
        return self.mixed(query, layer_index, self.texts)

    def attend_images(self, query: Tensor, layer_index: int) -> Tensor:
        return self.mixed(query, layer_index * self.pool.stacked, self.images)

    def mixed(self, query: Tensor, layer_index: int, spans: Sequence[Span]) -> Tensor:
        device, query = query.device, query.to(self.pool.memory.device, self.pool.dtype)
        if has_flash(query) and self.backend != "eager":
            if id(spans) not in self.joined:
                self.joined[id(spans)] = [join_spans(spans)]
            spans = self.joined[id(spans)]
        if len(spans) == 1:
            return self.attend_to(spans[0], query, layer_index).to(device)
        queries = query.split([span.visibility.queries for span in spans], dim=2)
        outputs = [self.attend_to(span, own, layer_index) for span, own in zip(spans, queries, strict=True)]
        return torch.cat(outputs, dim=1).to(device)

    def attend_to(self, span: Span, query: Tensor, layer_index: int) -> Tensor:
        if not span.visibility.keys:
            return torch.zeros_like(query.transpose(1, 2).flatten(2))
        keys, values = self.pool.read(layer_index, span.slots)
        return attend(query, keys, values, Step(self.backend, span.visibility))


def stacked_layers(model: MultimodalModel) -> int:
    cross = model.cross_attention_layers
    return max((len(model.language_model.layers) - cross) // cross, 1) if cross else 1
