import importlib
import shutil
import sys
from pathlib import Path

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_models.kernels.triton import attention
from mm_models.kernels.triton.attention import fused_attention
from mm_models.kernels.triton.attention_launch import cut_head
from mm_models.layers.attend import triton_attention
from mm_models.layers.visibility import Visibility
from tests.layers import layouts
from tests.layers.layouts import LAYOUTS, moved, random_heads, reference

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VARIANTS = pytest.mark.parametrize("queries", [2, 70], ids=["decode", "prefill"])


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def assert_matches_reference(query, key, value, visibility, actual=None):
    if actual is None:
        actual = triton_attention(query, key, value, moved(visibility, DEVICE))
    assert actual.dtype == query.dtype
    # Half precision rounds the weights, then the result. Each errs by at most eps times the weighted mean of |value|.
    # Float32 errs mostly in the scores; TF32 would be a hundred times past this bound.
    share = 1e-5 if query.dtype == torch.float32 else 2 * torch.finfo(query.dtype).eps
    error = (actual.cpu() - reference(query, key, value, visibility)).abs()
    bound = share * reference(query, key, value.abs(), visibility)  # zero for a row that sees nothing
    assert (error <= bound).all(), f"errs by up to {error.max():.2e}"


@VARIANTS
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_layout_matches_the_reference(layout, queries):
    heads = random_heads(2, 2, 1, queries, 150, 16, torch.float16, DEVICE)
    assert_matches_reference(*heads, layout(2, queries, 150))


@VARIANTS
@pytest.mark.parametrize("dtype", attention.DTYPES, ids=str)
@pytest.mark.parametrize("head_dim", [72, 128])
def test_every_precision_matches_the_reference(dtype, head_dim, queries):
    heads = random_heads(1, 2, 2, queries, 80, head_dim, dtype, DEVICE)
    assert_matches_reference(*heads, layouts.padded(1, queries, 80))


@settings(derandomize=True, deadline=None, max_examples=20)
@given(
    layout=st.sampled_from(LAYOUTS),
    dtype=st.sampled_from(attention.DTYPES),
    batch=st.integers(1, 2),
    key_heads=st.integers(1, 2),
    group=st.sampled_from([1, 3, 7]),
    queries=st.sampled_from([1, 3, 22, 37]),
    keys=st.integers(1, 100),
    head_dim=st.sampled_from([1, 8, 20, 40, 64, 80, 96, 100]),
)
def test_random_shapes_match_the_reference(layout, dtype, batch, key_heads, group, queries, keys, head_dim):
    heads = random_heads(batch, key_heads * group, key_heads, queries, keys, head_dim, dtype, DEVICE)
    assert_matches_reference(*heads, layout(batch, queries, keys))


@VARIANTS
def test_a_long_cache_matches_the_reference(queries):
    """More key blocks than there are splits, and than are listed at once."""
    heads = random_heads(1, 1, 1, queries, 4300, 16, torch.float16, DEVICE)
    visibility = layouts.causal(1, queries, 4300)
    visibility.expiry[:, 500:700], visibility.expiry[:, 2000:2200] = 0, queries // 2
    assert_matches_reference(*heads, visibility)


@VARIANTS
def test_scores_too_large_to_exponentiate_are_safe(queries):
    query, key, value = random_heads(1, 1, 1, queries, 150, 16, torch.bfloat16, DEVICE)
    assert_matches_reference(query * 64, key, value, layouts.causal(1, queries, 150))


@VARIANTS
def test_any_strides_are_read(queries):
    query = torch.randn(24, 2, queries, 2, device=DEVICE).permute(1, 3, 2, 0)
    key = torch.randn(1, 1, 40, 49, device=DEVICE)[..., 1::2].expand(2, -1, -1, -1)
    value = torch.randn(2, 1, 80, 25, device=DEVICE)[:, :, ::2, 1:]
    plain = moved(layouts.expiring(2, queries, 40), DEVICE)
    strided = Visibility(plain.start[:1].expand(2, -1), plain.stop.T.contiguous().T, plain.expiry.int())
    assert_matches_reference(query, key, value, strided)


@VARIANTS
@pytest.mark.parametrize("keys", [0, 150])
def test_rows_that_see_nothing_yield_zeros(queries, keys):
    heads = random_heads(2, 1, 1, queries, keys, 16, torch.float16, DEVICE)
    visibility = layouts.causal(2, queries, keys)
    visibility.stop[0], visibility.expiry[1] = 0, 0
    assert (triton_attention(*heads, moved(visibility, DEVICE)) == 0).all()


@VARIANTS
def test_blocks_that_nobody_sees_are_not_read(queries):
    query, key, value = random_heads(1, 1, 1, queries, 448, 16, torch.float16, DEVICE)
    visibility = Visibility.spans(torch.full((1, queries), 70), torch.full((1, queries), 380), 448)
    visibility.expiry[:, 180:260] = 0
    visibility.start[:, 0] = visibility.stop[:, 0] = 0  # a blind row must not widen the range
    for first in (0, 192, 384):
        value[:, :, first : first + 64] = torch.nan  # even a weight of zero would spread it
    assert_matches_reference(query, key, value, visibility)


def test_every_head_size_is_covered_by_tiles_that_triton_takes():
    for head_dim in range(1, attention.LARGEST_HEAD + 1):
        body, tail = cut_head(head_dim)
        assert body + tail >= head_dim
        assert {body, tail or body} <= {16, 32, 64, 128}
    assert cut_head(72) == cut_head(80) == (64, 16)


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda q, k, v, seen: (*(part.repeat(1, 1, 1, 9) for part in (q, k, v)), seen), "up to 128 .* have 144"),
        (lambda q, k, v, seen: (q.double(), k.double(), v.double(), seen), "torch.float64"),
        (lambda q, k, v, seen: (q, k.half(), v, seen), "torch.float16"),
        (lambda q, k, v, seen: (q[:, :3], k, v, seen), "does not fit"),
        (lambda q, k, v, seen: (q, k, v[:, :, :4], seen), "does not fit"),
        (lambda q, k, v, seen: (q[:, :, :2], k, v, seen), "need the shapes"),
    ],
)
def test_inputs_that_the_kernel_cannot_take_are_refused(spoil, message):
    with pytest.raises(ValueError, match=message):
        triton_attention(
            *spoil(*random_heads(1, 4, 2, 3, 5, 16, device=DEVICE), moved(layouts.causal(1, 3, 5), DEVICE))
        )


def test_the_fake_operator_describes_the_real_one():
    heads = random_heads(2, 2, 1, 3, 5, 16, device=DEVICE)
    arguments = (*(part.clone() for part in heads), None, None, None)
    results = torch.library.opcheck(fused_attention, arguments, test_utils=["test_schema", "test_faketensor"])
    assert set(results.values()) == {"SUCCESS"}


@pytest.mark.slow
def test_one_compiled_graph_serves_every_length():
    compiled = torch.compile(triton_attention, fullgraph=True, dynamic=True, backend="aot_eager")
    for stance, queries, keys in [("default", 3, 9), ("fail_on_recompile", 40, 50)]:
        heads, visibility = random_heads(1, 4, 2, queries, keys, 16, device=DEVICE), layouts.padded(1, queries, keys)
        with torch.compiler.set_stance(stance):
            assert_matches_reference(*heads, visibility, compiled(*heads, moved(visibility, DEVICE)))


def test_a_second_copy_of_the_module_leaves_both_working(tmp_path, monkeypatch):
    kernels = Path(attention.__file__).parents[1]
    shutil.copytree(kernels, tmp_path / "exported-1" / "kernels")
    shutil.copy(kernels.with_name("errors.py"), tmp_path / "exported-1")
    monkeypatch.syspath_prepend(tmp_path)
    copy = importlib.import_module("exported-1.kernels.triton.attention")
    heads = random_heads(1, 1, 1, 2, 5, 16, device=DEVICE)
    for operator in (copy.fused_attention, fused_attention):
        assert_matches_reference(*heads, None, operator(*heads, None, None, None))
    assert "exported-1.kernels.triton.attention_kernels" in sys.modules


@pytest.mark.skipif(DEVICE != "cuda", reason="needs a GPU")
@VARIANTS
def test_a_cuda_graph_follows_the_visibility_it_is_replayed_with(queries):
    heads = random_heads(2, 4, 2, queries, 300, 128, torch.bfloat16, DEVICE)
    visibility = moved(layouts.causal(2, queries, 300), DEVICE)
    triton_attention(*heads, visibility)  # compiles
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = triton_attention(*heads, visibility)
    visibility.stop.sub_(100)
    graph.replay()
    assert_matches_reference(*heads, visibility, output)
