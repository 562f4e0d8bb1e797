import gc
import json
import weakref
from concurrent.futures import CancelledError, ThreadPoolExecutor
from threading import Event

import pytest
import torch
from peft import get_peft_model
from safetensors.torch import load_file
from torch.testing import assert_close

from mm_models import Chat, Engine, lora_config
from mm_models.engine.limits import OTHER_DEFAULTS
from mm_models.engine.page_pool import PAGE_SIZE, pages_for
from mm_models.engine.prompt import read_prompt
from mm_models.integrations.transformers_generation import CACHE_NAME
from tests.checkpoints import FAMILIES, SETS, SETS_FOLDER
from tests.conformance.checks import messages_of
from tests.conversations import ENCODE, MIXED, ONE_PICTURE, SMALL, TALL, TEXT_ONLY, WIDE, assistant, user
from tests.engine.helpers import GREEDY, alone, kv_memory_for, lengthy, paused, spy, watch_the_tower
from tests.sweeps import sweep

each_family = pytest.mark.parametrize("name", FAMILIES)


@each_family
def test_a_stop_token_waits_for_the_least_length(tiny, name):
    model, processor = tiny(name)
    stop = alone(model, processor, ONE_PICTURE, **lengthy(1))[0]
    eager = GREEDY | {"eos_token_id": [stop, 10**6], "sequence_bias": {(stop,): 1e4}, "max_new_tokens": 8}
    with Engine(model, processor) as engine:
        found = engine.submit(ONE_PICTURE, min_new_tokens=3, **eager).result().token_ids
    assert len(found) == 4 and found == alone(model, processor, ONE_PICTURE, min_new_tokens=3, **eager)


@pytest.mark.parametrize("name", sweep(SETS, "bagel", "mllama"))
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
@pytest.mark.parametrize("native", sweep([True, False], True))
def test_each_request_gets_what_generate_gives_it_alone(load, monkeypatch, name, native):
    model, processor = load(name)
    model.bfloat16().float()
    if not native:
        monkeypatch.setattr("mm_models.kernels.cpu.packed_linear.can_build", lambda _: False)
    settings = [
        lengthy(9),
        {"do_sample": True, "temperature": 1.5, "top_k": 30, "max_new_tokens": 5, "seed": 1},
        {"do_sample": True, "top_p": 0.8, "repetition_penalty": 1.4, "max_new_tokens": 14, "seed": 2},
        {"do_sample": True, "min_p": 0.3, "top_k": 0, "temperature": 0.9, "max_new_tokens": 6, "seed": 3},
        {"do_sample": True, "typical_p": 0.7, "no_repeat_ngram_size": 1, "max_new_tokens": 6, "seed": 4},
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
    encoded = watch_the_tower(model, monkeypatch)
    with Engine(model, processor) as engine:
        answers = [engine.submit(messages, **lengthy(5)).result() for messages in conversations]
    assert [answer.token_ids for answer in answers] == wanted
    views = processor.apply_chat_template(history[:1], **ENCODE)["image_sizes"][..., 0].sum()
    assert sum(map(sum, encoded)) == 2 * views
    assert answers[0].cached_tokens == 0 < answers[0].prompt_tokens - 2 <= answers[1].cached_tokens
    assert answers[-1].cached_tokens == answers[-1].prompt_tokens - 1


def test_the_caches_keep_to_their_budget_and_no_request_reserves_its_longest_answer(load):
    model, processor = load("smolvlm")
    memory, events = kv_memory_for(model, processor, pages=9), []
    with Engine(model, processor, kv_memory=memory, reuse_memory=memory // 3) as engine:
        with pytest.raises(ValueError, match="kv_memory"):
            engine.submit(TEXT_ONLY, max_new_tokens=9 * PAGE_SIZE)
        with paused(engine):
            answers = [engine.submit([user(f"{n}?")], logits_processor=spy(events, n), **lengthy(70)) for n in range(4)]
        assert [answer.result().token_ids for answer in answers] == [
            alone(model, processor, [user(f"{n}?")], **lengthy(70)) for n in range(4)
        ]
        assert len(engine.core.scheduler.pool.cached) == 3
    assert set(events[:20]) == {0, 1, 2, 3}  # though the pool holds only one whole answer


def steps_before(model, processor, messages, **limits):
    """How many tokens a running request gets while this one's prompt is read."""
    events = []
    with Engine(model, processor, **limits) as engine, paused(engine):
        engine.submit(TEXT_ONLY, logits_processor=spy(events, "short"), **lengthy(40))
        slow = engine.submit(messages, logits_processor=spy(events, "slow"), **lengthy(3))
    assert slow.result().token_ids == alone(model, processor, messages, **lengthy(3))
    return events.index("slow")


def test_a_long_prompt_does_not_freeze_the_others(load):
    model, processor = load("smolvlm")
    long = [user("word " * 100)]
    assert steps_before(model, processor, long, max_num_batched_tokens=4096) <= 2
    assert steps_before(model, processor, long, max_num_batched_tokens=50) >= 500 / 50


def test_a_slow_tower_does_not_freeze_the_others(load, monkeypatch):
    model, processor = load("smolvlm")
    views = int(processor.apply_chat_template(ONE_PICTURE, **ENCODE)["image_sizes"][0, 0, 0])
    at_once = steps_before(model, processor, ONE_PICTURE)
    monkeypatch.setattr("mm_models.engine.limits.OTHER_DEFAULTS", OTHER_DEFAULTS._replace(max_encoder_pixels=1))
    assert steps_before(model, processor, ONE_PICTURE) == at_once + views - 1 > at_once


@each_family
def test_one_pass_takes_several_requests_pictures_and_one_their_prompts(load, monkeypatch, name):
    model, processor = load(name)
    monkeypatch.setattr("mm_models.engine.limits.OTHER_DEFAULTS", OTHER_DEFAULTS._replace(max_encoder_pixels=2**30))
    conversations = [[user(SMALL.rotate(90 * n), "What?")] for n in range(3)]
    wanted, passes = [alone(model, processor, messages, **lengthy(2)) for messages in conversations], []
    encoded = watch_the_tower(model, monkeypatch)
    with Engine(model, processor, max_num_batched_tokens=4096) as engine, paused(engine):
        model.model.language_model.register_forward_hook(lambda *_: passes.append(1))
        answers = [engine.submit(messages, **lengthy(2)) for messages in conversations]
    assert [answer.result().token_ids for answer in answers] == wanted
    assert list(map(len, encoded)) == [3]
    assert len(passes) <= 2  # the words before the pictures, and the rest


@each_family
def test_32_requests_that_share_a_picture_and_a_long_prompt_store_it_once(load, name):
    model, processor = load(name)
    conversations = [[user(SMALL, "word " * 20 + f"{n}?")] for n in range(32)]
    with Engine(model, processor, max_batch_size=32) as engine:
        pool, used = engine.core.scheduler.pool, []
        watch = [lambda _, scores: used.append((engine.running, len(pool.references))) or scores]
        first = engine.submit(conversations[0], logits_processor=watch, **lengthy(1)).result()
        pool.max_cached_pages = 0
        with paused(engine):
            pool.trim()
            answers = [engine.submit(messages, logits_processor=watch, **lengthy(8)) for messages in conversations]
    assert answers[-1].result().token_ids == alone(model, processor, conversations[-1], **lengthy(8))
    assert max(used)[0] == 32 and used[0][1] > 4
    assert max(pages for _, pages in used) <= used[0][1] + 32 * 3  # each has its own question and answer
    computed = sum(answer.result().prompt_tokens - answer.result().cached_tokens for answer in answers)
    assert computed <= first.prompt_tokens + 32 * 2 * PAGE_SIZE


def test_presence_and_frequency_penalise_the_answers_own_tokens(tiny):
    model, processor = tiny("smolvlm")
    start = processor.apply_chat_template(ONE_PICTURE, **ENCODE)["input_ids"].shape[1]

    def penalise(ids, scores):
        counts = ids[0, start:].bincount(minlength=scores.shape[1])
        return scores + 0.4 * counts - 0.7 * (counts > 0)

    wanted = alone(model, processor, ONE_PICTURE, logits_processor=[penalise], **lengthy(30))
    with Engine(model, processor) as engine:
        found = engine.submit(ONE_PICTURE, presence_penalty=0.7, frequency_penalty=-0.4, **lengthy(30)).result()
    assert found.token_ids == wanted != alone(model, processor, ONE_PICTURE, **lengthy(30))


def test_requests_without_a_seed_differ(tiny):
    with Engine(*tiny("smolvlm")) as engine:
        answers = engine.map([TEXT_ONLY] * 4, temperature=3, max_new_tokens=8, min_new_tokens=8)
        assert len({tuple(answer.token_ids) for answer in answers}) == 4


@each_family
def test_a_waiting_picture_is_kept_at_the_models_size_and_loses_nothing(tiny, name):
    _, processor = tiny(name)
    large = WIDE.resize((1300, 700))
    ((*_, image),) = read_prompt(processor, [user(large, "What?")]).images
    wanted = processor.apply_chat_template([user(large, "What?")], **ENCODE)["pixel_values"][0]
    assert torch.equal(image.prepared(slice(None), torch.device("cpu")).pixels, wanted)
    assert image.pixels.dtype == (torch.float32 if name.startswith("molmo") else torch.uint8)


@pytest.mark.parametrize("name", ["smolvlm", "mllama"])
def test_failed_and_cancelled_requests_leave_the_rest_running(load, name):
    model, processor = load(name)
    wanted = alone(model, processor, ONE_PICTURE, **lengthy(30))
    late = len(processor.apply_chat_template(TEXT_ONLY, **ENCODE)["input_ids"][0]) + 2
    with Engine(model, processor, max_batch_size=3) as engine:
        with paused(engine):
            good = engine.submit(ONE_PICTURE, **lengthy(30))
            broken = engine.submit(
                TEXT_ONLY, logits_processor=[lambda ids, s: s + 1 / (late - ids.shape[1])], **lengthy(9)
            )
            overflowed = engine.submit(TEXT_ONLY, logits_processor=[lambda _, scores: scores * torch.nan])
            stop_it = [lambda ids, scores: (ids.shape[1] > late and running.cancel(), scores)[1]]
            running = engine.submit([user(TALL, "Go on.")], logits_processor=stop_it, **lengthy(1500))
            waiting = engine.submit(TEXT_ONLY)
            assert waiting.cancel()
            engine.stream(TEXT_ONLY, **lengthy(1500)).close()
            with pytest.raises(FileNotFoundError):
                engine.submit([user("absent", "?") | {"content": [{"type": "image", "path": "absent.png"}]}])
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
        {"presence_penalty": float("nan")},
        {"adapter": "absent"},
        {"logprobs": True},
        {"top_k": True},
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


def test_a_failing_callback_ends_only_its_request_and_keeps_no_memory(load):
    model, processor = load("smolvlm")
    wanted = alone(model, processor, TEXT_ONLY, **lengthy(9))
    with Engine(model, processor) as engine, paused(engine):
        pool = weakref.ref(engine.core.runner.pool)
        failed = [engine.submit(TEXT_ONLY, on_text=lambda _: 1 / 0, **lengthy(count)) for count in (9, 1500)]
        failed.append(engine.submit(TEXT_ONLY, logits_processor=[lambda *_: 1 / 0]))
        good = engine.submit(TEXT_ONLY, **lengthy(9))
    assert good.result().token_ids == wanted
    assert [type(answer.exception()) for answer in failed] == [ZeroDivisionError] * 3
    gc.collect()
    assert pool() is None


def test_image_keys_fill_their_pages_and_count_against_kv_memory(load):
    model, processor = load("mllama")
    with Engine(model, processor) as engine:
        pool, page_bytes = engine.core.scheduler.pool, engine.core.runner.page_bytes
        engine.submit(ONE_PICTURE, **lengthy(1)).result()
        image_pages = len(pool.cached) - pages_for(len(read_prompt(processor, ONE_PICTURE).ids))
    cache = model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE), use_cache=True)[CACHE_NAME]
    needed = sum(tensor.nbytes for tensor in cache.layers[-1].per_row.values())
    assert needed <= image_pages * page_bytes < 1.5 * needed + page_bytes


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu")], ids=["inference", "autocast"])
def test_a_callers_mode_leaves_no_mark(load, mode):
    model, processor = load("smolvlm")
    wanted = alone(model, processor, ONE_PICTURE, **lengthy(5))
    chat = Chat(model, processor, **lengthy(5))
    with mode():
        chat.ask("Hello.")
        engine = Engine(model, processor)
    with engine:
        assert engine.submit(ONE_PICTURE, **lengthy(5)).result().token_ids == wanted
    chat.reset()
    chat.ask("What is this?", WIDE)
    assert chat.last_answer.token_ids == wanted
