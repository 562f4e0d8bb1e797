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


@pytest.fixture(autouse=True)
def no_key_and_no_logged_error(caplog, monkeypatch):
    monkeypatch.delenv("MM_MODELS_API_KEY", raising=False)
    yield
    assert [record.getMessage() for record in caplog.get_records("call") if record.levelno >= logging.ERROR] == []
