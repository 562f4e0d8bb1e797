import pytest
import torch
from PIL import Image
from transformers import pipeline

from mm_models.generation.answers import CAPTION_PROMPT
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, SMALL, TALL, WIDE, user

FAST = {"bagel": {"num_inference_steps": 2}}


def answer(tiny, name, messages):
    model, processor = tiny(name)
    sequence = model.generate(**processor.apply_chat_template(messages, **ENCODE), **GREEDY)
    return processor.decode(sequence[0, -6:], skip_special_tokens=True)


def seeds(*numbers):
    return [torch.Generator().manual_seed(number) for number in numbers]


@pytest.mark.parametrize("name", FAMILIES)
def test_image_to_text_captions_paths_and_lists(checkpoint, tiny, tmp_path, name):
    captioner = pipeline("image-to-text", model=str(checkpoint(name)), dtype=torch.float32)
    WIDE.save(tmp_path / "photo.png")
    caption = answer(tiny, name, [user(WIDE, CAPTION_PROMPT)]).strip()
    assert captioner(str(tmp_path / "photo.png"), **GREEDY) == [{"generated_text": caption}]
    found = captioner([tmp_path / "photo.png", TALL, SMALL], prompt="Why?", batch_size=2, generate_kwargs=GREEDY)
    assert found == [[{"generated_text": answer(tiny, name, [user(p, "Why?")]).strip()}] for p in (WIDE, TALL, SMALL)]


def test_image_to_text_takes_settings_prompts_and_iterators(tiny):
    model, processor = tiny("smolvlm")
    captioner = pipeline("image-to-text", model=model, processor=processor, prompt="Why?", batch_size=2, **GREEDY)
    assert list(captioner(iter([WIDE, TALL]))) == captioner([WIDE, TALL], prompt=["Why?", "Why?"])
    assert captioner(WIDE, longest_edge=32) != captioner(WIDE)
    assert len(captioner(WIDE, num_beams=2, num_return_sequences=2)) == 2
    assert captioner([]) == []
    with pytest.raises(FileNotFoundError, match="absent"):
        captioner("absent.png")
    with pytest.raises(ValueError, match="promt"):
        captioner(WIDE, promt="Why?")


@pytest.mark.parametrize("name", FAMILIES)
def test_image_text_to_text_answers_chats_in_batches(checkpoint, tiny, name):
    chat = pipeline("image-text-to-text", model=str(checkpoint(name)), dtype=torch.float32)
    found = chat(text=MIXED, batch_size=3, generate_kwargs=dict(GREEDY))  # 5.17 writes into it
    assert [records[0]["generated_text"][-1]["content"] for records in found] == [answer(tiny, name, m) for m in MIXED]
    prompt = chat.processor.apply_chat_template(MIXED[1], add_generation_prompt=True)
    (record,) = chat(WIDE, text=prompt, return_full_text=False, generate_kwargs=dict(GREEDY))
    assert record["generated_text"] == answer(tiny, name, MIXED[1])


@pytest.mark.parametrize("name", DRAWING)
def test_text_to_image_gives_each_prompt_its_own_picture(checkpoint, name):
    painter = pipeline("text-to-image", model=str(checkpoint(name)), dtype=torch.float32, **FAST.get(name, {}))
    pear = painter("a pear", generator=seeds(2)[0])
    assert isinstance(pear, Image.Image)
    pairs = painter(["a fig", "a pear"], num_images_per_prompt=2, generator=seeds(0, 1, 2, 3))
    assert [len(pair) for pair in pairs] == [2, 2]
    assert torch.tensor(list(pairs[1][0].tobytes())).sub(torch.tensor(list(pear.tobytes()))).abs().max() <= 1


@pytest.mark.parametrize("name", EDITING)
def test_image_to_image_depends_on_the_picture(checkpoint, name):
    editor = pipeline("image-to-image", model=str(checkpoint(name)), dtype=torch.float32, **FAST.get(name, {}))
    first, second = (editor(p, prompt="make it red", generator=seeds(0)) for p in (SMALL, SMALL.rotate(90)))
    assert first.size == second.size
    assert first.tobytes() != second.tobytes()
    with pytest.raises(ValueError, match="prompt="):
        editor(SMALL)


def test_a_pipeline_that_cannot_draw_or_edit_names_those_that_can(checkpoint):
    with pytest.raises(ValueError, match=r"cannot draw.*BAGEL"):
        pipeline("text-to-image", model=str(checkpoint("smolvlm")))
    with pytest.raises(ValueError, match=r"cannot edit.*BAGEL"):
        pipeline("image-to-image", model=str(checkpoint("janus_pro_hf")))(SMALL, prompt="make it red")
