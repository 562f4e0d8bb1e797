from contextlib import ExitStack
from functools import cache

import pytest


@pytest.fixture(scope="module")
def served(checkpoint, tmp_path_factory):
    """A checkpoint's name, options -> a running server that the module's tests share."""
    from tests.serving.servers import Server

    with ExitStack() as servers:

        @cache
        def served(name, *options, page=False, **keywords):
            options = (*options, "--page" if page else "--no-page")
            server = Server(tmp_path_factory.mktemp("server"), checkpoint(name), *options, **keywords)
            return servers.enter_context(server)

        yield served
