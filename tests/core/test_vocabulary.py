"""New words, and heads that are tied to the embedding."""

import copy

import pytest
import torch
from torch.testing import assert_close
from transformers import AutoModelForCausalLM, AutoProcessor, Idefics3ForConditionalGeneration

from mm_models import ConversationCollator
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, ONE_PICTURE, SMALL, assistant, user

NAMES = [*FAMILIES, "molmo_d", "molmo_e"]
WORD, QUESTION = "zorblax", [user(SMALL, "Who?")]


def with_new_word(load, name):
    """The word is the first token for which the published head has no row."""
    model, processor = load(name)
    processor = processor.changed({"max_crops": 1}) if name.startswith("molmo") else processor
    unused = model.lm_head.out_features - len(processor.tokenizer)
    processor.tokenizer.add_tokens([*(f"filler{index}" for index in range(unused)), WORD])
    return model, processor, ConversationCollator(processor)([{"messages": [*QUESTION, assistant(WORD)]}])


@pytest.mark.parametrize("name", NAMES)
def test_a_new_word_trains_is_generated_saves_and_loads(load, tmp_path, name):
    model, processor, batch = with_new_word(load, name)
    classes, inputs = model.lm_head.out_features, processor.apply_chat_template(QUESTION, **ENCODE)
    before = model(**inputs).logits
    model.resize_token_embeddings(len(processor.tokenizer))
    assert_close(model(**inputs).logits[..., :classes], before)

    optimizer = torch.optim.Adam(model.lm_head.parameters(), lr=0.05)
    model.model.requires_grad_(False)
    for _ in range(12):
        optimizer.zero_grad()
        model(**batch).loss.backward()
        optimizer.step()
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    again, processor = AutoModelForCausalLM.from_pretrained(tmp_path), AutoProcessor.from_pretrained(tmp_path)
    assert_close(again(**inputs).logits, model(**inputs).logits)
    answer = again.generate(**inputs, do_sample=False, max_new_tokens=3)[0, inputs["input_ids"].shape[1] :]
    assert processor.decode_answer(answer).strip() == WORD
    with pytest.raises(ValueError, match="no pixel_values"):
        again(inputs["input_ids"])


@pytest.mark.parametrize("name", ["mllama", "molmo_d"])
def test_a_new_word_that_the_head_lacks_is_refused(load, name):
    model, _, batch = with_new_word(load, name)
    with pytest.raises(ValueError, match="resize_token_embeddings"):
        model(**batch)


def test_a_grown_head_never_writes_an_image_token(load):
    model, processor = load("mllama")
    model.resize_token_embeddings(len(processor.tokenizer) + 1, pad_to_multiple_of=64)
    assert model.lm_head.out_features % 64 == 0
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    scores = model.generate(**inputs, **GREEDY, output_scores=True, return_dict_in_generate=True).scores
    assert scores[0][0, model.config.image_token_id] == -torch.inf


@pytest.mark.parametrize("name", NAMES)
@torch.no_grad()
def test_a_tied_head_is_the_embedding_also_after_saving_and_resizing(tiny, tmp_path, name):
    untied, processor = tiny(name)
    config = copy.deepcopy(untied.config)
    config.tie_word_embeddings = True
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    model, inputs = AutoModelForCausalLM.from_pretrained(tmp_path), processor.apply_chat_template(QUESTION, **ENCODE)
    for classes in (untied.lm_head.out_features, untied.lm_head.out_features + 9):
        model.resize_token_embeddings(classes)
        assert model.lm_head.weight is model.get_input_embeddings().weight
        wanted = model.model(**inputs).last_hidden_state @ model.get_input_embeddings().weight[:classes].T
        assert_close(model(**inputs).logits, wanted)


@torch.no_grad()
def test_a_tied_checkpoint_of_transformers_gives_its_logits(checkpoint, tmp_path):
    config = Idefics3ForConditionalGeneration.config_class.from_pretrained(
        checkpoint("smolvlm"), tie_word_embeddings=True
    )
    stock, ids = Idefics3ForConditionalGeneration(config).eval(), torch.arange(20)[None]
    stock.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path)(ids).logits, stock(ids).logits)
