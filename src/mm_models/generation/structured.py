"""Answers that follow a JSON schema, through llguidance."""

import json
import math
import os
from collections.abc import Mapping, Sequence
from decimal import Decimal
from functools import lru_cache
from importlib import import_module
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer
from torch import Tensor

from ..errors import InputError, require_extra

JsonSchema = Mapping[str, Any] | str | bytes | type

# As `json.dumps` writes. Free whitespace would let a model fill its answer with it.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
COMBINATIONS = ("allOf", "anyOf", "oneOf")
OPENINGS = {"additionalProperties", "patternProperties", "unevaluatedProperties", "propertyNames", "minProperties"}


def llguidance() -> Any:
    """Not an import statement, for which transformers would demand the package of everyone who loads an export."""
    require_extra("json", "json_schema", "llguidance", "jsonschema")
    return import_module("llguidance")


class GrammarConstraint:
    """A logits processor for one generation. Each row can only continue a valid text, and ends when that is whole."""

    subject = "json_schema"  # the option that errors name

    def __init__(self, lark: str, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        matcher_class = llguidance().LLMatcher
        if not stop_tokens:
            raise InputError(f"{self.subject} needs a stop token, but the model's generation settings name none.")
        self.vocabulary = vocabulary_of(tokenizer, tokenizer.get_vocab_size(), vocab_size, tuple(stop_tokens))
        grammar = matcher_class.grammar_from_lark(lark)
        if fault := matcher_class.validate_grammar(grammar, self.vocabulary):
            raise InputError(f"{self.subject} cannot be enforced: {' '.join(fault.split())[:300]}")
        self.fresh = matcher_class(self.vocabulary, grammar, log_level=0)
        self.stop_tokens, self.vocab_size = list(stop_tokens), vocab_size
        self.rows: list[Any] = []  # a matcher for each row, or None once it has ended
        self.length = 0

    def __call__(self, input_ids: Tensor, scores: Tensor) -> Tensor:
        if self.rows and input_ids.shape[1] != self.length + 1:
            raise InputError("json_schema follows an answer token by token, so it cannot check drafted tokens.")
        self.length = input_ids.shape[1]
        allowed = self.allowed_after(input_ids[:, -1].tolist() if self.rows else None, len(input_ids))
        return scores.masked_fill(~allowed.to(scores.device), -math.inf)

    def allowed_after(self, tokens: list[int] | None, rows: int) -> Tensor:  # (rows, vocab_size)
        """Each row's latest token, or None at the start."""
        if tokens is None:
            self.rows = [self.fresh.deep_copy() for _ in range(rows)]
        else:
            self.advance(tokens)
        return torch.stack([self.allowed(matcher) for matcher in self.rows])

    def advance(self, tokens: list[int]) -> None:
        for row, (matcher, token) in enumerate(zip(self.rows, tokens, strict=True)):
            if token in self.stop_tokens:
                self.rows[row] = None
            elif matcher is not None and not matcher.consume_token(token):
                raise InputError(f"The other generation options leave no token that {self.subject} allows.")

    def allowed(self, matcher: Any) -> Tensor:
        if matcher is None:
            return torch.ones(self.vocab_size, dtype=torch.bool)
        allowed = torch.frombuffer(bytearray(matcher.compute_logit_bias()), dtype=torch.uint8)[: self.vocab_size] > 0
        if matcher.is_error():
            raise InputError(f"{self.subject} is too complex to follow: {matcher.get_error().splitlines()[0]}")
        allowed[self.stop_tokens] = matcher.is_accepting()
        return allowed


class JsonConstraint(GrammarConstraint):
    def __init__(self, schema: JsonSchema, tokenizer: Tokenizer, vocab_size: int, stop_tokens: Sequence[int]) -> None:
        # Most formats start an answer with a space.
        lark = f'start: " "? value\nvalue: %json {json.dumps(read_schema(schema))}'
        super().__init__(lark, tokenizer, vocab_size, stop_tokens)


def parsed(schema: JsonSchema, subject: str = "json_schema") -> dict[str, Any]:
    if isinstance(schema, type) and hasattr(schema, "model_json_schema"):  # a pydantic class
        schema = schema.model_json_schema()
    try:
        read = json.loads(schema if isinstance(schema, str | bytes) else json.dumps(schema))
    except (TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{subject} is not valid JSON: {error}") from None
    if not isinstance(read, dict):
        raise InputError(f'{subject} must be an object, such as {{"type": "object"}}.')
    return read


def read_schema(schema: JsonSchema, subject: str = "json_schema", **guidance: bool) -> dict[str, Any]:
    """As llguidance should follow it. Its own `x-guidance` goes before ours."""
    read = parsed(schema, subject)
    try:
        own = read.get("x-guidance", {})
        layout = {} if own.get("whitespace_flexible") or own.get("whitespace_pattern") else LAYOUT
        return closed(read, read) | {"x-guidance": layout | {"coerce_one_of": True} | guidance | own}
    except (AttributeError, LookupError, TypeError, ValueError, RecursionError) as error:
        raise InputError(f"{subject} is malformed, or combines a definition with itself: {error!r}") from None


def plain_schema(schema: Any) -> dict[str, Any] | None:
    """From any form, also a file's name. It is checked, but stays as the user wrote it: a ledger stores it."""
    if hasattr(schema, "model_json_schema"):
        schema = schema.model_json_schema()
    elif isinstance(schema, os.PathLike) or (isinstance(schema, str) and schema.lstrip()[:1] not in ("{", "")):
        schema = Path(schema).expanduser().read_bytes()
    if schema is not None:
        read_schema(schema)
    return json.loads(schema) if isinstance(schema, str | bytes) else schema


def closed(schema: Any, root: dict[str, Any], is_whole: bool = True) -> Any:
    """An object that lists `properties`, and is silent about others, gets only those.

    Where several schemas describe one object, only the whole is closed, around the names of all its parts.
    """
    if not isinstance(schema, dict):
        return schema
    schema = dict(schema)
    is_combined = len(schema.get("allOf", ())) + len(schema.keys() & {"properties", "$ref", "anyOf", "oneOf"}) > 1
    if "$ref" in schema and (is_combined or not is_whole):  # the definition itself is closed, so it is written out
        schema["allOf"] = [resolved(schema.pop("$ref"), root), *schema.get("allOf", ())]
    for key in schema.keys() & {"properties", "patternProperties", "$defs", "definitions"}:
        schema[key] = {name: closed(part, root) for name, part in schema[key].items()}
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties"}:
        parts = schema[key]
        schema[key] = [closed(part, root) for part in parts] if isinstance(parts, list) else closed(parts, root)
    if "oneOf" in schema:
        schema["oneOf"] = told_apart(schema, root)
    for key in schema.keys() & COMBINATIONS:
        schema[key] = [closed(part, root, is_whole and not is_combined) for part in schema[key]]
    parts = parts_of(schema) if is_combined else [schema]
    if is_whole and any("properties" in part for part in parts) and not any(part.keys() & OPENINGS for part in parts):
        names = [name for key in ("properties", "required") for part in parts for name in part.get(key, ())]
        schema["properties"] = dict.fromkeys(names, True) | schema.get("properties", {})
        schema["additionalProperties"] = False
    return schema


def told_apart(schema: dict[str, Any], root: dict[str, Any]) -> list[Any]:
    """llguidance follows oneOf as anyOf. So an object states its constants, and lacks what only the others require."""
    branches = schema["oneOf"]
    shapes = [resolved(it["$ref"], root) | it if isinstance(it, dict) and "$ref" in it else it for it in branches]
    objects = [shape if isinstance(shape, dict) else {} for shape in shapes]
    telling = {name for shape in objects for name in shape.get("required", ())} - set(schema.get("required", ()))
    apart = []
    for branch, shape in zip(branches, objects, strict=True):
        listed, required = shape.get("properties", {}), shape.get("required", [])
        if constants := [name for name, part in listed.items() if isinstance(part, dict) and "const" in part]:
            branch = branch | {"required": list(dict.fromkeys([*required, *constants]))}
        if required and not listed and not shape.keys() & {"$ref", *COMBINATIONS}:  # the others are closed anyway
            branch = branch | {"properties": dict.fromkeys(sorted(telling - set(required)), False)}
        apart.append(branch)
    return apart


def parts_of(schema: dict[str, Any]) -> list[dict[str, Any]]:
    branches = [branch for key in COMBINATIONS for branch in schema.get(key, ()) if isinstance(branch, dict)]
    return [schema, *(part for branch in branches for part in parts_of(branch))]


def resolved(reference: str, root: Any) -> Any:
    for name in reference.removeprefix("#").split("/")[1:]:
        root = root[int(name) if isinstance(root, list) else name.replace("~1", "/").replace("~0", "~")]
    return root


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Tokenizer, size: int, vocab_size: int, stop_tokens: tuple[int, ...]) -> Any:
    """Indexing a vocabulary takes about a second. Its `size` is part of the key, because tokens may be added."""
    return llguidance().LLTokenizer(tokenizer.to_str(), n_vocab=max(size, vocab_size), eos_token=list(stop_tokens))


def check_answer(answer: str, schema: JsonSchema, subject: str = "json_schema") -> None:
    """llguidance follows a few keywords only roughly, so a validator has the last word."""
    try:
        value = json.loads(answer, parse_float=Decimal)
    except ValueError:
        raise InputError(
            "The answer reached `max_new_tokens` before its JSON was whole. Raise that limit, or bound the schema's "
            "strings and arrays with maxLength and maxItems."
        ) from None
    jsonschema = import_module("jsonschema")
    exact = json.loads(json.dumps(read_schema(schema)), parse_float=Decimal)  # in floats, 0.3 is no multiple of 0.1
    validator = jsonschema.Draft202012Validator(exact, registry=import_module("referencing").Registry())
    if fault := jsonschema.exceptions.best_match(validator.iter_errors(value)):
        raise InputError(
            f"The answer breaks {subject} at {fault.json_path}: {fault.message[:200]}. Decoding cannot fully enforce "
            f"{fault.validator}; say it in another way, such as minimum for exclusiveMinimum."
        )
