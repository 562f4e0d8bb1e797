import pytest
import torch
from peft import get_peft_model

from mm_models import Chat, Engine, lora_config
from mm_models.engine.limits import OTHER_DEFAULTS
from mm_models.errors import InputError
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, SMALL, TALL, WIDE, assistant, user
from tests.engine.helpers import watch_the_tower
from tests.judging import CASES, ranked
from tests.sweeps import sweep

TURNS = [("Hello.", None), ("What is this?", [WIDE]), ("Why?", None), ("And these?", [TALL, SMALL]), ("Sure?", None)]


def afresh(model, processor, messages):
    sequence = model.generate(**processor.apply_chat_template(messages, **ENCODE), **GREEDY)
    return processor.decode(sequence[0, -6:], skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_equals_asking_afresh_and_sees_only_its_own_pictures(load, monkeypatch, name):
    model, processor = load(name)
    monkeypatch.setattr("mm_models.engine.core.FIRST_PAGES", 2)  # so that the pool has to grow
    monkeypatch.setattr("mm_models.engine.limits.OTHER_DEFAULTS", OTHER_DEFAULTS._replace(max_encoder_pixels=2**30))
    chat, encoded = Chat(model, processor, system="Be brief.", **GREEDY), watch_the_tower(model, monkeypatch)
    for text, images in TURNS:
        encoded.clear()
        answer = chat.ask(text, images)
        assert sum(map(len, encoded)) == len(images or [])
        assert answer == afresh(model, processor, chat.messages[:-1])


def test_an_edited_history_is_noticed(tiny):
    model, processor = tiny("smolvlm")
    chat = Chat(model, processor, **GREEDY)
    chat.ask("What is this?", SMALL)
    chat.messages[0]["content"][0]["image"] = SMALL.rotate(90)
    assert chat.ask("Sure?") == afresh(model, processor, chat.messages[:-1])


def test_a_stream_adds_up_to_the_answer(tiny):
    chat = Chat(*tiny("mllama"), **GREEDY)
    assert "".join(chat.stream("What is this?", WIDE)) == chat.messages[-1]["content"] != ""


def test_a_failed_turn_leaves_the_conversation_usable(tiny):
    model, processor = tiny("mllama")
    chat = Chat(model, processor, **GREEDY)
    chat.ask("What is this?", WIDE)
    with pytest.raises(FileNotFoundError):
        list(chat.stream("And this?", "absent.png"))
    with pytest.raises(ZeroDivisionError):
        chat.ask("And this?", TALL, logits_processor=[lambda *_: 1 / 0])
    assert len(chat.messages) == 2
    assert chat.ask("Sure?") == afresh(model, processor, chat.messages[:-1])


@pytest.mark.parametrize("name", sweep(FAMILIES, "smolvlm", "mllama"))
def test_options_mean_what_they_mean_on_the_engine(load, name):
    model, processor = load(name)
    greedy = Chat(model, processor, max_new_tokens=12, min_new_tokens=12).ask("Hi", WIDE, temperature=0)
    choices = [{"temperature": 5.0, "seed": 3}, {"temperature": 0}, {"temperature": 0, "stop_strings": greedy[3:5]}]
    texts = []
    for options in choices:
        chat = Chat(model, processor, max_new_tokens=12, min_new_tokens=12)
        texts.append(chat.ask("Hi", WIDE, **options))
        with Engine(model, processor) as engine:
            assert chat.last_answer == engine.submit([user(WIDE, "Hi")], **chat.options, **options).result()
    assert texts[0] != greedy and texts[1:] == [greedy, greedy.partition(greedy[3:5])[0].strip()]


def test_torchs_seed_repeats_a_sampled_turn(tiny):
    def turn(seed):
        torch.manual_seed(seed)
        return Chat(*tiny("smolvlm")).ask("Hi", temperature=3.0, max_new_tokens=12)

    assert turn(0) == turn(0) != turn(1)


def test_closing_a_stream_keeps_what_was_shown(tiny):
    chat = Chat(*tiny("smolvlm"), **GREEDY)
    first = next(pieces := chat.stream("Hi", max_new_tokens=99))
    pieces.close()
    assert chat.messages[-1]["content"] == first == chat.last_answer.text
    assert chat.ask("Sure?") == afresh(*tiny("smolvlm"), chat.messages[:-1])


def test_a_changed_model_does_not_get_the_old_cache(load):
    model, processor = load("smolvlm")
    model = get_peft_model(model, lora_config(model, r=2, lora_alpha=30, init_lora_weights=False)).eval()
    chat = Chat(model, processor, **GREEDY)
    chat.ask("What is this?", WIDE)
    with model.disable_adapter():
        assert chat.ask("Sure?") == afresh(model, processor, chat.messages[:-1])
        assert chat.last_answer.cached_tokens == 0


def drawn_afresh(model, processor, messages, seed, **options):
    inputs = processor.apply_chat_template(messages, generation_mode="image", **ENCODE)
    return model.generate_images(**inputs, generator=torch.Generator().manual_seed(seed), **options).images[0]


@pytest.mark.parametrize(("name", "options"), [("bagel", {"num_inference_steps": 2}), ("chameleon_anole", {})])
def test_a_drawing_has_the_whole_history_as_its_context_and_joins_it(tiny, name, options):
    model, processor = tiny(name)
    chat = Chat(model, processor, **GREEDY)
    history = [user(WIDE, "What is this?"), assistant(chat.ask("What is this?", WIDE))]
    for text in ("Draw one", "make it red"):
        picture = chat.draw(text, seed=3, **options)
        assert picture == drawn_afresh(model, processor, [*history, user(text)], 3, **options)
        assert picture != drawn_afresh(model, processor, [*history[2:], user(text)], 3, **options)
        history += [user(text), assistant(picture)]
    assert chat.ask("Which colour?") == afresh(model, processor, [*history, user("Which colour?")])


def test_a_model_that_cannot_edit_draws_from_the_words_and_looks_at_its_drawing(tiny):
    model, processor = tiny("janus_pro_hf")
    chat = Chat(model, processor, **GREEDY)
    answer = assistant(chat.ask("What is this?", WIDE))
    first, second = chat.draw("Draw one", seed=3), chat.draw("in red", seed=3)
    assert second == drawn_afresh(model, processor, [user("What is this?"), answer, user("Draw one", "in red")], 3)
    with pytest.raises(InputError, match="cannot edit"):
        chat.draw("make it red", WIDE)
    seen = [user(WIDE, "What is this?"), answer, user("Draw one", first, "in red", second, "Which colour?")]
    assert chat.ask("Which colour?") == afresh(model, processor, seen)


@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("janus_pro_hf", False)))
def test_best_of_answers_with_the_judges_favourite(tiny, name, edits):
    options = {"num_inference_steps": 2, "height": 80, "width": 80} if name == "bagel" else {}
    alone = [Chat(*tiny(name)).draw("a pear", [SMALL] * edits, seed=seed, **options) for seed in (5, 6, 7)]
    best, *_ = ranked(tiny(name), [*[SMALL] * edits, "a pear"], alone, 5)
    chat = Chat(*tiny(name))
    picture = chat.draw("a pear", [SMALL] * edits, seed=5, best_of=3, **options)
    best.assert_is(picture, *chat.last_drawing.seeds, *chat.last_drawing.scores)
    assert chat.messages[-1] == assistant(picture)


def test_the_best_drawing_keeps_its_own_thought(tiny):
    options = {"num_inference_steps": 1, "max_think_tokens": 4, "do_sample": True, "height": 80, "width": 80}
    judged, alone = Chat(*tiny("bagel"), think=True), Chat(*tiny("bagel"), think=True)
    judged.draw("a pear", seed=5, best_of=3, **options)
    alone.draw("a pear", seed=judged.last_drawing.seeds[0], **options)
    assert judged.last_drawing.thoughts == alone.last_drawing.thoughts


def test_a_drawings_thought_joins_the_history_and_torchs_seed_repeats_it(tiny):
    def turn(seed):
        torch.manual_seed(seed)
        chat = Chat(*tiny("bagel"), think=True)
        picture = chat.draw("a pear", num_inference_steps=1, max_think_tokens=4, height=80, width=80)
        assert chat.messages[-1] == assistant(*chat.last_drawing.thoughts, picture)
        return picture

    assert turn(0) == turn(0) != turn(1)


@pytest.mark.parametrize(
    ("name", "options", "cause"),
    [
        ("smolvlm", {}, "cannot draw"),
        ("janus_pro_hf", {"num_inference_steps": 2}, "no `num_inference_steps`"),
        ("bagel", {"num_images_per_prompt": 2}, "one picture"),
        ("bagel", {"seed": 0.5}, "whole number"),
        ("bagel", {"best_of": 0}, "best_of must be a whole number"),
        ("bagel", {"best_of": 2, "seed": 2**64 - 1}, "64 bits"),
    ],
)
def test_a_drawing_that_is_refused_leaves_no_turn(tiny, name, options, cause):
    chat = Chat(*tiny(name))
    with pytest.raises(InputError, match=cause):
        chat.draw("a pear", **options)
    assert chat.messages == []
