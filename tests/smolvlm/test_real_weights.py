"""The one trained model that can be downloaded, against transformers' own Idefics3."""

import pytest
import torch
from PIL import Image, ImageDraw
from skimage import data
from torch.testing import assert_close
from transformers import (
    AutoModelForCausalLM,
    AutoProcessor,
    Idefics3ForConditionalGeneration,
    Idefics3Processor,
    pipeline,
)

from mm_models import optimize
from mm_models.hub.defaults import DEFAULT_MODEL
from tests.conversations import ENCODE, assistant, user
from tests.processes import command
from tests.sweeps import sweep

pytestmark = [pytest.mark.real_weights, pytest.mark.slow]

CAT, COFFEE = Image.fromarray(data.chelsea()), Image.fromarray(data.coffee())
GREEDY = {"do_sample": False, "max_new_tokens": 32, "output_logits": True, "return_dict_in_generate": True}
CASES = {
    "text only": ([user("Tell me a short story about a lighthouse.")], 512),
    "one tile": ([user(CAT, "Describe this picture in detail.")], 512),
    "many tiles": ([user(COFFEE, "Describe this picture in detail.")], 1024),
    "two pictures": ([user(CAT, "and", COFFEE, "Describe both pictures in detail.")], 512),
    "two turns": ([user(CAT, "What is this?"), assistant("A cat."), user("Describe it in detail.")], 512),
}
SIZES = [((451, 300), 2048), ((300, 451), 1536), ((900, 31), 2048), ((640, 481), 700)]


@pytest.fixture(scope="module")
def ours():
    return AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32), AutoProcessor.from_pretrained(
        DEFAULT_MODEL
    )


@pytest.fixture(scope="module")
def theirs():
    model = Idefics3ForConditionalGeneration.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    return model, Idefics3Processor.from_pretrained(DEFAULT_MODEL, backend="pil")


def their_inputs(processor, messages, longest_edge):
    images = [part["image"] for turn in messages for part in turn["content"] if part["type"] == "image"]
    text = processor.apply_chat_template(messages, add_generation_prompt=True)
    return processor(text=text, images=images or None, size={"longest_edge": longest_edge}, return_tensors="pt")


@pytest.mark.parametrize("case", sweep(CASES, "two turns"))
def test_ids_logits_and_tokens_equal_transformers(ours, theirs, case):
    messages, edge = CASES[case]
    found = ours[0].generate(**ours[1].apply_chat_template(messages, longest_edge=edge, **ENCODE), **GREEDY)
    wanted = theirs[0].generate(**their_inputs(theirs[1], messages, edge), **GREEDY)
    assert torch.equal(found.sequences, wanted.sequences)
    assert_close(found.logits[0], wanted.logits[0], atol=1e-3, rtol=0)


@pytest.mark.parametrize(("size", "edge"), [*SIZES, pytest.param((77, 77), 4096, marks=pytest.mark.exhaustive)])
def test_tiles_equal_transformers(ours, theirs, size, edge):
    messages = [user(CAT.resize(size), "Hi")]
    found, wanted = (
        ours[1].apply_chat_template(messages, longest_edge=edge, **ENCODE),
        their_inputs(theirs[1], messages, edge),
    )
    assert torch.equal(found["input_ids"], wanted["input_ids"])
    assert_close(found["pixel_values"], wanted["pixel_values"])


@pytest.mark.exhaustive  # test_families.py has it on the tiny checkpoints
def test_each_row_of_a_mixed_batch_equals_its_single_run(ours):
    model, processor = ours
    rows = [CASES[case][0] for case in ("text only", "one tile", "two pictures")]
    together = model.generate(**processor.apply_chat_template(rows, longest_edge=512, **ENCODE), **GREEDY)
    for row, messages in enumerate(rows):
        alone = model.generate(**processor.apply_chat_template(messages, longest_edge=512, **ENCODE), **GREEDY)
        steps = len(alone.logits)
        assert_close(torch.stack(together.logits)[:steps, row], torch.cat(alone.logits), atol=1e-3, rtol=0)
        assert torch.equal(together.sequences[row, -len(together.logits) :][:steps], alone.sequences[0, -steps:])


@pytest.mark.exhaustive  # tests/cli has the processor's settings on a tiny checkpoint
def test_ask_reads_a_small_pictures_number_on_a_cpu(tmp_path, capsys):
    picture = Image.new("RGB", (500, 120), "white")
    ImageDraw.Draw(picture).text((20, 30), "Invoice 48213", fill="black", font_size=48)
    picture.save(tmp_path / "invoice.png")
    command("ask", "What is the invoice's number?", tmp_path / "invoice.png", "--device", "cpu")
    assert "48213" in capsys.readouterr().out


@pytest.mark.exhaustive
def test_the_default_pipeline_describes_a_photo_also_when_optimized():
    captioner = pipeline("image-to-text", dtype=torch.float32, longest_edge=512, max_new_tokens=32)
    caption = captioner(CAT)
    assert "cat" in caption[0]["generated_text"].lower()
    optimize(captioner.model)
    assert captioner(CAT) == caption
