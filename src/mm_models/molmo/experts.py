"""MolmoE's mixture of experts."""

from typing import cast

import torch
from torch import Tensor, nn

from ..core.ranks import has_process_group
from ..layers.decoder import DecoderSpec
from ..layers.mlp import GatedMLP


class Experts(nn.Module):
    """Each token takes its `top_k` experts. Their weights are not renormalised."""

    routes_tokens = True  # its layers see only some of a batch's rows

    def __init__(self, spec: DecoderSpec, count: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(spec.width, count, bias=False)
        self.experts = nn.ModuleList(spec.mlp() for _ in range(count))
        self.stacks: list[Tensor] = []

    def forward(self, hidden: Tensor) -> Tensor:  # (batch, length, width)
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.top_k)  # (tokens, top_k)
        decodes_on_gpu = not tokens.is_cpu and hidden.shape[-2] == 1 and not torch.is_grad_enabled()
        mix = self.all_at_once if decodes_on_gpu and not self.waits_for_device else self.one_by_one
        return mix(tokens, weights, chosen).view_as(hidden)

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
        gate, up, down = self.stacked_weights()  # (experts, outputs, inputs)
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

    @torch.inference_mode(False)  # or the weights could never train again
    @torch.no_grad()
    def stacked_weights(self) -> list[Tensor]:
        """The experts' weights become views of three stacks, which so take no further memory."""
        if not self.stacks or self.stacks[0].data_ptr() != self.first.gate_proj.weight.data_ptr():
            self.stacks = []
            for layers in self.projections():
                self.stacks.append(torch.stack([layer.weight for layer in layers]))
                for layer, view in zip(layers, self.stacks[-1], strict=True):
                    layer.weight.data = view
        return self.stacks
