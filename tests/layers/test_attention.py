from unittest.mock import patch

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_models.layers import sdpa
from mm_models.layers.attend import BACKENDS, attend, check_backend
from mm_models.layers.step import Step
from mm_models.layers.visibility import Visibility
from tests.layers import layouts
from tests.layers.layouts import LAYOUTS, moved, random_heads, reference

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


def output_and_gradients(attention, heads, visibility, upstream):
    heads = [part.detach().requires_grad_() for part in heads]
    output = attention(*heads, visibility)
    return [part.cpu().double() for part in (output, *torch.autograd.grad(output, heads, upstream.to(output)))]


def assert_matches_reference(backend, heads, visibility):
    upstream = torch.randn(heads[0].shape)
    expected = output_and_gradients(reference, heads, visibility, upstream)
    actual = output_and_gradients(BACKENDS[backend], heads, moved(visibility, DEVICE), upstream)
    tolerance = 1e-12 if heads[0].dtype == torch.float64 else 1e-5
    torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)


@pytest.mark.parametrize("layout", LAYOUTS)
@settings(derandomize=True, deadline=None, max_examples=25)
@given(
    seed=st.integers(0, 2**16),
    dtype=st.sampled_from([torch.float32, torch.float64]),
    batch=st.integers(1, 3),
    key_heads=st.integers(1, 2),
    group=st.integers(1, 3),
    queries=st.sampled_from([1, 2, 5, 16]),
    keys=st.sampled_from([1, 2, 5, 16]),
)
def test_eager_and_sdpa_match_the_definition_with_gradients(
    layout, seed, dtype, batch, key_heads, group, queries, keys
):
    torch.manual_seed(seed)
    heads = random_heads(batch, key_heads * group, key_heads, queries, keys, 8, dtype, DEVICE)
    visibility = layout(batch, queries, keys)
    for backend in ("eager", "sdpa"):
        assert_matches_reference(backend, heads, visibility)


def same_span(start, stop):
    return Visibility.spans(torch.full((2, 8), start), torch.full((2, 8), stop), 8)


def two_runs(start, stop):
    return Visibility.spans(*(torch.tensor([edges] * 2).repeat_interleave(4, 1) for edges in (start, stop)), 8)


LEFT_PADDED = torch.arange(8) >= torch.tensor([[0], [3]])

# name: the visibility, and for each call of torch's kernel (keys, the shape of the mask, whether it is causal)
PLANS = {
    "one span": (same_span(2, 7), [(5, None, False)]),
    "one span past both ends": (same_span(-2, 11), [(8, None, False)]),
    "causal": (layouts.causal(2, 8, 8), [(8, None, True)]),
    "padding on the right": (Visibility.causal(LEFT_PADDED.flip(1), 8), [(8, None, True)]),
    "one cached step": (layouts.causal(2, 1, 8), [(8, None, False)]),
    "runs": (two_runs([0, 3], [3, 8]), [(3, None, False), (5, None, False)] * 2),
    "a blind run": (two_runs([0, 3], [0, 8]), [(5, None, False)] * 2),
    "only blind runs": (same_span(9, 11), [(8, (2, 1, 1, 8), False)]),
    "a mask of keys": (Visibility.causal(LEFT_PADDED, 1), [(8, (2, 1, 1, 8), False)]),
    "a whole mask": (layouts.causal(2, 3, 8), [(8, (2, 1, 3, 8), False)]),
    "a mask with blind rows": (Visibility.causal(LEFT_PADDED, 8), [(8, (2, 1, 8, 8), False)]),
}


@pytest.mark.parametrize("name", PLANS)
def test_sdpa_takes_the_cheapest_plan_and_it_is_exact(name):
    torch.manual_seed(0)
    visibility, expected_calls = PLANS[name]
    calls, fused = [], sdpa.fused

    def record(query, key, value, mask=None, causal=False):
        calls.append((key.shape[2], None if mask is None else mask.shape, causal))
        return fused(query, key, value, mask, causal)

    with patch.object(sdpa, "fused", record):
        assert_matches_reference("sdpa", random_heads(2, 4, 2, visibility.queries, 8, 8, device=DEVICE), visibility)
    assert calls == expected_calls


@pytest.mark.parametrize("trained", range(3), ids=["query", "key", "value"])
def test_sdpa_takes_over_from_triton_when_gradients_are_needed(trained):
    torch.manual_seed(0)
    heads, visibility = [part.clone() for part in random_heads(2, 4, 2, 5, 9, 8)], layouts.padded(2, 5, 9)
    heads[trained].requires_grad_()
    actual, expected = (
        torch.autograd.grad(attention(*heads, visibility).square().sum(), heads[trained])
        for attention in (BACKENDS["triton"], reference)
    )
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize("backend", BACKENDS)
def test_attend_ignores_the_unfilled_room_of_a_cache_and_joins_the_heads(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    torch.manual_seed(0)
    query, key, value = random_heads(2, 4, 2, 3, 9, 8, device=DEVICE)
    step = Step(backend, moved(layouts.padded(2, 3, 6), DEVICE), attentions=[])
    expected = reference(query, key[:, :, :6], value[:, :, :6], step.visibility).float().to(DEVICE)
    torch.testing.assert_close(attend(query, key, value, step), expected.transpose(1, 2).flatten(2))
    (weights,) = step.attentions
    torch.testing.assert_close(weights @ value[:, :, :6].repeat_interleave(2, 1), expected)


def test_an_unknown_backend_is_refused_with_the_choices():
    with pytest.raises(ValueError, match=r"'flash'.*eager, sdpa, triton"):
        check_backend("flash")
