"""Seeded weights know nothing of JSON, so whatever is valid here is the schema's doing."""

import json
from typing import Literal

import pytest
from pydantic import BaseModel, Field
from transformers import pipeline
from typer.testing import CliRunner

from mm_models import Chat, Engine
from mm_models.cli.main import app
from mm_models.generation.structured import check_answer, read_schema
from tests.checkpoints import FAMILIES
from tests.conversations import MIXED, SMALL, TEXT_ONLY, WIDE
from tests.tools import saying

FIELDS = {
    "name": {"type": "string", "maxLength": 5},
    "count": {"type": "integer", "minimum": 0, "maximum": 99},
    "kind": {"enum": ["pear", "piñon"]},
}
SCHEMA = {"type": "object", "properties": FIELDS, "required": list(FIELDS), "additionalProperties": False}


def check(text):
    value = json.loads(text)
    assert list(value) == list(FIELDS)
    assert len(value["name"]) <= 5 and 0 <= value["count"] <= 99 and value["kind"] in ("pear", "piñon")


@pytest.mark.parametrize("name", FAMILIES)
def test_every_route_gives_json_that_follows_the_schema(load, name):
    model, processor = load(name)
    with Engine(model, processor) as engine:
        answers = [engine.submit(m, json_schema=SCHEMA, temperature=2.0, seed=seed) for seed, m in enumerate(MIXED)]
    assert {answer.result().finish_reason for answer in answers} == {"stop"}
    chat = Chat(model, processor, json_schema=json.dumps(SCHEMA))
    described = pipeline("image-to-text", model=model, processor=processor)(
        [WIDE, SMALL], json_schema=SCHEMA, batch_size=2
    )
    texts = [answer.result().text for answer in answers] + [rows[0]["generated_text"] for rows in described]
    for text in (*texts, chat.ask("What?", WIDE), "".join(chat.stream("And now?"))):
        check(text)


def test_the_command_takes_a_schema_from_a_file(checkpoint, tmp_path):
    (tmp_path / "schema.json").write_text(json.dumps(SCHEMA), encoding="utf-8-sig")
    options = ["--model", str(checkpoint("smolvlm")), "--json-schema", str(tmp_path / "schema.json")]
    check(CliRunner().invoke(app, ["ask", "What?", *options], catch_exceptions=False).stdout)


def test_an_answer_that_was_cut_short_says_so(load):
    model, processor = load("smolvlm")
    with pytest.raises(ValueError, match="max_new_tokens"):
        Chat(model, processor).ask("What?", json_schema=SCHEMA, max_new_tokens=4)
    with Engine(model, processor) as engine:
        assert engine.submit(TEXT_ONLY, json_schema=SCHEMA, max_new_tokens=4).result().finish_reason == "length"


@pytest.mark.parametrize(
    "options",
    [
        {"json_schema": "{"},
        {"json_schema": [1]},
        {"json_schema": {"type": "nothing"}},
        {"json_schema": {"type": "array", "uniqueItems": True}},
        {"json_schema": SCHEMA, "stop_strings": "}"},
    ],
    ids=str,
)
def test_what_cannot_be_guaranteed_is_refused(tiny, options):
    with pytest.raises(ValueError, match="json_schema"):
        Chat(*tiny("smolvlm")).ask("What?", **options)


class Line(BaseModel):
    ripe: bool


class Basket(BaseModel):
    first: Line | None
    rest: list[Line] = Field(min_length=1, max_length=2)
    inner: "Basket | None" = None


class Cat(BaseModel):
    kind: Literal["cat"] = "cat"
    purrs: bool = True


class Dog(BaseModel):
    kind: Literal["dog"] = "dog"
    barks: bool = True


class Pet(BaseModel):
    pet: Cat | Dog = Field(discriminator="kind")


FLAG = {"type": "boolean"}
HALVES = [{"type": "object", "properties": {name: FLAG}, "required": [name]} for name in "ab"]


def keys_in(value):
    parts = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return {*(value if isinstance(value, dict) else []), *(key for part in parts for key in keys_in(part))}


@pytest.mark.parametrize(
    ("schema", "needed", "allowed"),
    [
        (Basket, {"first", "rest", "ripe"}, {"inner"}),
        (HALVES[0], {"a"}, set()),
        ({"allOf": HALVES}, {"a", "b"}, set()),
        ({"anyOf": HALVES}, set(), {"a", "b"}),
        ({"oneOf": HALVES}, set(), {"a", "b"}),
        (
            {"properties": {"a": FLAG, "b": FLAG}, "type": "object", "oneOf": [{"required": [n]} for n in "ab"]},
            set(),
            {"a", "b"},
        ),
        (Pet, {"pet", "kind"}, {"purrs", "barks"}),
        (HALVES[0] | {"$ref": "#/$defs/other", "$defs": {"other": HALVES[1]}}, {"a", "b"}, set()),
    ],
    ids=["pydantic", "plain", "allOf", "anyOf", "oneOf", "either", "tagged", "ref"],
)
def test_an_object_gets_only_the_properties_that_it_lists(tiny, schema, needed, allowed):
    model, processor = tiny("smolvlm")
    eager = {(processor.tokenizer.convert_tokens_to_ids(sign),): bias for sign, bias in ((",", 30.0), ("n", 9.0))}
    with Engine(model, processor) as engine:
        options = {"json_schema": schema, "temperature": 2.0, "sequence_bias": eager, "max_new_tokens": 400}
        for answer in [engine.submit(TEXT_ONLY, seed=seed, **options) for seed in range(3)]:
            assert needed <= keys_in(json.loads(answer.result().text)) <= needed | allowed


@pytest.mark.parametrize(
    ("guidance", "text"),
    [
        ({"whitespace_flexible": True}, '{\n "a":true,\n "b": true\n}'),
        ({"whitespace_pattern": " {0,2}"}, '{"a":  true,"b":true}'),
        ({"item_separator": ",", "key_separator": ":"}, '{"a":true,"b":true}'),
    ],
)
def test_a_schemas_own_layout_goes_before_ours(tiny, guidance, text):
    model, processor = tiny("smolvlm")
    for own, is_allowed in (({"x-guidance": guidance}, True), ({}, False)):
        options = {"json_schema": {"allOf": HALVES} | own, "logits_processor": [saying(processor, text)]}
        assert (Chat(model, processor).ask("What?", **options) == text) == is_allowed


def test_a_schema_that_speaks_of_other_properties_stays_open():
    for schema in (HALVES[0] | {"additionalProperties": FLAG}, {"type": "object"}):
        assert read_schema(schema).get("additionalProperties") == schema.get("additionalProperties")
    assert read_schema(read_schema(Basket)) == read_schema(Basket)


def test_no_route_returns_an_answer_that_breaks_its_schema(tiny):
    model, processor = tiny("smolvlm")
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    zero, end = processor.tokenizer.convert_tokens_to_ids("0"), processor.tokenizer.eos_token_id
    options = {"json_schema": schema, "sequence_bias": {(zero,): 50.0, (end,): 99.0}, "eos_token_id": end}
    describe = pipeline("image-to-text", model=model, processor=processor)
    with Engine(model, processor) as engine:
        for route in (engine.submit(TEXT_ONLY, **options).result, lambda: describe(SMALL, **options)):
            with pytest.raises(ValueError, match=r"breaks json_schema.*exclusiveMinimum"):
                route()
    check_answer("0.3", {"type": "number", "multipleOf": 0.1})
