import logging
from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="module")
def served(checkpoint):
    """A checkpoint's name, keywords of create_app -> a running server that the module's tests share."""
    from tests.serving.servers import Server

    with ExitStack() as servers:
        yield cache(lambda name, /, **keywords: servers.enter_context(Server(checkpoint(name), **keywords)))


@pytest.fixture(scope="module")
def forecaster(load):
    """A server whose model knows tools. It asks for the weather if it may, and otherwise tells what it has seen."""
    from tests.serving.servers import Server

    def script(messages, options):
        tools = [tool["function"]["name"] for tool in options["tools"]]
        if messages[-1]["role"] == "tool":
            return f"It is {messages[-1]['content'][0]}."
        if tools:
            return f'{{"name": "{tools[0]}", "parameters": {{"city": "Oslo"}}}}'
        if options["json_schema"]:
            return '{"city": "Oslo"}'
        sizes = [part.size for message in messages for part in message["content"] if not isinstance(part, str)]
        return f"I see {sizes}."

    model, processor = load("smolvlm")
    pair = model, processor.changed({"auto_tool_choice": True})
    with Server(pair, name="tiny") as server, server.scripted(script):
        yield server


@pytest.fixture(autouse=True)
def no_key_and_no_logged_error(caplog, monkeypatch):
    monkeypatch.delenv("MM_MODELS_API_KEY", raising=False)
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
