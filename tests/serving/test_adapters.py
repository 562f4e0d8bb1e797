"""Several adapters and their base model behind one server."""

import base64
import io
from concurrent.futures import ThreadPoolExecutor

import openai
import pytest
from PIL import Image

import mm_models
from mm_models.errors import InputError
from mm_models.serving.settings import named_adapters
from tests.conversations import WIDE
from tests.engine.test_adapters import adapted
from tests.processes import until
from tests.serving.servers import Server, ServerProcess


def save_adapters(load, name, folder):
    for seed, own in enumerate("ab"):
        model, processor = load(name)
        adapted(model, seed, folder / own, r=2 + seed)
        processor.changed({"longest_edge": 32} if own == "b" else {}).save_pretrained(folder / own)
    return {own: folder / own for own in "ab"}


@pytest.fixture(scope="module")
def adapters(load, tmp_path_factory):
    return save_adapters(load, "smolvlm", tmp_path_factory.mktemp("adapters"))


def said(server, model):
    answer = server.chat(WIDE, "What is this?", model=model, max_tokens=12)
    assert answer.model == model
    return answer.choices[0].message.content, answer.usage.prompt_tokens


def test_two_adapters_and_the_base_model_answer_at_once_as_they_do_alone(checkpoint, adapters):
    alone = {}
    for name, folder in ({"base": checkpoint("smolvlm")} | adapters).items():
        with Server(folder, name=name) as server:
            alone[name] = said(server, name)
    assert len(set(alone.values())) == 3
    with Server(checkpoint("smolvlm"), name="base", adapters=adapters) as server, ThreadPoolExecutor(3) as clients:
        listed = [(model.id, model.parent) for model in server.client.models.list()]
        assert listed == [("base", None), ("a", "base"), ("b", "base")]
        assert server.client.models.retrieve("b").id == "b"
        with server.held():
            answers = clients.map(lambda name: said(server, name), alone)
            until(lambda: server.service.engine.core.waiting == 3)
        assert list(answers) == list(alone.values())
        with pytest.raises(openai.NotFoundError, match="'a' and 'b', not 'c'"):
            said(server, "c")


@pytest.mark.exhaustive
def test_an_adapter_draws_as_it_does_alone_and_is_named_in_the_record(load, checkpoint, tmp_path):
    def drawn(server, model):
        data = server.client.images.generate(model=model, prompt="a pear", extra_body={"seed": 0}).data
        return Image.open(io.BytesIO(base64.b64decode(data[0].b64_json)))

    folders = save_adapters(load, "janus_pro_hf", tmp_path)
    with Server(folders["a"]) as server:
        alone = drawn(server, "a")
    with Server(checkpoint("janus_pro_hf"), adapters={"style": folders["a"]}) as server:
        tuned, base = drawn(server, "style"), drawn(server, server.name)
    assert tuned.tobytes() == alone.tobytes() != base.tobytes()
    assert tuned.text == alone.text


@pytest.mark.exhaustive
def test_the_command_takes_the_flag_several_times(checkpoint, adapters):
    flags = [word for name, folder in adapters.items() for word in ("--adapter", f"{name}={folder}")]
    with ServerProcess(checkpoint("smolvlm"), "--no-page", *flags) as server:
        assert [model.id for model in server.client.models.list()] == [server.name, "a", "b"]
        assert said(server, "a") != said(server, "b")


def test_mistakes_show_before_the_weights_load(checkpoint, adapters, monkeypatch):
    monkeypatch.delattr("mm_models.serving.app.sharded_model")
    base = checkpoint("smolvlm")
    for model, given, cause in [
        (base, {"base": adapters["a"]}, "a name of its own"),
        (base, {"a": base}, "not an adapter"),
        (checkpoint("mllama"), adapters, "was trained on"),
        (adapters["b"], adapters, "their base model"),
    ]:
        with pytest.raises(InputError, match=cause):
            mm_models.create_app(model, name="base", adapters=given, page=False)
    for pairs in (["folder"], ["=folder"], ["a=one", "a=two"]):
        with pytest.raises(InputError, match="`adapters`"):
            named_adapters(pairs)
