"""From prompts to the three contexts that guidance compares, with a thought if one is asked for."""

from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache, LogitsProcessorList, PreTrainedTokenizerFast

from ..generation.sampling import Sampler
from ..integrations.transformers_generation import CACHE_NAME
from .flow import Context, Contexts
from .sequence import advancing


@dataclass
class Prefill:
    """A batch of prompts, and the cache that the model made of them."""

    model: Any  # the full one
    ids: Tensor  # (rows, length)
    real: Tensor  # (rows, length)
    cache: DynamicCache

    @classmethod
    def of(cls, model: Any, ids: Tensor, real: Tensor, **images: Any) -> "Prefill":
        cache = DynamicCache()
        model.model(ids, real, cache=cache, **images)
        return cls(model, ids, real, cache)

    def select(self, rows: Tensor) -> None:
        self.ids, self.real = self.ids[rows], self.real[rows]
        self.cache.reorder_cache(rows)

    def context(self, row: int, stop: int | None = None) -> Context:
        """The row's tokens before column `stop`."""
        columns = self.real[row, :stop].nonzero()[:, 0].tolist()
        unbroken = columns and columns[-1] - columns[0] + 1 == len(columns)
        chosen = slice(columns[0], columns[-1] + 1) if unbroken else columns  # a slice shares the cache's memory
        depth = self.model.model.notes_slot
        layers = [(layer.keys[row][:, chosen], layer.values[row][:, chosen]) for layer in self.cache.layers[:depth]]
        return Context(layers, int(advancing(self.cache, depth)[row, :stop].sum()))

    def think(self, tokenizer: PreTrainedTokenizerFast, sampler: Sampler, limit: int) -> list[str]:
        """Let each row write a thought, and append it as the authors do: decoded, and tokenised again."""
        start, end = map(self.model.config.token_id, ("text_start_token_id", "eos_token_id"))
        opened = F.pad(self.ids, (0, 1), value=start)
        sequences = self.model.generate(
            opened,
            attention_mask=F.pad(self.real, (0, 1), value=True).long(),
            logits_processor=LogitsProcessorList([sampler]),
            do_sample=False,
            max_new_tokens=limit,
            **{CACHE_NAME: self.cache},
        )
        self.cache.crop(opened.shape[1] - sequences.shape[1])
        written = sequences[:, opened.shape[1] :]
        finished = torch.isin(written, written.new_tensor([start, end])).cumsum(1) > 0
        thoughts = [tokenizer.decode(row[~over]) for row, over in zip(written, finished, strict=True)]

        segments = [[start, *tokenizer.encode(thought, add_special_tokens=False), end] for thought in thoughts]
        longest = max(map(len, segments))
        ids = self.ids.new_tensor([[*segment, *[end] * (longest - len(segment))] for segment in segments])
        real = self.real.new_tensor([[index < len(segment) for index in range(longest)] for segment in segments])
        self.ids, self.real = torch.cat([self.ids, ids], dim=1), torch.cat([self.real, real], dim=1)
        self.model.model(ids, self.real, cache=self.cache)
        return thoughts


def guidance_contexts(full: Prefill, prompt_length: int, guides_images: bool) -> list[Contexts]:
    """For each row. Columns from `prompt_length` on hold the thought, which only the full context has."""
    token_id = full.model.config.token_id
    ids, real = full.ids[:, :prompt_length], full.real[:, :prompt_length]
    block_fields = ("block_start_token_id", "block_end_token_id", "image_token_id", "latent_token_id")
    is_text = real & ~torch.isin(ids, ids.new_tensor([token_id(field) for field in block_fields]))
    contexts = []
    texts: dict[tuple[int, ...], Context] = {}
    for row in range(len(ids)):
        openings = (real[row] & (ids[row] == token_id("text_start_token_id"))).nonzero()[:, 0].tolist()
        before_last_text = openings[-1] if openings and is_text[row, -1] else prompt_length
        without_images = None
        if guides_images and is_text[row].sum() < full.real[row].sum():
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
