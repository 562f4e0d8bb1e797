"""Starting and stopping, alone and on two ranks."""

import os
import socket
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
import torch.distributed as dist

from mm_models.serving import gate
from tests.conversations import WIDE
from tests.parallel.ranks import launcher_variables
from tests.processes import command, until
from tests.serving.servers import CHAT, ServerProcess, favouring

pytestmark = pytest.mark.slow


def refuses_connections(server):
    try:
        server.fetch("/health")
    except ConnectionError:
        return True
    return False


def test_sigterm_lets_running_and_waiting_requests_finish(checkpoint, tiny):
    environment, bias = {"MM_MODELS_API_KEY": "secret"}, favouring(tiny("smolvlm")[1], "a")
    options = [checkpoint("smolvlm"), "--no-page", "--max-batch-size", 1]
    with ServerProcess(*options, env=environment, key="secret") as server:
        assert server.fetch("/v1/models", headers={"Authorization": ""})[0] == 401
        with server.braked():
            streams = [server.chat(logit_bias=bias, max_tokens=500, stream=True) for _ in range(2)]
            server.wait_for(running=1, waiting=1)
            server.terminate()
            until(lambda: refuses_connections(server))
        for chunks in streams:
            assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "a" * 500
        assert server.process.wait().returncode == 0, server.log


def be_impatient():
    gate.STALL_SECONDS = 2


def test_a_client_that_falls_silent_does_not_hold_up_sigterm(checkpoint, tiny):
    with ServerProcess(checkpoint("smolvlm"), "--no-page", prepare=be_impatient) as server:
        with server.braked():  # the limit is on the body, and not on the wait for an answer
            assert server.chat(logit_bias=favouring(tiny("smolvlm")[1], "a"), max_tokens=12).choices
        silent = server.send(CHAT, b"{", {"Content-Length": "100"})
        server.fetch("/health")  # by now the server has read the first request's headers
        server.terminate()
        assert silent.getresponse().status == 408
        assert server.process.wait().returncode == 0, server.log


def error_of(*options):
    with pytest.raises(SystemExit) as ended:
        command("serve", "--model", "absent", *options)
    return ended.value.code


def test_the_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "uvicorn", None)
    assert "needs uvicorn. Install the 'serve' extra" in error_of()


def test_a_port_in_use_shows_before_the_model_is_looked_for():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "Try another --host or --port" in error_of("--port", taken.getsockname()[1])


def test_ranks_that_would_idle_are_refused(monkeypatch):
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert "Raise --tensor-parallel" in error_of()


def test_a_second_model_is_refused():
    assert "--model can be given only once" in error_of("--model", "other")


@pytest.fixture
def no_socket(monkeypatch):
    """These tests must not listen, even if the guard fails."""

    def create_server(*_, **__):
        raise OSError(0, "it would have listened")

    monkeypatch.setattr(socket, "create_server", create_server)


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "0", "192.0.2.1"])
def test_listening_beyond_loopback_needs_a_key_or_the_plain_word(no_socket, monkeypatch, host):
    refusal = error_of("--host", host)
    assert "--api-key" in refusal and "--allow-unauthenticated" in refusal
    for remedy in (["--api-key", "secret"], ["--allow-unauthenticated"]):
        assert "would have listened" in error_of("--host", host, *remedy)
    monkeypatch.setenv("MM_MODELS_API_KEY", "secret")
    assert "would have listened" in error_of("--host", host)


@pytest.mark.parametrize("host", ["localhost", "127.0.0.2", "::1"])
def test_loopback_needs_neither(no_socket, host):
    assert "would have listened" in error_of("--host", host)


def join_ranks(store):
    dist.init_process_group("gloo", f"file://{store}", world_size=2, rank=int(os.environ["RANK"]))


def test_two_ranks_answer_and_draw_as_one_process_does(served, checkpoint, tmp_path_factory):
    def rank(number, store):
        options = [checkpoint("chameleon_anole"), "--no-page", "--dtype", "float32", "--tensor-parallel", 2]
        keywords = {"env": launcher_variables(number, 2), "prepare": partial(join_ranks, store)}
        return ServerProcess(*options, **keywords)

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
                    server.terminate()
                until(lambda: refuses_connections(leader))
            assert list(chunks)[-1].choices[0].finish_reason
            for server in (follower, leader):
                assert server.process.wait().returncode == 0, server.log
    finally:
        follower.process.kill()
