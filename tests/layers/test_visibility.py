import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_models.layers.visibility import Visibility
from tests.layers.layouts import moved, scattered, seen_keys

quick = settings(derandomize=True, deadline=None, max_examples=50)
sizes = st.integers(1, 9)


def listed(dense):
    return [[seen.nonzero().flatten().tolist() for seen in row] for row in dense]


@quick
@given(seed=st.integers(0, 2**16), batch=st.integers(1, 3), queries=sizes, keys=sizes)
def test_dense_is_the_definition(seed, batch, queries, keys):
    torch.manual_seed(seed)
    visibility = scattered(batch, queries, keys)
    assert listed(visibility.dense()) == seen_keys(visibility, batch, queries, keys)


@quick
@given(data=st.data(), keys=sizes)
def test_a_real_token_sees_itself_and_the_real_tokens_before_it(data, keys):
    real = data.draw(st.lists(st.lists(st.booleans(), min_size=keys, max_size=keys), min_size=1, max_size=3))
    queries = data.draw(st.integers(1, keys))
    seen = listed(Visibility.causal(torch.tensor(real), queries).dense())
    for is_real, seen_by_query in zip(real, seen, strict=True):
        for position, visible in zip(range(keys - queries, keys), seen_by_query, strict=True):
            assert all(k <= position for k in visible)
            if is_real[position]:
                assert visible == [k for k in range(position + 1) if is_real[k]]


@quick
@given(spans=st.lists(st.tuples(st.integers(0, 9), st.integers(0, 9)), min_size=1, max_size=9))
def test_a_query_sees_its_whole_span(spans):
    start, stop = torch.tensor([spans]).unbind(-1)
    assert listed(Visibility.spans(start, stop, 9).dense()) == [[list(range(*span)) for span in spans]]


@quick
@given(lengths=st.lists(st.integers(0, 5), min_size=1, max_size=5))
def test_packed_sequences_see_only_themselves(lengths):
    blocks = torch.block_diag(*(torch.ones(length, length, dtype=torch.bool) for length in lengths))
    assert torch.equal(Visibility.packed(torch.tensor(lengths)).dense(), blocks[None])


def test_what_is_derived_is_computed_once_for_each_device():
    visibility = Visibility.packed(torch.tensor([2, 3]))
    dense = visibility.derived(Visibility.dense)
    assert moved(visibility, "cpu").derived(Visibility.dense) is dense
    assert moved(visibility, "meta").derived(Visibility.dense).is_meta
