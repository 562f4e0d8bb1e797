"""Others' clients with their defaults: each asks about a picture, gets structured output and completes a tool round."""

import asyncio
import json
import socket
from functools import partial

import pytest

from tests.conversations import WIDE
from tests.serving.servers import data_url, png, user
from tests.serving.test_tools import Place
from tests.tools import WEATHER

SEEN, OSLO, TOLD = f"I see {[WIDE.size]}.", Place(city="Oslo"), "It is wet in Oslo."


def weather(city: str) -> str:
    """Tells the weather."""
    return f"wet in {city}"


@pytest.fixture(autouse=True)
def only_loopback(monkeypatch, forecaster):
    """The clients find the server as their manuals say, and look up no other host."""
    others, look_up = [], socket.getaddrinfo

    def local(host, *arguments, **keywords):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise OSError(f"This test may not reach {host}.")
        return look_up(host, *arguments, **keywords)

    monkeypatch.setattr(socket, "getaddrinfo", local)
    for name in ("http_proxy", "https_proxy", "all_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)
    monkeypatch.setenv("OPENAI_BASE_URL", f"{forecaster.url}/v1")
    monkeypatch.setenv("OPENAI_API_KEY", "none")
    monkeypatch.setenv("LITELLM_LOCAL_MODEL_COST_MAP", "True")  # or importing it downloads prices
    monkeypatch.setenv("LANGSMITH_TRACING", "false")
    yield
    assert others == []


def complete_all(complete, parse):
    """For clients with OpenAI's shape."""
    assert complete(messages=[user(WIDE, "What is this?")]).choices[0].message.content == SEEN
    pieces = (chunk.choices[0].delta.content for chunk in complete(messages=[user(WIDE, "And this?")], stream=True))
    assert "".join(filter(None, pieces)) == SEEN
    answer = parse(messages=[user("Where?")], response_format=Place).choices[0].message
    assert Place.model_validate_json(answer.content) == OSLO
    called = complete(messages=[user("Rain?")], tools=[WEATHER]).choices[0].message
    (call,) = called.tool_calls
    result = {"role": "tool", "tool_call_id": call.id, "content": weather(**json.loads(call.function.arguments))}
    assert complete(messages=[user("Rain?"), called, result], tools=[WEATHER]).choices[0].message.content == TOLD


def test_openai():
    from openai import OpenAI

    chat = OpenAI().chat.completions
    complete_all(partial(chat.create, model="tiny"), partial(chat.parse, model="tiny"))


@pytest.mark.exhaustive
def test_litellm():
    import litellm

    complete = partial(litellm.completion, model="openai/tiny")
    complete_all(complete, complete)
    with pytest.raises(litellm.ContextWindowExceededError):
        complete(messages=[user("a" * 3000)])


@pytest.mark.exhaustive
@pytest.mark.parametrize("options", [{}, {"use_responses_api": True}], ids=["chat", "responses"])
def test_langchain(options):
    from langchain_core.messages import HumanMessage
    from langchain_core.tools import tool
    from langchain_openai import ChatOpenAI

    model = ChatOpenAI(model="tiny", **options)
    asked = [HumanMessage([{"type": "text", "text": "What is this?"}, {"type": "image", "url": data_url(WIDE)}])]
    assert model.invoke(asked).text == "".join(chunk.text for chunk in model.stream(asked)) == SEEN
    for method in ("json_schema", "function_calling"):
        assert model.with_structured_output(Place, method=method).invoke("Where?") == OSLO
    agent, asked = model.bind_tools([weather]), [HumanMessage("Rain?")]
    first, *rest = agent.stream(asked)
    for called in (agent.invoke(asked), sum(rest, first)):
        assert agent.invoke([*asked, called, tool(weather).invoke(called.tool_calls[0])]).text == TOLD


@pytest.mark.exhaustive
@pytest.mark.parametrize("model", ["openai:tiny", "openai-chat:tiny"])
def test_pydantic_ai(model):
    from pydantic_ai import Agent, BinaryContent, NativeOutput

    async def talk():
        seen = await Agent(model, instructions="Be brief.").run(
            ["What?", BinaryContent(png(WIDE), media_type="image/png")]
        )
        assert seen.output == SEEN
        for output_type in (Place, NativeOutput(Place)):
            asked = Agent(model, output_type=output_type).run("Where?", message_history=seen.all_messages())
            assert (await asked).output == OSLO
        agent = Agent(model, tools=[weather])
        assert (await agent.run("Rain?")).output == TOLD
        async with agent.run_stream("Rain?") as stream:
            assert await stream.get_output() == TOLD

    asyncio.run(talk())
