"""MolmoE's mixture of experts."""

import torch
from torch import Tensor, nn

from ..layers.decoder import DecoderSpec


class Experts(nn.Module):
    """Each token takes its `top_k` experts. Their weights are not renormalised."""

    waits_for_device = True  # Python reads which experts were chosen, so a step cannot be recorded as a CUDA graph

    def __init__(self, spec: DecoderSpec, count: int, top_k: int) -> None:
        super().__init__()
        self.top_k = top_k
        self.router = nn.Linear(spec.width, count, bias=False)
        self.experts = nn.ModuleList(spec.mlp() for _ in range(count))

    @torch.compiler.disable
    def forward(self, hidden: Tensor) -> Tensor:
        tokens = hidden.flatten(0, -2)
        weights, chosen = self.router(tokens).float().softmax(-1).topk(self.top_k)
        total = torch.zeros_like(tokens)
        for index in chosen.unique().tolist():
            token, rank = (chosen == index).nonzero(as_tuple=True)
            output = self.experts[index](tokens[token]) * weights[token, rank, None]
            total = total.index_add(0, token, output.to(total.dtype))
        return total.view_as(hidden)
