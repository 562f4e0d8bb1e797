"""`create_app` and Ray Serve's arguments, without a socket."""

import inspect
import shutil

import pytest
from starlette.testclient import TestClient

import mm_models
from mm_models.cli.serve import serve
from mm_models.errors import InputError
from mm_models.serving.ray_serve import read_arguments
from tests.serving.servers import CHAT, user

HELLO = {"messages": [user("Hello")], "max_tokens": 2}
ELSEWHERE = "192.0.2.1"  # only ever written into a request that stays within the process


def test_every_flag_is_a_keyword_with_the_same_default():
    flags, keywords = (
        {name: parameter.default or None for name, parameter in inspect.signature(function).parameters.items()}
        for function in (serve, mm_models.create_app)
    )
    assert flags == keywords | {"host": "127.0.0.1", "port": 8000}


def test_the_engine_gets_its_options_and_closes_with_the_app(checkpoint, monkeypatch):
    given = {}

    def engine(*arguments, **keywords):
        given.update(keywords)
        return mm_models.Engine(*arguments, **keywords)

    monkeypatch.setattr("mm_models.serving.app.Engine", engine)
    options = {"max_num_batched_tokens": 64, "kv_memory": 2**22, "kv_cache_dtype": "fp8"}
    app = mm_models.create_app(checkpoint("smolvlm"), page=False, max_batch_size=3, **options)
    with TestClient(app) as client:
        assert client.post(CHAT, json=HELLO).json()["usage"]["completion_tokens"] == 2
    assert given.items() >= options.items() and app.state.service.engine.max_batch_size == 3
    assert not app.state.service.engine.thread.is_alive()


def test_a_loaded_pair_is_named_without_its_path_even_if_that_is_gone(checkpoint, tmp_path):
    pair = mm_models.load(shutil.copytree(checkpoint("smolvlm"), tmp_path / "mine"))
    shutil.rmtree(tmp_path / "mine")
    with TestClient(mm_models.create_app(pair, page=False)) as client:
        assert [model["id"] for model in client.get("/v1/models").json()["data"]] == ["mine"]


@pytest.mark.parametrize(
    "keywords",
    [
        {"revision": "main"},
        {"dtype": "float32"},
        {"drawing_weights": False},
        {"point": True},
        {"vq_decoder": "a"},
        {"kv_cache_dtype": "int4"},
    ],
)
def test_a_keyword_that_cannot_apply_is_refused(tiny, keywords):
    with pytest.raises(InputError, match=next(iter(keywords))):
        mm_models.create_app(tiny("smolvlm"), page=False, **keywords)


@pytest.mark.parametrize(
    ("keywords", "variable", "local", "remote"),
    [({}, "", 200, 403), ({"allow_unauthenticated": True}, "", 200, 200), ({}, "secret", 401, 401)],
)
def test_without_a_key_only_this_machine_is_answered(checkpoint, monkeypatch, keywords, variable, local, remote):
    monkeypatch.setenv("MM_MODELS_API_KEY", variable)
    app = mm_models.create_app(checkpoint("smolvlm"), page=False, **keywords)

    def status(client="127.0.0.1", server="127.0.0.1", path="/v1/models", **headers):
        return TestClient(app, f"http://{server}", client=(client, 1), headers=headers).get(path).status_code

    with TestClient(app):
        assert status() == status("::1") == status("::ffff:127.0.0.1") == local
        assert status(ELSEWHERE) == status(f"::ffff:{ELSEWHERE}") == status(server=ELSEWHERE) == remote
        assert status(**{"X-Forwarded-For": f"127.0.0.1, {ELSEWHERE}"}) == status(Host="site.test") == remote
        assert status(ELSEWHERE, path="/metrics") == remote
        assert status(ELSEWHERE, path="/health") == 200
        assert status(ELSEWHERE, Authorization="Bearer secret") == (200 if variable else remote)


def test_rays_arguments_are_typed_and_hold_in_another_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "mine").mkdir()
    given = {"model": "mine", "drawing_weights": "false", "bits": "8", "image_host": "a.example,b.example:81"}
    wanted = {"model": str(tmp_path / "mine"), "drawing_weights": False, "bits": 8, "allow_unauthenticated": True}
    wanted["image_hosts"] = ["a.example", "b.example:81"]
    given |= {"adapter": "a=mine,b=someone/theirs", "allow_origin": "http://app.test"}
    wanted |= {"adapters": {"a": wanted["model"], "b": "someone/theirs"}, "allow_origins": ["http://app.test"]}
    assert read_arguments(given | {"allow_unauthenticated": "true"}).items() >= wanted.items()


@pytest.mark.parametrize(
    "wrong",
    [{"port": "80"}, {"page": "true"}, {"replicas": "two"}, {"replicas": "0"}, {"device": "cuda:1"}, {"dtype": "half"}],
)
def test_rays_arguments_are_refused_by_name(wrong):
    with pytest.raises(InputError, match=next(iter(wrong))):
        read_arguments(wrong)
