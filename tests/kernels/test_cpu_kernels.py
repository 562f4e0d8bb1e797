"""The native operations, held to the plain layers on odd sizes."""

import shutil
from functools import partial, partialmethod
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers.activations import ACT2FN

from mm_models.kernels.cpu import build as cpu_build
from mm_models.kernels.cpu import program as cpu_program
from mm_models.kernels.cpu.packed_weight import PackedWeight
from mm_models.kernels.cpu.program import GELU_FORMS, AttentionInputs, Product, Program
from mm_models.kernels.quantized import FP8, QuantizedWeight
from mm_models.layers.attend import eager_attention
from mm_models.layers.native import native_attention
from mm_models.layers.norms import PerHeadLayerNorm, RMSNorm
from mm_models.layers.visibility import Visibility
from tests.kernels.paged_steps import paged_steps

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
SEEDS, THREADS = st.integers(0, 2**16), st.integers(1, 3)
ROWS = st.one_of(st.integers(0, 27), st.sampled_from([49, 97, 98, 193, 200]))
OUTPUTS = st.lists(st.integers(1, 70), min_size=1, max_size=3)
OWN = torch.backends.cpu.get_cpu_capability()


WIDEST = pytest.param("WIDEST", marks=pytest.mark.exhaustive)


@pytest.fixture(scope="module", autouse=True, params=[*sorted({OWN, "DEFAULT"}), WIDEST])
def instructions(request):
    """Without flags the vectors have four lanes, as with NEON. The widest have AVX-512's sizes on any machine."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(cpu_build.INSTRUCTIONS, "WIDEST", [*cpu_build.INSTRUCTIONS.get(OWN, []), "-DWIDEST_VECTORS"])
        patch.setattr(cpu_program, "cpu_kernels", partial(cpu_build.cpu_kernels, capability=request.param))
        yield


def run(program, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        program.run()


@settings(max_examples=150)
@given(
    ROWS, st.integers(1, 131), OUTPUTS, st.sampled_from([torch.bfloat16, torch.float32]), st.booleans(), SEEDS, THREADS
)
def test_products_equal_linear(rows, inputs, outputs, format, accumulate, seed, threads):
    torch.manual_seed(seed)
    hidden, program = torch.randn(rows, inputs), Program()
    weights = [PackedWeight.of(torch.randn(count, inputs) / inputs**0.5 / 2, format) for count in outputs]
    products = [
        Product(w, torch.randn(w.outputs) if i else None, torch.randn(rows, w.outputs)) for i, w in enumerate(weights)
    ]
    wanted = [F.linear(hidden, w.unpacked(torch.float32), bias) + accumulate * old for w, bias, old in products]
    program.linears(hidden, products, accumulate)
    run(program, threads)
    assert_close([product.output for product in products], wanted, **CLOSE)


@st.composite
def quantized_weights(draw, inputs):
    """Every code, zero point and kind of scale that a checkpoint may hold."""
    outputs, group_size = draw(st.integers(1, 70)), draw(st.sampled_from([32, 64, inputs]))
    format, groups = draw(st.sampled_from([torch.uint8, torch.int8, FP8])), (outputs, -(-inputs // group_size))
    codes = torch.randint(256, (outputs, inputs // 2 if format == torch.uint8 else inputs), dtype=torch.uint8)
    codes[(codes & 127 == 127) & (format == FP8)] = 0  # its NaN
    scales = torch.randn(groups).to(draw(st.sampled_from([torch.bfloat16, torch.float16, torch.float32])))
    zeros = None
    if format != FP8 and draw(st.booleans()):
        zeros = torch.randint(*((0, 17) if format == torch.uint8 else (-128, 128)), groups, dtype=torch.int8)
    order = torch.randperm(inputs, dtype=torch.int32) if draw(st.booleans()) else None
    return QuantizedWeight(codes.view(format), scales, group_size, zeros, order)


@pytest.mark.parametrize(("in_integers", "rounding"), [(False, 0), (True, 2**-16)])
@given(ROWS, st.integers(1, 70), st.data(), SEEDS, THREADS)
def test_quantised_products_equal_those_of_the_dequantised_weights(
    in_integers, rounding, rows, pairs, data, seed, threads
):
    """In integers, the inputs are rounded to 16 bits, each 32 by themselves."""
    torch.manual_seed(seed)
    weights = data.draw(st.lists(quantized_weights(2 * pairs), min_size=1, max_size=3))
    hidden, program = torch.randn(rows, 2 * pairs) * 10 ** (4 * torch.randn(rows, 1)).clamp(-9, 9), Program()
    products = [
        Product(PackedWeight.of_quantized(w, in_integers=in_integers), None, torch.empty(rows, len(w.codes)))
        for w in weights
    ]
    program.linears(hidden, products)
    run(program, threads)
    for weight, (packed, _, output) in zip(weights, products, strict=True):
        plain = weight.dequantized(torch.float64)
        assert torch.equal(packed.unpacked(torch.float64), plain)
        bound = hidden.abs().amax(1, keepdim=True) * plain.abs().sum(1) * (rounding + 2**-20)
        assert ((output - hidden.double() @ plain.T).abs() <= bound).all()


@pytest.mark.parametrize("in_integers", [False, True])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_row_that_is_not_finite_or_all_zeros_stays_so_and_leaves_the_others_alone(bits, in_integers):
    hidden, output, program = torch.ones(4, 40), torch.empty(4, 3), Program()
    hidden[0, 37], hidden[1, 2], hidden[2] = torch.nan, torch.inf, 0
    packed = PackedWeight.of_quantized(QuantizedWeight.of(torch.ones(3, 40), bits, 32), in_integers=in_integers)
    program.linears(hidden, [Product(packed, None, output)])
    program.run()
    assert not output[:2].isfinite().any()
    assert_close(output[2:], torch.tensor([[0.0], [40]]).expand(2, 3), atol=0, rtol=0.01)


@given(st.integers(1, 70), st.integers(1, 70), SEEDS)
def test_packing_is_exact(outputs, inputs, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, inputs)
    for values, bits in ((weight + 2**-12, 32), (weight.bfloat16().float(), 16)):
        packed = PackedWeight.exact(values)
        assert packed.bits == bits or outputs * inputs == 1
        assert torch.equal(packed.unpacked(torch.float32), values)


@given(ROWS, st.integers(1, 131), st.integers(1, 70), SEEDS, THREADS)
def test_products_in_integers_are_close_even_for_a_row_along_a_weight(rows, inputs, outputs, seed, threads):
    """Each value is off by at most half a step, and a step is 1 / 32767 of its vector's length."""
    torch.manual_seed(seed)
    weight, hidden = torch.randn(outputs, inputs).bfloat16().float(), torch.randn(rows, inputs)
    hidden[:1], weight[1:2] = weight[0] * 1e4, 0
    packed, output, program = PackedWeight.exact(weight, in_integers=True), torch.empty(rows, outputs), Program()
    program.linears(hidden, [Product(packed, None, output)])
    run(program, threads)
    bound = hidden.norm(dim=1, keepdim=True) * weight.norm(dim=1) * inputs**0.5 / 32767
    assert ((output - hidden.double() @ weight.double().T).abs() <= bound).all()
    assert torch.equal(packed.unpacked(torch.float32), weight)


@given(st.integers(1, 5), st.integers(1, 4), st.integers(2, 45), st.booleans(), SEEDS, THREADS)
@torch.no_grad()
def test_norms_equal_the_layers(rows, heads, width, per_head, seed, threads):
    torch.manual_seed(seed)
    norm = PerHeadLayerNorm(heads, width, 1e-2) if per_head else RMSNorm(width, 1e-2)
    for parameter in norm.parameters():
        parameter.normal_()
    hidden, output, program = torch.randn(rows, heads, width), torch.empty(rows, heads * width), Program()
    program.norm(hidden.flatten(1), output, norm.weight, getattr(norm, "bias", None), norm.eps, centred=per_head)
    run(program, threads)
    assert_close(output, norm(hidden).flatten(1), **CLOSE)


@given(st.integers(1, 99), st.sampled_from([1, 30, 300]), SEEDS, THREADS)
def test_swiglu_equals_silu_times_up_far_from_zero_too(count, spread, seed, threads):
    torch.manual_seed(seed)
    gate, up, program = torch.randn(1, count) * spread, torch.randn(1, count), Program()
    wanted = (F.silu(gate) * up + up) * up
    program.swiglu(gate, up)
    program.add(gate, up)
    program.multiply(gate, up)
    run(program, threads)
    assert_close(gate, wanted)


@given(st.sampled_from(list(GELU_FORMS)), st.integers(1, 99), st.sampled_from([1, 3, 300]), SEEDS, THREADS)
def test_each_gelu_equals_the_activation_of_that_name(name, count, spread, seed, threads):
    torch.manual_seed(seed)
    values, program = torch.randn(count) * spread, Program()
    wanted = ACT2FN[name](values.double()).float()
    program.gelu(values, name)
    run(program, threads)
    assert_close(values, wanted, atol=1e-6, rtol=1e-6)


@given(
    st.integers(16, 140), st.integers(1, 230), st.integers(1, 41), st.integers(1, 2), st.integers(0, 3), SEEDS, THREADS
)
def test_attention_of_many_queries_equals_the_definition(queries, keys, head_dim, groups, pattern, seed, threads):
    torch.manual_seed(seed)
    query = 3 * torch.randn(2, queries, 2 * groups, head_dim).transpose(1, 2)
    key, value = torch.randn(2, 2, keys, head_dim), torch.randn(2, 2, head_dim, keys).mT
    visibility = [
        None,
        Visibility.causal(torch.ones(2, keys, dtype=torch.bool), queries),
        Visibility.spans(*torch.randint(-3, keys + 3, (2, 2, queries)), keys),
        Visibility.causal(torch.rand(2, keys) < 0.8, queries),
    ][pattern]
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        if pattern < 3:
            patch.delattr(F, "scaled_dot_product_attention")
        found = native_attention(query, key, value, visibility)
    assert_close(found, eager_attention(query.double(), key.double(), value.double(), visibility).float(), **CLOSE)


@given(st.integers(16, 70), st.integers(1, 430), st.integers(1, 41), st.sampled_from([0, 1, 3]), st.booleans(), SEEDS)
def test_attention_in_integers_is_near_the_definition(queries, keys, head_dim, sharpness, has_spans, seed):
    """Equal scores and values of one sign make the sums as large as they get. Keys and channels differ in size."""
    torch.manual_seed(seed)
    query = sharpness * torch.randn(2, 4, queries, head_dim)
    key = torch.randn(2, 2, keys, head_dim) * torch.rand(keys, 1)
    sizes = 10 ** torch.linspace(-3, 3, head_dim)
    value = (torch.randn(2, 2, keys, head_dim) * bool(sharpness) + 1) * sizes
    visibility = Visibility.spans(*torch.randint(-3, keys + 3, (2, 2, queries)), keys) if has_spans else None
    wanted = eager_attention(query.double(), key.double(), value.double(), visibility).float()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Program, "span_attention", partialmethod(Program.span_attention, in_integers=True))
        found = native_attention(query, key, value, visibility)
    assert_close(found / sizes, wanted / sizes, atol=5e-3, rtol=0)


@given(paged_steps(), THREADS)
def test_attention_equals_the_definition(step, threads):
    wanted = step.in_float64()
    output, program = torch.empty_like(step.query), Program()
    shared = AttentionInputs(step.cos, step.signed_sin, step.pages, step.lengths, step.visible)
    program.attention(step.query, step.key, step.value, (step.keys, step.values), shared, output)
    run(program, threads)
    assert_close((output, step.keys, step.values), wanted, **CLOSE, check_dtype=False, equal_nan=True)


def test_a_damaged_library_is_built_again_and_an_unwritable_cache_is_named(monkeypatch, tmp_path):
    build = partial(cpu_build.library_of.__wrapped__, "kernels.cpp", *cpu_build.FLAGS, *cpu_build.openmp_flags())
    working = build()._name

    def compile_by_copying(command, **_):
        builds.append(shutil.copy(working, command[-1]))

    builds = []
    monkeypatch.setattr(cpu_build.subprocess, "run", compile_by_copying)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    library = Path(build()._name)
    (damaged := tmp_path / "second" / "mm_models").mkdir(parents=True)
    (damaged / library.name).write_bytes(library.read_bytes()[:5000])
    monkeypatch.setenv("XDG_CACHE_HOME", str(damaged.parent))
    assert build().run and build().run and len(builds) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(library))  # a file, in which no folder can be made
    with pytest.warns(UserWarning, match=f"{library}/mm_models is unusable"):
        assert build().run


def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel():
    product = Product(PackedWeight.exact(torch.ones(4, 8)), None, torch.empty(2, 4))
    for hidden in (torch.ones(2, 7), torch.ones(3, 8), torch.ones(8, 2).T, torch.ones(2, 8).half()):
        with pytest.raises(RuntimeError, match="contiguous"):
            Program().linears(hidden, [product])
