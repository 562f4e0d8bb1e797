"""Seeded weights know no tools, so whatever is a valid call here is the constraint's doing."""

import json
from itertools import accumulate, pairwise

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import AddedToken

from mm_models import Engine
from mm_models.errors import InputError
from mm_models.generation.tool_calls import CallingText, ToolCall, read_offer
from tests.checkpoints import FAMILIES
from tests.conversations import ONE_PICTURE, TEXT_ONLY
from tests.sweeps import sweep
from tests.tools import CLOCK, MARKED, RAIN, WEATHER, named, saying

PLAIN_CALL = '{"name": "weather", "parameters": {"city": "Oslo"}}'
MARKED_CALL = '<call>\n{"name": "weather", "arguments": {"city": "Oslo"}}\n</call>'


@pytest.fixture(scope="module")
def engine(load):
    with Engine(*load("smolvlm")) as engine:
        yield engine


@pytest.fixture(scope="module", params=[True, False], ids=["special", "word"])
def marking(load, request):
    """Its template prints tools, and marks calls with tokens of their own."""
    model, processor = load("smolvlm")
    processor.tokenizer.add_tokens([AddedToken(name, special=request.param) for name in ("<call>", "</call>")])
    processor.chat_template = MARKED
    with Engine(model, processor) as engine:
        yield engine


def ask(engine, script, messages=TEXT_ONLY, **options):
    options = {"tools": [WEATHER, CLOCK], "logits_processor": [saying(engine.processor, script)]} | options
    return engine.submit(messages, **options).result()


@pytest.mark.parametrize("name", sweep(FAMILIES, "molmo_o", "bagel"))
def test_a_required_call_follows_its_schema_on_every_family(load, name):
    pieces = []
    with Engine(*load(name)) as engine:
        options = {"tools": [WEATHER, CLOCK], "temperature": 2.0}
        chosen = engine.submit(
            ONE_PICTURE, tool_choice=named("weather"), on_tool_call=lambda *news: pieces.append(news), seed=0, **options
        ).result()
        result = {"role": "tool", "tool_call_id": chosen.tool_calls[0].id, "content": "Rain."}
        round_trip = [*ONE_PICTURE, chosen.message, result]
        any_call = engine.submit(round_trip, tool_choice="required", seed=1, **options).result()
        free, without = (engine.submit(round_trip, tools=tools, max_new_tokens=4, seed=0) for tools in ([CLOCK], None))
    for answer in (chosen, any_call):
        (call,) = answer.tool_calls
        assert (answer.text, answer.finish_reason) == ("", "tool_calls")
        assert (call.name, json.loads(call.arguments)) in [RAIN, ("weather", {"city": "Rome"}), ("clock", {})]
    assert chosen.tool_calls[0].name == "weather"
    assert "".join(call.arguments for _, call in pieces) == chosen.tool_calls[0].arguments
    assert {(index, call.id) for index, call in pieces} == {(0, chosen.tool_calls[0].id)}
    assert free.result() == without.result() and not free.result().tool_calls


def test_only_a_model_that_knows_tools_may_choose_to_call(engine, tiny):
    assert ask(engine, PLAIN_CALL).text == PLAIN_CALL
    model, processor = tiny("mllama")
    with Engine(model, processor.changed({"auto_tool_choice": True})) as taught:
        assert ask(taught, f"<|python_tag|>{PLAIN_CALL}").tool_calls == [ToolCall("weather", '{"city": "Oslo"}')]
        assert ask(taught, PLAIN_CALL, tool_choice="none").text == PLAIN_CALL
        for text in ('{"name": "Alice", "parameters": {}}', 'It is {"name": "weath', '{"name": "weathers"}'):
            answer = ask(taught, text)
            assert (answer.text, answer.tool_calls, answer.finish_reason) == (text, [], "stop")


def test_calls_are_written_as_the_template_writes_them(marking):
    script = f'Let me see.\n{MARKED_CALL}\n<call>\n{{"name": "clock", "arguments": {{}}}}\n</call>'
    pieces = []
    answer = ask(marking, script, on_text=pieces.append)
    assert answer.tool_calls == [ToolCall("weather", '{"city": "Oslo"}'), ToolCall("clock", "{}")]
    assert answer.text == "".join(pieces) == "Let me see."
    assert ask(marking, script, parallel_tool_calls=False).tool_calls == answer.tool_calls[:1]
    forced = marking.submit(TEXT_ONLY, tools=[CLOCK], tool_choice=named("clock")).result()
    written = marking.processor.tokenizer.decode(forced.token_ids[:-1]).strip()
    assert written == '<call>\n{"name": "clock", "arguments": {}}\n</call>'


def test_a_call_that_the_model_chose_is_held_to_the_schema_too(marking):
    (call,) = ask(marking, MARKED_CALL.replace("Oslo", "Bern"), parallel_tool_calls=False).tool_calls
    assert json.loads(call.arguments)["city"] in ("Oslo", "Rome")


def test_what_lacks_the_templates_marker_is_text(marking):
    text = '{"name": "weather", "arguments": 7}'
    assert ask(marking, text).text == text


def test_a_schema_and_stop_strings_concern_only_the_text(marking):
    assert ask(marking, "true", json_schema={"type": "boolean"}).text == "true"
    assert ask(marking, MARKED_CALL, json_schema={"type": "boolean"}).finish_reason == "tool_calls"
    assert ask(marking, "In Oslo.", stop_strings="Oslo").text == "In"
    assert ask(marking, MARKED_CALL, stop_strings="Oslo").tool_calls[0].arguments == '{"city": "Oslo"}'


@pytest.mark.parametrize(("tokens", "calls"), [(5, []), (38, [ToolCall("weather", '{"ci')])])
def test_a_call_that_was_cut_short_says_so(engine, tokens, calls):
    answer = ask(engine, PLAIN_CALL, tool_choice="required", max_new_tokens=tokens)
    assert (answer.text, answer.tool_calls, answer.finish_reason) == ("", calls, "length")


def test_python_functions_and_a_narrower_choice(engine):
    def ring(loud: bool):
        """Ring the bell.

        Args:
            loud: Whether all should hear it.
        """

    allowed = {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": [named("ring")]}}
    (call,) = ask(engine, PLAIN_CALL, tools=[WEATHER, ring], tool_choice=allowed).tool_calls
    assert call.name == "ring" and json.loads(call.arguments) in ({"loud": True}, {"loud": False})


def test_a_keyword_that_decoding_cannot_follow_is_left_to_the_validator(engine):
    sizes = {"properties": {"sizes": {"type": "array", "uniqueItems": True}}}
    options = {"tools": [{"name": "sort", "parameters": sizes}], "tool_choice": "required"}
    assert ask(engine, '{"name": "sort", "parameters": {"sizes": [1, 2]}}', **options).finish_reason == "tool_calls"
    with pytest.raises(InputError, match="breaks the schema of 'sort'"):
        ask(engine, '{"name": "sort", "parameters": {"sizes": [1, 1]}}', **options)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tools": None}, "no `tools`"),
        ({"tools": WEATHER}, "must be a list"),
        ({"tools": [WEATHER, WEATHER]}, "Two of `tools`"),
        ({"tools": [{"name": 'a"b'}]}, "needs a name"),
        ({"tools": [{"name": "f", "parameters": {"type": "string"}}]}, "type 'object'"),
        ({"tool_choice": named("other")}, "'other', which is not among"),
        ({"tool_choice": "any"}, "not 'any'"),
        ({"ignore_eos": True}, "ignore_eos"),
    ],
)
def test_mistakes_are_refused_at_once(engine, options, cause):
    with pytest.raises(InputError, match=cause):
        engine.submit(TEXT_ONLY, **{"tools": [WEATHER], "tool_choice": "required"} | options)


TRICKY = st.text('{}"\\ \né', max_size=5)
OBJECTS = st.dictionaries(TRICKY, st.recursive(TRICKY, lambda inner: st.dictionaries(TRICKY, inner), max_leaves=3))


@settings(max_examples=40)
@given(st.lists(OBJECTS, min_size=1, max_size=3), st.lists(st.integers(1, 60), max_size=30))
def test_the_calls_do_not_depend_on_where_the_tokens_end(tiny, values, lengths):
    processor = tiny("smolvlm")[1].changed({"auto_tool_choice": True})
    calls = [ToolCall("clock", json.dumps(value)) for value in values]
    written = "So: " + "\n".join(f'{{"name": "clock", "parameters": {call.arguments}}}' for call in calls)
    text = CallingText(read_offer(processor, [CLOCK], "auto", True), processor, [])
    said = [text.release(written[start:stop], False) for start, stop in pairwise([0, *accumulate(lengths), None])]
    assert ("".join(said), text.calls) == ("So:", calls)
