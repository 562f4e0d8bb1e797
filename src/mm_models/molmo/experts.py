"""MolmoE's mixture of experts."""

from typing import Any, NamedTuple, cast

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.ranks import has_process_group
from ..integrations.torch import is_observed
from ..layers.decoder import DecoderSpec
from ..layers.lora import LoraFactors, active_factors
from ..layers.mlp import GatedMLP

ALIGNMENT = 8  # a grouped product takes rows of whole 16 bytes


class Experts(nn.Module):
    """Each token takes its `top_k` experts. Their weights are not renormalised."""

    routes_tokens = True  # its layers see only some of a batch's rows

    def __init__(self, spec: DecoderSpec, count: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(spec.width, count, bias=False)
        self.experts = nn.ModuleList(spec.mlp() for _ in range(count))
        self.stacks: dict[int, Tensor] = {}

    def forward(self, hidden: Tensor) -> Tensor:  # (batch, length, width)
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.top_k)  # (tokens, top_k)
        if has_grouped_products(tokens) and (projections := self.grouped_projections()):
            return self.grouped(tokens, weights, chosen, projections).view_as(hidden)
        decodes_on_gpu = not tokens.is_cpu and hidden.shape[-2] == 1 and not torch.is_grad_enabled()
        mix = self.all_at_once if decodes_on_gpu and not self.waits_for_device else self.one_by_one
        return mix(tokens, weights, chosen).view_as(hidden)

    def grouped(self, tokens: Tensor, weights: Tensor, chosen: Tensor, projections: list["GroupedLinear"]) -> Tensor:
        """The tokens are sorted by expert, and one product serves all experts. Nothing waits for the device."""
        gate, up, down = projections
        experts, order = chosen.flatten().sort(stable=True)
        numbers = torch.arange(len(self.experts), device=tokens.device)
        ends = torch.searchsorted(experts, numbers, right=True, out_int32=True)
        inputs = tokens.to(torch.bfloat16).index_select(0, order // self.top_k)
        outputs = down(self.first.gated(gate(inputs, ends), up(inputs, ends)), ends)
        in_order = torch.empty_like(outputs).index_copy_(0, order, outputs).view(len(tokens), self.top_k, -1)
        return (weights.to(in_order.dtype)[:, None] @ in_order)[:, 0].to(tokens.dtype)

    def grouped_projections(self) -> list["GroupedLinear"] | None:
        """None unless all experts are alike: plain matrices, with the same plain LoRA or none."""
        found = []
        for index, layers in enumerate(self.projections()):
            bases = [getattr(layer, "base_layer", layer) for layer in layers]
            loras = [[] if layer is base else active_factors(layer) for layer, base in zip(layers, bases, strict=True)]
            kinds = {own if own is None else tuple((len(lora.down), lora.scale) for lora in own) for own in loras}
            if None in kinds or len(kinds) > 1 or not all(map(is_plain, bases)) or any(map(is_observed, layers)):
                return None
            factors = [list(same) for same in zip(*cast(list[list[LoraFactors]], loras), strict=True)]
            if any(size % ALIGNMENT for size in (*bases[0].weight.shape, *(len(own[0].down) for own in factors))):
                return None
            found.append(GroupedLinear(self.stacked(index, bases), factors))
        return None if any(map(is_observed, self.experts)) else found

    def one_by_one(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Python reads which experts were chosen, and gives each its tokens."""
        counts = chosen.flatten().bincount(minlength=len(self.experts)).tolist()
        choices = chosen.flatten().argsort(stable=True).split(counts)  # for each expert, indices into `chosen`
        total = torch.zeros_like(tokens)
        for expert, choice in zip(self.experts, choices, strict=True):
            if len(choice):
                token = choice // self.top_k
                output = expert(tokens[token]) * weights.flatten()[choice, None]
                total.index_add_(0, token, output.to(total.dtype))
        return total

    def all_at_once(self, tokens: Tensor, weights: Tensor, chosen: Tensor) -> Tensor:
        """Without waiting for the device. Several tokens pass every expert, with a weight of 0 for most."""
        gate, up, down = (self.stacked(*own) for own in enumerate(self.projections()))  # (experts, outputs, inputs)
        if len(tokens) == 1:
            gate, up, down = (stack[chosen[0]] for stack in (gate, up, down))
        else:
            weights = weights.new_zeros(len(tokens), len(self.experts)).scatter(1, chosen, weights)
        inner = self.first.activation(tokens @ gate.mT) * (tokens @ up.mT)  # (experts, tokens, inner)
        outputs = inner @ down.mT
        return (outputs * weights.T[..., None]).sum(0).to(tokens.dtype)

    @property
    def first(self) -> GatedMLP:
        return cast(GatedMLP, self.experts[0])

    def projections(self) -> list[list[nn.Linear]]:
        return [[getattr(expert, name) for expert in self.experts] for name in ("gate_proj", "up_proj", "down_proj")]

    @property
    def waits_for_device(self) -> bool:
        """Only plain matrices can be stacked: not adapted, quantised, sharded or offloaded ones."""
        plain = all(type(layer) is nn.Linear for layers in self.projections() for layer in layers)
        return not plain or self.first.up_proj.weight.is_meta or has_process_group()

    def stacked(self, index: int, layers: list[Any]) -> Tensor:
        """The weights become views of the stack, which so takes no further memory, unless others need them apart."""
        weights = [layer.weight for layer in layers]
        if has_process_group() or (torch.is_grad_enabled() and any(weight.requires_grad for weight in weights)):
            return torch.stack(weights)
        if index not in self.stacks or self.stacks[index].data_ptr() != weights[0].data_ptr():
            with torch.inference_mode(False), torch.no_grad():  # or the weights could never train again
                self.stacks[index] = torch.stack(weights)
                for weight, view in zip(weights, self.stacks[index], strict=True):
                    weight.data = view
        return self.stacks[index]


class GroupedLinear(NamedTuple):
    weights: Tensor  # (experts, outputs, inputs)
    loras: list[list[LoraFactors]]  # for each adapter, each expert's

    def __call__(self, inputs: Tensor, ends: Tensor) -> Tensor:
        """Expert e takes the rows up to `ends[e]`."""

        def product(rows: Tensor, matrices: Tensor) -> Tensor:
            return F.grouped_mm(rows, matrices.to(rows.dtype).mT, offs=ends)

        output = product(inputs, self.weights)
        for factors in self.loras:
            inner = product(factors[0].dropout(inputs), torch.stack([own.down for own in factors]))
            output = output + product(inner * factors[0].scale, torch.stack([own.up for own in factors]))
        return output


def has_grouped_products(tokens: Tensor) -> bool:
    """On a Hopper. Before it torch loops and waits; on a Blackwell an expert without tokens gets a wrong gradient."""
    if not tokens.is_cuda or torch.version.hip or torch.cuda.get_device_capability(tokens.device)[0] != 9:
        return False
    return (torch.get_autocast_dtype("cuda") if torch.is_autocast_enabled("cuda") else tokens.dtype) == torch.bfloat16


def is_plain(layer: Any) -> bool:
    return type(layer) is nn.Linear and not hasattr(layer.weight, "__tensor_flatten__") and not is_observed(layer)
