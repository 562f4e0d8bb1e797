"""Guided sampling of image codes, one token after another."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from ..core.model import MultimodalModel
from ..processing.batching import stack_prompts
from .drawing import with_progress
from .sampling import Sampler


class Branch(NamedTuple):
    """One view of the prompts. The guided logits are the branches' weighted sum, and the weights add up to 1."""

    weight: float
    ids: Tensor  # (prompts, length)
    keep: Tensor  # (prompts, length)


class CodeHead(NamedTuple):
    """How a model reads and writes codes. Its logits are `project(prepare(hidden))`."""

    embed: Callable[[Tensor], Tensor]
    prepare: Callable[[Tensor], Tensor]
    project: Callable[[Tensor], Tensor]  # affine, so the branches can be mixed before it


class GuidedCodes(NamedTuple):
    """The work of a drawing in codes. The model has a `code_head()`."""

    model: Any
    branches: Sequence[Branch]
    length: int
    sampler: Sampler
    progress: bool

    def run(self) -> Tensor:  # (pictures, length)
        head = self.model.code_head()
        return sample_codes(self.model.model, head, self.branches, self.length, self.sampler, self.progress)


def sample_codes(
    model: MultimodalModel, head: CodeHead, branches: Sequence[Branch], count: int, sampler: Sampler, progress: bool
) -> Tensor:
    """(pictures, count) codes. There are as many pictures as the sampler has generators, shared among the prompts."""
    branches = [branch for branch in branches if branch.weight != 0]
    images = len(sampler.generators)
    ids, mask = stack_prompts([(branch.ids, branch.keep) for branch in branches])

    # Equal prompts, such as the unconditional ones, and all the pictures of a prompt share one prefill.
    distinct, rows = torch.stack([ids, mask], dim=1).unique(dim=0, return_inverse=True)
    rows = rows.repeat_interleave(images // len(branches[0].ids))  # (branches * pictures,)
    cache = DynamicCache()
    cached = {"cache": cache, "prompt_checked": True, "return_dict": True}
    hidden = model(distinct[:, 0], distinct[:, 1], **cached).last_hidden_state[rows.cpu(), -1]  # on whichever device
    cache.reorder_cache(rows)
    mask = F.pad(distinct[rows, 1], (0, count - 1), value=1)

    weights = torch.tensor([branch.weight for branch in branches], device=hidden.device)[:, None, None]
    codes: list[Tensor] = []
    for index in with_progress(range(count), progress):
        if codes:
            embeds = head.embed(codes[-1]).repeat(len(branches), 1)[:, None]
            seen = mask[:, : ids.shape[1] + index]
            hidden = model(inputs_embeds=embeds, attention_mask=seen, **cached).last_hidden_state[:, -1]
        states = head.prepare(hidden).unflatten(0, (len(branches), images))
        mixed = (states * weights.to(states.device)).sum(0).to(states.dtype)
        codes.append(sampler(None, head.project(mixed)).argmax(-1))
    return torch.stack(codes, dim=1)
