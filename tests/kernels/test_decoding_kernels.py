"""The fused step's kernels against float64. Without a GPU they run in Triton's interpreter."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mm_models.engine.paged_cache import DecodeCache, KVPool, PageTable, plain_paged_attention
from mm_models.kernels.triton.elementwise import swiglu
from mm_models.layers.rotary import rotate
from tests.kernels.paged_steps import paged_steps

decoding = pytest.importorskip("mm_models.kernels.triton.decoding")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 2e-5, torch.float16: 4e-3, torch.bfloat16: 4e-2}
DTYPES, SEEDS = st.sampled_from(list(TOLERANCES)), st.integers(0, 2**16)


def assert_near(found, wanted, dtype):
    tolerance = {"atol": TOLERANCES[dtype], "rtol": TOLERANCES[dtype]}
    assert_close(found, wanted, **tolerance, check_dtype=False, check_device=False, equal_nan=True)


def in_one_product(*parts):
    """Views whose rows lie apart."""
    return torch.cat(parts, dim=1).to(DEVICE).split([part.shape[1] for part in parts], dim=1)


@settings(max_examples=30)
@given(paged_steps(longest=150), DTYPES, st.booleans())
def test_paged_attention(step, dtype, splits):
    step = step._replace(
        **{name: getattr(step, name).to(dtype) for name in ("query", "key", "value", "keys", "values")}
    )
    wanted = step.in_float64()
    query, key, value = in_one_product(*step[:3])
    cos, sin, keys, values, pages, lengths, visible = (part if part is None else part.to(DEVICE) for part in step[3:])
    decoding.rotate_and_store(query, key, value, cos, sin, keys, values, pages, lengths)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(decoding, "MAX_SPLITS", 4 if splits else 1)
        output = decoding.paged_attention(query, keys, values, pages, lengths, visible)
    assert_near((output, keys, values), wanted, dtype)


@given(paged_steps())
def test_the_plain_paged_attention(step):
    wanted, (pages, _, page_size, head_dim) = step.in_float64(), step.keys.shape
    pool = KVPool(step.keys, 1, pages, page_size)
    pool.memory[:, 0] = torch.stack([step.keys, step.values])
    table = PageTable(step.pages, step.lengths, int((-(-step.lengths // page_size)).sum()), step.visible)
    query, key, value = (part.view(len(part), -1, 1, head_dim) for part in step[:3])
    query, key = (rotate(part, step.cos[:, None, None], step.signed_sin[:, None, None]) for part in (query, key))
    output = DecodeCache(pool, table, None, plain_paged_attention).attend(query, key, value, 0)
    assert_near((output[:, 0], *pool.layer(0)), wanted, torch.float32)


@pytest.mark.parametrize("width", [1, 20])
def test_a_row_without_image_keys_gets_zeros(width):
    query, keys = torch.ones(2, 16, device=DEVICE), torch.ones(1, 1, 16, 16, device=DEVICE)
    pages, lengths = torch.zeros(2, width, dtype=torch.long, device=DEVICE), torch.tensor([0, 5], device=DEVICE)
    fused = decoding.paged_attention(query, keys, keys, pages, lengths, None)
    for output in (fused, plain_paged_attention(query, keys, keys, PageTable(pages, lengths, 1))):
        assert_near(output, torch.tensor([[0.0], [1.0]]).expand(2, 16), torch.float32)


@settings(max_examples=30)
@given(st.integers(1, 3), st.integers(1, 3), st.integers(2, 300), st.booleans(), st.booleans(), DTYPES, SEEDS)
def test_add_and_norm(rows, heads, width, per_head, adds, dtype, seed):
    torch.manual_seed(seed)
    hidden, branch = torch.randn(2, rows, heads * width).to(DEVICE, dtype)
    weight, bias = torch.randn(2, *[heads] * per_head, width).to(DEVICE, dtype)
    total = (hidden + branch if adds else hidden).double()
    vectors = total.view(rows, heads, width)
    wanted = (F.layer_norm if per_head else F.rms_norm)(vectors, [width], eps=1e-2) * weight + bias * per_head
    hidden, _ = in_one_product(hidden, branch)
    found = decoding.add_and_norm(hidden, branch if adds else None, weight, bias if per_head else None, 1e-2, per_head)
    assert_near((found, hidden), (wanted.flatten(1), total), dtype)


@settings(max_examples=10)
@given(st.integers(1, 3), st.integers(2, 300), DTYPES, SEEDS)
def test_norm_and_add(rows, width, dtype, seed):
    torch.manual_seed(seed)
    (hidden, branch), weight = torch.randn(2, rows, width).to(DEVICE, dtype), torch.randn(width).to(DEVICE, dtype)
    wanted = hidden + F.rms_norm(branch.double(), [width], eps=1e-2) * weight
    decoding.norm_and_add(hidden, branch, weight, 1e-2)
    assert_near(hidden, wanted, dtype)


@settings(max_examples=15)
@given(st.integers(1, 3), st.sampled_from([1, 77, 1024, 1500]), st.sampled_from([1, 20]), DTYPES, SEEDS)
def test_swiglu(rows, width, spread, dtype, seed):
    torch.manual_seed(seed)
    gate, up = in_one_product((torch.randn(rows, width) * spread).to(dtype), torch.randn(rows, width).to(dtype))
    assert_near(swiglu(gate, up), F.silu(gate.double()) * up.double(), dtype)
