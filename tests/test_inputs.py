"""Text and messages as users bring them, for every family."""

import base64
import io

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from mm_models import ConversationCollator
from tests.checkpoints import FAMILIES
from tests.conformance.seeded import picture
from tests.conversations import ENCODE, GREEDY, ONE_PICTURE, SMALL, TWO_PICTURES, WIDE, assistant, message, user

pytestmark = pytest.mark.parametrize("name", FAMILIES)


def encode(processor, messages, **keywords):
    return dict(processor.apply_chat_template(messages, **ENCODE, **keywords))


def control_ids(processor):
    return {index for index, token in processor.tokenizer.added_tokens_decoder.items() if token.special}


def test_control_tokens_in_a_text_stay_text(tiny, name):
    _, processor = tiny(name)
    controls = control_ids(processor)
    text = " ".join(
        processor.tokenizer.convert_ids_to_tokens(
            [processor.image_token_id, *sorted(controls)[:12], *sorted(controls)[-12:]]
        )
    )
    plain, loaded = (encode(processor, [user(SMALL, words)])["input_ids"][0].tolist() for words in ("Hi", text))
    assert [index for index in loaded if index in controls] == [index for index in plain if index in controls]
    assert text in processor.decode(loaded)


@settings(max_examples=15)
@given(words=st.lists(st.text("abc \n<>|é猫", min_size=1).map(lambda text: f"a{text}z"), min_size=4, max_size=4))
def test_exactly_the_answers_are_labelled(tiny, name, words):
    _, processor = tiny(name)
    messages = [user(SMALL, words[0]), assistant(words[1]), user(words[2]), assistant(words[3])]
    labels = ConversationCollator(processor)([{"messages": messages}])["labels"][0]
    runs = "".join(" " if label < 0 else "x" for label in labels).split()
    answers = labels[labels >= 0].split([len(run) for run in runs])
    assert [processor.decode(answer[:-1]).strip() for answer in answers] == words[1::2]
    assert all(int(answer[-1]) in control_ids(processor) for answer in answers)


def test_every_form_of_a_message_gives_the_same_inputs(tiny, name):
    _, processor = tiny(name)
    WIDE.save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    question, wanted = {"type": "text", "text": "What is this?"}, encode(processor, ONE_PICTURE)
    for part in ({"type": "image_url", "image_url": {"url": url}}, {"type": "image", "url": url}):
        assert_close(encode(processor, [{"role": "user", "content": [part, question]}]), wanted)
    assert_close(encode(processor, [{"role": "user", "content": [{"type": "image"}, question]}], images=[WIDE]), wanted)
    assert_close(encode(processor, [{"role": "user", "content": "Hi"}]), encode(processor, [user("Hi")]))


def test_the_low_level_call_reads_the_template_back(tiny, name):
    _, processor = tiny(name)
    prompt = processor.apply_chat_template(ONE_PICTURE, add_generation_prompt=True)
    assert_close(dict(processor(text=prompt, images=WIDE, return_tensors="pt")), encode(processor, ONE_PICTURE))
    with pytest.raises(ValueError, match="places for 1 pictures, but 2"):
        processor(text=prompt, images=[WIDE, WIDE])


@pytest.mark.parametrize(
    ("messages", "keywords", "named"),
    [
        ([{"role": "user", "content": [{"type": "imgae", "image": SMALL}]}], {}, "imgae"),
        ([{"role": "user", "content": [{"type": "image", "imag": SMALL}]}], {}, "imag"),
        ([{"role": "usr", "content": "Hi"}], {}, "usr"),
        ([{"role": "user", "contents": "Hi"}], {}, "contents"),
        ([user("Hi")], {"imges": [SMALL]}, "imges"),
        ([user("Hi")], {"generation_mode": "picture"}, "picture"),
        ([user("Hi")], {"images": [SMALL]}, "places for 0 pictures"),
    ],
)
def test_a_misspelling_is_named(tiny, name, messages, keywords, named):
    with pytest.raises((ValueError, TypeError), match=named):
        encode(tiny(name)[1], messages, **keywords)


def test_a_system_message_comes_before_the_first_user_text(tiny, name):
    _, processor = tiny(name)
    prompt = processor.decode(encode(processor, [message("system", "Be brief."), *TWO_PICTURES])["input_ids"][0])
    assert 0 <= prompt.index("Be brief.") < prompt.index("And this?")


@pytest.mark.parametrize("size", ["1x1", "5x3", "1x5000", "5000x1"])
def test_a_picture_of_any_shape_is_read(tiny, name, size):
    model, processor = tiny(name)
    with torch.no_grad():
        assert model(**encode(processor, [user(picture(f"odd:{size}"), "Hi")])).logits.isfinite().all()


def test_a_sideways_or_transparent_picture_equals_the_clean_one(tiny, tmp_path, name):
    _, processor = tiny(name)
    exif = Image.Exif()
    exif[0x0112] = 6
    WIDE.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "sideways.png", exif=exif)
    assert_close(encode(processor, [user(Image.open(tmp_path / "sideways.png"))]), encode(processor, [user(WIDE)]))
    assert_close(
        *(encode(processor, [user(Image.new(mode, (9, 9), c))]) for mode, c in (("RGBA", 0), ("RGB", "white")))
    )


def test_a_prompt_beyond_the_context_is_refused_with_both_numbers(tiny, name):
    model, processor = tiny(name)
    length, limit = encode(processor, ONE_PICTURE)["input_ids"].shape[1], model.config.context_length
    assert processor.settings.context_length == limit
    with pytest.raises(ValueError, match=f"{length} tokens.*context is 5"):
        encode(processor, ONE_PICTURE, context_length=5)
    with pytest.raises(ValueError, match=f"characters.*{limit}"):
        encode(processor, [user("word " * 2_000_000)])
    with pytest.raises(ValueError, match=f"{limit + 1} tokens.*{limit}"):
        model.generate(torch.full((1, limit + 1), 200))


def test_a_harmful_max_length_names_the_row(tiny, name):
    _, processor = tiny(name)
    short, long = [user("a"), assistant("b")], [user("word " * 60, WIDE), assistant("A pear.")]
    rows = [{"messages": short}, {"messages": long}]
    whole = ConversationCollator(processor)(rows)
    first_answer = int((whole["labels"][1] >= 0).long().argmax())
    with pytest.raises(ValueError, match=r"Row 1.*no answer token"):
        ConversationCollator(processor, max_length=first_answer)(rows)
    assert ConversationCollator(processor, max_length=first_answer + 1)(rows)["labels"].shape[1] == first_answer + 1
    slots = (whole["input_ids"][1] == tiny(name)[0].config.image_token_id).nonzero().flatten()
    if len(slots) > 1:
        with pytest.raises(ValueError, match=r"Row 1.*inside a picture"):
            ConversationCollator(processor, max_length=int(slots[-1]))(rows)


def test_image_ids_may_be_labels_and_may_be_penalised(tiny, name):
    model, processor = tiny(name)
    inputs = encode(processor, ONE_PICTURE)
    with torch.no_grad():
        assert model(**inputs, labels=inputs["input_ids"]).loss.isfinite()
    answer = model.generate(**inputs, **GREEDY | {"repetition_penalty": 5.0, "no_repeat_ngram_size": 1})[0, -6:]
    assert not torch.isin(answer, inputs["input_ids"]).any()


def test_an_answer_can_be_continued(tiny, name):
    _, processor = tiny(name)
    prompt = processor.apply_chat_template([*ONE_PICTURE, assistant("It is a")], continue_final_message=True)
    assert prompt.endswith("It is a")


def test_an_answer_shows_a_new_special_token_and_no_published_one(load, name):
    _, processor = load(name)
    published = sorted(control_ids(processor))
    processor.tokenizer.add_tokens(["<ripe>"], special_tokens=True)
    words = processor.tokenizer.encode(" A <ripe> pear ", add_special_tokens=False)
    assert processor.decode_answer([*published, *words, *published]) == " A <ripe> pear "
