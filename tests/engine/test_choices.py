import math

import datasets
import pytest

import mm_models
from mm_models import Engine
from mm_models.errors import InputError
from mm_models.evaluation import predictions
from mm_models.evaluation.multiple_choice import candidates, likeliest_letter
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE, TALL, WIDE, user
from tests.engine.test_scoring import minus_the_loss
from tests.sweeps import sweep
from tests.training.helpers import command


def shares(model, processor, messages, choices):
    odds = [math.exp(minus_the_loss(model, processor, messages, text)) for text in choices]
    return {text: own / sum(odds) for text, own in zip(choices, odds, strict=True)}


@pytest.mark.parametrize("name", FAMILIES)
def test_the_likeliest_choice_wins_with_its_share_of_the_probability(tiny, name):
    model, processor = tiny(name)
    choices = ["a long way off", "cat", "dog", "owl"]
    wanted = shares(model, processor, ONE_PICTURE, choices)
    with Engine(model, processor) as engine:
        choice, backwards = (engine.choose(ONE_PICTURE, order).result() for order in (choices, choices[::-1]))
    assert choice.probabilities == pytest.approx(wanted, abs=1e-4)
    assert choice.text == backwards.text == max(wanted, key=wanted.get)
    assert choice.probability == max(choice.probabilities.values())
    assert processor.decode_answer(choice.token_ids).strip() == choice.text
    prompt = processor.apply_chat_template(ONE_PICTURE, **ENCODE)["input_ids"].shape[1]
    assert (choice.prompt_tokens, backwards.prompt_tokens, choice.cached_tokens) == (prompt, prompt, 0)
    assert 0 < backwards.cached_tokens <= prompt


@pytest.mark.parametrize("choices", ["cat,dog", ["cat"], ["cat", " "], ["cat", 1], ["cat", "dog", "cat "]], ids=str)
def test_choices_that_are_no_choice_are_refused(tiny, choices):
    with Engine(*tiny("smolvlm")) as engine, pytest.raises(InputError, match="`choices`"):
        engine.choose(ONE_PICTURE, choices)


def test_ask_prints_the_winner_and_its_probability(tiny, checkpoint, tmp_path, capsys):
    WIDE.save(tmp_path / "a.png")
    words = ["ask", "What is this?", tmp_path / "a.png", "--model", checkpoint("smolvlm"), "--choices"]
    command(*words, 'a dog, "1,000"')
    text, probability = capsys.readouterr().out.split("\t")
    wanted = shares(*tiny("smolvlm"), ONE_PICTURE, ["a dog", "1,000"])
    assert text == max(wanted, key=wanted.get) and float(probability) == pytest.approx(wanted[text], abs=1e-3)
    for wrong in (["cat"], [""], ["a\nb"], ["cat,dog", "--temperature", 0], ["cat,dog", "--max-new-tokens", 3]):
        with pytest.raises(InputError, match="choices"):
            command(*words, *wrong)


def test_an_option_counts_in_the_wording_that_the_model_uses():
    lines = ["A. a {fig}", "B. a pear"]
    odds = {"A": 0.2, "A. a {fig}": 0.1, "B": 0.1, "Answer: B": 0.4, "B. a pear": 0.2}
    assert likeliest_letter(lines, [math.log(odds.get(text, 1e-12)) for text in candidates(lines)]) == (
        "B",
        pytest.approx(0.7),
    )


@pytest.mark.parametrize("is_partitioned", [False, True])
@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm"))
def test_evaluate_answers_multiple_choice_by_the_likeliest_letter(tiny, name, is_partitioned, tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path)
    monkeypatch.setattr(predictions, "is_partitioned", lambda _: is_partitioned)
    prompt = "What?\nA. fig\nB. pear\nC. plum\nAnswer with the option's letter."
    texts = candidates(prompt.splitlines()[1:4])
    each = list(shares(*tiny(name), [user(TALL, prompt)], texts).values())
    wanted = {"A": sum(each[:6]), "B": sum(each[6:12]), "C": sum(each[12:])}
    rows = [{"image": TALL, "question": "What?", "choices": ["fig", "pear", "plum"], "answer": own} for own in "ABC"]
    data = mm_models.load_conversations([*rows, {"question": "Why?", "answer": "Because."}])
    report = mm_models.evaluate(data, model=tiny(name), max_new_tokens=2)
    letter = max(wanted, key=wanted.get)
    assert [row["answer"] for row in report.rows[:3]] == [letter] * 3 and report.results["exact_match"] == 1 / 4
    assert report.rows[0]["probability"] == pytest.approx(wanted[letter], abs=1e-4)
    assert list(report.rows[0]["scores"]) == ["exact_match"] and "probability" not in report.rows[3]
