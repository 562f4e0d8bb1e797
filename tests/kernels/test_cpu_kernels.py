"""The native operations, held to the plain layers on odd sizes."""

import shutil
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mm_models.kernels.cpu import build as cpu_build
from mm_models.kernels.cpu import program as cpu_program
from mm_models.kernels.cpu.packed_weight import PackedWeight
from mm_models.kernels.cpu.program import AttentionInputs, Product, Program
from mm_models.layers.norms import PerHeadLayerNorm, RMSNorm
from tests.kernels.paged_steps import paged_steps

CLOSE = {"atol": 2e-5, "rtol": 2e-5}
SEEDS, THREADS = st.integers(0, 2**16), st.integers(1, 3)
OWN = torch.backends.cpu.get_cpu_capability()


@pytest.fixture(scope="module", autouse=True, params=sorted({OWN, "DEFAULT"}))
def instructions(request):
    """Without flags the vectors have four lanes, as with NEON."""
    kernels = cpu_build.built(request.param)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(cpu_program, "cpu_kernels", lambda: kernels)
        yield


def run(program, threads):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "get_num_threads", lambda: threads)
        program.run()


@settings(max_examples=150)
@given(
    rows=st.one_of(st.integers(0, 27), st.sampled_from([97, 98, 193, 200])),
    inputs=st.integers(1, 131),
    outputs=st.lists(st.integers(1, 70), min_size=1, max_size=3),
    bits=st.sampled_from([8, 16, 32]),
    accumulate=st.booleans(),
    seed=SEEDS,
    threads=THREADS,
)
def test_products_equal_linear(rows, inputs, outputs, bits, accumulate, seed, threads):
    torch.manual_seed(seed)
    hidden, program = torch.randn(rows, inputs), Program()
    weights = [PackedWeight.of(torch.randn(count, inputs) / inputs**0.5, bits) for count in outputs]
    products = [
        Product(w, torch.randn(w.outputs) if i else None, torch.randn(rows, w.outputs)) for i, w in enumerate(weights)
    ]
    wanted = [F.linear(hidden, 0.5 * w.unpacked(torch.float32), bias) + accumulate * old for w, bias, old in products]
    program.linears(hidden, products, 0.5, accumulate)
    run(program, threads)
    assert_close([product.output for product in products], wanted, **CLOSE)


@given(st.integers(1, 70), st.integers(1, 70), SEEDS)
def test_packing_is_exact_and_eight_bits_round_to_half_a_step(outputs, inputs, seed):
    torch.manual_seed(seed)
    weight = torch.randn(outputs, inputs)
    for values, bits in ((weight + 2**-12, 32), (weight.bfloat16().float(), 16)):
        packed = PackedWeight.exact(values)
        assert packed.bits == bits or outputs * inputs == 1
        assert torch.equal(packed.unpacked(torch.float32), values)
    error = (PackedWeight.of(weight, 8).unpacked(torch.float32) - weight).abs()
    assert (error <= weight.abs().amax(1, keepdim=True) / 127 * 0.51).all()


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


@given(paged_steps(), THREADS)
def test_attention_equals_the_definition(step, threads):
    wanted = step.in_float64()
    output, program = torch.empty_like(step.query), Program()
    shared = AttentionInputs(step.cos, step.signed_sin, step.pages, step.lengths, step.visible)
    program.attention(step.query, step.key, step.value, (step.keys, step.values), shared, output)
    run(program, threads)
    assert_close((output, step.keys, step.values), wanted, **CLOSE, check_dtype=False, equal_nan=True)


def test_a_damaged_library_is_built_again_and_an_unwritable_cache_is_named(monkeypatch, tmp_path):
    working = cpu_build.built(OWN)._name

    def compile_by_copying(command, **_):
        builds.append(shutil.copy(working, command[-1]))

    builds = []
    monkeypatch.setattr(cpu_build.subprocess, "run", compile_by_copying)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "first"))
    library = Path(cpu_build.built(OWN)._name)
    (damaged := tmp_path / "second" / "mm_models").mkdir(parents=True)
    (damaged / library.name).write_bytes(library.read_bytes()[:5000])
    monkeypatch.setenv("XDG_CACHE_HOME", str(damaged.parent))
    assert cpu_build.built(OWN).run and cpu_build.built(OWN).run and len(builds) == 2
    monkeypatch.setenv("XDG_CACHE_HOME", str(library))  # a file, in which no folder can be made
    with pytest.warns(UserWarning, match=f"{library}/mm_models is unusable"):
        assert cpu_build.built(OWN).run


def test_a_tensor_of_the_wrong_shape_never_reaches_a_kernel():
    product = Product(PackedWeight.exact(torch.ones(4, 8)), None, torch.empty(2, 4))
    for hidden in (torch.ones(2, 7), torch.ones(3, 8), torch.ones(8, 2).T, torch.ones(2, 8).half()):
        with pytest.raises(RuntimeError, match="contiguous"):
            Program().linears(hidden, [product])
