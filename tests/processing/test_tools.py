"""Tools in prompts, and roles in any order."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mm_models import ConversationCollator
from mm_models.errors import InputError
from tests.checkpoints import FAMILIES
from tests.conversations import SMALL, assistant, message, user
from tests.processing.test_chat_templates import REFERENCE
from tests.tools import CLOCK, RAIN, WEATHER, calling, result

ROUND = [
    user(SMALL, "Rain?"),
    calling(RAIN, ("clock", "{}")),
    result("Noon.", 1),
    result({"wet": True}),
    assistant("Yes."),
]
STRICT = (
    "{% for m in messages %}{% if (m.role == 'user') != (loop.index0 % 2 == 0) or m.role == 'system' %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}"
)


def learnt(processor, row):
    labels = ConversationCollator(processor)([row])["labels"][0]
    return " ".join(processor.decode_answer(labels[labels >= 0]).split())


@pytest.mark.parametrize("name", FAMILIES)
def test_every_format_shows_tools_and_results_and_learns_the_calls(tiny, name):
    _, processor = tiny(name)
    prompt = processor.apply_chat_template(ROUND, tools=[WEATHER, CLOCK])
    assert f"{json.dumps(WEATHER['function'])}\n{json.dumps(CLOCK['function'])}\n" in prompt
    assert 'Result of clock: Noon.\n\nResult of weather: {"wet": true}' in prompt
    calls = '{"name": "weather", "parameters": {"city": "Oslo"}} {"name": "clock", "parameters": {}}'
    assert learnt(processor, {"messages": ROUND, "tools": [WEATHER, CLOCK]}) in (f"{calls}Yes.", f"{calls} Yes.")
    asked = processor.apply_chat_template(ROUND[:1], tools=[WEATHER, CLOCK], add_generation_prompt=True)
    assert prompt.startswith(asked)
    assert processor.apply_chat_template([ROUND[0] | {"tools": [WEATHER, CLOCK]}, *ROUND[1:]]) == prompt


def test_a_tools_words_stay_text(tiny):
    _, processor = tiny("smolvlm")
    end = processor.tokenizer.eos_token
    messages = [user("Rain?"), calling(("f", {end: end})), result(end)]
    ids = processor.apply_chat_template(messages, tools=[{"name": "f", "description": end}], tokenize=True)[0]
    assert ids.count(processor.tokenizer.eos_token_id) == 3


@pytest.mark.parametrize(
    "wrong", [calling(RAIN) | {"role": "user"}, calling((None, {})), calling(("f", {"a": "\ud800"})), {"role": "tool"}]
)
def test_a_malformed_message_is_named(tiny, wrong):
    with pytest.raises(InputError, match="message 1"):
        tiny("smolvlm")[1].apply_chat_template([user("Rain?"), wrong])


@pytest.mark.parametrize(("name", "template"), [*((name, None) for name in FAMILIES), ("smolvlm", STRICT)])
@settings(max_examples=15)
@given(st.lists(st.sampled_from(["system", "developer", "user", "assistant", "tool", None]), min_size=1, max_size=5))
def test_roles_may_come_in_any_order_and_no_text_is_lost(tiny, name, template, roles):
    texts = [f"Word{index}." for index, role in enumerate(roles) if role]
    messages = [
        message(role, f"Word{index}.") | {"name": "Ada"} if role else {"role": "assistant", "content": None}
        for index, role in enumerate(roles)
        if role != "tool" or template is None
    ]
    texts = [text for text in texts if text in repr(messages)]
    if messages:
        prompt = tiny(name)[1].apply_chat_template(messages, template, add_generation_prompt=True)
        assert sorted(texts, key=prompt.index) == texts


def test_molmo_gets_one_cue_for_each_answer(tiny):
    messages = [
        message("system", "A"),
        message("developer", "B"),
        assistant("Hi."),
        user("C"),
        user("D"),
        assistant("E"),
    ]
    prompt = tiny("molmo_o")[1].apply_chat_template(messages, add_generation_prompt=True).replace("<|endoftext|>", "|")
    assert prompt == "| User: A\n\nB Assistant: Hi.| User: C\n\nD Assistant: E| User:  Assistant:"


@pytest.mark.skipif(not (REFERENCE / "true").is_dir(), reason="needs copies of the published files")
def test_mllamas_published_template_takes_what_clients_send(load):
    _, processor = load("mllama")
    file = REFERENCE / "true" / "Llama-3.2-11B-Vision-Instruct" / "chat_template.json"
    processor.chat_template = json.loads(file.read_text(encoding="utf-8"))["chat_template"]
    assert processor.knows_tools
    assert processor.call_format() == ('{"name": "', '", "parameters": ', "}<|eot_id|>", None)
    both = calling(("weather", '{"city": "Oslo"}'), ("clock", "{}"), content="Wait.")
    for opening in ([message("system", "Be brief.")], [assistant("Be brief.")]):
        messages = [*opening, user(SMALL, "Rain?"), both, result("Wet."), result("Noon.", 1)]
        prompt = processor.apply_chat_template(messages, tools=[WEATHER, CLOCK], add_generation_prompt=True)
        said = ["Given the following", "Be brief.", "Rain?", "Wait.", '{"city": "Oslo"}}', '"parameters": {}}', "Noon."]
        assert sorted(said, key=prompt.index) == said and prompt.count("<|image|>") == 1
    assert "assistant<|end_header_id|>\n\nBe brief." in prompt
