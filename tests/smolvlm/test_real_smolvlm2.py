"""The trained SmolVLM2 against transformers' own classes.

Its SmolVLMProcessor needs torchvision and num2words. Idefics3's writes the same prompt for pictures without them.
"""

import av
import pytest
import torch
from PIL import Image
from skimage import data
from torch.testing import assert_close
from transformers import (
    AutoModelForImageTextToText,
    AutoProcessor,
    AutoTokenizer,
    Idefics3Processor,
    SmolVLMForConditionalGeneration,
    SmolVLMImageProcessorPil,
)

from tests.conversations import ENCODE, user
from tests.videos import about

pytestmark = [pytest.mark.real_weights, pytest.mark.slow, pytest.mark.exhaustive]

NAME = "HuggingFaceTB/SmolVLM2-256M-Video-Instruct"
GREEDY = {"do_sample": False, "max_new_tokens": 16, "output_logits": True, "return_dict_in_generate": True}


@pytest.fixture(scope="module")
def compare():
    ours, processor = AutoModelForImageTextToText.from_pretrained(NAME), AutoProcessor.from_pretrained(NAME)
    theirs = SmolVLMForConditionalGeneration.from_pretrained(NAME)
    parts = SmolVLMImageProcessorPil.from_pretrained(NAME), AutoTokenizer.from_pretrained(NAME)
    their_processor = Idefics3Processor(*parts, image_seq_len=64)

    def compare(messages, text, images, **settings):
        inputs = processor.apply_chat_template(messages, **ENCODE, **settings)
        settings.setdefault("do_image_splitting", "size" in settings)
        prompt = f"<|im_start|>User:{text}<end_of_utterance>\nAssistant:"
        their_inputs = their_processor(text=prompt, images=images, return_tensors="pt", **settings)
        assert_close(inputs["pixel_values"], their_inputs["pixel_values"])
        found, wanted = ours.generate(**inputs, **GREEDY), theirs.generate(**their_inputs, **GREEDY, use_cache=True)
        assert torch.equal(found.sequences, wanted.sequences)
        assert_close(found.logits, wanted.logits, atol=1e-3, rtol=0)

    return compare


def test_a_picture_equals_transformers(compare):
    cat = Image.fromarray(data.chelsea()[:200])
    compare([user(cat, "Describe it.")], "<image>Describe it.", [cat], size={"longest_edge": 1024})


def test_a_video_equals_transformers(compare, tmp_path):
    with av.open(str(tmp_path / "pan.mp4"), "w") as container:
        stream = container.add_stream("libx264", 10, width=320, height=240)
        for index in range(22):
            view = Image.fromarray(data.astronaut()).crop((4 * index, 0, 4 * index + 320, 240))
            container.mux(stream.encode(av.VideoFrame.from_image(view)))
        container.mux(stream.encode())
    with av.open(str(tmp_path / "pan.mp4")) as container:
        first, *_, last = (frame.to_image() for frame in container.decode())
    text = (
        " You are provided the following series of two frames from a 0:00:02 [H:MM:SS] video.\n"
        "\nFrame from 00:00:<image>\nFrame from 00:02:<image>\n\nWhat happens?"
    )
    compare(about(tmp_path / "pan.mp4"), text, [first, last])
