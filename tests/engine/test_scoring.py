import pytest
import torch

from mm_models import ConversationCollator, Engine
from mm_models.errors import InputError
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE, SMALL, TALL, TEXT_ONLY, assistant, user
from tests.engine.helpers import GREEDY, alone, lengthy, paused, watch_the_tower

CANDIDATES = ["yes", "no", "A red pear, and a plum.", "", "yes"]


@torch.no_grad()
def minus_the_loss(model, processor, messages, candidate):
    batch = ConversationCollator(processor)([{"messages": [*messages, assistant(candidate)]}])
    labelled = (batch["labels"][0] != -100).nonzero()[:, 0]
    earlier = labelled[:-1][labelled.diff() > 1]  # the ends of earlier answers
    batch["labels"][0, : int(earlier[-1]) + 1 if len(earlier) else 0] = -100
    return -float(model(**batch, num_items_in_batch=1).loss)


@pytest.mark.parametrize("name", FAMILIES)
def test_scores_are_the_terms_of_the_training_loss(tiny, name):
    model, processor = tiny(name)
    conversations = [TEXT_ONLY, ONE_PICTURE, [user(TALL, "What?"), assistant("A tower."), user(SMALL, "And this?")]]
    wanted = [[minus_the_loss(model, processor, messages, own) for own in CANDIDATES] for messages in conversations]
    for budget in (4096, 7):  # whole, and in pieces that cut the candidates
        with Engine(model, processor, max_num_batched_tokens=budget) as engine, paused(engine):
            futures = [engine.score(messages, CANDIDATES) for messages in conversations * 2]
            answer = engine.submit(ONE_PICTURE, **lengthy(4))
        for future, scores in zip(futures, wanted * 2, strict=True):
            assert future.result() == pytest.approx(scores, rel=1e-4)
        assert answer.result().token_ids == alone(model, processor, ONE_PICTURE, **lengthy(4))


def test_many_candidates_read_the_prompt_once(tiny, monkeypatch):
    model, processor = tiny("smolvlm")
    towers, tokens = watch_the_tower(model, monkeypatch), []
    prompt = processor.apply_chat_template(ONE_PICTURE, **ENCODE)["input_ids"].shape[1]
    with Engine(model, processor, reuse_memory=0) as engine:
        hook = model.model.language_model.register_forward_pre_hook(lambda _, given: tokens.append(given[0].shape[1]))
        assert len(engine.score(ONE_PICTURE, [str(n) for n in range(100)]).result()) == 100
        hook.remove()
    assert len(towers) == 1 and prompt < sum(tokens) <= prompt + 100 * 4


@pytest.mark.parametrize("candidates", ["yes", [], [1], ["a"] * 5000, ["a", "b " * 10**5]])
def test_bad_candidates_are_refused_at_once(tiny, candidates):
    with Engine(*tiny("smolvlm")) as engine, pytest.raises(InputError):
        engine.score(TEXT_ONLY, candidates)


def test_a_prompt_that_cannot_be_scored_is_refused(tiny):
    with Engine(*tiny("smolvlm")) as engine:
        with pytest.raises(InputError, match="cannot end with the assistant"):
            engine.score([*TEXT_ONLY, assistant("It is")], CANDIDATES)
        with pytest.raises(InputError, match=r"at most \d+ candidates"):
            engine.score([user("a" * 1500)], ["a"] * 4000)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_answer_that_has_begun_is_continued(tiny, name):
    model, processor = tiny(name)
    messages = [*ONE_PICTURE, assistant("It is a")]
    inputs = processor.apply_chat_template(
        messages, **ENCODE | {"add_generation_prompt": False}, continue_final_message=True
    )
    whole = model.generate(**inputs, **lengthy(5))[0].tolist()
    with Engine(model, processor) as engine:
        answer = engine.submit(messages, continue_final_message=True, **lengthy(5)).result()
    assert answer.token_ids == whole[-5:]
    assert processor.decode_answer(whole).rstrip().endswith("It is a" + answer.text)


def test_ignore_eos_goes_on_past_a_stop_token(tiny):
    model, processor = tiny("smolvlm")
    tokens = alone(model, processor, ONE_PICTURE, **GREEDY, max_new_tokens=4)
    options = GREEDY | {"eos_token_id": tokens[0], "max_new_tokens": 4}
    with Engine(model, processor) as engine:
        assert engine.submit(ONE_PICTURE, **options).result().token_ids == tokens[:1]
        assert engine.submit(ONE_PICTURE, **options, ignore_eos=True).result().token_ids == tokens


def test_logprobs_end_with_the_text_at_a_stop_string(tiny):
    model, processor = tiny("smolvlm")
    script = processor.tokenizer.encode("one.two.three", add_special_tokens=False)
    upcoming = iter(script)
    dictate = [lambda _, scores: scores.index_fill(1, torch.tensor(next(upcoming)), 1e4)]
    with Engine(model, processor) as engine:
        answer = engine.submit(TEXT_ONLY, logits_processor=dictate, stop_strings=".two", logprobs=0, **GREEDY).result()
    assert answer.text == processor.decode_answer([own.token_id for own in answer.logprobs]) == "one"


@pytest.mark.parametrize("name", ["smolvlm", "mllama"])
def test_keys_and_values_in_fp8_stay_near(tiny, name):
    def logprobs(**options):
        with Engine(*tiny(name), **options) as engine:
            answer = engine.submit(ONE_PICTURE, logprobs=0, **lengthy(2)).result()
            return [*engine.score(ONE_PICTURE, CANDIDATES).result(), answer.logprobs[0].logprob]

    exact, rounded = logprobs(), logprobs(kv_cache_dtype="fp8")
    assert rounded != pytest.approx(exact, rel=1e-4) and rounded == pytest.approx(exact, rel=0.1)
    with pytest.raises(InputError, match="kv_cache_dtype"):
        logprobs(kv_cache_dtype="int8")
