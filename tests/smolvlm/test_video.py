import base64
import io
import json

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoProcessor, pipeline
from transformers.video_utils import VideoMetadata

import mm_models
from mm_models.errors import InputError
from mm_models.processing.video import VideoPart, sample_indices
from mm_models.processing.video_file import VideoFile, open_video
from mm_models.smolvlm.video_prompt import in_words
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, user
from tests.processes import command
from tests.videos import about, numbered, write_video

FRAME = "<fake_token_around_image><global-img>" + "<image>" * 4 + "<fake_token_around_image>"


@pytest.fixture(scope="module")
def clip(tmp_path_factory):
    return write_video(tmp_path_factory.mktemp("video") / "clip.mp4", 32)  # 3.2 seconds


@pytest.fixture
def processor(tiny):
    return tiny("smolvlm2")[1]


def frames_of(path, indices):
    with open_video(path) as video:
        return list(video.frames(indices))


def prompt(processor, messages, **keywords):
    return processor.decode(processor.apply_chat_template(messages, **ENCODE, **keywords)["input_ids"][0])


def test_a_video_gets_the_published_prompt(processor, clip):
    assert prompt(processor, about(clip)) == (
        "<|im_start|>User: You are provided the following series of three frames from a 0:00:03 [H:MM:SS] video.\n"
        f"\nFrame from 00:00:{FRAME}\nFrame from 00:01:{FRAME}\nFrame from 00:03:{FRAME}"
        "\n\nWhat happens?<end_of_utterance>\nAssistant:"
    )
    metadata = {"fps": 10, "duration": 3725.9, "frames_indices": [0, 37000]}
    written = prompt(processor, about([numbered(0), numbered(1)], video_metadata=metadata))
    assert "two frames from a 1:02:05 " in written
    assert "Frame from 61:40:" in written
    words = ["thirteen", "forty", "sixty-four", "two hundred", "one hundred and one", "one thousand, one hundred"]
    assert list(map(in_words, (13, 40, 64, 200, 101, 1100))) == words


@pytest.mark.parametrize(
    ("total", "rate", "num_frames", "wanted"),
    [(5, 25, 64, [0]), (95, 30, 64, [0, 47, 94]), (300, 30, 4, [30, 110, 190, 270]), (180, 30, 4, [0, 59, 119, 179])],
)
def test_frames_are_chosen_by_the_authors_rule(total, rate, num_frames, wanted):
    assert sample_indices(VideoPart(num_frames=num_frames, fps=1), total, rate, total / rate) == wanted


@given(st.integers(1, 10**6), st.floats(0.01, 240), st.integers(1, 300), st.none() | st.floats(0.001, 1e300))
def test_chosen_frames_exist_and_are_in_order(total, rate, num_frames, fps):
    indices = sample_indices(VideoPart(num_frames=num_frames, fps=fps), total, rate, total / rate)
    assert 1 <= len(indices) <= num_frames
    assert indices == sorted(set(indices))
    assert 0 <= indices[0] <= indices[-1] < total


def test_every_way_to_pass_a_video_gives_the_same_inputs(processor, clip):
    wanted = processor.apply_chat_template(about(clip), **ENCODE)
    url = f"data:video/mp4;base64,{base64.b64encode(clip.read_bytes()).decode()}"
    whole = np.stack(frames_of(clip, range(32)))
    chosen = VideoMetadata(32, 10, duration=3.2, frames_indices=[0, 15, 31])
    parts = [{"type": "video", "path": str(clip)}, {"type": "video_url", "video_url": {"url": url}}]
    calls = [([{"role": "user", "content": [part, "What happens?"]}], {}) for part in parts]
    calls += [(about(source), {}) for source in (clip.read_bytes(), io.BytesIO(clip.read_bytes()))]
    calls += [(about(None), {"videos": [clip], "num_frames": None, "fps": None})]
    calls += [(about(torch.from_numpy(whole).permute(0, 3, 1, 2)), {"video_metadata": [{"fps": 10}]})]
    calls += [(about(frames_of(clip, [0, 15, 31])), {"videos_kwargs": {"video_metadata": [[chosen]]}})]
    for messages, keywords in calls:
        assert_close(processor.apply_chat_template(messages, **ENCODE, **keywords), wanted)

    text = processor.apply_chat_template(about(clip), add_generation_prompt=True)
    assert text == "<|im_start|>User: <video>What happens?<end_of_utterance>\nAssistant:"
    assert_close(processor(text=text, videos=[[str(clip)]], return_tensors="pt"), wanted)
    assert_close(processor(text=text, videos=whole[[0, 15, 31]], video_metadata=chosen, return_tensors="pt"), wanted)
    with pytest.raises(InputError, match="places for 1 videos, but 0"):
        processor(text=text)


def test_sampling_options_are_honoured(processor, clip):
    assert "two frames" in prompt(processor, about(clip), num_frames=2)
    assert "six frames" in prompt(processor, about(clip, fps=2))
    assert "thirty-two frames" in prompt(processor, about(clip), do_sample_frames=False, context_length=None)
    assert "eight frames" in prompt(processor, about([numbered(index) for index in range(20)]))
    Image.fromarray(numbered(1)).save(file := io.BytesIO(), "JPEG")
    jpegs = "data:video/jpeg;base64," + ",".join([base64.b64encode(file.getvalue()).decode()] * 4)
    assert "four frames from a 0:00:04" in prompt(processor, about(jpegs))


def test_mistakes_are_refused_before_a_frame_is_decoded(processor, clip, monkeypatch):
    monkeypatch.setattr(VideoFile, "frames", None)
    answer = [{**about(clip)[0], "role": "assistant"}]
    for messages, keywords, cause in [
        (about(clip), {"max_images": 2}, "3 frames are too many"),
        (about(clip, num_frames=0), {}, "`num_frames` must be"),
        (about(clip), {"fps": float("nan")}, "`fps` must be"),
        (about(clip, nframes=2), {}, "Unknown key 'nframes'"),
        ([{"role": "user", "content": [{"type": "image", "image": clip}]}], {}, "seems to be a video"),
        (about([]), {}, "non-empty list"),
        (about(None), {}, "places for 1 videos"),
        ([user("Hi"), *answer], {}, "Only a user message"),
        ([user("Hi")], {"audios": ["a.wav"]}, "no sound"),
    ]:
        with pytest.raises(InputError, match=cause):
            processor.apply_chat_template(messages, **ENCODE, **keywords)


@pytest.mark.parametrize("name", FAMILIES)
def test_other_models_refuse_a_video_unless_frames_are_asked_for(tiny, name, clip):
    _, processor = tiny(name)
    with pytest.raises(InputError, match=r"not trained on video.*`num_frames`"):
        processor.apply_chat_template(about(clip), **ENCODE, fps=1)
    wanted = processor.apply_chat_template([user(*frames_of(clip, [0, 31]), "What happens?")], **ENCODE)
    assert_close(processor.apply_chat_template(about(clip), **ENCODE, num_frames=2), wanted)
    assert_close(processor(text="Hi", videos=[], audios=[]), processor(text="Hi"))


def test_every_route_gives_the_same_answer(tiny, checkpoint, clip, capsys, monkeypatch):
    model, processor = tiny("smolvlm2")
    inputs = processor.apply_chat_template(about(clip), **ENCODE)
    wanted = processor.decode_answer(model.generate(**inputs, max_new_tokens=6)[0, -6:]).strip()
    with mm_models.Engine(model, processor) as engine:
        assert engine.submit(about(clip), max_new_tokens=6).result().text == wanted
    chatting = pipeline("image-text-to-text", model=model, processor=processor)
    assert chatting(about(str(clip)), max_new_tokens=6, return_full_text=False)[0]["generated_text"].strip() == wanted
    command("ask", "What happens?", clip, "--model", checkpoint("smolvlm2"), "--max-new-tokens", 6)
    assert capsys.readouterr().out == f"{wanted}\n"
    chat = mm_models.Chat(model, processor, max_new_tokens=6)
    assert chat.ask("What happens?", [clip]) == wanted
    monkeypatch.setattr(VideoFile, "frames", None)  # later turns decode nothing
    chat.ask("And then?")
    assert chat.last_answer.prompt_tokens > inputs["input_ids"].shape[1]


def test_the_type_is_ours_and_saves_as_transformers_reads_it(checkpoint, load, clip, tmp_path):
    model, processor = load("smolvlm2")
    assert type(AutoModel.from_pretrained(checkpoint("smolvlm2"))) is type(model.model)
    assert type(AutoConfig.from_pretrained(checkpoint("smolvlm2"))) is type(model.config)
    assert model.config.pad_token_id == processor.tokenizer.pad_token_id
    model.save_pretrained(tmp_path)
    processor.video_processor.num_frames = 2
    processor.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "preprocessor_config.json").read_text())["video_sampling"]["max_frames"] == 2
    assert json.loads((tmp_path / "config.json").read_text())["architectures"] == ["SmolVLMForConditionalGeneration"]

    inputs = AutoProcessor.from_pretrained(tmp_path).apply_chat_template(about(clip), **ENCODE)
    assert inputs["pixel_values"].shape[1] == 2
    stock = transformers.SmolVLMForConditionalGeneration.from_pretrained(tmp_path)
    wanted = stock(input_ids=inputs["input_ids"], pixel_values=inputs["pixel_values"]).logits
    assert_close(mm_models.load(tmp_path)[0](**inputs).logits, wanted)
    with pytest.raises(InputError, match=r"transformers\.SmolVLMProcessor"):
        stock.generate(**inputs)


def test_a_processor_that_transformers_5_saved_keeps_its_sampling(processor, tmp_path):
    processor.save_pretrained(tmp_path)
    images = json.loads((tmp_path / "preprocessor_config.json").read_text())
    sampling = images.pop("video_sampling") | {"max_frames": 5}
    nested = {"image_seq_len": 4, "image_processor": images, "video_processor": {"video_sampling": sampling}}
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps(nested))
    assert AutoProcessor.from_pretrained(tmp_path).settings.num_frames == 5
    AutoProcessor.from_pretrained(tmp_path, num_frames=3).save_pretrained(tmp_path)
    saved = json.loads((tmp_path / "processor_config.json").read_text())
    assert saved["video_processor"]["video_sampling"]["max_frames"] == 3
