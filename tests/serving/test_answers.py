"""Chat completions, through OpenAI's own client."""

import json
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import openai
import pydantic
import pytest
import torch
from peft import get_peft_model

from mm_models import lora_config
from tests import conversations
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, SMALL, TALL, WIDE
from tests.processes import until
from tests.serving.servers import CHAT, Server, cases, data_url, favouring, url_part, user

pytestmark = pytest.mark.slow
each_family = pytest.mark.parametrize("name", cases("smolvlm", *(name for name in FAMILIES if name != "smolvlm")))
GREEDY = {"temperature": 0, "extra_body": {"repetition_penalty": 1.0}}


def generated(model, processor, messages):
    """The text of `generate`, the prompt's length, the log-probabilities (tokens, classes), and the tokens."""
    inputs = processor.apply_chat_template(messages, **ENCODE)
    options = {"do_sample": False, "repetition_penalty": 1.0, "max_new_tokens": 8}
    output = model.generate(**inputs, **options, return_dict_in_generate=True, output_logits=True)
    length = inputs["input_ids"].shape[1]
    text = processor.decode_answer(output.sequences[0, length:]).strip()
    return text, length, torch.cat(output.logits).log_softmax(-1), output.sequences[0, length:]


def texts(completion):
    return [choice.message.content for choice in completion.choices]


@pytest.mark.parametrize("name", FAMILIES)
def test_the_answer_and_its_logprobs_are_those_of_generate(served, tiny, name):
    text, length, logprobs, tokens = generated(*tiny(name), conversations.TWO_PICTURES)
    earlier = {"role": "assistant", "content": "A tower."}
    messages = [user(TALL, "And this?"), earlier, user(SMALL, "Compare them, please.")]
    completion = served(name).chat(messages=messages, logprobs=True, top_logprobs=3, **GREEDY)
    assert texts(completion) == [text]
    assert (completion.usage.prompt_tokens, completion.usage.total_tokens) == (length, length + len(tokens))
    found = completion.choices[0].logprobs.content
    assert len(found) == len(tokens) - (completion.choices[0].finish_reason == "stop") > 0
    for entry, row, token in zip(found, logprobs, tokens, strict=False):
        assert entry.logprob == pytest.approx(row[token].item(), abs=1e-3)
        assert [other.logprob for other in entry.top_logprobs] == pytest.approx(row.topk(3).values.tolist(), abs=1e-3)


@each_family
def test_concurrent_answers_equal_lone_ones_streamed_or_not(served, name):
    server = served(name)
    prompts = [["Name a fruit."], [WIDE, "What is this?"], [TALL, "What is this?"], [SMALL, WIDE, "Compare them."]]
    requests = [(parts, fields) for parts in prompts for fields in (GREEDY, {"temperature": 1.0, "seed": 3})]

    def streamed(request):
        chunks = server.chat(*request[0], stream=True, **request[1])
        return "".join(chunk.choices[0].delta.content or "" for chunk in chunks)

    with ThreadPoolExecutor(len(requests)) as clients:
        with server.held():
            together = clients.map(streamed, requests)
            until(lambda: server.service.engine.core.waiting == len(requests))
        together = list(together)
    assert together == [texts(server.chat(*parts, **fields))[0] for parts, fields in requests]
    assert len(set(together)) > 4


@each_family
def test_a_schema_is_followed(served, name):
    class Fruit(pydantic.BaseModel):
        kind: Literal["pear", "plum"]
        ripe: bool

    server = served(name)
    completion = server.client.chat.completions.parse(
        model=server.name, messages=[user(WIDE, "What is this?")], response_format=Fruit, logprobs=True, seed=0
    )
    choice = completion.choices[0]
    assert isinstance(choice.message.parsed, Fruit)
    spelled = b"".join(bytes(entry.bytes) for entry in choice.logprobs.content)
    assert spelled.decode().strip() == choice.message.content


def test_json_object_opens_an_object(served):
    assert texts(served("smolvlm").chat(response_format={"type": "json_object"}))[0].startswith("{")


def test_each_choice_takes_the_next_seed(served):
    server = served("smolvlm")
    several = server.chat(WIDE, "Hi", n=3, seed=5, temperature=1)
    assert texts(several) == [texts(server.chat(WIDE, "Hi", seed=seed, temperature=1))[0] for seed in (5, 6, 7)]
    assert len(set(texts(several))) == 3
    assert several.usage.prompt_tokens == server.chat(WIDE, "Hi").usage.prompt_tokens


@pytest.mark.parametrize("narrow", [{"top_p": 1e-6}, {"top_p": 0}, {"top_k": 1}, {"min_p": 1.0}])
def test_sampling_is_narrowed(served, narrow):
    server = served("smolvlm")
    assert texts(server.chat(temperature=2, seed=0, extra_body=narrow)) == texts(server.chat(**GREEDY))
    assert texts(server.chat(temperature=2, seed=0)) != texts(server.chat(**GREEDY))


def test_penalties_stop_and_length(served, tiny):
    server, bias = served("smolvlm"), favouring(tiny("smolvlm")[1], "a")
    endless = server.chat(logit_bias=bias, max_tokens=openai.omit, max_completion_tokens=5).choices[0]
    assert (endless.message.content, endless.finish_reason) == ("aaaaa", "length")
    both = favouring(tiny("smolvlm")[1], "a", "b")
    [text] = texts(server.chat(logit_bias=both, frequency_penalty=2, max_tokens=20))
    assert abs(text.count("a") - text.count("b")) <= 2
    stop = text[0] + ("a" if text[0] == "b" else "b")
    stopped = server.chat(logit_bias=both, frequency_penalty=2, max_tokens=20, stop=stop).choices[0]
    assert (stopped.message.content, stopped.finish_reason) == (text.partition(stop)[0], "stop")


@pytest.mark.parametrize("penalty", ["presence_penalty", "frequency_penalty"])
def test_penalties_count_the_answer_and_not_the_prompt(served, tiny, penalty):
    model, processor = tiny("smolvlm")
    first = generated(model, processor, [conversations.user("aaaa")])[2][0]
    a, b = processor.tokenizer.convert_tokens_to_ids(["a", "b"])
    bias = {str(a): 50.5, str(b): 50 + float(first[a] - first[b])}  # so that "a" leads by a half
    server = served("smolvlm")
    assert texts(server.chat("aaaa", logit_bias=bias, max_tokens=1, **{penalty: 2}, **GREEDY)) == ["a"]
    both = favouring(processor, "a", "b")
    lower, higher = (texts(server.chat(logit_bias=both, **{penalty: value}, **GREEDY))[0] for value in (-2, 2))
    assert len(set(lower)) == 1 and len(set(higher)) == 2


def test_max_tokens_above_the_limit_is_a_ceiling(served, tiny):
    server, bias = served("smolvlm", max_tokens=5), favouring(tiny("smolvlm")[1], "a")
    [choice] = server.chat(logit_bias=bias, max_tokens=16384).choices
    assert (choice.message.content, choice.finish_reason) == ("aaaaa", "length")


def test_the_first_chunk_waits_for_the_first_token(served, tiny):
    server, fields = served("smolvlm", max_batch_size=1), {"logit_bias": favouring(tiny("smolvlm")[1], "a")}
    with server.braked():
        ahead = server.chat(stream=True, max_tokens=1000, **fields)
        behind = server.chat(stream=True, **fields)
        with ThreadPoolExecutor(1) as reader:
            first = reader.submit(next, behind)
            for _ in range(3):
                next(ahead)
            was_early = first.done()
            ahead.close()
    assert not was_early and first.result().choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content or "" for chunk in behind) == "a" * 8


def test_fields_that_cannot_change_the_answer_pass(served):
    server, sampled = served("smolvlm"), {"temperature": 1, "seed": 0}
    harmless = {"metadata": {"a": "b"}, "prompt_cache_key": "k", "parallel_tool_calls": False, "service_tier": "flex"}
    harmless |= {"top_k": -1, "skip_special_tokens": False, "moderation": "low"}
    assert texts(server.chat(extra_body=harmless, **sampled)) == texts(server.chat(extra_body={"top_k": 0}, **sampled))


def test_the_clients_accumulator_reads_a_stream(served):
    server = served("smolvlm")
    fields = {"model": server.name, "messages": [user(WIDE, "Hi")], "max_tokens": 8, "n": 2, "seed": 1}
    fields |= {"temperature": 1, "logprobs": True}
    with server.client.chat.completions.stream(**fields, stream_options={"include_usage": True}) as stream:
        stream.until_done()
    streamed, whole = stream.current_completion_snapshot, server.chat(**fields)
    assert texts(streamed) == texts(whole)
    assert streamed.usage.total_tokens == whole.usage.total_tokens
    for ours, theirs in zip(streamed.choices, whole.choices, strict=True):
        assert ours.finish_reason == theirs.finish_reason
        assert [entry.bytes for entry in ours.logprobs.content] == [entry.bytes for entry in theirs.logprobs.content]


def test_what_other_clients_send_means_the_same(served):
    server, url = served("smolvlm"), data_url(WIDE)
    wanted = texts(server.chat(messages=[{"role": "system", "content": "Be brief."}, user(WIDE, "Hi")]))
    header, payload = url.split(",")
    respelled = f"{header},{payload[:60]}\n{payload[60:].rstrip('=').replace('+', '-').replace('/', '_')}"
    for part in (url_part(respelled, detail="high"), {"type": "image_url", "image_url": url}):
        messages = [{"role": "developer", "content": "Be brief."}, user(part, "Hi")]
        assert texts(server.chat(messages=messages, tools=[], store=False, user="me", stop=None)) == wanted


def test_an_answer_can_be_sent_back_as_it_came(served):
    server = served("smolvlm")
    answer = server.chat().choices[0].message
    plain = {"role": "assistant", "content": answer.content}
    again = [server.chat(messages=[user("Hello"), turn, user("Why?")]) for turn in (answer.model_dump(), plain)]
    assert texts(again[0]) == texts(again[1])


def test_only_a_model_that_thinks_takes_think(served):
    plain, thinking = (served("bagel").chat(extra_body={"think": think}) for think in (False, True))
    assert thinking.usage.prompt_tokens > plain.usage.prompt_tokens
    with pytest.raises(openai.BadRequestError, match="no think mode"):
        served("smolvlm").chat(extra_body={"think": True})


def test_models_health_and_metrics(served, checkpoint):
    server = served("smolvlm")
    assert [model.id for model in server.client.models.list()] == [checkpoint("smolvlm").name]
    assert server.client.models.retrieve(server.name).id == server.name
    assert json.loads(server.fetch("/health")[1]) == {"status": "ok"}

    def counts():
        return server.metric("tokens_total", kind="completion"), server.metric(
            "responses_total", route=CHAT, status="200"
        )

    before, usage = counts(), server.chat(n=2).usage
    assert counts() == (before[0] + usage.completion_tokens, before[1] + 1)


def test_an_adapters_folder_or_a_loaded_pair_is_served_under_the_name_given(load, tiny, tmp_path):
    model, processor = load("smolvlm")
    torch.manual_seed(0)
    adapted = get_peft_model(model, lora_config(model, init_lora_weights=False)).eval()
    adapted.save_pretrained(tmp_path / "adapter")
    wanted = generated(adapted, processor, conversations.ONE_PICTURE)[0]
    assert wanted != generated(*tiny("smolvlm"), conversations.ONE_PICTURE)[0]
    for source in (tmp_path / "adapter", (adapted, processor)):
        with Server(source, name="my/tuned") as server:
            assert server.client.models.retrieve("my/tuned").id == "my/tuned"
            assert texts(server.chat(WIDE, "What is this?", **GREEDY)) == [wanted]
