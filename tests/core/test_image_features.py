import pytest
import torch

from tests.checkpoints import EDITING, FAMILIES
from tests.conversations import ENCODE, MIXED, ONE_PICTURE, SMALL, TALL, WIDE, user


@pytest.mark.parametrize("name", FAMILIES)
@torch.no_grad()
def test_each_pictures_features_are_what_the_decoder_reads(name, tiny):
    model, processor = tiny(name)
    features = model.get_image_features(**processor.apply_chat_template(MIXED, **ENCODE)).pooler_output
    for picture, own in zip((WIDE, TALL, SMALL), features, strict=True):
        inputs = processor.apply_chat_template([user(picture, "What?")], **ENCODE)
        read = []
        with model.model.language_model.register_forward_pre_hook(lambda _, given, read=read: read.extend(given)):
            model(**inputs)
        embeds, step = read[:2]
        slots = model.model.placeholders(inputs["input_ids"], inputs["attention_mask"].bool())
        if name == "molmo_o":
            embeds = embeds - model.get_input_embeddings()(inputs["input_ids"])
        torch.testing.assert_close(own, step.new_vectors if name == "mllama" else embeds[slots], rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("name", FAMILIES)
def test_pixels_alone_give_the_same_or_are_refused(name, tiny):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template([*MIXED[:2], [user(SMALL, "What?")]], **ENCODE)
    if model.model.needs_image_sizes:
        with pytest.raises(ValueError, match="image_sizes"):
            model.get_image_features(inputs["pixel_values"])
    else:
        found = model.model.get_image_features(inputs["pixel_values"], return_dict=False)[-1]
        torch.testing.assert_close(found, model.get_image_features(**inputs).pooler_output)


@pytest.mark.parametrize("name", EDITING)
def test_a_picture_to_edit_has_its_features_once(name, tiny):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, generation_mode="image", **ENCODE)
    assert len(model.get_image_features(**inputs).pooler_output) == 1
