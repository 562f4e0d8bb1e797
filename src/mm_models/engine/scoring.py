"""The log-probabilities of given answers. They branch off one prompt, which is read once."""

import math
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import accumulate, chain, pairwise, takewhile
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.causal_lm import MultimodalForCausalLM
from ..errors import ContextLengthError, InputError
from ..kernels.transfers import upload
from ..layers.loss import IGNORED
from ..layers.step import Step
from ..processing.batching import BatchOptions
from ..processing.messages import Message, checked_text, read_conversation
from ..processing.pieces import ImagePart, Piece, Row
from ..processing.processor import MultimodalProcessor
from ..processing.prompt_format import Request
from .prompt import Prompt, prompt_images
from .request import Answer, TokenRequest, image_spans
from .sequence import Sequence

MAX_CANDIDATES = 4096
MAX_ENCODED = 2**22  # tokens. The text after the last picture is tokenised with each candidate
SCORED_AT_ONCE = 256  # tokens, each with logits for the whole vocabulary


class Candidate(NamedTuple):
    ids: list[int]
    labels: list[int]  # for each token, the next one, or IGNORED


@dataclass(frozen=True, kw_only=True)
class Choice(Answer):
    """What `Engine.choose` gives: an `Answer` whose `text` is the likeliest of the choices.

    Attributes:
        probabilities: Of each choice, given that the answer is one of them. They add up to 1.
    """

    probabilities: dict[str, float]

    @property
    def probability(self) -> float:
        """Of `text`."""
        return self.probabilities[self.text]


def checked_choices(choices: Any) -> list[str]:
    if not isinstance(choices, list | tuple) or not 2 <= len(choices) <= MAX_CANDIDATES:
        raise InputError(f"`choices` must list 2 to {MAX_CANDIDATES} answers, not {choices!r:.60}.")
    if wrong := [text for text in choices if not isinstance(text, str) or not text.strip()]:
        raise InputError(f"Each of the `choices` must be a text that is not empty, but one is {wrong[0]!r:.60}.")
    (text, count), *_ = Counter(text.strip() for text in choices).most_common(1)
    if count > 1:  # it would share its probability with itself
        raise InputError(f"`choices` has {text!r:.60} twice.")
    return [checked_text(text, "`choices`") for text in choices]


def refuse_beside_choices(**options: Any) -> None:
    if given := [name for name, value in options.items() if value is not None and value is not False]:
        raise InputError(f"With `choices` nothing is generated. Leave out `{given[0]}`.")


def read_candidates(
    processor: MultimodalProcessor[Any], messages: Any, candidates: Any
) -> tuple[Prompt, list[Candidate]]:
    """Each is written as training would write it. The prompt is what all have in common."""
    if not isinstance(candidates, list | tuple) or not 1 <= len(candidates) <= MAX_CANDIDATES:
        raise InputError(f"`candidates` must be a list of 1 to {MAX_CANDIDATES} strings.")
    conversation = processor.with_videos_read(read_conversation(messages))
    if conversation[-1].is_answer:
        raise InputError("The candidates are the next answer, so the messages cannot end with the assistant's.")
    answers = [Message("assistant", (checked_text(text, "`candidates`"),)) for text in candidates]
    written = (processor.write([*conversation, answer], Request(labelled=True)) for answer in answers)
    pieces = next(written)
    first = processor.fitted_row(pieces, 0, BatchOptions())
    # Pictures are read once. Only the text after the last one can differ.
    endings = [processor.fitted_row(last_text(pieces), 0, BatchOptions())]
    if len(answers) * len(endings[0].ids) > MAX_ENCODED:
        raise InputError(f"So long a text can be scored with at most {MAX_ENCODED // len(endings[0].ids)} candidates.")
    endings += [processor.fitted_row(last_text(own), index, BatchOptions()) for index, own in enumerate(written, 1)]
    opening = len(first.ids) - len(endings[0].ids)
    spans = list(map(last_answer, endings))
    if opening + max(span.stop for span in spans) > (processor.settings.context_length or math.inf):
        raise ContextLengthError("The prompt and its longest candidate do not fit the model's context.")
    if min(span.start for span in spans) == 0:
        raise InputError("Scoring needs a token of text between a prompt's last picture and the answer.")
    columns = zip(*(row.ids[: span.start - 1] for row, span in zip(endings, spans, strict=True)), strict=False)
    shared = len(list(takewhile(lambda ids: len(set(ids)) == 1, columns)))
    branches = [
        Candidate(row.ids[shared : span.stop - 1], [IGNORED] * (span.start - 1 - shared) + row.ids[span])
        for row, span in zip(endings, spans, strict=True)
    ]
    return Prompt(first.ids[: opening + shared], prompt_images(processor, first)), branches


def last_text(pieces: list[Piece]) -> list[Piece]:
    return pieces[max((index + 1 for index, piece in enumerate(pieces) if isinstance(piece, ImagePart)), default=0) :]


def last_answer(row: Row) -> slice:
    labelled = bytes(row.answer)
    if not (stop := labelled.rfind(1) + 1):
        raise InputError("The chat template gives a candidate no token to score.")
    return slice(labelled.rfind(0, 0, stop) + 1, stop)


class ScoreRequest(TokenRequest):
    """One sequence: the prompt, then the branches end to end. Each sees only the prompt and itself."""

    names_new_tokens = False

    def __init__(
        self,
        model: MultimodalForCausalLM,
        prompt: Prompt,
        branches: list[Candidate],
        adapter: str | None,
        choices: list[str] | None,
    ) -> None:
        self.choices = choices
        sequence = Sequence(prompt.ids, image_spans(model, prompt), adapter)
        sequence.token_ids += [*chain.from_iterable(branch.ids for branch in branches), 0]  # the last is never computed
        sequence.prompt_length = len(sequence.token_ids)
        super().__init__([sequence], 1, adapter)
        self.edges = list(accumulate((len(branch.ids) for branch in branches), initial=len(prompt.ids)))
        self.labels = [IGNORED] * len(prompt.ids) + [label for branch in branches for label in branch.labels]
        self.logprobs = [0.0] * len(self.labels)
        if max(self.labels) >= model.config.get_text_config().vocab_size:
            raise InputError("A candidate has a token that the model cannot write.")

    def branched(self, step: Step, start: int) -> Step:
        """The step of a piece from `start` on, with each branch at the positions that follow the prompt."""
        assert step.visibility is not None and step.positions is not None
        edges = upload(self.edges, step.visibility.expiry.device)
        branch = torch.searchsorted(edges, torch.arange(step.visibility.keys, device=edges.device), right=True)
        expiry = torch.where(branch > 0, edges[branch] - start, step.visibility.expiry)  # the prompt is branch 0
        before = edges[(branch[start:] - 1).clamp(min=0)] - edges[0]
        positions = step.positions - before.to(step.positions.device)
        return replace(step, visibility=replace(step.visibility, expiry=expiry), positions=positions)

    def score(self, hidden: Tensor, start: int, head: Callable[[Tensor], Tensor]) -> None:
        """From the final states (tokens, width) of a piece."""
        labelled = [token for token in range(start, start + len(hidden)) if self.labels[token] != IGNORED]
        for first in range(0, len(labelled), SCORED_AT_ONCE):
            tokens = labelled[first : first + SCORED_AT_ONCE]
            logprobs = head(hidden[upload(tokens, hidden.device) - start]).float().log_softmax(-1)
            labels = upload([[self.labels[token]] for token in tokens], logprobs.device)
            for token, (logprob,) in zip(tokens, logprobs.gather(1, labels).tolist(), strict=True):
                self.logprobs[token] = logprob

    def totals(self) -> list[float]:
        totals = [sum(self.logprobs[start:stop]) for start, stop in pairwise(self.edges)]
        if any(map(math.isnan, totals)):
            raise FloatingPointError("A candidate has no score: the model overflowed.")
        return totals

    def result(self) -> list[float] | Choice:
        if self.choices is None:
            return self.totals()
        shares = torch.tensor(self.totals(), dtype=torch.float64).softmax(0)
        probabilities = dict(zip(self.choices, shares.tolist(), strict=True))
        winner = max(self.choices, key=probabilities.__getitem__)
        start, stop = self.edges[self.choices.index(winner) :][:2]
        tokens = [label for label in self.labels[start:stop] if label != IGNORED]
        prompt_tokens = stop + 1 - len(tokens) - (start - self.edges[0])  # without the branches before the winner's
        cached_tokens = min(self.sequences[0].cached_tokens, prompt_tokens)
        return Choice(winner, "stop", prompt_tokens, len(tokens), cached_tokens, tokens, probabilities=probabilities)
