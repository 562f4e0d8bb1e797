"""Quantised products, rotation and the gated activation against float64. Without a GPU they are interpreted."""

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close

from mm_models.kernels.quantized import FP8, QuantizedLinear, QuantizedWeight, fp8_linear, paired
from mm_models.kernels.triton.elementwise import fused_rotate, swiglu
from mm_models.kernels.triton.quantized import dequantize, quantized_product
from mm_models.layers.rotary import Rotary, rotate

pytest.importorskip("triton")

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {torch.float32: 2e-6, torch.float16: 2e-3, torch.bfloat16: 1.5e-2}
DTYPES, SEEDS = st.sampled_from(list(TOLERANCES)), st.integers(0, 2**16)
few = settings(max_examples=8)


def assert_near(found, wanted, dtype):
    assert found.dtype == dtype and found.shape == wanted.shape
    assert (found.cpu().double() - wanted).norm() <= TOLERANCES[dtype] * wanted.norm()


def random_weight(kind, outputs, inputs, group_size, has_zeros):
    """With all of its codes, and the float64 weight that they stand for."""
    values = torch.randint(*{"int8": (-128, 128), "int4": (0, 16), "fp8": (0, 256)}[kind], (outputs, inputs))
    if kind == "fp8":
        codes = values.masked_fill(values % 128 == 127, 1).to(torch.uint8).view(FP8)  # without NaN
        values = codes.float()
    else:
        codes = paired(values) if kind == "int4" else values.to(torch.int8)
    group = torch.arange(inputs) // group_size
    scales = torch.randn(outputs, int(group[-1]) + 1).bfloat16() / 64
    zeros = torch.randint(16, scales.shape, dtype=torch.int8) if has_zeros and kind != "fp8" else None
    values = values.double() - (8 * (kind == "int4") if zeros is None else zeros[:, group])
    return QuantizedWeight(codes, scales, group_size, zeros), values * scales[:, group].double()


@pytest.mark.parametrize("kind", ["int8", "fp8", "int4"])
@few
@given(
    SEEDS,
    DTYPES,
    st.sampled_from([1, 3, 17, 70]),
    st.sampled_from([5, 48, 67]),
    st.sampled_from([(6, 6), (70, 32), (530, 530), (96, 24), (512, 128), (1100, 1024)]),
    st.booleans(),
)
def test_quantised_products(kind, seed, dtype, rows, outputs, sizes, has_zeros):
    torch.manual_seed(seed)
    weight, wanted = random_weight(kind, outputs, *sizes, has_zeros)
    assert_near(weight.dequantized(torch.float32), wanted, torch.float32)
    parts = [part.to(DEVICE) if isinstance(part, torch.Tensor) else part for part in weight[:4]]
    hidden, bias = torch.randn(rows, sizes[0]).to(dtype), torch.randn(outputs).to(dtype)
    assert_near(dequantize(*parts, dtype), wanted, dtype)
    found = quantized_product(hidden.to(DEVICE), *parts, bias.to(DEVICE))
    assert_near(found, F.linear(hidden.double(), wanted, bias.double()), dtype)


@pytest.mark.parametrize("rows", [2, 300])
def test_a_layer_with_sorted_columns_and_its_gradient(rows):
    torch.manual_seed(0)
    weight, columns = random_weight("int4", 24, 64, 32, has_zeros=True)
    order = torch.randperm(64)
    wanted = torch.empty_like(columns).index_copy_(1, order, columns)
    layer, hidden = QuantizedLinear(weight._replace(order=order), None).to(DEVICE), torch.randn(1, rows, 64)
    assert_near(layer(hidden.to(DEVICE)), hidden.double() @ wanted.T, torch.float32)
    (gradient,) = torch.autograd.grad(layer(hidden.requires_grad_().to(DEVICE)).sum(), hidden)
    assert_near(gradient, wanted.sum(0).expand_as(hidden), torch.float32)


def test_fp8_products_round_each_token_by_its_own_scale():
    torch.manual_seed(0)
    hidden = (torch.randn(40, 256) * torch.logspace(-3, 3, 40)[:, None]).bfloat16().to(DEVICE)
    weight = QuantizedWeight.in_fp8(torch.randn(48, 256, device=DEVICE))
    wanted = hidden.double() @ weight.dequantized(torch.float64).T
    errors = (fp8_linear(hidden, weight, None) - wanted).norm(dim=1) / wanted.norm(dim=1)
    assert errors.min() > 0.01 and errors.max() < 0.05  # three bits of mantissa


def with_gradients(function, inputs, upstream, device):
    inputs = [part.to(device).requires_grad_() for part in inputs]
    output = function(*inputs)
    return output, *torch.autograd.grad(output, inputs, upstream.to(output))


@few
@given(SEEDS, DTYPES, st.sampled_from([1, 70, 2100]))
def test_the_gated_activation_and_its_gradients(seed, dtype, width):
    torch.manual_seed(seed)
    gate, up, upstream = (torch.randn(3, 2, 3, width) * 3).to(dtype)
    wanted = with_gradients(lambda a, b: F.silu(a) * b, [gate.double(), up.double()], upstream, "cpu")
    for found, own in zip(with_gradients(swiglu, [gate, up], upstream, DEVICE), wanted, strict=True):
        assert_near(found, own, dtype)


def test_the_gated_activation_has_a_second_derivative():
    def second(function):
        gate = torch.linspace(-3, 3, 8, device=DEVICE)[None].requires_grad_()
        (first,) = torch.autograd.grad(function(gate, gate * 2).sum(), gate, create_graph=True)
        return torch.autograd.grad(first.sum(), gate)

    assert_close(second(swiglu), second(lambda a, b: F.silu(a) * b))


@few
@given(SEEDS, DTYPES, st.sampled_from([1, 7, 40]), st.sampled_from([2, 22, 128]), st.sampled_from([1, 2]))
def test_rotation_and_its_gradient(seed, dtype, count, head_dim, position_rows):
    torch.manual_seed(seed)
    heads, upstream = torch.randn(2, 2, 3, count, head_dim).to(dtype)
    turns = Rotary(head_dim, 1e4)(torch.randint(999, (position_rows, 3)))
    wanted = with_gradients(lambda own: rotate(own, *turns), [heads.double()], upstream, "cpu")
    turns = [part.to(DEVICE) for part in turns]
    found = with_gradients(lambda own: fused_rotate(own, *turns, False), [heads], upstream, DEVICE)
    for ours, own in zip(found, wanted, strict=True):
        assert_near(ours, own, dtype)
