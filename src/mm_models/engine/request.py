"""One request: its options, how its tokens are chosen, and its answer."""

import math
import secrets
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import MinNewTokensLengthLogitsProcessor

from ..core.causal_lm import MultimodalForCausalLM
from ..core.text_generation import listed
from ..errors import InputError
from ..generation.answer_text import AnswerText
from ..generation.answers import ANSWER_TOKENS, json_constraints
from ..generation.prompt import Prompt
from ..processing.messages import as_list
from ..processing.processor import MultimodalProcessor

# Those of `generate` that concern one sequence's next token.
SAMPLING_OPTIONS = (
    *("max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings", "do_sample", "temperature", "top_p", "top_k"),
    *("min_p", "typical_p", "repetition_penalty", "no_repeat_ngram_size", "suppress_tokens", "sequence_bias"),
)
OWN_OPTIONS = ("seed", "json_schema", "logprobs", "logits_processor")


class TokenLogprob(NamedTuple):
    """Under the model's own distribution, before any sampling setting or schema."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, and theirs


@dataclass(frozen=True)
class Answer:
    text: str
    finish_reason: str  # "stop", or "length" if the limit cut it short
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)  # of the prompt, which were not computed again
    token_ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)


def checked_options(model: MultimodalForCausalLM, prompt: Prompt, given: dict[str, Any]) -> dict[str, Any]:
    """The options with a length and a seed filled in, so that any rank can repeat the request."""
    options = {name: value for name, value in given.items() if value is not None}
    if unknown := sorted(options.keys() - {*SAMPLING_OPTIONS, *OWN_OPTIONS}):
        known = ", ".join((*SAMPLING_OPTIONS, *OWN_OPTIONS))
        raise InputError(f"The engine has no option {unknown[0]}; model.generate may. The engine's are: {known}.")
    options.setdefault("max_new_tokens", model.generation_config.max_new_tokens or ANSWER_TOKENS)
    options.setdefault("seed", secrets.randbelow(2**63))
    classes = model.config.get_text_config().vocab_size
    for name, low, high in (("max_new_tokens", 1, 2**63), ("seed", -(2**63), 2**64), ("logprobs", 0, classes)):
        if name in options and not (isinstance(options[name], int) and low <= options[name] < high):
            raise InputError(f"{name} must be a whole number from {low} to {high - 1}, not {options[name]!r}.")
    if not all(isinstance(stop, str) and stop for stop in as_list(options.get("stop_strings"))):
        raise InputError("stop_strings must be strings that are not empty.")
    if options.get("temperature") == 0 and not options.get("do_sample"):
        options = {name: value for name, value in options.items() if name != "temperature"} | {"do_sample": False}
    elif options.keys() & {"temperature", "top_p", "top_k", "min_p", "typical_p"}:
        options.setdefault("do_sample", True)  # or a greedy checkpoint would ignore them
    if "top_p" in options and not 0 < options["top_p"] <= 1:  # transformers would ignore more than 1
        raise InputError(f"top_p must be above 0 and at most 1, not {options['top_p']}.")
    if (room := model.config.context_length - len(prompt.ids)) < 1:
        raise InputError(f"The prompt's {len(prompt.ids)} tokens leave no room in the model's context.")
    return options | {"max_new_tokens": min(options["max_new_tokens"], room)}


class Request:
    def __init__(
        self, model: MultimodalForCausalLM, processor: MultimodalProcessor[Any], prompt: Prompt, options: dict[str, Any]
    ) -> None:
        self.prompt, self.limit = prompt, options["max_new_tokens"]
        self.sequence = torch.tensor([prompt.ids + [0] * self.limit], device=model.device)  # as processors read it
        constraints = [*model.text_constraints(), *options.get("logits_processor", [])]
        constraints += json_constraints(model, processor, options)
        sampling = model.sampling_options({name: options[name] for name in SAMPLING_OPTIONS if name in options})
        try:
            config, processors = model.resolve_generation(self.sequence[:, : -self.limit], constraints, **sampling)
        except (ValueError, TypeError) as error:  # transformers checks the values
            raise InputError(str(error)) from error
        if (config.num_beams or 1) > 1:
            raise InputError("This model's generation settings ask for beams. Use model.generate, or set num_beams=1.")
        self.generator = torch.Generator(model.device).manual_seed(options["seed"]) if config.do_sample else None
        self.stop_tokens = listed(config.eos_token_id)
        # transformers' processor for the least length searches the whole vocabulary at every step.
        self.processors = [each for each in processors if not isinstance(each, MinNewTokensLengthLogitsProcessor)]
        self.fewest_tokens, classes = config.min_new_tokens or 0, model.config.get_text_config().vocab_size
        self.stop_index = self.sequence.new_tensor([token for token in self.stop_tokens if 0 <= token < classes])
        self.text = AnswerText(processor.decode_answer, as_list(config.stop_strings))
        self.tokens: list[int] = []
        self.top_count: int | None = options.get("logprobs")
        self.logprobs: list[TokenLogprob] = []
        self.cached_tokens = 0
        self.finish_reason: str | None = None

    @property
    def length(self) -> int:
        return len(self.prompt.ids) + len(self.tokens)

    @property
    def longest(self) -> int:
        return len(self.prompt.ids) + self.limit

    def choose(self, logits: Tensor) -> Tensor:
        """The next token (1,) for logits (1, classes), or -1 if none has a finite score. It waits for nothing."""
        ids, scores = self.sequence[:, : self.length], logits.to(self.sequence.device, torch.float32)
        if len(self.tokens) < self.fewest_tokens:
            scores = scores.index_fill(1, self.stop_index, -math.inf)
        for processor in self.processors:
            scores = processor(ids, scores)
        if self.generator is not None:  # the Gumbel trick, with the random numbers that `generate` would draw
            scores = scores - torch.empty_like(scores).exponential_(generator=self.generator).clamp(min=1e-30).log()
        best, token = scores.max(-1)
        self.sequence[:, self.length] = token
        return token.masked_fill(~best.isfinite(), -1)

    def accept(self, token: int, logits: Tensor) -> str:
        """Returns the text that the token adds."""
        if token < 0:
            raise FloatingPointError("No token has a finite score: the model overflowed, or the options allow none.")
        self.tokens.append(token)
        if self.top_count is not None:
            logprobs = logits[0].float().log_softmax(-1)
            values, ids = logprobs.topk(self.top_count)
            top = list(zip(ids.tolist(), values.tolist(), strict=True))
            self.logprobs.append(TokenLogprob(token, float(logprobs[token]), top))
        ended = token in self.stop_tokens
        piece = self.text.add(token)
        if ended or self.text.stopped or len(self.tokens) == self.limit:
            piece += self.text.finish()
            self.finish_reason = "stop" if ended or self.text.stopped else "length"
        return piece

    def answer(self) -> Answer:
        assert self.finish_reason is not None
        counts = (len(self.prompt.ids), len(self.tokens), self.cached_tokens)
        logprobs = None if self.top_count is None else self.logprobs
        return Answer(self.text.text, self.finish_reason, *counts, self.tokens, logprobs)
