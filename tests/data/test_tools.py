"""Rows with tools, as other trainers write them."""

import json

import datasets
import pytest

import mm_models
from mm_models.errors import InputError
from tests.conversations import SMALL
from tests.tools import CLOCK, RAIN, WEATHER, calling, result

SHOUT = {"type": "function", "function": {"name": "shout", "parameters": {"properties": {"word": {"type": "string"}}}}}
ASKED = {"role": "user", "content": "<image>Rain?"}
OPENAI = [ASKED, calling(("weather", '{"city": "Oslo"}')), result("Wet."), {"role": "assistant", "content": "Yes."}]


def shown(processor, data):
    return [processor.apply_chat_template(row["messages"]) for row in data]


@pytest.fixture
def picture(tmp_path):
    SMALL.save(tmp_path / "small.png")
    return str(tmp_path / "small.png")


def test_each_layout_gives_the_prompt_that_the_server_would(tiny, tmp_path, picture):
    _, processor = tiny("smolvlm")
    call = json.dumps({"name": "weather", "arguments": RAIN[1]})
    turns = zip(("human", "function_call", "observation", "gpt"), (ASKED["content"], call, "Wet.", "Yes."), strict=True)
    rows = [
        {"messages": OPENAI, "tools": [WEATHER]},
        {"messages": [ASKED, calling(RAIN), *OPENAI[2:]], "tools": json.dumps([WEATHER])},
        {"conversations": [{"from": role, "value": text} for role, text in turns], "tools": [WEATHER["function"]]},
    ]
    (tmp_path / "rows.jsonl").write_text("\n".join(json.dumps(row | {"image": picture}) for row in rows))
    wanted = processor.apply_chat_template(OPENAI, tools=[WEATHER]).replace("<image>", "")
    prompts = shown(processor, mm_models.load_conversations(tmp_path / "rows.jsonl"))
    assert [prompt.replace("<image>", " ") for prompt in prompts] == [wanted] * 3


def test_arrows_padding_is_not_learnt(tiny):
    rows = [
        {"messages": [{"role": "user", "content": "Do."}, calling(call)], "tools": [tool]}
        for call, tool in [(RAIN, WEATHER), (("shout", {"word": "Hi"}), SHOUT)]
    ]
    prompts = shown(tiny("smolvlm")[1], mm_models.load_conversations(datasets.Dataset.from_list(rows)))
    assert "null" not in "".join(prompts) and '{"name": "shout", "parameters": {"word": "Hi"}}' in prompts[1]


@pytest.mark.parametrize(
    ("call", "tools", "cause"),
    [
        (RAIN, [CLOCK], "not among the row's tools"),
        (("weather", "{"), [WEATHER], "not a JSON object"),
        (RAIN, [{"a": 1}], "a name"),
    ],
)
def test_a_broken_call_is_not_learnt(call, tools, cause):
    with pytest.raises(InputError, match=cause):
        mm_models.load_conversations(
            [{"messages": [{"role": "user", "content": "Do."}, calling(call)], "tools": tools}]
        )


@pytest.mark.exhaustive
@pytest.mark.slow
def test_a_model_that_was_tuned_on_tools_chooses_to_call_them(checkpoint, tmp_path):
    asked, hello = ({"role": "user", "content": text} for text in ("Time?", "Hello"))
    rounds = [
        [asked, calling(("clock", {})), result("12"), OPENAI[-1]],
        [hello, {"role": "assistant", "content": "Hi."}],
    ]
    rows = [{"messages": messages, "tools": [CLOCK]} for messages in rounds]
    settings = {"full": True, "epochs": 150, "learning_rate": 3e-3, "held_out": 0}
    mm_models.finetune(rows, tmp_path / "out", model=checkpoint("smolvlm"), **settings)
    with mm_models.Engine(*mm_models.load(tmp_path / "out")) as engine:
        called = engine.submit([asked], tools=[CLOCK]).result()
        assert [(call.name, call.arguments) for call in called.tool_calls] == [("clock", "{}")]
        answered = [asked, called.message, result("12") | {"tool_call_id": called.tool_calls[0].id}]
        assert [answer.text for answer in engine.map([answered, [hello]], tools=[CLOCK])] == ["Yes.", "Hi."]
    assert (
        mm_models.evaluate(
            [rows[0] | {"messages": rounds[0][:2]}], model=tmp_path / "out", metrics=["exact_match"]
        ).results["exact_match"]
        == 1
    )
