"""Any visibility as runs. With a GPU they go to flash attention, and otherwise to the loop that stands for it."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from mm_models.layers.sdpa import one_by_one
from mm_models.layers.varlen import flash, varlen_plan
from mm_models.layers.visibility import Visibility
from tests.layers.layouts import LAYOUTS, everything, moved, random_heads, reference
from tests.layers.test_attention import DEVICE, output_and_gradients

KERNEL, DTYPE, TOLERANCE = (flash, torch.float16, 2e-2) if DEVICE == "cuda" else (one_by_one, torch.float64, 1e-12)
SIZES = st.sampled_from([1, 2, 5, 16])


def assert_exact(visibility):
    plan = varlen_plan(moved(visibility, DEVICE), KERNEL)
    assume(plan is not None)
    heads = random_heads(len(visibility.start), 4, 2, visibility.queries, visibility.keys, 8, DTYPE, DEVICE)
    upstream = torch.randn(heads[0].shape)
    found = output_and_gradients(lambda *parts: plan(*parts[:3]), heads, None, upstream)
    wanted = output_and_gradients(reference, heads, visibility, upstream)
    torch.testing.assert_close(found, wanted, atol=TOLERANCE, rtol=TOLERANCE)


@pytest.mark.parametrize("layout", [layout for layout in LAYOUTS if layout is not everything])
@settings(max_examples=15)
@given(st.integers(0, 2**16), st.integers(1, 3), SIZES, SIZES)
def test_the_models_layouts(layout, seed, batch, queries, keys):
    torch.manual_seed(seed)
    assert_exact(layout(batch, queries, keys))


@settings(max_examples=150)
@given(
    st.lists(
        st.tuples(st.sampled_from([0, 0, 0, 0, 2]), st.sampled_from([-1, 0, 0, 1, 1, 1, 3])), min_size=1, max_size=12
    ),
    st.data(),
)
def test_any_stairs_with_keys_that_expire(moves, data):
    start, stop = torch.tensor(moves).cumsum(0).T[:, None]
    expiry = data.draw(st.lists(st.sampled_from([0, 3, 7, 99, 99, 99]), min_size=10, max_size=10))
    assert_exact(Visibility(start, stop, torch.tensor([expiry])))


def test_packed_rows_are_one_call_that_copies_nothing():
    opens = torch.isin(torch.arange(12), torch.tensor([0, 3, 4]))[None]
    (call,) = varlen_plan(Visibility.causal(torch.ones_like(opens), 12).restarting(opens)).keywords["calls"]
    assert (call.queries, call.keys, call.query_lengths, call.is_causal) == (None, None, [3, 1, 8], True)


def test_a_visibility_of_very_many_runs_is_left_to_a_mask():
    stop = torch.arange(0, 200, 2)[None]
    assert varlen_plan(Visibility.spans(torch.zeros_like(stop), stop, 200)) is None
