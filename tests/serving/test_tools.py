"""Tools, odd histories and vLLM's extra fields in chat completions."""

import json
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.checkpoints import FAMILIES
from tests.conversations import WIDE
from tests.serving.servers import CHAT, Server, cases, favouring, user
from tests.sweeps import sweep
from tests.tools import CLOCK, MARKED, WEATHER, calling, named, result


class Place(BaseModel):
    city: Literal["Oslo", "Rome"]


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm"))
def test_a_required_call_is_the_same_streamed_or_not_and_its_result_is_read(served, name):
    server = served(name)
    fields = {"model": server.name, "messages": [user(WIDE, "Rain?")], "tools": [WEATHER, CLOCK], "n": 2, "seed": 0}
    fields |= {"tool_choice": named("weather"), "temperature": 2, "max_tokens": 100}
    whole = server.chat(**fields)
    with server.client.chat.completions.stream(**fields) as stream:
        streamed = stream.get_final_completion()
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert ours.finish_reason == theirs.finish_reason == "tool_calls" and theirs.message.content is None
        (call,), (same,) = ours.message.tool_calls, theirs.message.tool_calls
        assert (call.function.name, call.function.arguments) == ("weather", same.function.arguments)
        assert Place.model_validate_json(call.function.arguments) and len(call.id) == len(same.id)
    history = [*fields["messages"], ours.message, result("Wet.") | {"tool_call_id": call.id}]
    offered, plain = server.chat(messages=history, tools=[WEATHER], seed=0), server.chat(messages=history, seed=0)
    assert offered.choices == plain.choices and plain.choices[0].message.tool_calls is None


def test_the_clients_parsed_messages_can_be_sent_back(forecaster):
    parse, messages = forecaster.client.chat.completions.parse, [user("Where?")]
    messages += [parse(model="tiny", messages=messages, response_format=Place).choices[0].message, user("Rain?")]
    called = parse(model="tiny", messages=messages, tools=[openai.pydantic_function_tool(Place)]).choices[0].message
    assert messages[1].parsed == called.tool_calls[0].function.parsed_arguments == Place(city="Oslo")
    for turn in (called, called.model_dump()):
        answer = forecaster.chat(messages=[*messages, turn, result("wet")], max_tokens=30)
        assert answer.choices[0].message.content == "It is wet."


@pytest.mark.parametrize("name", sweep(FAMILIES, "molmo_o"))
def test_every_order_of_roles_is_answered(served, name):
    messages = [
        {"role": "system", "content": "Be brief."},
        {"role": "developer", "content": [{"type": "text", "text": "Be kind."}]},
        {"role": "assistant", "content": "Hello!", "name": "host"},
        user(WIDE) | {"name": "Ada"},
        user("Rain?"),
        {"role": "assistant", "content": None},
        {"role": "assistant", "content": None, "refusal": "No."},
        {"role": "assistant", "content": [{"type": "refusal", "refusal": "Never."}]},
        {"role": "assistant", "function_call": {"name": "clock", "arguments": "{}"}},
        {"role": "function", "name": "clock", "content": "Noon."},
        calling(("weather", '{"ci')),
        result("That is no JSON."),
        {"role": "system", "content": "Go on."},
    ]
    lengths = [served(name).chat(messages=messages[:n], max_tokens=1).usage.prompt_tokens for n in (1, 3, 5, 7, 9, 13)]
    # A lone system message is the user's turn, beside which a family may write a long system prompt of its own.
    assert lengths[0] > 0 and lengths[1:] == sorted(set(lengths[1:]))


def test_an_answer_is_continued_and_may_pass_its_end(served, tiny):
    server, processor = served("smolvlm"), tiny("smolvlm")[1]
    first = server.chat(logit_bias=favouring(processor, "a", "b"), max_tokens=6)
    text = first.choices[0].message.content
    more = server.chat(
        messages=[user("Hello"), {"role": "assistant", "content": text[:3]}],
        logit_bias=favouring(processor, "a", "b"),
        extra_body={"continue_final_message": True, "add_generation_prompt": False},
    )
    assert more.usage.prompt_tokens == first.usage.prompt_tokens + len(f" {text[:3]}")
    ending = favouring(processor, processor.tokenizer.eos_token)
    answers = [server.chat(logit_bias=ending, extra_body={"ignore_eos": ignored}) for ignored in (False, True)]
    assert [answer.usage.completion_tokens for answer in answers] == [1, 8]


def test_log_probabilities_end_with_the_text_at_a_stop_string(forecaster):
    (choice,) = forecaster.chat(stop="[", logprobs=True, max_tokens=30).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content == "I see"


@pytest.mark.parametrize(
    "odd", cases('"\\ud800"', "[" * 400 + "]" * 400, "NaN", '{"$ref": "#/no"}', "7"), ids=lambda odd: odd[:4]
)
def test_odd_json_in_any_place_is_answered_or_refused(load, odd):
    model, processor = load("smolvlm")
    processor.chat_template = MARKED
    tool = {"name": "f", "parameters": {"properties": {"a": "ODD"}}}
    form = {"type": "json_schema", "name": "a", "schema": tool["parameters"]}
    bodies = [
        (CHAT, {"messages": [user("Hi")], "tools": [{"type": "function", "function": tool}]}),
        (CHAT, {"messages": [user("Hi")], "tools": [CLOCK], "tool_choice": named("ODD")}),
        (CHAT, {"messages": [user("Hi") | {"name": "ODD"}, calling(("f", odd)), result("ODD")]}),
        (CHAT, {"messages": [user("Hi"), calling(("f", "[" * 700 + "]" * 700))]}),
        ("/v1/responses", {"input": "Hi", "tools": [tool | {"type": "function"}], "tool_choice": "none"}),
        ("/v1/responses", {"input": "Hi", "metadata": {"a": "ODD"}, "instructions": "ODD"}),
        ("/v1/responses", {"input": "Hi", "text": {"format": form}}),
    ]
    with Server((model, processor), max_tokens=2) as server:
        for path, body in bodies:
            status, text = server.fetch(path, json.dumps(body).replace('"ODD"', odd).encode())
            assert status in (200, 400), (body, text)


def test_only_too_long_a_prompt_has_its_code(served):
    server = served("smolvlm")
    for fields, code in [
        ({"messages": [user("a" * 3000)]}, "context_length_exceeded"),
        ({"tools": [CLOCK], "tool_choice": named("the model's context")}, None),
    ]:
        with pytest.raises(openai.BadRequestError) as refusal:
            server.chat(**fields)
        assert refusal.value.code == code, json.dumps(refusal.value.body)
