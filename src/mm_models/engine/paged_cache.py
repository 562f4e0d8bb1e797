"""Keys and values in pages, and the plain attention over them, which defines what the kernels compute."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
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

    def layer(self, index: int) -> tuple[Tensor, Tensor]:  # each (pages, key heads, page_size, head_dim)
        return self.memory[0, index], self.memory[1, index]

    def image_layer(self, index: int) -> tuple[Tensor, Tensor]:  # each (stacked * pages, ...)
        keys, values = self.memory[:, index * self.stacked : (index + 1) * self.stacked]
        return keys.flatten(0, 1), values.flatten(0, 1)

    def image_pages(self, pages: Tensor) -> Tensor:
        """Pages (..., n) of the pool as pages (..., n * stacked) of an `image_layer`."""
        offsets = torch.arange(self.stacked, device=pages.device) * self.memory.shape[2]
        return (pages[..., None] + offsets).flatten(-2)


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

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        last = self.table.lengths - 1
        page = self.table.pages.gather(1, last[:, None] // self.pool.page_size)[:, 0]
        layer = self.pool.layer(layer_index)
        store(layer, page, last % self.pool.page_size, key[:, :, 0], value[:, :, 0])
        return self.mixed(query, *layer, self.table)

    def attend_images(self, query: Tensor, layer_index: int) -> Tensor:
        assert self.images is not None
        return self.mixed(query, *self.pool.image_layer(layer_index), self.images)

    def mixed(self, query: Tensor, keys: Tensor, values: Tensor, table: PageTable) -> Tensor:
        return self.attention(query.flatten(1).to(keys.device, self.pool.dtype), keys, values, table).to(query.device)[
            :, None
        ]


class Span(NamedTuple):
    """What some consecutive queries of a prefill attend to."""

    pages: Tensor  # (pages,)
    visibility: Visibility


class JoinedSpans(NamedTuple):
    """All spans' keys end to end, for one call of flash attention."""

    page: Tensor  # (keys,)
    offset: Tensor
    visibility: Visibility


def join_spans(spans: Sequence[Span], page_size: int) -> JoinedSpans:
    columns, queries, keys = [], 0, 0
    for pages, seen in spans:
        shifted = seen.start[0] + keys, seen.stop[0] + keys, seen.expiry[0].clamp(0, seen.queries) + queries
        columns.append((*locate(pages, 0, seen.keys, page_size), *shifted))
        queries += seen.queries
        keys += seen.keys
    page, offset, start, stop, expiry = map(torch.cat, zip(*columns, strict=True))
    return JoinedSpans(page, offset, Visibility(start[None], stop[None], expiry[None]))


class PrefillCache:
    """For a step (1, tokens) in which pieces of several prompts lie end to end."""

    def __init__(self, pool: KVPool, backend: str, texts: Sequence[Span], images: Sequence[Span]) -> None:
        self.pool, self.backend, self.texts, self.images = pool, backend, texts, images
        places = [locate(pages, seen.keys - seen.queries, seen.keys, pool.page_size) for pages, seen in texts]
        self.page, self.offset = (torch.cat(parts) for parts in zip(*places, strict=True))
        self.joined: dict[int, JoinedSpans] = {}
        self.sees_images = None
        if any(span.visibility.keys for span in images):
            self.sees_images = torch.cat([span.visibility.stop for span in images], dim=1)[..., None] > 0

    def attend(self, query: Tensor, key: Tensor, value: Tensor, layer_index: int) -> Tensor:
        layer = self.pool.layer(layer_index)
        store(layer, self.page, self.offset, key[0].transpose(0, 1), value[0].transpose(0, 1))
        return self.mixed(query, layer, self.texts)

    def attend_images(self, query: Tensor, layer_index: int) -> Tensor:
        return self.mixed(query, self.pool.image_layer(layer_index), self.images)

    def mixed(self, query: Tensor, layer: tuple[Tensor, Tensor], spans: Sequence[Span]) -> Tensor:
        device, query = query.device, query.to(layer[0].device, self.pool.dtype)
        if has_flash(query) and self.backend != "eager":
            if id(spans) not in self.joined:
                self.joined[id(spans)] = join_spans(spans, self.pool.page_size)
            page, offset, visibility = self.joined[id(spans)]
            keys, values = (part[page, :, offset].to(query.dtype).transpose(0, 1)[None] for part in layer)
            return attend(query, keys, values, Step(self.backend, visibility)).to(device)
        outputs = []
        queries = query.split([span.visibility.queries for span in spans], dim=2)
        for own, (pages, visibility) in zip(queries, spans, strict=True):
            if visibility.keys:
                keys, values = (part[pages].to(query.dtype).transpose(0, 1).flatten(1, 2)[None] for part in layer)
                outputs.append(attend(own, keys, values, Step(self.backend, visibility)))
            else:
                outputs.append(torch.zeros_like(own.transpose(1, 2).flatten(2)))
        return torch.cat(outputs, dim=1).to(device)


def stacked_layers(model: MultimodalModel) -> int:
    cross = model.cross_attention_layers
    return max((len(model.language_model.layers) - cross) // cross, 1) if cross else 1


def locate(pages: Tensor, start: int, stop: int, page_size: int) -> tuple[Tensor, Tensor]:
    """The page of each of these tokens, and its place in that page."""
    token = torch.arange(start, stop, device=pages.device)
    return pages[token // page_size], token % page_size


def store(layer: tuple[Tensor, Tensor], page: Tensor, offset: Tensor, *new: Tensor) -> None:
    """Write keys and values (tokens, key heads, head_dim)."""
    for cached, own in zip(layer, new, strict=True):
        cached[page, :, offset] = (own.clamp(-FP8_MAX, FP8_MAX) if cached.dtype == FP8 else own).to(cached)
