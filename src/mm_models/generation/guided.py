"""Guided sampling of image codes, one token after another, and the likelihood of codes that were so sampled."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Self

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from ..core.model import MultimodalModel
from ..processing.batching import stack_prompts
from .drawing import DrawingOutput, with_progress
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


class CodeLikelihood(NamedTuple):
    log_probs: Tensor  # (pictures, codes)

    def kl(self, reference: Self) -> Tensor:
        """Estimated from the sampled codes alone, in the form that is never negative."""
        difference = reference.log_probs - self.log_probs
        return difference.exp() - difference - 1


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

    def likelihood(self, drawn: Sequence[DrawingOutput]) -> CodeLikelihood:
        """All codes in one pass. Picture i belongs to prompt i."""
        base, head = self.model.model, self.model.code_head()
        codes = torch.cat([output.tokens.flatten(1) for output in drawn if output.tokens is not None])
        branches = [branch for branch in self.branches if branch.weight != 0]
        ids, mask = stack_prompts([(branch.ids, branch.keep) for branch in branches])
        following = head.embed(codes[:, :-1]).repeat(len(branches), 1, 1)
        embeds = torch.cat([base.get_input_embeddings()(ids), following], dim=1)
        mask = F.pad(mask, (0, self.length - 1), value=1)
        output = base(inputs_embeds=embeds, attention_mask=mask, use_cache=False, prompt_checked=True, return_dict=True)
        logits = guided_logits(head, branches, output.last_hidden_state[:, -self.length :].flatten(0, 1))
        return CodeLikelihood(self.sampler.log_probs(logits, codes.flatten().to(logits.device)).view_as(codes))


def guided_logits(head: CodeHead, branches: Sequence[Branch], hidden: Tensor) -> Tensor:
    """From the final states (branches * rows, width), one branch after another."""
    states = head.prepare(hidden).unflatten(0, (len(branches), -1))
    mixed = torch.stack([branch.weight * own.float() for branch, own in zip(branches, states, strict=True)]).sum(0)
    return head.project(mixed.to(states.dtype))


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

    codes: list[Tensor] = []
    for index in with_progress(range(count), progress):
        if codes:
            embeds = head.embed(codes[-1]).repeat(len(branches), 1)[:, None]
            seen = mask[:, : ids.shape[1] + index]
            hidden = model(inputs_embeds=embeds, attention_mask=seen, **cached).last_hidden_state[:, -1]
        codes.append(sampler(None, guided_logits(head, branches, hidden)).argmax(-1))
    return torch.stack(codes, dim=1)
