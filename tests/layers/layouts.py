"""Seeded attention problems, and their answers in float64, written without the code under test."""

import torch

from mm_models.layers.step import map_tensors
from mm_models.layers.visibility import Visibility


def reference(query, key, value, visibility):
    """Attention by its definition: each query takes a softmax over just the keys that it sees."""
    query, key, value = (part.double().cpu() for part in (query, key, value))
    batch, heads, queries, head_dim = query.shape
    key_head = torch.arange(heads) // (heads // key.shape[1])
    key, value = key[:, key_head], value[:, key_head]
    rows = []
    for row, seen_by_query in enumerate(seen_keys(visibility, batch, queries, key.shape[2])):
        for q, seen in enumerate(seen_by_query):
            scores = torch.einsum("hd,hkd->hk", query[row, :, q], key[row, :, seen]) / head_dim**0.5
            rows.append(torch.einsum("hk,hkd->hd", scores.softmax(-1), value[row, :, seen]))
    return torch.stack(rows).unflatten(0, (batch, queries)).transpose(1, 2)


def seen_keys(visibility, batch, queries, keys):
    """For each row and query, the list of keys that it sees."""
    if visibility is None:
        return [[list(range(keys))] * queries] * batch
    rows = zip(visibility.start.tolist(), visibility.stop.tolist(), visibility.expiry.tolist(), strict=True)
    return [
        [[k for k in range(keys) if start[q] <= k < stop[q] and q < expiry[k]] for q in range(queries)]
        for start, stop, expiry in rows
    ]


def random_heads(batch, heads, key_heads, queries, keys, head_dim, dtype=torch.float32, device="cpu"):
    """Query, key and value as a model has them: a transposed projection, and slices of a longer cache."""
    query = torch.randn(batch, queries, heads, head_dim).to(device, dtype).transpose(1, 2)
    cache = torch.randn(2, batch, key_heads, keys + 3, head_dim).to(device, dtype)
    cache[:, :, :, keys:] = torch.nan
    return query, *cache[:, :, :, :keys]


def stretches(batch, length, count):
    """(batch, length): which of `count` stretches of random lengths each position is in."""
    return torch.randint(count, (batch, length)).sort().values


def everything(batch, queries, keys):
    return None


def one_span(batch, queries, keys):
    start = int(torch.randint(keys, ()))
    stop = int(torch.randint(start, keys, ())) + 1
    return Visibility.spans(torch.full((batch, queries), start), torch.full((batch, queries), stop), keys)


def causal(batch, queries, keys):
    return Visibility.causal(torch.ones(batch, keys, dtype=torch.bool), queries)


def padded(batch, queries, keys):
    """Causal rows of ragged lengths, padded on both sides."""
    left, right = torch.randint(keys // 2 + 1, (2, batch, 1))
    return Visibility.causal((left <= torch.arange(keys)) & (torch.arange(keys) < keys - right), queries)


def spans(batch, queries, keys):
    """Stretches of queries share a span, as in cross-attention. Some spans are empty, or reach past the keys."""
    edges = torch.randint(-2, keys + 3, (2, batch, 3)).sort(0).values
    edges[1, 0, 0] = edges[0, 0, 0]
    return Visibility.spans(*edges.gather(2, stretches(batch, queries, 3).expand(2, -1, -1)), keys)


def expiring(batch, queries, keys):
    """Causal, but stretches of keys are hidden from later queries, as blocks of noise are."""
    visibility = causal(batch, queries, keys)
    expiry = torch.randint(2 * queries, (batch, 5)).gather(1, stretches(batch, keys, 5))
    return Visibility(visibility.start, visibility.stop, expiry)


def scattered(batch, queries, keys):
    """No order at all, with values far outside the tensors."""
    start, stop = torch.randint(-2, keys + 3, (2, batch, queries))
    expiry = torch.randint(-1, queries + 2, (batch, keys))
    stop[stop > keys], expiry[expiry > queries] = 2**40, 2**40
    return Visibility(start, stop, expiry)


LAYOUTS = [everything, one_span, causal, padded, spans, expiring, scattered]


def moved(visibility, device):
    return map_tensors(visibility, lambda tensor: tensor.to(device))
