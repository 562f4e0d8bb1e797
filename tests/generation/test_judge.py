import pytest
import torch
from transformers import AutoProcessor

from mm_models import Engine
from mm_models.errors import InputError
from mm_models.generation.answers import MODEL_INPUTS
from mm_models.generation.judge import NO, YES, Question, verdict_tokens, yes_probabilities
from mm_models.hub.defaults import DEFAULT_MODEL
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import SMALL, TALL, assistant, user

QUICK = {"bagel": {"num_inference_steps": 2, "height": 96, "width": 96}}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_score_is_the_share_of_yes_where_the_answers_part(tiny, name):
    model, processor = tiny(name)
    yes, no, _ = verdict_tokens(processor)
    questions = [Question.of([user("a pear")]).about(SMALL), Question.of([user("three <image> plums")]).about(TALL)]
    for question, found in zip(questions, yes_probabilities(model, processor, questions), strict=True):
        encode = MODEL_INPUTS | {"add_generation_prompt": False}
        rows = [processor.apply_chat_template([question, assistant(word)], **encode) for word in (*YES, *NO)]
        ids = [row["input_ids"][0].tolist() for row in rows]
        fork = next(index for index, column in enumerate(zip(ids[0], ids[3], strict=False)) if len(set(column)) > 1)
        with torch.no_grad():
            chances = model(**rows[0]).logits[0, fork - 1].double().softmax(0)
        assert ids[0][fork] in yes and ids[3][fork] in no and not set(yes) & set(no)
        assert found == pytest.approx(float(chances[yes].sum() / chances[yes + no].sum()), abs=1e-4)


@pytest.mark.real_weights
def test_a_real_tokenizer_gives_all_spellings():
    processor = AutoProcessor.from_pretrained(DEFAULT_MODEL)
    yes, no, _ = verdict_tokens(processor)
    assert {processor.decode(token).strip() for token in yes} >= {"yes", "Yes"}
    assert {processor.decode(token).strip() for token in no} >= {"no", "No"}


def test_an_edit_is_shown_after_the_latest_picture():
    message = Question.of([user(SMALL, "What is this?"), assistant(TALL), user("make it {red}")]).about(SMALL)
    *pictures, text = message["content"]
    assert [part["image"].size for part in pictures] == [TALL.size, SMALL.size]
    assert 'edit: "make it {red}"' in text["text"]


@pytest.mark.parametrize(("name", "edits"), [*((name, False) for name in DRAWING), *((name, True) for name in EDITING)])
def test_best_of_keeps_the_pictures_that_the_judge_ranks_first(tiny, name, edits):
    model, processor = tiny(name)
    messages, options = [user(*[SMALL] * edits, "a pear")], QUICK.get(name, {})
    with Engine(model, processor) as engine:
        alone = [engine.draw(messages, seed=seed, **options).result().images[0] for seed in range(5, 9)]
        best = engine.draw(messages, seed=5, best_of=4, num_images_per_prompt=2, **options).result()
    scores = yes_probabilities(model, processor, [Question.of(messages).about(picture) for picture in alone])
    first = sorted(range(4), key=lambda index: -scores[index])[:2]
    assert best.seeds == [5 + index for index in first]
    assert best.scores == pytest.approx([scores[index] for index in first], abs=1e-3)
    assert len(best.latents if best.tokens is None else best.tokens) == 2
    for picture, index in zip(best.images, first, strict=True):
        assert max(abs(a - b) for a, b in zip(picture.tobytes(), alone[index].tobytes(), strict=True)) <= 1


@pytest.mark.parametrize("options", [{"best_of": 0}, {"best_of": 2.0}, {"best_of": 2, "num_images_per_prompt": 3}])
def test_best_of_is_a_count_of_at_least_those_kept(tiny, options):
    with Engine(*tiny("janus_pro_hf")) as engine, pytest.raises(InputError, match="best_of"):
        engine.draw([user("a pear")], **options)
