"""The one place where scheduled work becomes tensors."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable
from dataclasses import replace
from itertools import accumulate, product
from typing import Any, TypeVar

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor
from transformers import DynamicCache

from ..core.causal_lm import MultimodalForCausalLM
from ..core.request_state import kv_layers_of
from ..generation.guided import CodeHead
from ..kernels.transfers import upload
from ..layers.step import Step
from ..layers.visibility import Visibility
from ..processing.image_batch import EncodedImage
from .adapters import EMBEDDING, Adapters
from .decoding_step import DecodingStep, can_fuse
from .fast_layers import DecodeBatch
from .page_pool import PAGE_SIZE, SPARE_PAGE, pages_for
from .paged_cache import KVPool, PageTable, PrefillCache, Span, stacked_layers
from .request import CodeRequest, TokenRequest
from .scheduler import Piece
from .scoring import ScoreRequest
from .sequence import PENDING, ImageSpan, Sequence

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Logits = list[tuple[list[TokenRequest], Tensor]]  # in parts that share a head, each (requests, classes)

MAX_CAPTURED_IMAGE_PAGES = 8192  # of a row. A step with more runs without a graph
CHECKED_PAGES = 5  # of the rows on which the fused step is checked and captured
CHECKED_TOKENS = (16, 17, 18)


class ModelRunner:
    """`allocate` makes it ready."""

    pool: KVPool
    decoding_step: DecodingStep

    def __init__(
        self, model: MultimodalForCausalLM, adapters: Adapters, max_rows: int, kv_dtype: torch.dtype | None = None
    ) -> None:
        self.model, self.base, self.adapters = model, model.model, adapters
        self.device, self.graph_sizes = model.device, graph_sizes(max_rows)
        self.backend = self.base.backend
        self.code_heads: dict[str | None, CodeHead] = {}
        # A trial shows the keys' shape, type and device, however the model is sharded or spread.
        cache = DynamicCache()
        with adapters.active(None):
            self.base(upload([[0]], self.device), cache=cache, prompt_checked=True)
        self.like = cache.layers[0].keys
        self.num_layers = max(len(kv_layers_of(cache)), self.base.cross_attention_layers)
        self.kv_dtype = kv_dtype or self.like.dtype
        self.page_bytes = 2 * self.num_layers * PAGE_SIZE * self.like.numel() * self.kv_dtype.itemsize

    def join_weights(self) -> None:
        """Ahead of the fused step, which would otherwise do it at its first run."""
        if can_fuse(self.base.language_model, self.like):
            from .triton_layers import join_projections

            join_projections(self.base.language_model)

    def allocate(self, num_pages: int) -> None:
        """Make or enlarge the pool, and check the fused step. Capture all the graphs."""
        pool = KVPool(self.like, self.num_layers, 1 + num_pages, PAGE_SIZE, stacked_layers(self.base), self.kv_dtype)
        if hasattr(self, "pool"):
            pool.memory[:, :, : self.pool.memory.shape[2]] = self.pool.memory
        self.pool = pool
        self.max_pages = max(min(num_pages, pages_for(self.model.config.context_length)), CHECKED_PAGES)
        self.decoding_step = DecodingStep(self.base.language_model, pool, self.max_pages, self.adapters.selection)
        if not self.decoding_step.is_fused:
            return
        pool.memory[:, :, SPARE_PAGE] = 0
        trial = Sequence(range(PAGE_SIZE + 1))
        trial.pages = [SPARE_PAGE]
        self.prefill([(TokenRequest([trial], 1, None), Piece(trial, 0, PAGE_SIZE))])
        variants = [True, False] if self.base.cross_attention_layers else [False]
        self.decoding_step.check_fused_layers([self.trial_batch(2, variants[0], token) for token in CHECKED_TOKENS])
        if self.decoding_step.is_captured:
            for rows, has_images in product(reversed(self.graph_sizes), variants):  # the largest's memory serves all
                self.decoding_step(self.trial_batch(rows, has_images))

    def trial_batch(self, rows: int, has_images: bool, token: int = 0) -> DecodeBatch:
        """Equal rows that see the spare page several times, with tables of the greatest width."""
        lengths = torch.full((rows,), CHECKED_PAGES * PAGE_SIZE, device=self.like.device)
        table = PageTable(lengths.new_full((rows, self.max_pages), SPARE_PAGE), lengths, rows * CHECKED_PAGES)
        images = None
        if has_images:
            width = max(min(self.pool.memory.shape[2] * self.pool.stacked, MAX_CAPTURED_IMAGE_PAGES), CHECKED_PAGES)
            images = table._replace(pages=lengths.new_full((rows, width), SPARE_PAGE))
        ids = torch.full((rows, 1), token, device=self.device)
        mask = None if self.adapters.masks is None else self.adapters.masks[-1]
        if mask is not None and self.adapters.can_mix:
            mask = mask.repeat(rows, 1, 1)
        return DecodeBatch(
            self.base.get_input_embeddings()(ids), Step(self.base.backend, None, ids), table, images, mask
        )

    def copy_pages(self, copies: list[tuple[int, int]]) -> None:
        sources, targets = upload(copies, self.like.device).T
        self.pool.memory[:, :, targets] = self.pool.memory[:, :, sources]

    def store_image_keys(self, sequence: Sequence) -> None:
        assert sequence.image_group is not None
        pages = self.pool.image_pages(upload(sequence.image_pages, self.like.device))
        layers = self.base.image_keys_and_values(encoded(sequence.image_group.images))
        slots = self.pool.slots_of(pages, len(layers[0][0]))
        for index, (key, value) in enumerate(layers):  # each (tokens, key heads, head_dim)
            self.pool.write(index * self.pool.stacked, slots, key.transpose(0, 1)[None], value.transpose(0, 1)[None])

    def prefill(self, pieces: list[tuple[TokenRequest, Piece]]) -> Logits:
        """Pieces of one adapter, end to end in one pass. One whose family gives it a step of its own passes alone.

        Those that end their sequence give logits.
        """
        logits = []
        embedded = [(request, piece, *self.embed(request, piece)) for request, piece in pieces]
        for together in partition(embedded, lambda item: type(item[3]) is Step or id(item)).values():
            requests, own, embeds, steps = zip(*together, strict=True)
            texts = list(map(self.text_span, own, steps))
            images = list(map(self.image_span, own)) if self.base.cross_attention_layers else []
            cache = PrefillCache(self.pool, self.base.backend, texts, images)
            positions = torch.cat([step.positions for step in steps], dim=1)
            step = replace(steps[0], visibility=None, positions=positions, paged_cache=cache)
            hidden = self.base.language_model(torch.cat(embeds, dim=1), step)[0]
            ends = list(accumulate(piece.stop - piece.start for piece in own))
            for request, piece, end in zip(requests, own, ends, strict=True):
                if isinstance(request, ScoreRequest):
                    request.score(hidden[end - (piece.stop - piece.start) : end], piece.start, self.model.text_logits)
            if whole := [index for index, piece in enumerate(own) if piece.stop == len(piece.sequence.token_ids)]:
                last = hidden[upload([ends[index] - 1 for index in whole], hidden.device)]
                logits.append(([requests[index] for index in whole], self.model.text_logits(last)))
        return logits

    def embed(self, request: TokenRequest, piece: Piece) -> tuple[Tensor, Step]:
        """The family embeds the piece as if it were a whole prompt. Then it is moved behind what it follows."""
        embeds, step = self.embed_alone(request, piece)
        seen = step.visibility
        assert seen is not None and step.positions is not None
        start, stop, expiry = (part.to(self.like.device) for part in (seen.start, seen.stop, seen.expiry))
        visibility = Visibility(start, stop + piece.start, F.pad(expiry, (piece.start, 0), value=stop.shape[1]))
        step = replace(step, visibility=visibility, positions=step.positions + piece.sequence.position_of(piece.start))
        return embeds, request.branched(step, piece.start) if isinstance(request, ScoreRequest) else step

    def embed_alone(self, request: TokenRequest, piece: Piece) -> tuple[Tensor, Step]:
        sequence, start, stop = piece
        ids = upload([sequence.token_ids[start:stop]], self.device)
        if isinstance(request, CodeRequest) and start >= sequence.prompt_length:
            embeds = self.code_head(request.adapter).embed(ids)
            return embeds, self.base.causal_step(self.base.read_tokens(None, embeds, None, None, 0, [], checked=True))
        images = encoded(image for image in sequence.images if start <= image.start < stop and not image.key_count)
        tokens = self.base.read_tokens(ids, None, None, None, 0, images, checked=True)
        embeds, step, _ = self.base.embed(tokens, images, self.base.causal_step(tokens))
        return embeds, step

    def text_span(self, piece: Piece, step: Step) -> Span:
        assert step.visibility is not None
        pages = upload(piece.sequence.pages[: pages_for(piece.stop)], self.like.device)
        return Span(self.pool.slots_of(pages, step.visibility.keys), step.visibility)

    def image_span(self, piece: Piece) -> Span:
        group, device = piece.sequence.image_group, self.like.device
        seen = [group.keys_seen_by(token) if group else 0 for token in range(piece.start, piece.stop)]
        stop = upload([seen], device)
        pages = self.pool.image_pages(upload(piece.sequence.image_pages, device))
        return Span(self.pool.slots_of(pages, seen[-1]), Visibility.spans(torch.zeros_like(stop), stop, seen[-1]))

    def decode(self, requests: list[TokenRequest], pending: Tensor | None) -> Logits:
        """The logits that follow each request's last token.

        `pending` holds the tokens of the step before, which the host may not have read yet.
        """
        parts = partition(requests, self.ends_of)
        rows = [(request, sequence) for part in parts.values() for request in part for sequence in request.sequences]
        size = len(rows)
        if self.decoding_step.is_captured:
            size = self.graph_sizes[bisect_left(self.graph_sizes, size)]
        fields = [self.row_fields(request, sequence) for request, sequence in rows] + [(0, 0, 0, 0)] * (
            size - len(rows)
        )
        ids, is_code, positions, adapter_index = upload(fields, self.device).T[..., None]  # each (size, 1)
        if pending is not None:
            ids = torch.where(ids < 0, pending[(~ids).clamp(min=0)], ids)

        counts = [sum(len(request.sequences) for request in part) for part in parts.values()]
        inputs = zip(parts, ids[: len(rows)].split(counts), is_code[: len(rows)].split(counts), strict=True)
        embeds = torch.cat([self.embed_last(*ends, own, own_is_code) for ends, own, own_is_code in inputs])
        mask = None
        if self.adapters.masks is not None:
            mask = self.adapters.masks[adapter_index]  # (size, 1, ranks)
            mask = mask if self.adapters.can_mix else mask[0, 0]
        sequences = [sequence for _, sequence in rows]
        step = Step(self.backend, positions=positions)
        batch = DecodeBatch(F.pad(embeds, (0, 0, 0, 0, 0, size - len(rows))), step, *self.tables(sequences, size), mask)
        states = self.decoding_step(batch)[: len(rows), 0].split(counts)
        return [(part, self.logits(*ends, part, own)) for (ends, part), own in zip(parts.items(), states, strict=True)]

    def ends_of(self, request: TokenRequest) -> tuple[bool, str | None]:
        """Whether it draws, and the adapter whose embedding and head it needs."""
        if isinstance(request, CodeRequest):
            return True, request.adapter
        return False, self.adapters.if_changing(request.adapter, EMBEDDING, "lm_head")

    def row_fields(self, request: TokenRequest, sequence: Sequence) -> tuple[int, int, int, int]:
        last, index = sequence.token_ids[-1], len(sequence.token_ids) - 1
        token = ~request.row if last == PENDING else last  # a negative id points into the pending tokens
        is_new = index >= sequence.prompt_length
        return token, is_new, sequence.position_of(index), self.adapters.index[request.adapter]

    def tables(self, sequences: list[Sequence], size: int) -> tuple[PageTable, PageTable | None]:
        lengths = [len(sequence.token_ids) for sequence in sequences] + [1] * (size - len(sequences))
        table = self.table([sequence.pages for sequence in sequences], lengths)
        if not any(sequence.image_pages for sequence in sequences):
            return table, None
        seen = [own.image_group.keys_seen_by(own.prompt_length) if own.image_group else 0 for own in sequences]
        images = self.table([sequence.image_pages for sequence in sequences], seen + [0] * (size - len(sequences)))
        return table, images._replace(pages=self.pool.image_pages(images.pages))

    def table(self, pages: list[list[int]], lengths: list[int]) -> PageTable:
        table = np.full((len(lengths), max(map(len, pages))), SPARE_PAGE)
        for row, own in enumerate(pages):
            table[row, : len(own)] = own
        device = self.like.device
        return PageTable(upload(table, device), upload(lengths, device), sum(map(pages_for, lengths)))

    def embed_last(self, draws: bool, adapter: str | None, ids: Tensor, is_code: Tensor) -> Tensor:
        with self.adapters.active(adapter):
            if not draws:
                return self.base.get_input_embeddings()(ids)
            # A picture's first step reads the last token of its prompt.
            words = self.base.get_input_embeddings()(ids * (1 - is_code))
            codes = self.code_head(adapter).embed(ids * is_code).to(words)
            return torch.where(is_code[..., None].to(words.device) > 0, codes, words)

    def logits(self, draws: bool, adapter: str | None, requests: list[Any], hidden: Tensor) -> Tensor:
        with self.adapters.active(adapter):
            if not draws:
                return self.model.text_logits(hidden)
            head = self.code_head(adapter)
            states = head.prepare(hidden)
            rows = np.zeros((max(len(request.weights) for request in requests), len(requests)), np.int64)
            weights, first = np.zeros(rows.shape, np.float32), 0
            for picture, request in enumerate(requests):
                count = len(request.weights)
                rows[:, picture] = first + np.arange(len(rows)) % count  # a missing branch has no weight
                weights[:count, picture] = request.weights
                first += count
            weighted = states[upload(rows, states.device)] * upload(weights, states.device, torch.float32)[..., None]
            return head.project(weighted.sum(0).to(states.dtype))

    def code_head(self, adapter: str | None) -> CodeHead:
        """While that adapter is active."""
        if adapter not in self.code_heads:
            self.code_heads[adapter] = self.model.code_head()
        return self.code_heads[adapter]


def encoded(images: Iterable[ImageSpan]) -> list[EncodedImage]:
    return [EncodedImage(0, image.features, image.source.geometry) for image in images]


def graph_sizes(max_rows: int) -> list[int]:
    """Powers of two and, from 16 on, the sizes halfway between them."""
    sizes = {1 << power for power in range(max_rows.bit_length())}
    sizes |= {size * 3 // 2 for size in sizes if size >= 16}
    return [*sorted(size for size in sizes if size < max_rows), max_rows]


def partition(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    parts = defaultdict(list)
    for item in items:
        parts[key(item)].append(item)
    return parts
