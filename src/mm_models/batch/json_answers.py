"""Answers that follow a JSON schema, as a table holds them: an object, a typed struct, or a column for each field."""

import json
import math
from collections.abc import Iterable, Iterator
from contextlib import suppress
from typing import Any

import pyarrow as pa

from ..data.options import folded
from ..data.values import JSON, as_json
from ..errors import InputError
from ..generation.structured import read_schema, resolved

Schema = dict[str, Any]
FieldPath = tuple[str, ...]  # the keys that lead to a value

JSON_TYPES = {str: "string", int: "integer", float: "number", bool: "boolean", type(None): "null"}
SCALARS = [({"boolean"}, pa.bool_()), ({"integer"}, pa.int64()), ({"integer", "number"}, pa.float64())]


class ObjectAnswers:
    """For JSON Lines. The schema alone decides a table's columns, since they are written before any answer exists."""

    def __init__(self, schema: Schema, taken: Iterable[str]) -> None:
        self.columns: dict[str, pa.DataType] = {}

    def cells(self, answer: str) -> dict[str, Any]:
        # 1e999 would be written back as Infinity, which is no JSON.
        return {"answer": json.loads(answer, parse_float=lambda text: text if math.isinf(float(text)) else float(text))}


class StructAnswers(ObjectAnswers):
    """For Parquet."""

    def __init__(self, schema: Schema, taken: Iterable[str]) -> None:
        self.columns = {"answer": arrow_type(forms_of(schema))}

    def cells(self, answer: str) -> dict[str, Any]:
        value = fitted(json.loads(answer), self.columns["answer"])
        pa.scalar(value, self.columns["answer"])  # an integer beyond 64 bits fails here, and not with its whole group
        return {"answer": value}


class FieldAnswers(ObjectAnswers):
    """For CSV. `answer` stays, since it also holds what the schema does not name."""

    def __init__(self, schema: Schema, taken: Iterable[str]) -> None:
        used = set(map(folded, taken))
        self.paths: dict[str, FieldPath] = {}
        for path in filter(None, field_paths(forms_of(schema))):
            name = ".".join(path)
            while folded(name) in used:
                name = f"answer.{name}"
            used.add(folded(name))
            self.paths[name] = path
        self.columns = dict.fromkeys(self.paths, pa.string())

    def cells(self, answer: str) -> dict[str, Any]:
        whole = JSON.decode(answer)  # which keeps the last digit of 12.50
        cells = {}
        for name, path in self.paths.items():
            value = whole
            for key in path:
                value = value.get(key) if isinstance(value, dict) else None
            cells[name] = value if value is None or isinstance(value, str) else as_json(value)
        return cells


def answers_for(suffix: str, schema: Schema, taken: Iterable[str]) -> ObjectAnswers:
    """`taken` are the table's other columns."""
    try:
        return {".jsonl": ObjectAnswers, ".parquet": StructAnswers, ".csv": FieldAnswers}[suffix](schema, taken)
    except (AttributeError, TypeError) as error:
        raise InputError(f"json_schema is malformed, and cannot be enforced: {error}") from None


def forms_of(schema: Schema) -> list[Schema]:
    read = read_schema(schema)
    return alternatives(inlined(read, read, frozenset("#")))


def inlined(schema: Any, root: Schema, seen: frozenset[str]) -> Any:
    """With each reference written out, except where a definition contains itself."""
    if isinstance(schema, list):
        return [inlined(part, root, seen) for part in schema]
    if not isinstance(schema, dict):
        return schema
    written = {key: inlined(part, root, seen) for key, part in schema.items()}
    if isinstance(reference := schema.get("$ref"), str) and reference not in seen:
        with suppress(LookupError, ValueError):  # the engine refuses it
            written["allOf"] = [inlined(resolved(reference, root), root, seen | {reference}), *written.get("allOf", ())]
    return written


def alternatives(schema: Any) -> list[Schema]:
    """Schemas without allOf, anyOf or oneOf, of which a value follows at least one."""
    if not isinstance(schema, dict):
        return [{}]
    found = [schema]
    for branches in [*([part] for part in schema.get("allOf", ())), schema.get("anyOf"), schema.get("oneOf")]:
        options = [option for branch in branches or () for option in alternatives(branch)] or [{}]
        found = [combined(first, second) for first in found for second in options]
    return found


def combined(first: Schema, second: Schema) -> Schema:
    properties = dict(first.get("properties", {}))
    for name, part in second.get("properties", {}).items():
        properties[name] = {"allOf": [properties[name], part]} if name in properties else part
    return first | second | ({"properties": properties} if properties else {})


def types_of(form: Schema) -> set[str]:
    if values := [form["const"]] if "const" in form else form.get("enum"):
        return {JSON_TYPES.get(type(value), "any") for value in values}
    named = form.get("type", "any")
    return set(named) if isinstance(named, list) else {named}


def without_null(forms: list[Schema]) -> tuple[list[Schema], set[str]]:
    """The forms of a value that is there, and its types."""
    forms = [form for form in forms if types_of(form) != {"null"}]
    return forms, {name for form in forms for name in types_of(form)} - {"null"}


def properties_of(forms: list[Schema]) -> dict[str, list[Schema]]:
    found: dict[str, list[Schema]] = {}
    for form in forms:
        for name, part in form.get("properties", {}).items():
            found.setdefault(name, []).extend(alternatives(part))
    return found


def field_paths(forms: list[Schema]) -> Iterator[FieldPath]:
    forms, _ = without_null(forms)
    if not forms or not all(form.get("properties") for form in forms):
        yield ()
    for name, parts in properties_of(forms).items():
        yield from ((name, *path) for path in field_paths(parts))


def arrow_type(forms: list[Schema]) -> pa.DataType:
    """Text, wherever the schema leaves a value's type or an object's keys open."""
    forms, types = without_null(forms)
    is_closed = all(form.get("additionalProperties") is False and "patternProperties" not in form for form in forms)
    if types == {"object"} and is_closed and (properties := properties_of(forms)):
        return pa.struct({name: arrow_type(parts) for name, parts in properties.items()})
    if types == {"array"} and not any("prefixItems" in form for form in forms):
        return pa.list_(arrow_type([item for form in forms for item in alternatives(form.get("items"))]))
    return next((found for fitting, found in SCALARS if types and types <= fitting), pa.string())


def fitted(value: Any, kind: pa.DataType) -> Any:
    if value is None:
        return None
    if pa.types.is_struct(kind):
        return {field.name: fitted(value.get(field.name), field.type) for field in kind}
    if pa.types.is_list(kind):
        return [fitted(item, kind.value_type) for item in value]
    if kind == pa.string():
        return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)
    return float(value) if kind == pa.float64() else value
