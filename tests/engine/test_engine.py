import json
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from mm_models import Engine, lora_config
from mm_models.engine.batch import bytes_per_token
from tests.checkpoints import FAMILIES, SETS, SETS_FOLDER
from tests.conformance.checks import messages_of
from tests.conversations import ENCODE, MIXED, ONE_PICTURE, SMALL, TALL, TEXT_ONLY, WIDE, assistant, user

GREEDY = {"do_sample": False, "repetition_penalty": 1.0}
each_family = pytest.mark.parametrize("name", FAMILIES)


def lengthy(tokens):
    return GREEDY | {"max_new_tokens": tokens, "min_new_tokens": tokens}


def alone(model, processor, messages, seed=0, **options):
    inputs = processor.apply_chat_template(messages, **ENCODE)
    torch.manual_seed(seed)
    return model.generate(**inputs, **options)[0, inputs["input_ids"].shape[1] :].tolist()


def paused(engine):
    """Holds the engine's thread until the returned event is set, so that requests arrive together."""
    release = Event()
    engine.run(lambda _: release.wait(60))
    return release


def spy(events, name):
    """A logits processor that notes each step of its request."""
    return [lambda _, scores: events.append(name) or scores]


@each_family
def test_a_stop_token_waits_for_the_least_length(tiny, name):
    model, processor = tiny(name)
    stop = alone(model, processor, ONE_PICTURE, **lengthy(1))[0]
    eager = GREEDY | {"eos_token_id": [stop, 10**6], "sequence_bias": {(stop,): 1e4}, "max_new_tokens": 8}
    with Engine(model, processor) as engine:
        found = engine.submit(ONE_PICTURE, min_new_tokens=3, **eager).result().token_ids
    assert len(found) == 4 and found == alone(model, processor, ONE_PICTURE, min_new_tokens=3, **eager)


@pytest.mark.slow
@pytest.mark.parametrize("name", SETS)
def test_the_authors_answers_come_with_staggered_arrivals(load, name):
    model, processor = load(name)
    cases = [case for case in json.loads((SETS_FOLDER / name / "cases.json").read_bytes()) if case["task"] == "chat"]
    expected, answers = load_file(SETS_FOLDER / name / "expected.safetensors"), []
    with Engine(model, processor, max_batch_size=3) as engine:
        for case in cases:  # each arrives when the one before has begun
            begun = Event()
            signal = [lambda _, scores, begun=begun: begun.set() or scores]
            answers.append(engine.submit(messages_of(case), max_new_tokens=12, logits_processor=signal, **GREEDY))
            answers[-1].add_done_callback(lambda _, begun=begun: begun.set())
            begun.wait()
    for case, answer in zip(cases, answers, strict=True):
        found, wanted = answer.result().token_ids, expected[f"{case['id']}/greedy"].tolist()
        assert found == wanted[: len(found) if answer.result().finish_reason == "stop" else None], case["id"]


@pytest.mark.parametrize("name", [*FAMILIES, "molmo_e"])
@pytest.mark.parametrize("native", [True, False], ids=["native", "plain"])
def test_each_request_gets_what_generate_gives_it_alone(load, monkeypatch, name, native):
    model, processor = load(name)
    model.bfloat16().float()
    if not native:
        monkeypatch.setattr("mm_models.generation.packing.cpu_kernels", lambda: None)
    settings = [
        lengthy(9),
        {"do_sample": True, "temperature": 1.5, "top_k": 30, "max_new_tokens": 5, "seed": 1},
        {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.4, "max_new_tokens": 14, "seed": 2},
        lengthy(1),
    ]
    requests = [(messages, options) for messages in MIXED for options in settings]
    wanted = [alone(model, processor, messages, **options) for messages, options in requests]
    with Engine(model, processor, max_batch_size=5) as engine, ThreadPoolExecutor(4) as threads:
        answers = list(threads.map(lambda request: engine.submit(request[0], **request[1]), requests))
    assert [answer.result().token_ids for answer in answers] == wanted
    assert [answer.result().text for answer in answers] == [processor.decode_answer(ids).strip() for ids in wanted]


@each_family
def test_known_pictures_and_prefixes_are_not_computed_again(load, monkeypatch, name):
    model, processor = load(name)
    history = [user(WIDE, "What is this?"), assistant("A field."), user("Where?")]
    conversations = [
        history[:1],
        history,
        [user("Look: ", WIDE, "What?")],
        [user(WIDE.rotate(9), "What is this?")],
        history,
    ]
    wanted = [alone(model, processor, messages, **lengthy(5)) for messages in conversations]
    encoded, compute = [], model.model.compute_image_features
    monkeypatch.setattr(model.model, "compute_image_features", lambda images: encoded.extend(images) or compute(images))
    with Engine(model, processor) as engine:
        answers = [engine.submit(messages, **lengthy(5)).result() for messages in conversations]
    assert [answer.token_ids for answer in answers] == wanted
    assert len(encoded) == 2
    assert answers[0].cached_tokens == 0 < answers[0].prompt_tokens - 2 <= answers[1].cached_tokens
    assert answers[-1].cached_tokens == answers[-1].prompt_tokens - 1


def test_reuse_keeps_to_its_budget_and_a_request_that_does_not_fit_waits(load):
    model, processor = load("smolvlm")
    size, events = bytes_per_token(model), []
    with Engine(model, processor, kv_memory=100 * size, reuse_memory=150 * size) as engine:
        with pytest.raises(ValueError, match="kv_memory"):
            engine.submit(TEXT_ONLY, max_new_tokens=100)
        release = paused(engine)
        answers = [engine.submit([user(f"{n}?")], logits_processor=spy(events, n), **lengthy(20)) for n in range(9)]
        release.set()
        assert answers[-1].result().token_ids == alone(model, processor, [user("8?")], **lengthy(20))
        assert 0 < engine.scheduler.reuse.bytes <= 150 * size
        assert engine.scheduler.batch.decode.buffers.capacity == 100
    last_of_first = len(events) - events[::-1].index(0)
    assert set(events[:last_of_first]) == {0, 1}


def test_a_long_prompt_and_a_slow_tower_do_not_freeze_the_others(load, monkeypatch):
    model, processor = load("smolvlm")
    monkeypatch.setattr("mm_models.engine.scheduler.TOWER_TOKENS_PER_STEP", 1)
    for messages, steps in (([user("word " * 300)], 5), (ONE_PICTURE, 2)):
        events = []
        with Engine(model, processor) as engine:
            release = paused(engine)
            engine.submit(TEXT_ONLY, logits_processor=spy(events, "short"), **lengthy(20))
            slow = engine.submit(messages, logits_processor=spy(events, "slow"), **lengthy(3))
            release.set()
        assert events.index("slow") == 2 + steps
        assert slow.result().token_ids == alone(model, processor, messages, **lengthy(3))


@pytest.mark.parametrize("name", ["smolvlm", "mllama"])
def test_failed_and_cancelled_requests_leave_the_rest_running(load, name):
    model, processor = load(name)
    wanted = alone(model, processor, ONE_PICTURE, **lengthy(30))
    late = len(processor.apply_chat_template(TEXT_ONLY, **ENCODE)["input_ids"][0]) + 2
    with Engine(model, processor, max_batch_size=3) as engine:
        release = paused(engine)
        good = engine.submit(ONE_PICTURE, **lengthy(30))
        broken = engine.submit(TEXT_ONLY, logits_processor=[lambda ids, s: s + 1 / (late - ids.shape[1])], **lengthy(9))
        overflowed = engine.submit(TEXT_ONLY, logits_processor=[lambda _, scores: scores * torch.nan])
        stop_it = [lambda ids, scores: (ids.shape[1] > late and running.cancel(), scores)[1]]
        running = engine.submit([user(TALL, "Go on.")], logits_processor=stop_it, **lengthy(1500))
        waiting = engine.submit(TEXT_ONLY)
        assert waiting.cancel()
        engine.stream(TEXT_ONLY, **lengthy(1500)).close()
        with pytest.raises(FileNotFoundError):
            engine.submit([user("absent", "?") | {"content": [{"type": "image", "path": "absent.png"}]}])
        release.set()
        assert good.result().token_ids == wanted
        assert engine.submit(ONE_PICTURE, **lengthy(30)).result().token_ids == wanted
        assert engine.running == engine.waiting == 0
    for answer, error in ((broken, ZeroDivisionError), (overflowed, FloatingPointError), (running, CancelledError)):
        with pytest.raises(error):
            answer.result()
    with pytest.raises(RuntimeError, match="closed"):
        engine.submit(TEXT_ONLY)


@each_family
def test_streams_stop_strings_and_logprobs(load, name):
    model, processor = load(name)
    options = lengthy(25)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    logits = model.generate(**inputs, **options, output_logits=True, return_dict_in_generate=True).logits
    with Engine(model, processor) as engine:
        whole = engine.submit(ONE_PICTURE, logprobs=2, **options).result()
        assert "".join(engine.stream(ONE_PICTURE, **options)) == whole.text
        stop = whole.text[4:6]
        cut = engine.submit(ONE_PICTURE, stop_strings=["never seen", stop], **options).result()
        ended = engine.submit(ONE_PICTURE, eos_token_id=whole.token_ids[0], **GREEDY).result()
    assert (whole.finish_reason, whole.prompt_tokens, whole.completion_tokens) == (
        "length",
        inputs["input_ids"].shape[1],
        25,
    )
    assert (cut.finish_reason, cut.text) == ("stop", whole.text.partition(stop)[0].strip())
    assert (ended.finish_reason, ended.completion_tokens) == ("stop", 1)
    logprobs = torch.cat(logits).log_softmax(-1)
    found = torch.tensor([[entry.logprob, entry.top[1][1]] for entry in whole.logprobs])
    wanted = torch.stack([logprobs[range(25), whole.token_ids], logprobs.topk(2).values[:, 1]], dim=1)
    assert_close(found, wanted, atol=1e-4, rtol=1e-4)


def test_map_is_lazy_ordered_and_raises_in_turn(load):
    model, processor = load("smolvlm")
    wanted, taken = [alone(model, processor, [user(f"{n}?")], **lengthy(3)) for n in range(12)], []

    def conversations():
        for number in range(1000):
            taken.append(number)
            yield [user(f"{number}?")] if number != 12 else []

    with Engine(model, processor, max_batch_size=2) as engine:
        answers = engine.map(conversations(), **lengthy(3))
        assert [next(answers).token_ids for _ in range(12)] == wanted
        with pytest.raises(ValueError, match="conversation"):
            next(answers)
    assert len(taken) <= 12 + 8


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"max_new_tokens": 0},
        {"temperature": -1.0},
        {"top_p": 2.0},
        {"stop_strings": ""},
        {"seed": 1.5},
    ],
    ids=str,
)
def test_a_bad_option_is_refused_at_once(load, options):
    with Engine(*load("smolvlm")) as engine, pytest.raises(ValueError, match=next(iter(options))):
        engine.submit(TEXT_ONLY, **options)


def test_an_adapted_model_is_served_and_given_back_as_it_was(load):
    model, processor = load("smolvlm")
    model = get_peft_model(model.bfloat16().float(), lora_config(model, r=2, init_lora_weights=False)).eval()
    wanted, values = alone(model, processor, ONE_PICTURE, **lengthy(8)), [w.clone() for w in model.parameters()]
    before = [(name, id(weight), weight.requires_grad) for name, weight in model.train().named_parameters()]
    with Engine(model, processor) as engine:
        assert engine.submit(ONE_PICTURE, **lengthy(8)).result().token_ids == wanted
    assert [(name, id(weight), weight.requires_grad) for name, weight in model.named_parameters()] == before
    assert_close(list(model.parameters()), values, atol=0, rtol=0)
    assert all(module.training for module in model.modules())


@pytest.mark.parametrize("name", ["janus_pro_hf", "bagel"])
def test_requests_go_on_during_a_drawing_which_can_be_cancelled(load, name):
    model, processor = load(name)
    inputs, events = processor.apply_chat_template(TEXT_ONLY, generation_mode="image", **ENCODE), []
    size = {"num_inference_steps": 8, "height": 80, "width": 80} if name == "bagel" else {}

    def draw(model):
        image = model.generate_images(**inputs, generator=torch.Generator().manual_seed(0), **size).images[0]
        events.append("drawn")
        return image

    wanted = alone(model, processor, [user(SMALL, "Hi")], **lengthy(5))
    with Engine(model, processor) as engine:
        quiet = engine.run(draw).result()
        release = paused(engine)
        drawing, abandoned = engine.run(draw), engine.run(lambda model: (abandoned.cancel(), draw(model)))
        answer = engine.submit([user(SMALL, "Hi")], logits_processor=spy(events, "step"), **lengthy(5))
        release.set()
    assert (drawing.result().tobytes(), answer.result().token_ids) == (quiet.tobytes(), wanted)
    assert events == ["drawn", *["step"] * 5, "drawn"]
