"""Drawing and editing, through OpenAI's own client."""

import base64
import io
import json
from functools import partial

import numpy as np
import openai
import pytest
import torch
from PIL import Image

from mm_models.generation.png_record import read_record
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import ENCODE, WIDE, user
from tests.hub.mock_hub import mock_hub
from tests.judging import CASES, ranked
from tests.processes import command, until
from tests.serving.servers import Server, data_url, png
from tests.sweeps import sweep

pytestmark = pytest.mark.slow


def quick(name):
    return {"num_inference_steps": 2} if name == "bagel" else {}


def file_of(entry):
    return io.BytesIO(base64.b64decode(entry.b64_json))


def difference(first, second):
    """The largest one, in levels. A batch may round differently from a single picture."""
    return np.abs(np.asarray(first, int) - np.asarray(second, int)).max()


def drawn(model, processor, parts, seed, **settings):
    inputs = processor.apply_chat_template([user(*parts)], generation_mode="image", **ENCODE)
    return model.generate_images(**inputs, generator=torch.Generator().manual_seed(seed), **settings).images[0]


@pytest.mark.parametrize("name", DRAWING)
def test_each_picture_is_that_of_its_seed(served, tiny, name):
    settings = quick(name) | {"guidance_scale": 2.0}
    result = served(name).client.images.generate(prompt="a pear", n=2, extra_body={"seed": 5, **settings})
    for seed, entry in zip((5, 6), result.data, strict=True):
        assert difference(Image.open(file_of(entry)), drawn(*tiny(name), ["a pear"], seed, **settings)) <= 1
        assert entry.seed == read_record(file_of(entry)).seed == seed


@pytest.mark.parametrize("name", EDITING)
def test_an_edit_is_the_same_as_a_form_and_as_json(served, tiny, name):
    server, fields = served(name), {"seed": 3, **quick(name)}
    edited = server.client.images.edit(image=("my photo.png", png(WIDE)), prompt="redder", n=2, extra_body=fields)
    wanted = drawn(*tiny(name), [WIDE, "redder"], 4, **quick(name))
    assert difference(Image.open(file_of(edited.data[1])), wanted) <= 1
    body = {"prompt": "redder", "n": 2, "images": [{"image_url": data_url(WIDE)}], **fields}
    assert json.loads(server.fetch("/v1/images/edits", body)[1])["data"][1]["b64_json"] == edited.data[1].b64_json


@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("bagel", True)))
def test_best_of_returns_the_judges_favourites_among_the_pictures_of_n(served, tiny, name, edits):
    server, fields = served(name), {"seed": 5, **quick(name)}
    ask = partial(server.client.images.edit, image=png(WIDE)) if edits else server.client.images.generate
    every = ask(prompt="a pear", n=3, extra_body=fields).data
    assert [entry.score for entry in every] == [None] * 3
    *best, _ = ranked(tiny(name), [*[WIDE] * edits, "a pear"], [Image.open(file_of(entry)) for entry in every], 5)
    images = server.metric("images_total")
    for wanted, entry in zip(best, ask(prompt="a pear", n=2, extra_body=fields | {"best_of": 3}).data, strict=True):
        wanted.assert_is(Image.open(file_of(entry)), int(entry.seed), float(entry.score))
        assert read_record(file_of(entry)) == read_record(file_of(every[entry.seed - 5]))
    assert server.metric("images_total") == images + 3


def test_best_of_counts_against_the_limits_of_n(served):
    images = served("bagel", max_batch_size=2, max_queue=1, max_pixels=2 * 96 * 80).client.images
    assert images.generate(prompt="a", size="96x80", extra_body={"best_of": 2, **quick("bagel")}).data
    for fields, complaint in [({"best_of": 3, "size": "96x80"}, "3 x 96x80 is over"), ({"best_of": 4}, "best_of is 4")]:
        with pytest.raises(openai.BadRequestError, match=complaint):
            images.generate(prompt="a", extra_body=fields)


def test_the_step_cache_is_off_unless_asked_for(served, tiny):
    images = []
    for asked in ({}, {"step_cache": True}):
        settings = {"num_inference_steps": 12, **asked}
        [entry] = (
            served("bagel").client.images.generate(prompt="a", size="96x80", extra_body={"seed": 1, **settings}).data
        )
        images.append(Image.open(file_of(entry)))
        assert difference(images[-1], drawn(*tiny("bagel"), ["a"], 1, width=96, height=80, **settings)) <= 1
        assert read_record(file_of(entry)).settings == {"width": 96, "height": 80, **settings}
    assert difference(*images) > 1


def test_a_thought_comes_with_its_picture(served):
    server = served("bagel", max_tokens=5)
    [entry] = server.client.images.generate(prompt="a pear", extra_body={"think": True, **quick("bagel")}).data
    assert isinstance(entry.thought, str)
    assert read_record(file_of(entry)).settings["max_think_tokens"] == 5


def test_draw_like_repeats_a_served_picture_whose_record_holds_no_path(served, checkpoint, tmp_path, monkeypatch):
    decoder, folder = checkpoint("chameleon_anole"), checkpoint("chameleon")
    server = served("chameleon", vq_decoder=str(decoder), name="alias", bits=8)
    [entry] = server.client.images.generate(prompt="a pear").data
    (served_file := tmp_path / "served.png").write_bytes(file_of(entry).read())
    record = read_record(served_file)
    assert (record.model, record.vq_decoder, record.bits) == (folder.name, decoder.name, 8)
    monkeypatch.chdir(folder.parent)
    command("draw", f"--like={served_file}", f"--output={tmp_path}/again.png")
    assert difference(Image.open(served_file), Image.open(tmp_path / "again.png")) <= 1


def test_a_picture_records_the_commit_of_a_hub_model(checkpoint, tmp_path):
    with mock_hub(tmp_path) as hub:
        commit = hub.publish("lab/model", checkpoint("janus_pro_hf")).sha
        with Server("lab/model") as server:
            [entry] = server.client.images.generate(prompt="a pear").data
    assert read_record(file_of(entry)).revision == commit


@pytest.mark.parametrize("name", [name for name in FAMILIES if name not in EDITING])
def test_a_model_that_cannot_says_which_can(served, name):
    images = served(name).client.images
    with pytest.raises(openai.BadRequestError, match=r"cannot (draw|edit).*Chameleon \(Anole\) and BAGEL can"):
        images.edit(image=png(WIDE), prompt="redder") if name in DRAWING else images.generate(prompt="a pear")


@pytest.mark.parametrize(
    ("name", "fields", "param"),
    [
        ("janus_pro_hf", {"step_cache": True}, "step_cache"),
        ("bagel", {"top_k": 3}, "top_k"),
        ("bagel", {"size": "63x64"}, "size"),
        ("bagel", {"size": "64x48"}, "size"),
        ("bagel", {"size": "large"}, "size"),
        ("janus_pro_hf", {"size": "16000x16000"}, "size"),
        ("janus_pro_hf", {"size": "512x512"}, "size"),
        ("bagel", {"response_format": "url"}, "response_format"),
        ("bagel", {"best_of": 17}, "best_of"),
        ("bagel", {"best_of": 2, "n": 3}, "best_of"),
        ("bagel", {"style": "vivid"}, "style"),
        ("bagel", {"num_inference_steps": 10**6}, "num_inference_steps"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(served, name, fields, param):
    with pytest.raises(openai.BadRequestError) as refusal:
        served(name).client.images.generate(prompt="a pear", extra_body=fields)
    assert refusal.value.param == param


def test_an_untrained_size_is_refused_with_the_trained_one(served):
    images = served("janus_pro_hf").client.images
    width, height = Image.open(file_of(images.generate(prompt="a pear").data[0])).size
    assert images.generate(prompt="a pear", size=f"{width} x {height}").data
    with pytest.raises(openai.BadRequestError, match=f"draws well is {width}x{height}"):
        images.generate(prompt="a pear", size=f"{2 * width}x{2 * height}")


def test_an_edit_takes_no_mask_and_no_local_file(served, tmp_path):
    server, path = served("bagel"), tmp_path / "photo.png"
    WIDE.save(path)
    with pytest.raises(openai.BadRequestError, match="does not support mask"):
        server.client.images.edit(image=path, mask=path, prompt="redder")
    form = f'--x\r\nContent-Disposition: form-data; name="image"\r\n\r\n{path}\r\n--x--\r\n'.encode()
    for request in (
        (form, {"Content-Type": "multipart/form-data; boundary=x"}),
        ({"prompt": "redder", "images": [{"image_url": str(path)}]},),
    ):
        status, text = server.fetch("/v1/images/edits", *request)
        assert status == 400 and "cannot name a local" in text


@pytest.mark.parametrize("best_of", [None, 3])
def test_a_long_drawing_stops_nothing_and_ends_when_its_client_leaves(served, best_of):
    server, body = served("bagel"), {"prompt": "a pear", "num_inference_steps": 200, "best_of": best_of}
    images, abandoned = server.metric("images_total"), server.metric("abandoned_total")
    with server.held(unless=lambda: len(server.service.engine.core.jobs) > 1):  # it advances only beside the chat
        connection = server.send("/v1/images/generations", body)
        until(lambda: server.metric("waiting") + server.metric("running") > 0)
        assert server.metric("places_taken") == (best_of or 1)
        assert server.fetch("/health")[0] == 200
        assert server.chat(max_tokens=2).usage.completion_tokens
        assert server.metric("images_total") == images
        connection.close()
        server.wait_for(waiting=0, running=0, places_taken=0)
    assert (server.metric("images_total"), server.metric("abandoned_total")) == (images, abandoned + 1)
