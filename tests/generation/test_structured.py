"""Seeded weights know nothing of JSON, so whatever is valid here is the schema's doing."""

import json

import pytest
from transformers import pipeline
from typer.testing import CliRunner

from mm_models import Chat, Engine
from mm_models.cli.main import app
from tests.checkpoints import FAMILIES
from tests.conversations import MIXED, SMALL, TEXT_ONLY, WIDE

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
