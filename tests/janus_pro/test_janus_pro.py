import pytest
import torch

from tests.conversations import ENCODE, SMALL, assistant, user


def test_the_predecessors_role_names_can_be_chosen(tiny):
    _, processor = tiny("janus_pro_hf")
    prompt = processor.apply_chat_template([user("Hi")], add_generation_prompt=True, plain_role_names=True)
    assert prompt.endswith("\n\nUser: Hi\n\nAssistant:")


def test_the_guidance_meant_for_pictures_does_not_reach_text(tiny):
    assert tiny("janus_pro_hf")[0].generation_config.guidance_scale is None


def test_an_answer_cannot_mix_text_and_a_picture(tiny):
    with pytest.raises(ValueError, match="text or one picture"):
        tiny("janus_pro_hf")[1].apply_chat_template([user("Draw."), assistant("Here:", SMALL)])


def test_all_pictures_of_a_prompt_share_two_prefills_and_one_head_product(load):
    model, processor = load("janus_pro_hf")
    rows = {"decoder": [], "head": []}
    model.model.language_model.register_forward_pre_hook(lambda _, inputs: rows["decoder"].append(len(inputs[0])))
    model.model.generation.head.fc2.register_forward_pre_hook(lambda _, inputs: rows["head"].append(len(inputs[0])))
    inputs = processor.apply_chat_template([user("a pear")], generation_mode="image", **ENCODE)
    model.generate_images(**inputs, num_images_per_prompt=3, generator=torch.Generator().manual_seed(0))
    assert rows == {"decoder": [2] + [6] * 15, "head": [3] * 16}
