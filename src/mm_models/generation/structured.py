"""Answers that follow a JSON schema, through llguidance."""

import json
import math
from collections.abc import Mapping, Sequence
from functools import lru_cache
from importlib import import_module
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ..errors import InputError, require_extra

JsonSchema = Mapping[str, Any] | str | bytes

# As `json.dumps` writes. Free whitespace would let a model fill its answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def llguidance() -> Any:
    """Not an import statement, for which transformers would demand the package of everyone who loads an export."""
    require_extra("json", "json_schema", "llguidance")
    return import_module("llguidance")


class JsonConstraint:
    """A logits processor for one generation. Each row can only continue a valid value, and ends when that is whole."""

    def __init__(self, schema: JsonSchema, tokenizer: Tokenizer, classes: int, stop_tokens: Sequence[int]) -> None:
        matcher_class = llguidance().LLMatcher
        if not stop_tokens:
            raise InputError("json_schema needs a stop token, but the model's generation settings name none.")
        vocabulary = vocabulary_of(tokenizer, tokenizer.get_vocab_size(), classes, tuple(stop_tokens))
        # Most formats start an answer with a space.
        grammar = matcher_class.grammar_from_lark(f'start: " "? value\nvalue: %json {json.dumps(read_schema(schema))}')
        if fault := matcher_class.validate_grammar(grammar, vocabulary):
            raise InputError(f"json_schema cannot be enforced: {' '.join(fault.split())[:300]}")
        self.fresh = matcher_class(vocabulary, grammar, log_level=0)
        self.stop_tokens = list(stop_tokens)
        self.rows: list[Any] = []  # a matcher for each row, or None once it has ended
        self.length = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if not self.rows:
            self.rows = [self.fresh.deep_copy() for _ in input_ids]
        elif input_ids.shape[1] != self.length + 1:
            raise InputError("json_schema follows an answer token by token, so it cannot check drafted tokens.")
        else:
            self.advance(input_ids[:, -1].tolist())
        self.length = input_ids.shape[1]
        allowed = torch.stack([self.allowed(matcher, scores.shape[1]) for matcher in self.rows])
        return scores.masked_fill(~allowed.to(scores.device), -math.inf)

    def advance(self, tokens: list[int]) -> None:
        for row, (matcher, token) in enumerate(zip(self.rows, tokens, strict=True)):
            if token in self.stop_tokens:
                self.rows[row] = None
            elif matcher is not None and not matcher.consume_token(token):
                raise InputError("The other generation options leave no token that json_schema allows.")

    def allowed(self, matcher: Any, classes: int) -> Tensor:
        if matcher is None:
            return torch.ones(classes, dtype=torch.bool)
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[:classes] > 0
        if matcher.is_error():
            raise InputError(f"json_schema is too complex to follow: {matcher.get_error().splitlines()[0]}")
        allowed[self.stop_tokens] = matcher.is_accepting()
        return allowed


def read_schema(schema: JsonSchema) -> dict[str, Any]:
    try:
        read = json.loads(schema if isinstance(schema, str | bytes) else json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"json_schema is not valid JSON: {error}") from None
    if not isinstance(read, dict):
        raise InputError('json_schema must be an object, such as {"type": "object"}.')
    return read | {"x-guidance": LAYOUT}


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Tokenizer, size: int, classes: int, stop_tokens: tuple[int, ...]) -> Any:
    """Indexing a vocabulary takes about a second. Its `size` is part of the key, because tokens may be added."""
    return llguidance().LLTokenizer(tokenizer.to_str(), n_vocab=max(size, classes), eos_token=list(stop_tokens))


def require_whole(answer: str) -> None:
    """For the routes that return only text, and so cannot tell why it ended."""
    try:
        json.loads(answer)
    except ValueError:
        raise InputError(
            "The answer reached max_new_tokens before its JSON was whole. Raise that limit, or bound the schema's "
            "strings and arrays with maxLength and maxItems."
        ) from None
