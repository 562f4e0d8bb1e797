"""A weight in 8 or 4 bits, and the linear layer that keeps one. Every format is read into this one."""

from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from .triton.elementwise import can_launch
from .triton.quantized import MAX_ROWS, dequantize, quantized_product, round_to_fp8

FP8, FP8_MAX = torch.float8_e4m3fn, 448.0
MIDDLE_OF_4_BITS = 8


class QuantizedWeight(NamedTuple):
    """weight = (code - zero) * scale, with a zero and a scale for each `group_size` consecutive columns of a row.

    Codes are int8 or FP8, or else uint8 with two codes of 0 to 15 each, the earlier column's in the low half.
    """

    codes: Tensor  # (outputs, inputs), or half as wide with 4 bits
    scales: Tensor  # (outputs, groups). The last group may be short
    group_size: int
    zeros: Tensor | None = None  # (outputs, groups) int8. None is the middle of the codes' range
    order: Tensor | None = None  # (inputs,): the input of each column, where GPTQ has sorted them into groups

    @classmethod
    def of(cls, weight: Tensor, bits: int, group_size: int | None = None) -> "QuantizedWeight":
        """Rounded to the nearest code. Without a `group_size`, each row is one group."""
        inputs = weight.shape[1]
        group_size = group_size or inputs
        groups = F.pad(weight.detach(), (0, -inputs % group_size)).float().unflatten(1, (-1, group_size))
        if bits == 8:
            scales = groups.abs().amax(-1) / 127
        else:  # the largest weight becomes -8, so that all 16 codes serve
            least, most = groups.amin(-1), groups.amax(-1)
            scales = torch.where(most > -least, most, least) / -MIDDLE_OF_4_BITS
        scales = scales.bfloat16()
        # In place, in the copy that padding made: on a CPU new memory costs more than the arithmetic.
        codes = groups.div_(scales[..., None]).nan_to_num_(0, 0, 0).round_().flatten(1)[:, :inputs]
        if bits == 8:
            return cls(codes.clamp_(-127, 127).to(torch.int8), scales, group_size)
        return cls(paired(codes.add_(MIDDLE_OF_4_BITS).clamp_(0, 15)), scales, group_size)

    @classmethod
    def in_fp8(cls, weight: Tensor) -> "QuantizedWeight":
        precise = weight.detach().float()
        scales = precise.abs().amax(1, keepdim=True).clamp(min=1e-12) / FP8_MAX
        return cls((precise / scales).to(FP8), scales, weight.shape[1])

    @property
    def bits(self) -> int:
        return 4 if self.codes.dtype == torch.uint8 else 8

    @property
    def inputs(self) -> int:
        return self.codes.shape[1] * 8 // self.bits

    def dequantized(self, dtype: torch.dtype) -> Tensor:  # (outputs, inputs)
        def for_each_column(values: Tensor) -> Tensor:
            return values.repeat_interleave(self.group_size, dim=1)[:, : self.inputs]

        codes = (unpaired(self.codes) if self.bits == 4 else self.codes).float()
        if self.zeros is not None:
            codes -= for_each_column(self.zeros)
        elif self.bits == 4:
            codes -= MIDDLE_OF_4_BITS
        weight = (codes * for_each_column(self.scales)).to(dtype)
        return weight if self.order is None else weight[:, self.order.argsort()]


def paired(codes: Tensor) -> Tensor:
    """Codes of 0 to 15 (outputs, inputs), two to a byte."""
    low, high = codes.to(torch.uint8).unflatten(1, (-1, 2)).unbind(-1)
    return low | high << 4


def unpaired(pairs: Tensor) -> Tensor:
    return torch.stack([pairs & 15, pairs >> 4], dim=-1).flatten(1)


class QuantizedModule(nn.Module):
    """`weight` holds the codes as bytes and `scale_bytes` the scales, because `model.to(dtype)` would round either."""

    widened_class: type[nn.Module]
    weight: Any  # a parameter, which the plain layers annotate differently
    scale_bytes: Tensor
    zeros: Tensor | None
    order: Tensor | None
    like: Tensor

    def hold(self, weight: QuantizedWeight, dtype: torch.dtype) -> None:
        """`dtype` is the model's. An empty tensor keeps it, and so follows `model.to`."""
        self.register_buffer("like", weight.scales.new_empty(0, dtype=dtype), persistent=False)
        self.out_features, self.in_features = len(weight.codes), weight.inputs
        self.code_dtype, self.scale_dtype = weight.codes.dtype, weight.scales.dtype
        self.group_size = weight.group_size
        self.weight = nn.Parameter(weight.codes.contiguous().view(torch.uint8), requires_grad=False)
        self.register_buffer("scale_bytes", weight.scales.flatten().view(torch.uint8).view(self.out_features, -1))
        self.register_buffer("zeros", None if weight.zeros is None else weight.zeros.contiguous())
        self.register_buffer("order", weight.order)

    @property
    def compute_dtype(self) -> torch.dtype:
        """peft gives an adapter this precision."""
        return self.like.dtype

    @property
    def W_q(self) -> Tensor:
        """peft's DoRA calls `dequantize` on a layer that has this attribute, and would else read the codes."""
        return self.weight

    def dequantize(self) -> Tensor:
        return self.quantized.dequantized(self.compute_dtype)

    @torch.inference_mode(False)
    def widen(self) -> None:
        """Become a plain layer that computes the same."""
        self.weight = nn.Parameter(self.dequantize(), requires_grad=False)
        del self.scale_bytes, self.zeros, self.order, self.like, self.code_dtype, self.scale_dtype, self.group_size
        self.__class__ = self.widened_class  # type: ignore[assignment]

    @property
    def quantized(self) -> QuantizedWeight:
        codes, scales = self.weight.view(self.code_dtype), self.scale_bytes.view(self.scale_dtype)
        return QuantizedWeight(codes, scales, self.group_size, self.zeros, self.order)


class QuantizedEmbedding(QuantizedModule, nn.Embedding):
    widened_class = nn.Embedding

    def forward(self, ids: Tensor) -> Tensor:
        table, rows = self.quantized, ids.flatten()
        zeros = None if table.zeros is None else table.zeros[rows]
        chosen = table._replace(codes=self.weight[rows].view(self.code_dtype), scales=table.scales[rows], zeros=zeros)
        return chosen.dequantized(self.compute_dtype).view(*ids.shape, table.inputs)


class QuantizedLinear(QuantizedModule, nn.Linear):
    """Only its weight is quantised. It is an `nn.Linear` so that peft adapts it."""

    widened_class = nn.Linear
    rounds_inputs = False  # to FP8, for a weight in FP8
    in_integers = False  # whether a CPU's kernels may round the inputs to 16-bit integers

    def __init__(self, weight: QuantizedWeight, bias: nn.Parameter | None) -> None:
        nn.Module.__init__(self)
        self.register_parameter("bias", bias)
        self.hold(weight, torch.float32)

    def forward(self, hidden: Tensor) -> Tensor:
        if torch.is_autocast_enabled(hidden.device.type):
            hidden = hidden.to(torch.get_autocast_dtype(hidden.device.type))
        if hidden.requires_grad and torch.is_grad_enabled():
            output = FrozenProduct.apply(hidden, self.quantized)
            return output if self.bias is None else output + self.bias.to(output.dtype)
        if self.rounds_inputs and hidden.ndim > 1 and hidden.shape[-2] > 1:  # decoding is bound by memory alone
            return fp8_linear(hidden, self.quantized, self.bias)
        return quantized_linear(hidden, self.quantized, self.bias)


def quantized_linear(hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None = None) -> Tensor:
    needs_gradient = torch.is_grad_enabled() and bias is not None and bias.requires_grad
    rows = hidden.reshape(-1, weight.inputs)
    if len(rows) > MAX_ROWS or needs_gradient or not can_launch(rows):
        return F.linear(hidden, widened(weight, hidden), None if bias is None else bias.to(hidden.dtype))
    rows = rows if weight.order is None else rows[:, weight.order]
    output = quantized_product(rows, weight.codes, weight.scales, weight.group_size, weight.zeros, bias)
    return output.view(*hidden.shape[:-1], -1)


def widened(weight: QuantizedWeight, like: Tensor) -> Tensor:
    if not can_launch(like):
        return weight.dequantized(like.dtype)
    matrix = dequantize(weight.codes, weight.scales, weight.group_size, weight.zeros, like.dtype)
    return matrix if weight.order is None else matrix[:, weight.order.argsort()]


class FrozenProduct(torch.autograd.Function):
    """It widens the weight again for the backward pass, where autograd would keep it."""

    @staticmethod
    def forward(context: Any, hidden: Tensor, weight: QuantizedWeight) -> Tensor:
        context.weight = weight
        return F.linear(hidden, widened(weight, hidden))

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ widened(context.weight, gradient), None


def has_fp8(device: torch.device) -> bool:
    return device.type == "cuda" and not torch.version.hip and torch.cuda.get_device_capability(device) >= (8, 9)


def fp8_linear(hidden: Tensor, weight: QuantizedWeight, bias: Tensor | None) -> Tensor:
    """Each token is rounded to FP8 too, which doubles a tensor core's rate. The weight has one scale a row."""
    rows = hidden.reshape(-1, weight.inputs)
    is_aligned = weight.inputs % 16 == len(weight.codes) % 16 == 0
    if not (is_aligned and rows.dtype == torch.bfloat16 and has_fp8(rows.device) and can_launch(rows)):
        return quantized_linear(QuantizedWeight.in_fp8(rows).dequantized(rows.dtype).view_as(hidden), weight, bias)
    codes, scales = round_to_fp8(rows)
    by_row = F.ScalingType.RowWise
    output = F.scaled_mm(
        *(codes, weight.codes.T, scales, by_row, weight.scales.float().view(1, -1), by_row),
        bias=bias,
        output_dtype=rows.dtype,
        use_fast_accum=True,
    )
    return output.view(*hidden.shape[:-1], -1)
