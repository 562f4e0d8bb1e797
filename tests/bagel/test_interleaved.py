import numpy as np
import pytest
import torch

from mm_models.errors import InputError
from tests.conversations import ENCODE, SMALL, assistant, user

QUICK = {"num_inference_steps": 2, "height": 80, "width": 80}
STORY = [user("a story")]


def encoded(processor, messages, **options):
    return processor.apply_chat_template(messages, generation_mode="image", **ENCODE, **options)


def answer(pair, inputs, script, **options):
    """The model writes the script's items, which are texts or the config's names of tokens."""
    model, processor = pair
    spelt = (getattr(model.config, item, None) or processor.tokenizer.encode(item) for item in script)
    left = iter([token for tokens in spelt for token in (tokens if isinstance(tokens, list) else [tokens])])

    def steer(_, scores):
        return torch.full_like(scores, -1e9).index_fill(1, torch.tensor(next(left)), 0)

    options = {"generator": torch.Generator().manual_seed(0), "image_options": QUICK} | options
    (parts,) = model.generate_interleaved(**inputs, processor=processor, logits_processor=[steer], **options)
    return parts


def kinds(parts):
    return [part.get("text", "picture") for part in parts]


END, OPEN = "eos_token_id", "block_start_token_id"


def test_the_first_picture_is_that_of_think_mode_and_the_next_an_edit_of_the_whole_answer(tiny):
    model, processor = pair = tiny("bagel")
    inputs, generator = encoded(processor, STORY, think=True), torch.Generator().manual_seed(0)
    thinking = {"think": True, "processor": processor, "max_think_tokens": 3}
    first = model.generate_images(**inputs, generator=generator, **thinking, **QUICK)
    so_far = [*STORY, assistant(first.thoughts[0], first.images[0], "Then")]
    second = model.generate_images(**encoded(processor, so_far, think=True), generator=generator, **QUICK)
    parts = answer(pair, inputs, [first.thoughts[0], END, "Then", END, END], min_images=2)
    assert (kinds(parts), parts.finish_reason) == ([first.thoughts[0], "picture", "Then", "picture"], "stop")
    for part, wanted in zip(parts[1::2], (first, second), strict=True):
        # One prefill or two: the sums are rounded in another order.
        assert np.abs(np.asarray(part["image"], int) - wanted.images[0]).max() <= 1


@pytest.mark.parametrize(
    ("script", "wanted"),
    [
        (["One", END, "a"], ["One"]),
        (["One", END, OPEN, "Two", OPEN, "Three", END, END], ["One", "picture", "Two", "picture", "Three"]),
        ([OPEN, END], ["picture"]),
    ],
)
def test_the_model_opens_pictures_itself(tiny, script, wanted):
    inputs = tiny("bagel")[1].apply_chat_template(STORY, **ENCODE)
    parts = answer(tiny("bagel"), inputs, script, min_images=0)
    assert (kinds(parts), parts.finish_reason) == (wanted, "stop")


def test_a_picture_is_begun_only_if_all_of_it_fits(tiny):
    processor = tiny("bagel")[1]
    inputs = encoded(processor, STORY)
    whole = encoded(processor, [*STORY, assistant("One", SMALL.resize((80, 80)))])
    room = whole["input_ids"].shape[1] - inputs["input_ids"].shape[1]
    for tokens, wanted in ((room - 1, ["One"]), (room, ["One", "picture"]), (room + 2, ["One", "picture", "a"])):
        parts = answer(tiny("bagel"), inputs, ["One", END, "a", "a"], max_new_tokens=tokens)
        assert (kinds(parts), parts.finish_reason) == (wanted, "length")


def test_each_row_of_a_batch_is_answered_as_alone_and_begins_as_generate_does(tiny):
    model, processor = tiny("bagel")
    prompts = [STORY, [user(SMALL, "And then?")]]

    def parts_of(rows, seeds):
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        torch.manual_seed(0)  # of the source picture's posterior, as the text reads it
        return model.generate_interleaved(
            **encoded(processor, rows, padding=True),
            processor=processor,
            max_new_tokens=5,
            generator=generators,
        )

    together = parts_of(prompts, [1, 2])
    assert together == parts_of(prompts[:1], [1]) + parts_of(prompts[1:], [2])
    written = model.generate(**processor.apply_chat_template(STORY, **ENCODE), max_new_tokens=4)
    assert kinds(together[0]) == [processor.decode_answer(written[0, -4:])]


def test_pictures_that_were_encoded_only_to_be_looked_at_are_refused(tiny):
    inputs = tiny("bagel")[1].apply_chat_template([user(SMALL, "And then?")], **ENCODE)
    with pytest.raises(InputError, match='generation_mode="image"'):
        answer(tiny("bagel"), inputs, [])
