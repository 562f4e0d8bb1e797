"""The two kinds of request that are decoded token by token: an answer, and a picture's codes."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..core.causal_lm import MultimodalForCausalLM
from ..core.text_generation import Constraint, listed
from ..errors import ContextLengthError, InputError
from ..generation.answer_text import AnswerText
from ..generation.answers import ANSWER_TOKENS, RANDOM_OPTIONS, json_constraints, read_options
from ..generation.guided import GuidedCodes
from ..generation.structured import GrammarConstraint, check_answer
from ..generation.tool_calls import CallConstraint, CallingText, ToolCall
from ..integrations.transformers_generation import is_plain_sampling
from ..processing.messages import as_list
from ..processing.processor import MultimodalProcessor
from .page_pool import PAGE_SIZE
from .paged_cache import stacked_layers
from .prompt import Prompt
from .sequence import ImageSpan, Sequence, SequenceGroup

# Those of `generate` that concern one sequence's next token, or nothing that the engine does.
GENERATE_OPTIONS = {
    *RANDOM_OPTIONS,
    *("do_sample", "max_new_tokens", "min_new_tokens", "eos_token_id", "stop_strings", "repetition_penalty"),
    *("no_repeat_ngram_size", "suppress_tokens", "begin_suppress_tokens", "bad_words_ids", "sequence_bias"),
    *("forced_eos_token_id", "exponential_decay_length_penalty", "renormalize_logits", "remove_invalid_values"),
    *("num_beams", "num_return_sequences", "pad_token_id", "use_cache"),
}
OWN_OPTIONS = {"seed", "json_schema", "logprobs", "logits_processor", "presence_penalty", "frequency_penalty"}
OWN_OPTIONS |= {"ignore_eos"}


class TokenLogprob(NamedTuple):
    """Under the model's own distribution, before any sampling setting or schema."""

    token_id: int
    logprob: float
    top: list[tuple[int, float]]  # the likeliest tokens, and theirs


@dataclass(frozen=True)
class Answer:
    """What a request for text gives.

    Attributes:
        text: Without the stop string, and without whitespace at either end. A continuation keeps what it begins with.
        finish_reason: "stop", "tool_calls", or "length" if `max_new_tokens` or the context cut it short.
        prompt_tokens: The prompt's length, pictures included.
        completion_tokens: The answer's length.
        cached_tokens: How many of the prompt's tokens came from the prefix cache.
        token_ids: The answer's tokens.
        logprobs: With the option `logprobs`, each token's `token_id`, `logprob` and `top` alternatives.
        tool_calls: Each call's `name`, `arguments` as JSON text, and `id`. `text` is what came before them.
    """

    text: str
    finish_reason: str
    prompt_tokens: int
    completion_tokens: int
    cached_tokens: int = field(default=0, compare=False)
    token_ids: list[int] = field(default_factory=list, repr=False)
    logprobs: list[TokenLogprob] | None = field(default=None, repr=False)
    tool_calls: list[ToolCall] = field(default_factory=list)

    @property
    def message(self) -> dict[str, Any]:
        """The answer as a message, to add to the conversation."""
        calls = {"tool_calls": [call.to_dict() for call in self.tool_calls]} if self.tool_calls else {}
        return {"role": "assistant", "content": (self.text or None) if calls else self.text, **calls}


class SamplingParams(NamedTuple):
    """The settings that the sampler applies to a whole batch at once. These values change nothing."""

    do_sample: bool = False
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0

    @classmethod
    def of(cls, settings: Any, **own: Any) -> "SamplingParams":
        names = ["repetition_penalty", *(["temperature", "top_k", "top_p", "min_p"] if settings.do_sample else [])]
        given = {name: value for name in names if (value := getattr(settings, name, None)) is not None}
        numbers: dict[str, Any] = {name: (int if name == "top_k" else float)(value) for name, value in given.items()}
        return cls(bool(settings.do_sample), **numbers, **own)

    @property
    def penalises(self) -> bool:
        return self.repetition_penalty != 1 or bool(self.presence_penalty or self.frequency_penalty)


class TokenRequest(SequenceGroup):
    def __init__(self, sequences: list[Sequence], max_new_tokens: int, adapter: str | None) -> None:
        super().__init__(sequences, max_new_tokens)
        self.adapter = adapter
        self.sampling = SamplingParams()
        self.generator: torch.Generator | None = None  # without one, its noise is drawn with the whole batch's
        self.tokens: list[int] = []  # those that the host has read
        self.top_count: int | None = None  # of log-probabilities
        self.row = 0  # of its pending token
        self.is_over = False  # with overlap, it may still have a row in the step that is under way
        self.error: Exception | None = None  # from its own part of the sampler

    def accept(self, token: int) -> None:
        if self.error is not None:
            raise self.error
        if token < 0:
            raise FloatingPointError("No token has a finite score: the model overflowed, or the options allow none.")
        self.tokens.append(token)
        for sequence in self.sequences:
            sequence.token_ids[-1] = token


class CodeRequest(TokenRequest):
    """One picture. Its sequences are the branches of classifier-free guidance."""

    names_new_tokens = False  # a code is not the token of the same number

    def __init__(self, work: GuidedCodes, picture: int, adapter: str | None) -> None:
        branches = [branch for branch in work.branches if branch.weight != 0]
        prompts = [branch.ids[0][branch.keep[0].bool()].tolist() for branch in branches]
        super().__init__([Sequence(ids, adapter=adapter) for ids in prompts], work.length, adapter)
        self.weights = [branch.weight for branch in branches]
        self.sampling, self.generator = SamplingParams.of(work.sampler), work.sampler.generators[picture]


class TextRequest(TokenRequest):
    def __init__(
        self,
        model: MultimodalForCausalLM,
        processor: MultimodalProcessor[Any],
        prompt: Prompt,
        options: dict[str, Any],
        adapter: str | None = None,
    ) -> None:
        options = checked_options(model, len(prompt.ids), options)
        sequence = Sequence(prompt.ids, image_spans(model, prompt), adapter)
        super().__init__([sequence], options["max_new_tokens"], adapter)

        config, processors = resolved(model, torch.tensor([prompt.ids]), options)
        penalties = {name: options[name] for name in ("presence_penalty", "frequency_penalty") if name in options}
        self.sampling = SamplingParams.of(config, **penalties)
        self.processors: list[Constraint] = []  # if the sampler's vectors cannot say what it needs, these do it all
        if options.get("logits_processor") or not all(map(is_plain_sampling, processors)):
            self.processors = resolved(model, torch.tensor([prompt.ids], device=model.device), options)[1]
            self.sampling = SamplingParams(self.sampling.do_sample, **penalties)
        if "seed" in options and config.do_sample:
            self.generator = torch.Generator(model.device).manual_seed(options["seed"])
        self.counts: Tensor | None = None  # for the penalties

        self.schema = options.get("json_schema")
        self.constraint: GrammarConstraint | None = next(iter(json_constraints(model, processor, options)), None)
        self.stop_tokens, self.min_new_tokens = listed(config.eos_token_id), config.min_new_tokens or 0
        self.ignore_eos = options.get("ignore_eos", False)
        self.text = AnswerText(processor.decode_answer, as_list(config.stop_strings), prompt.continued)
        if offer := prompt.offer:
            if self.ignore_eos or self.min_new_tokens or (offer.is_required and prompt.continued):
                raise InputError(
                    "A call is whole. Leave out `ignore_eos`, `min_new_tokens` and `continue_final_message`."
                )
            vocab_size = model.config.get_text_config().vocab_size
            self.constraint = CallConstraint(offer, self.schema, processor, vocab_size, self.stop_tokens)
            self.text = CallingText(offer, processor, self.text.stop_strings, prompt.continued)
        self.top_count = options.get("logprobs")
        self.logprobs: list[TokenLogprob] = []
        self.finish_reason: str | None = None

    def new_text(self) -> str:
        """What the token that it has just accepted adds to the answer."""
        ended = self.tokens[-1] in self.stop_tokens and not self.ignore_eos
        # A stop token may be one that prints, and would then trail the JSON.
        piece = "" if ended and self.constraint else self.text.add(self.tokens[-1])
        if ended or self.text.stopped or len(self.tokens) == self.max_new_tokens:
            piece += self.text.finish()
            self.finish_reason = "stop" if ended or self.text.stopped else "length"
        return piece

    def new_calls(self) -> list[tuple[int, ToolCall]]:
        return self.text.take_news() if isinstance(self.text, CallingText) else []

    def answer(self, finish_reason: str) -> Answer:
        calls = self.text.checked_calls(finish_reason == "stop") if isinstance(self.text, CallingText) else []
        finish_reason = "tool_calls" if calls and finish_reason == "stop" else finish_reason
        if self.schema is not None and finish_reason == "stop":
            check_answer(self.text.text, self.schema)
        (sequence,) = self.sequences
        counts = (sequence.prompt_length, len(self.tokens), sequence.cached_tokens)
        shown = self.text.tokens_before_stop if self.text.stopped else None
        logprobs = None if self.top_count is None else self.logprobs[:shown]
        return Answer(self.text.text, finish_reason, *counts, self.tokens, logprobs, calls)


def image_spans(model: MultimodalForCausalLM, prompt: Prompt) -> list[ImageSpan]:
    positions, keys = model.model.image_positions, model.model.image_key_count
    per_page = PAGE_SIZE * stacked_layers(model.model)
    return [
        ImageSpan(start, stop, image.key, positions(stop - start), keys(image.geometry), per_page, image)
        for start, stop, image in prompt.images
    ]


def checked_options(model: MultimodalForCausalLM, prompt_length: int, given: dict[str, Any]) -> dict[str, Any]:
    """With the length filled in, and `do_sample` if the others imply it."""
    options = read_options(given)
    if unknown := options.keys() - GENERATE_OPTIONS - OWN_OPTIONS:
        known = ", ".join(sorted(GENERATE_OPTIONS | OWN_OPTIONS))
        raise InputError(f"The engine has no option {min(unknown)}; model.generate may. The engine's are: {known}.")
    if options.get("ignore_eos") and options.get("json_schema") is not None:
        raise InputError("`json_schema` decides where an answer ends. Leave out `ignore_eos`.")
    options.setdefault("max_new_tokens", model.generation_config.max_new_tokens or ANSWER_TOKENS)
    vocab_size = model.config.get_text_config().vocab_size
    for name, high in (("logprobs", vocab_size), ("top_k", 2**63)):  # a bad one would fail the whole batch's sampler
        if not (type(count := options.get(name, 0)) is int and 0 <= count < high):
            raise InputError(f"{name} must be a whole number from 0 to {high - 1}, not {count!r}.")
    if (room := model.config.context_length - prompt_length) < 1:
        raise ContextLengthError(f"The prompt's {prompt_length} tokens leave no room in the model's context.")
    return options | {"max_new_tokens": min(options["max_new_tokens"], room)}


def resolved(model: MultimodalForCausalLM, ids: Tensor, options: dict[str, Any]) -> tuple[Any, list[Constraint]]:
    """The settings and the logits processors of `generate`, so that options mean what they do there."""
    sampling = model.sampling_options({name: options[name] for name in options.keys() & GENERATE_OPTIONS})
    try:
        config, processors = model.resolve_generation(ids, options.get("logits_processor", []), **sampling)
    except (ValueError, TypeError) as error:  # transformers checks the values
        raise InputError(str(error)) from error
    if (config.num_beams or 1) > 1 or (config.num_return_sequences or 1) > 1:
        raise InputError("A request continues one sequence. For num_beams or num_return_sequences, use model.generate.")
    return config, list(processors)
