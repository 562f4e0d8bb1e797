import json
from concurrent.futures import Future
from typing import Literal

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pyarrow import parquet
from pydantic import BaseModel

from mm_models import Answer
from mm_models.batch.json_answers import FieldAnswers, StructAnswers
from tests.batch.helpers import column, table


class Party(BaseModel):
    name: str
    parent: "Party | None" = None


class Invoice(BaseModel):
    id: int
    total: float
    paid: bool | None
    currency: Literal["EUR", "USD"]
    seller: Party
    lines: list[Party]
    page: int | str
    notes: dict[str, int]


WRITTEN = (
    '{"id": 7, "total": 12.50, "paid": null, "currency": "EUR", "seller": {"name": "=Müller", "parent": '
    '{"name": "Big"}}, "lines": [{"name": "Tea"}], "page": 2, "notes": {"a": 1}}'
)


@pytest.fixture
def answered(batch, echo):
    """A table of these answers, and of one row that fails."""

    def answered(output, schema, *texts):
        for call, text in enumerate(texts, 1):
            (future := Future()).set_result(Answer(text, "stop", 1, 1))
            echo.hooks[call] = lambda future=future: future
        images = ["photos/a.png"] * len(texts) + ["absent.png"]
        batch([{"image": image, "ID": n} for n, image in enumerate(images)], output, json_schema=schema)
        return table(output)

    return answered


def test_json_lines_hold_the_object(answered):
    answered("out.jsonl", Invoice, WRITTEN, '{"total": 1e999}')
    assert column("out.jsonl") == [json.loads(WRITTEN), {"total": "1e999"}, None]


def test_csv_has_a_column_for_each_field(answered):
    row, failed = answered("out.csv", Invoice, WRITTEN)
    assert list(row.items()) == [
        ("image", "photos/a.png"),
        ("ID", "0"),
        ("answer.id", "7"),
        ("total", "12.50"),
        ("paid", ""),
        ("currency", "EUR"),
        ("seller.name", "'=Müller"),
        ("seller.parent", '{"name": "Big"}'),
        ("lines", '[{"name": "Tea"}]'),
        ("page", "2"),
        ("notes", '{"a": 1}'),
        ("answer", WRITTEN),
        ("finish_reason", "stop"),
        ("error", ""),
    ]
    assert failed["total"] == "" and "no such file" in failed["error"]


def test_parquet_holds_a_struct_of_the_schemas_types(answered):
    huge = WRITTEN.replace('"id": 7', f'"id": {10**30}')
    row, too_large, failed = answered("out.parquet", Invoice, WRITTEN, huge)
    as_text = {"seller": {"name": "=Müller", "parent": '{"name": "Big"}'}, "page": "2", "notes": '{"a": 1}'}
    assert row["answer"] == json.loads(WRITTEN) | as_text | {"lines": [{"name": "Tea", "parent": None}]}
    types = [field.type for field in parquet.read_schema("out.parquet").field("answer").type]
    assert types[:4] == [pa.int64(), pa.float64(), pa.bool_(), pa.string()]
    assert too_large["answer"] is failed["answer"] is None and huge in too_large["error"]


def test_the_fields_of_all_alternatives_are_kept(answered):
    kinds = [{"type": "object", "properties": {name: {"type": "integer"}}} for name in ("debit", "credit")]
    schema = {"anyOf": [kinds[0], {"allOf": [kinds[1], {"properties": {"by": {"const": "card"}}}]}]}
    answered("out.parquet", schema, '{"debit": 1}', '{"credit": 2, "by": "card"}')
    assert column("out.parquet")[:2] == [
        {"debit": 1, "credit": None, "by": None},
        {"debit": None, "credit": 2, "by": "card"},
    ]


def schema_of(value):
    if isinstance(value, dict):
        return {"type": "object", "properties": {name: schema_of(item) for name, item in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": schema_of(value[0])}
    return {"type": {str: "string", int: "integer", float: "number", bool: "boolean"}[type(value)]}


SCALARS = st.text(max_size=4) | st.integers(-(2**63), 2**63 - 1) | st.floats(-1e9, 1e9) | st.booleans()
NAMES = st.sampled_from(["a", "A", "a.a", "error", "answer.error", "type", "items", "$ref", "$defs", "allOf", ""])
VALUES = st.recursive(SCALARS, lambda inner: st.dictionaries(NAMES, inner, min_size=1) | inner.map(lambda v: [v, v]))


def leaves(value):
    return sum(map(leaves, value.values())) if isinstance(value, dict) else 1


@settings(max_examples=60)
@given(st.dictionaries(NAMES, VALUES, min_size=1))
def test_no_value_is_lost_whatever_its_name(value):
    schema, answer = schema_of(value), json.dumps(value)
    struct = StructAnswers(schema, [])
    assert pa.scalar(struct.cells(answer)["answer"], struct.columns["answer"]).as_py() == value
    cells = FieldAnswers(schema, ["answer", "error"]).cells(answer)
    assert len(cells) == leaves(value) and None not in cells.values() and "error" not in cells
