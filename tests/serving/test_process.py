"""Starting and stopping, alone and on two ranks."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist

from mm_models.serving import gate
from mm_models.serving.server import warn_if_open
from tests.conversations import WIDE
from tests.parallel.ranks import launcher_variables
from tests.serving.servers import CHAT, PATIENCE, Server, favouring, until

pytestmark = pytest.mark.slow


def error_of(server):
    server.process.join(PATIENCE)
    server.process.kill()
    assert server.process.exitcode == 1
    return server.log


def refuses_connections(server):
    try:
        server.fetch("/health")
    except ConnectionError:
        return True
    return False


def test_sigterm_lets_running_and_waiting_requests_finish(checkpoint, tiny, tmp_path):
    environment, bias = {"MM_MODELS_API_KEY": "secret"}, favouring(tiny("smolvlm")[1], "a")
    with Server(
        tmp_path, checkpoint("smolvlm"), "--max-batch-size", 1, environment=environment, key="secret"
    ) as server:
        assert server.fetch("/v1/models", headers={"Authorization": ""})[0] == 401
        with server.braked():
            streams = [server.chat(logit_bias=bias, max_tokens=500, stream=True) for _ in range(2)]
            server.wait_for(running=1, waiting=1)
            server.process.terminate()
            until(lambda: refuses_connections(server))
        for chunks in streams:
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a" * 500
        server.process.join(PATIENCE)
        assert server.process.exitcode == 0, server.log


def be_impatient():
    gate.STALL_SECONDS = 2


def test_a_client_that_falls_silent_does_not_hold_up_sigterm(checkpoint, tiny, tmp_path):
    with Server(tmp_path, checkpoint("smolvlm"), "--no-page", prepare=be_impatient) as server:
        with server.braked():  # the limit is on the body, and not on the wait for an answer
            assert server.chat(logit_bias=favouring(tiny("smolvlm")[1], "a"), max_tokens=12).choices
        silent = server.send(CHAT, b"{", {"Content-Length": "100"})
        server.fetch("/health")  # by now the server has read the first request's headers
        server.process.terminate()
        assert silent.getresponse().status == 408
        server.process.join(PATIENCE)
        assert server.process.exitcode == 0, server.log


def hide_gradio():
    sys.modules["gradio"] = None


def test_the_missing_extra_is_named(tmp_path):
    assert "needs gradio. Install the 'serve' extra" in error_of(Server(tmp_path, "absent", prepare=hide_gradio))


def test_a_port_in_use_shows_before_the_model_is_looked_for(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Cannot listen" in error_of(Server(tmp_path, "absent", "--port", taken.getsockname()[1]))


def test_ranks_that_would_idle_are_refused(tmp_path):
    assert "Raise --tensor-parallel" in error_of(Server(tmp_path, "absent", environment={"WORLD_SIZE": "2"}))


@pytest.mark.parametrize(
    ("address", "key", "warns"),
    [("0.0.0.0", None, True), ("::", None, True), ("0.0.0.0", "key", False), ("127.0.0.1", None, False)],
)
def test_listening_beyond_loopback_without_a_key_warns(capsys, address, key, warns):
    warn_if_open(address, key)
    assert ("--api-key" in capsys.readouterr().err) == warns


def test_the_command_gives_that_warning_before_it_loads(tmp_path):
    assert "whoever can reach 0.0.0.0" in error_of(Server(tmp_path, tmp_path, "--host", "0.0.0.0"))


def join_ranks(store):
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(os.environ["RANK"]))


def test_two_ranks_answer_and_draw_as_one_process_does(served, checkpoint, tmp_path_factory):
    def rank(number, store):
        options = [checkpoint("chameleon_anole"), "--no-page", "--dtype", "float32", "--tensor-parallel", 2]
        keywords = {"environment": launcher_variables(number, 2), "prepare": partial(join_ranks, store)}
        return Server(tmp_path_factory.mktemp("rank"), *options, **keywords)

    def results(server):
        def answer(seed):
            return server.chat(WIDE, "Hi", seed=seed, temperature=1, presence_penalty=1).choices

        with ThreadPoolExecutor() as clients:
            drawing = clients.submit(server.client.images.generate, prompt="a pear", extra_body={"seed": 0})
            return list(clients.map(answer, range(3))), drawing.result().data

    store = tmp_path_factory.mktemp("ranks") / "store"
    follower = rank(1, store)
    try:
        with rank(0, store) as leader:
            assert results(leader) == results(served("chameleon_anole"))
            with leader.braked():
                chunks = leader.chat(stream=True)
                for server in (follower, leader):  # as a launcher does
                    server.process.terminate()
                until(lambda: refuses_connections(leader))
            assert list(chunks)[-1].choices[0].finish_reason
            for server in (follower, leader):
                server.process.join(PATIENCE)
                assert server.process.exitcode == 0, server.log
    finally:
        follower.process.kill()
