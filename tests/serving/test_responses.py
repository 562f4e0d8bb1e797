"""The Responses API, read by OpenAI's client and held to its types."""

import json

import openai
import pytest
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

from tests.conversations import WIDE
from tests.serving.servers import data_url, favouring, user
from tests.serving.test_tools import Place
from tests.tools import CLOCK, WEATHER

EVENT = TypeAdapter(ResponseStreamEvent)
RESPONSES = "/v1/responses"
TOOLS = [{"type": "function", **tool["function"]} for tool in (WEATHER, CLOCK)]
PICTURE = {"type": "input_image", "image_url": data_url(WIDE), "detail": "auto"}
ASKED = [{"role": "user", "content": [PICTURE, {"type": "input_text", "text": "What is this?"}]}]


def test_a_response_is_the_chat_completion_of_the_same_request(served):
    server, sampled = served("smolvlm"), {"temperature": 1, "top_logprobs": 2, "extra_body": {"seed": 0}}
    messages = [{"role": "system", "content": "Be brief."}, user(WIDE, "What is this?")]
    chat = server.chat(messages=messages, logprobs=True, **sampled)
    harmless = {"store": True, "metadata": {"a": "b"}, "include": ["reasoning.encrypted_content"], "user": "me"}
    fields = {"instructions": "Be brief.", "input": ASKED, "max_output_tokens": 8} | sampled | harmless
    response = server.client.responses.create(model=server.name, **fields)
    assert response.output_text == chat.choices[0].message.content
    assert response.usage.total_tokens == chat.usage.total_tokens
    assert (response.status, response.incomplete_details.reason) == ("incomplete", "max_output_tokens")
    tokens = [entry.bytes for entry in response.output[0].content[0].logprobs]
    assert tokens == [entry.bytes for entry in chat.choices[0].logprobs.content]


@pytest.mark.parametrize(
    ("fields", "kinds"),
    [
        ({}, "output_item.added content_part.added output_text.delta output_text.done content_part.done"),
        ({"tools": TOOLS}, "output_item.added function_call_arguments.delta function_call_arguments.done"),
    ],
)
def test_a_stream_has_openais_events_and_adds_up_to_the_whole(forecaster, fields, kinds):
    whole = Response.model_validate_json(forecaster.fetch(RESPONSES, {"input": ASKED} | fields)[1])
    lines = forecaster.fetch(RESPONSES, {"input": ASKED, "stream": True} | fields)[1].split()
    sent = " ".join(lines).split("event: ")[1:]
    events = [EVENT.validate_json(text.partition(" data: ")[2]) for text in sent]
    assert [text.split()[0] for text in sent] == [event.type for event in events]
    assert [event.sequence_number for event in events] == list(range(len(events)))
    found = dict.fromkeys(event.type.removeprefix("response.") for event in events)
    assert " ".join(found) == f"created in_progress {kinds} output_item.done completed"
    said = "".join(event.delta for event in events if event.type.endswith("delta"))
    for response in (whole, events[-1].response):
        assert said == (response.output_text or response.output[0].arguments)


def test_parsed_and_streamed_outputs_can_be_sent_back_in_a_tool_round(forecaster):
    responses, history = forecaster.client.responses, list(ASKED)
    parsed = responses.parse(model="tiny", input=history, text_format=Place)
    assert parsed.output_parsed == Place(city="Oslo")
    history += [*parsed.output, {"role": "user", "content": "Rain?"}]
    with responses.stream(model="tiny", input=history, tools=TOOLS) as stream:
        (call,) = stream.get_final_response().output
    assert (call.name, json.loads(call.arguments)) == ("weather", {"city": "Oslo"})
    output = [{"type": "input_text", "text": "wet"}, PICTURE]
    history += [call, {"type": "function_call_output", "call_id": call.call_id, "output": output}]
    assert responses.create(model="tiny", input=history, tools=TOOLS).output_text == "It is wet."
    clock = {"type": "function", "name": "clock"}
    for choice in (clock, {"type": "allowed_tools", "mode": "required", "tools": [clock]}):
        only = {"tools": TOOLS, "tool_choice": choice, "parallel_tool_calls": False}
        assert [item.name for item in responses.create(model="tiny", input="Hi", **only).output] == ["clock"]


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"background": True}, "background"),
        ({"truncation": "auto"}, "truncation"),
        ({"tools": [{"type": "web_search"}]}, "tools[0].type"),
        ({"input": [{"type": "item_reference", "id": "a"}]}, "input[0].type"),
        ({"input": [{"type": "function_call", "name": "f"}]}, "input[0]"),
        ({"input": [{"role": "user", "content": [{"type": "input_image", "file_id": "a"}]}]}, "input[0].content[0]"),
        ({"input": [{"role": "user", "content": [PICTURE | {"image_url": "a.png"}]}]}, "input[0].content[0].image_url"),
        ({"text": {"format": {"type": "json_schema", "name": "a"}}}, "text.format"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_its_own_name(forecaster, fields, param):
    status, text = forecaster.fetch(RESPONSES, {"input": "Hi"} | fields)
    assert (status, json.loads(text)["error"]["param"]) == (400, param)


def test_a_stream_tells_of_a_late_error_and_a_client_that_leaves_frees_its_place(served, tiny):
    server, processor = served("smolvlm"), tiny("smolvlm")[1]
    schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
    bias = favouring(processor, "0", bias=50) | favouring(processor, processor.tokenizer.eos_token)
    fields = {"model": server.name, "input": "Hi", "stream": True}
    form = {"format": {"type": "json_schema", "name": "a", "schema": schema}}
    with pytest.raises(openai.APIError, match="exclusiveMinimum"):
        list(server.client.responses.create(**fields, text=form, extra_body={"logit_bias": bias}))
    with server.braked():
        with server.client.responses.create(**fields, extra_body={"logit_bias": favouring(processor, "a")}) as stream:
            next(stream)
        server.wait_for(abandoned_total=1, places_taken=0)
