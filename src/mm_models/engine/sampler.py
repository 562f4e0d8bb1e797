"""The next token of a whole batch, with a vector for each setting. Nothing waits for the device but `Sampled.read`."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ..core.causal_lm import MultimodalForCausalLM
from ..kernels.transfers import HostCopy, upload
from .request import TextRequest, TokenLogprob, TokenRequest

IN_PROMPT = 0.5  # a token's count if only the prompt has it; each use in the answer adds 1
PLACEHOLDER_PENALTY = 1e3  # as in `generate`


class Sampled:
    """Tokens on the device, where the next step reads them, and on their way to the host."""

    def __init__(
        self, requests: Sequence[TokenRequest], tokens: Tensor, is_finite: Tensor, logits: Tensor | None
    ) -> None:
        self.requests, self.tokens = requests, tokens
        self.reporting = [request for request in requests if request.top_count is not None]
        parts = [tokens.masked_fill(~is_finite, -1)]
        if logits is not None:  # (reporting, vocab_size)
            logprobs = logits.float().log_softmax(-1)
            own = tokens[upload([request.row for request in self.reporting], tokens.device), None]
            parts += [logprobs.gather(1, own), *logprobs.topk(max(r.top_count or 0 for r in self.reporting))]
        self.host_copy = HostCopy(parts)

    def read(self) -> list[int]:
        """The step's one synchronisation. A row without a finite score has -1."""
        tokens, *logprobs = self.host_copy.lists()
        for request, (own,), values, ids in zip(self.reporting, *logprobs, strict=True):
            assert isinstance(request, TextRequest)
            top = list(zip(ids, values, strict=True))[: request.top_count]
            request.logprobs.append(TokenLogprob(tokens[request.row], own, top))
        return tokens


class BatchSampler:
    """It follows the order of `generate`'s logits processors, and draws the random numbers that `generate` would."""

    def __init__(self, model: MultimodalForCausalLM, seed: int) -> None:
        self.device, self.vocab_size = model.device, model.config.get_text_config().vocab_size
        self.generator = torch.Generator(self.device).manual_seed(seed)  # for the requests without a seed
        self.placeholders = [token for token in model.config.placeholder_ids if token < self.vocab_size]
        self.bias: Tensor | None = None
        for constraint in model.text_constraints():
            blank = torch.zeros(1, self.vocab_size, device=self.device)
            self.bias = constraint(blank[:, :0].long(), blank if self.bias is None else self.bias)

    def __call__(self, parts: Sequence[tuple[Sequence[Any], Tensor]]) -> Sampled:
        """Each part has requests of one kind, and their logits (requests, classes)."""
        requests = [request for own, _ in parts for request in own]
        for row, request in enumerate(requests):
            request.row = row
        chosen, reported = [], []
        for own, logits in parts:
            logits = logits.to(self.device)
            is_text = isinstance(own[0], TextRequest)
            chosen.append(self.choose_text(own, logits) if is_text else self.choose(own, logits.float()))
            if rows := [row for row, request in enumerate(own) if request.top_count is not None]:
                reported.append(logits[upload(rows, self.device)])
        best, tokens = (torch.cat(each) for each in zip(*chosen, strict=True))
        return Sampled(requests, tokens, best.isfinite(), torch.cat(reported) if reported else None)

    def choose_text(self, requests: Sequence[TextRequest], logits: Tensor) -> tuple[Tensor, Tensor]:
        scores = logits.to(torch.float32, copy=True) if self.bias is None else logits + self.bias
        penalised = [row for row, request in enumerate(requests) if request.sampling.penalises]
        if penalised:
            index, counts = (
                upload(penalised, self.device),
                torch.stack([self.counts(requests[row]) for row in penalised]),
            )
            scores[index] = self.penalise([requests[row] for row in penalised], scores[index], counts)
        self.forbid(requests, scores)
        for row, request in enumerate(requests):
            if request.processors and not request.is_over:
                self.process_alone(request, scores[row : row + 1])
        best, tokens = self.choose(requests, scores)
        if penalised:
            counts.scatter_add_(1, tokens[index, None], counts.new_ones(len(counts), 1))
            for row, own in zip(penalised, counts.unbind(), strict=True):
                requests[row].counts = own
        return best, tokens

    def counts(self, request: TextRequest) -> Tensor:  # (vocab_size,)
        if request.counts is not None:
            return request.counts
        prompt = [token for token in set(request.sequences[0].token_ids) if 0 <= token < self.vocab_size]
        return torch.zeros(self.vocab_size, device=self.device).index_fill_(0, upload(prompt, self.device), IN_PROMPT)

    def penalise(self, requests: Sequence[TokenRequest], scores: Tensor, counts: Tensor) -> Tensor:
        settings = [(s.repetition_penalty, s.presence_penalty, s.frequency_penalty) for s in sampling_of(requests)]
        repetition, presence, frequency = self.columns(settings)
        scores = torch.where(counts > 0, torch.where(scores < 0, scores * repetition, scores / repetition), scores)
        return scores - frequency * counts.floor() - presence * (counts >= 1)

    def forbid(self, requests: Sequence[TextRequest], scores: Tensor) -> None:
        """In place: stop tokens before the least length, sampled placeholders, and whatever a schema rules out."""
        early = [
            (row, token)
            for row, request in enumerate(requests)
            if len(request.tokens) < request.min_new_tokens
            for token in request.stop_tokens
            if 0 <= token < self.vocab_size
        ]
        if early:
            rows, tokens = upload(early, self.device).T
            scores.view(-1).index_fill_(0, rows * scores.shape[1] + tokens, -math.inf)
        if any(samples := [request.sampling.do_sample and not request.processors for request in requests]):
            penalty = upload(samples, self.device, torch.float32) * PLACEHOLDER_PENALTY
            for token in self.placeholders:
                scores[:, token] -= penalty
        if constrained := [row for row, request in enumerate(requests) if request.constraint and not request.is_over]:
            allowed = upload(torch.stack([self.allowed(requests[row]) for row in constrained]), self.device, torch.bool)
            index = upload(constrained, self.device)
            scores[index] = scores[index].masked_fill(~allowed, -math.inf)

    def allowed(self, request: TextRequest) -> Tensor:
        assert request.constraint is not None
        try:
            return request.constraint.allowed_after(request.tokens[-1:] or None, rows=1)[0]
        except ValueError as error:
            request.error = error
            return torch.ones(self.vocab_size, dtype=torch.bool)

    def process_alone(self, request: TextRequest, scores: Tensor) -> None:
        ids, processed = upload([request.sequences[0].token_ids], self.device), scores
        try:
            for processor in request.processors:
                processed = processor(ids, processed)
            scores.copy_(processed)
        except Exception as error:
            request.error = error

    def choose(self, requests: Sequence[TokenRequest], scores: Tensor) -> tuple[Tensor, Tensor]:
        """Each row's highest score and its token, after the filters and the noise of the rows that sample."""
        scores = self.on_rows(requests, scores, lambda sampling: sampling.do_sample, self.randomise)
        best, tokens = scores.max(-1)
        return best, tokens

    def on_rows(
        self,
        requests: Sequence[TokenRequest],
        scores: Tensor,
        needs: Callable[[Any], object],
        change: Callable[[Sequence[TokenRequest], Tensor], Tensor],
    ) -> Tensor:
        rows = [row for row, request in enumerate(requests) if needs(request.sampling)]
        if len(rows) == len(requests):
            return change(requests, scores)
        if rows:
            index = upload(rows, self.device)
            scores[index] = change([requests[row] for row in rows], scores[index])
        return scores

    def randomise(self, requests: Sequence[TokenRequest], scores: Tensor) -> Tensor:
        """Scores whose highest is a sample: the Gumbel trick."""
        scores = scores / self.columns([(sampling.temperature,) for sampling in sampling_of(requests)])[0]
        scores = self.on_rows(requests, scores, lambda sampling: sampling.top_k, self.keep_top_k)
        scores = self.on_rows(requests, scores, lambda sampling: sampling.top_p < 1, self.keep_top_p)
        scores = self.on_rows(requests, scores, lambda sampling: sampling.min_p, self.keep_min_p)
        generators = [request.generator for request in requests]
        # A picture's generator is on the CPU, so that its seed means the same on every device.
        noise = torch.empty(scores.shape, device=generators[0].device if generators[0] is not None else self.device)
        if any(generator is None for generator in generators):
            noise.exponential_(generator=self.generator)
        for row, generator in enumerate(generators):
            if generator is not None:
                noise[row].exponential_(generator=generator)
        return scores - upload(noise, self.device, torch.float32).clamp(min=1e-30).log()

    def keep_top_k(self, requests: Sequence[TokenRequest], scores: Tensor) -> Tensor:
        counts = [min(sampling.top_k, scores.shape[1]) for sampling in sampling_of(requests)]
        lowest = scores.topk(max(counts)).values.gather(1, upload(counts, self.device)[:, None] - 1)
        return scores.masked_fill(scores < lowest, -math.inf)

    def keep_top_p(self, requests: Sequence[TokenRequest], scores: Tensor) -> Tensor:
        (unwanted_mass,) = self.columns([(1 - sampling.top_p,) for sampling in sampling_of(requests)])
        ascending, order = scores.sort()
        dropped = ascending.softmax(-1).cumsum(-1) <= unwanted_mass
        dropped[:, -1].fill_(False)
        return scores.masked_fill(dropped.scatter(1, order, dropped), -math.inf)

    def keep_min_p(self, requests: Sequence[TokenRequest], scores: Tensor) -> Tensor:
        (share,) = self.columns([(sampling.min_p,) for sampling in sampling_of(requests)])
        return scores.masked_fill(scores < scores.amax(-1, keepdim=True) + share.log(), -math.inf)

    def columns(self, rows: Sequence[tuple[float, ...]]) -> Tensor:  # (settings, rows, 1)
        return upload(rows, self.device, torch.float32).T[..., None]


def sampling_of(requests: Sequence[TokenRequest]) -> list[Any]:
    return [request.sampling for request in requests]
