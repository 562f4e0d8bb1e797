"""Videos in a request's `video_url` parts."""

import base64
from io import BytesIO

import openai
import pytest

from mm_models import Engine
from tests.conversations import SMALL
from tests.serving.servers import user
from tests.serving.test_answers import texts
from tests.videos import about, write_video

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4").read_bytes()


def as_url(content, kind="mp4"):
    return f"data:video/{kind};base64,{base64.b64encode(content).decode()}"


def ask(server, *urls, **sampling):
    message = user("What happens?")
    message["content"][:0] = [{"type": "video_url", "video_url": {"url": url}} for url in urls]
    options = {"media_io_kwargs": {"video": sampling}}
    return server.chat(messages=[message], temperature=0, max_tokens=5, extra_body=options)


@pytest.mark.parametrize(
    ("name", "keywords"), [("smolvlm2", {}), pytest.param("mllama", {"num_frames": 3}, marks=pytest.mark.exhaustive)]
)
def test_a_video_is_answered_as_by_the_engine(served, tiny, clip, name, keywords):
    SMALL.save(file := BytesIO(), "JPEG")
    frames = as_url(file.getvalue(), "jpeg") + f",{base64.b64encode(file.getvalue()).decode()}" * 2
    model, processor = tiny(name)
    with Engine(model, processor.changed(keywords)) as engine:
        for url, sampling in [(as_url(clip), {}), (as_url(clip), {"num_frames": 2}), (frames, {"fps": 2})]:
            wanted = engine.submit(about(url, **sampling), max_new_tokens=5, do_sample=False).result()
            found = ask(served(name, **keywords), url, **sampling)
            assert (texts(found), found.usage.prompt_tokens) == ([wanted.text], wanted.prompt_tokens)


def test_a_bad_video_is_refused_by_its_field(served, clip, tmp_path):
    own = write_video(tmp_path / "own.ts")
    for urls, sampling, complaint in [
        ([as_url(clip[:-300])], {}, "cut short"),
        ([as_url(f"#EXTM3U\n#EXTINF:3,\n{own}\n".encode())], {}, "playlist"),
        ([own.as_uri()], {}, "cannot name a local file"),
        ([f"data:video/jpeg;base64,{own}"], {}, "base64"),
        (["data:video/jpeg;base64," + "," * 20_000], {}, "10,000 frames at most"),
        ([as_url(clip)] * 5, {}, "5 videos, but the limit is 4"),
        ([as_url(clip)], {"num_frames": 9}, "9 frames, but the limit is 8"),
    ]:
        with pytest.raises(openai.BadRequestError, match=complaint) as refusal:
            ask(served("smolvlm2"), *urls, **sampling)
        assert refusal.value.param == "messages[0].content[0].video_url"


@pytest.mark.exhaustive
def test_frames_as_pictures_need_the_servers_consent_and_count_as_pictures(served, clip):
    with pytest.raises(openai.BadRequestError, match="not trained on video"):
        ask(served("smolvlm"), as_url(clip), num_frames=2)
    limited = served("smolvlm", num_frames=20, max_pixels=10_000)
    with pytest.raises(openai.BadRequestError, match="20 pictures, but the limit is 16"):
        ask(limited, as_url(clip))
    with pytest.raises(openai.BadRequestError, match="10,240 pixels"):
        ask(limited, as_url(clip), num_frames=4)
    assert ask(limited, as_url(clip), num_frames=3).choices
