"""Text and messages as users bring them, for every family."""

import base64
import io
import json
import pickle
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from threading import Event

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from torch.testing import assert_close

from mm_models import ConversationCollator
from mm_models.integrations.tokenizers import Vocabulary
from mm_models.processing.messages import read_conversation
from mm_models.processing.prompt_format import Request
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


def test_a_new_special_token_is_that_token_in_answers_and_in_questions(load, name):
    _, processor = load(name)
    encode(processor, [user("Hi")])  # tokens may be added after the first use
    processor.tokenizer.add_special_tokens({"extra_special_tokens": ["<ripe>"]}, replace_extra_special_tokens=False)
    processor.tokenizer.add_tokens(["quince"])
    special, word = processor.tokenizer.convert_tokens_to_ids(["<ripe>", "quince"])
    answer = f"A <ripe> quince{processor.image_token}"
    batch = ConversationCollator(processor)([{"messages": [user("A <ripe> quince?"), assistant(answer)]}])
    ids, labels = batch["input_ids"][0].tolist(), batch["labels"][0].tolist()
    assert (ids.count(special), labels.count(special), ids.count(word), labels.count(word)) == (2, 1, 2, 1)
    assert processor.decode_answer([label for label in labels if label >= 0]).strip() == answer


def test_other_users_of_the_tokenizer_change_no_prompt(load, name):
    _, processor = load(name)
    messages = [user(f"Stop {processor.tokenizer.eos_token} here. " * 20)]
    wanted, done = processor.apply_chat_template(messages, tokenize=True), Event()

    def disturb():
        while not done.is_set():
            processor.tokenizer("Some other text", truncation=True, max_length=3)

    with ThreadPoolExecutor(1) as thread:
        disturbing = thread.submit(disturb)
        try:
            found = [processor.apply_chat_template(messages, tokenize=True) for _ in range(40)]
        finally:
            done.set()
        disturbing.result()
    assert found == [wanted] * 40
    # Nor do we change what they share.
    assert not processor.tokenizer.backend_tokenizer.encode_special_tokens
    assert processor.tokenizer.backend_tokenizer.truncation["max_length"] == 3


def test_truncation_from_the_left_keeps_the_end(tiny, checkpoint, tmp_path, name):
    _, processor = tiny(name)
    messages = [user(WIDE, "word " * 30), assistant("Yes."), user(SMALL, "And?")]
    whole, small = encode(processor, messages), encode(processor, [user(SMALL)])
    row = processor.encode(processor.write(read_conversation(messages), Request(add_generation_prompt=True)))
    length = len(row.ids) - row.images[1].start
    type(processor).from_pretrained(checkpoint(name), truncation_side="left").save_pretrained(tmp_path)
    for cut in (
        encode(processor, messages, max_length=length, truncation_side="left"),
        encode(type(processor).from_pretrained(tmp_path), messages, max_length=length, truncation=True),
    ):
        assert_close(cut["input_ids"], whole["input_ids"][:, -length:])
        assert_close(cut["pixel_values"], small["pixel_values"])
    if row.images[1].stop - row.images[1].start > 1:
        with pytest.raises(ValueError, match=f"inside a picture. Use at least {length} "):
            encode(processor, messages, max_length=length - 1, truncation_side="left")


@pytest.mark.parametrize("side", ["left", "right"])
def test_a_huge_prompt_is_cut_before_it_is_tokenised(tiny, monkeypatch, name, side):
    _, processor = tiny(name)
    whole = encode(processor, [user("one two three. " * 20)])["input_ids"]
    lengths, stock = [], Vocabulary.encode
    monkeypatch.setattr(Vocabulary, "encode", lambda self, text: lengths.append(len(text)) or stock(self, text))
    cut = encode(processor, [user("one two three. " * 200_000)], max_length=64, truncation_side=side)["input_ids"]
    assert_close(cut, whole[:, :64] if side == "right" else whole[:, -64:])
    assert sum(lengths) < 50_000


def test_too_many_pictures_are_refused_before_they_are_read(tiny, name):
    _, processor = tiny(name)
    with pytest.raises(ValueError, match=r"10000 pictures.*256 \(max_images\)"):
        encode(processor, [user(*[Path("no-such-file.png")] * 10_000)])
    with pytest.raises(ValueError, match=r"more than \d+ tokens, but the model's context is 50"):
        encode(processor, [user("a b " * 9000), assistant("c"), user("d " * 9000)], context_length=50, max_length=10**6)


def test_harmless_keywords_are_accepted_and_others_refused(tiny, name):
    _, processor = tiny(name)
    harmless = {"videos": None, "audio": [], "load_audio_from_video": False, "tools": None, "documents": None}
    assert_close(encode(processor, ONE_PICTURE, **harmless, do_rescale=True), encode(processor, ONE_PICTURE))
    assert processor(text="Hi", videos=None, common_kwargs={"return_tensors": "pt"})["input_ids"].ndim == 2
    for keywords in ({"videos": ["clip.mp4"]}, {"do_rescale": False}, {"documents": [{"text": "A fact."}]}):
        with pytest.raises(ValueError, match=next(iter(keywords))):
            encode(processor, ONE_PICTURE, **keywords)
    with pytest.raises(ValueError, match="max_length is given twice"):
        processor(text="Hi", max_length=5, text_kwargs={"max_length": 6})


def test_the_image_processor_is_a_view_of_the_settings(load, name, tmp_path):
    _, processor = load(name)
    wanted = encode(processor, ONE_PICTURE)
    assert_close(processor.image_processor(WIDE, return_tensors="pt")["pixel_values"], wanted["pixel_values"])
    processor.image_processor.image_std = [2 * std for std in processor.image_processor.image_std]
    processor.image_processor.save_pretrained(tmp_path)
    for changed in (processor, pickle.loads(pickle.dumps(processor)), type(processor).from_pretrained(tmp_path)):
        assert_close(encode(changed, ONE_PICTURE)["pixel_values"], wanted["pixel_values"] / 2)
    assert json.loads(processor.to_json_string())["image_processor"]["image_std"] == list(processor.settings.image_std)
    with pytest.raises(TypeError, match="sise"):
        processor.image_processor.sise = 5


def test_a_template_string_and_then_the_image_mode_give_the_drawing_prompt(tiny, name):
    _, processor = tiny(name)
    prompt = processor.apply_chat_template([user("a pear")], add_generation_prompt=True)
    if not processor.can_draw:
        with pytest.raises(ValueError, match="cannot draw"):
            processor(text=prompt, generation_mode="image")
        return
    wanted = encode(processor, [user("a pear")], generation_mode="image")
    for text in (
        prompt,
        processor.apply_chat_template([user("a pear")], add_generation_prompt=True, generation_mode="image"),
    ):
        assert_close(dict(processor(text=text, generation_mode="image", return_tensors="pt")), wanted)
