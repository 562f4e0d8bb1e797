"""From prompts to the three contexts that guidance compares, with a thought if one is asked for."""

from collections.abc import Generator
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, PreTrainedTokenizerFast

from ..core.causal_lm import MultimodalForCausalLM
from ..core.request_state import kv_layers_of, state_of
from ..core.text_generation import Constraint
from ..generation.sampling import Sampler
from .blocks import held_positions
from .flow import Context, Contexts


@dataclass
class Prefill:
    """A batch of prompts, and the cache that the model made of them."""

    model: MultimodalForCausalLM
    ids: Tensor  # (rows, length)
    mask: Tensor  # (rows, length)
    cache: DynamicCache

    @classmethod
    def of(cls, model: MultimodalForCausalLM, ids: Tensor, mask: Tensor, **images: Any) -> "Prefill":
        cache = DynamicCache()
        model.model(ids, mask, cache=cache, prompt_checked=True, **images)
        return cls(model, ids, mask, cache)

    def select(self, rows: Tensor) -> None:
        self.ids, self.mask = self.ids[rows], self.mask[rows]
        self.cache.reorder_cache(rows)

    def context(self, row: int, stop: int | None = None) -> Context:
        """The row's tokens before column `stop`."""
        columns = self.mask[row, :stop].nonzero()[:, 0].tolist()
        unbroken = columns and columns[-1] - columns[0] + 1 == len(columns)
        chosen = slice(columns[0], columns[-1] + 1) if unbroken else columns  # a slice shares the cache's memory
        layers = [(layer.keys[row][:, chosen], layer.values[row][:, chosen]) for layer in kv_layers_of(self.cache)]
        return Context(layers, len(columns) - held_positions(state_of(self.cache), row, stop))

    def think(
        self, tokenizer: PreTrainedTokenizerFast, sampler: Sampler, limit: int
    ) -> Generator[None, Any, list[str]]:
        """Let each row write a thought, and append it as the authors do: decoded, and tokenised again.

        It yields after each token.
        """
        start, end = map(self.model.config.token_id, ("text_start_token_id", "eos_token_id"))
        written = self.ids.new_full((len(self.ids), 1), start)
        constraints: list[Constraint] = [*self.model.text_constraints(), sampler]
        while written.shape[1] <= limit and not (written == end).any(1).all():
            mask = F.pad(self.mask, (0, written.shape[1]), value=True)
            scores = self.model(written[:, -1:], mask, cache=self.cache, prompt_checked=True).logits[:, -1].float()
            for constraint in constraints:
                scores = constraint(written, scores)
            written = torch.cat([written, scores.argmax(-1, keepdim=True).to(written.device)], dim=1)
            yield None
        written = written[:, 1:]
        self.cache.crop(-written.shape[1])
        finished = torch.isin(written, written.new_tensor([start, end])).cumsum(1) > 0
        thoughts = [tokenizer.decode(row[~over]) for row, over in zip(written, finished, strict=True)]

        segments = [[start, *tokenizer.encode(thought, add_special_tokens=False), end] for thought in thoughts]
        longest = max(map(len, segments))
        ids = self.ids.new_tensor([[*segment, *[end] * (longest - len(segment))] for segment in segments])
        mask = self.mask.new_tensor([[index < len(segment) for index in range(longest)] for segment in segments])
        self.ids, self.mask = torch.cat([self.ids, ids], dim=1), torch.cat([self.mask, mask], dim=1)
        self.model.model(ids, self.mask, cache=self.cache, prompt_checked=True)
        return thoughts


def guidance_contexts(full: Prefill, prompt_length: int, guides_images: bool) -> list[Contexts]:
    """For each row. Columns from `prompt_length` on hold the thought, which only the full context has."""
    token_id = full.model.config.token_id
    ids, mask = full.ids[:, :prompt_length], full.mask[:, :prompt_length]
    block_fields = ("block_start_token_id", "block_end_token_id", "image_token_id", "latent_token_id")
    is_text = mask & ~torch.isin(ids, ids.new_tensor([token_id(field) for field in block_fields]))
    contexts = []
    texts: dict[tuple[int, ...], Context] = {}
    for row in range(len(ids)):
        openings = (mask[row] & (ids[row] == token_id("text_start_token_id"))).nonzero()[:, 0].tolist()
        before_last_text = openings[-1] if openings and is_text[row, -1] else prompt_length
        without_images = None
        if guides_images and is_text[row].sum() < full.mask[row].sum():
            if (words := tuple(ids[row, is_text[row]].tolist())) not in texts:
                texts[words] = text_context(full, words)
            without_images = texts[words]
        contexts.append(Contexts(full.context(row), full.context(row, before_last_text), without_images))
    return contexts


def text_context(full: Prefill, words: tuple[int, ...]) -> Context:
    if not words:
        return full.context(0, stop=0)
    ids = full.ids.new_tensor([words])
    return Prefill.of(full.model, ids, torch.ones_like(ids, dtype=torch.bool)).context(0)
