import openai
import pytest

from mm_models import Engine
from tests.conversations import ONE_PICTURE, WIDE
from tests.serving.servers import Server
from tests.serving.test_adapters import save_adapters

LABELS = {"choices": ["cat", "dog", "owl"]}


def test_the_winner_comes_with_its_probability_whole_or_streamed(served, tiny):
    server = served("smolvlm")
    with Engine(*tiny("smolvlm")) as engine:
        wanted = engine.choose(ONE_PICTURE, **LABELS).result()
    answer = server.chat(WIDE, "What is this?", extra_body=LABELS, temperature=0, n=1)
    (choice,) = answer.choices
    assert (choice.message.content, choice.finish_reason) == (wanted.text, "stop")
    assert choice.probabilities == pytest.approx(wanted.probabilities, abs=1e-3)
    assert answer.usage.prompt_tokens == server.chat(WIDE, "What is this?").usage.prompt_tokens
    chunks = [chunk.choices[0] for chunk in server.chat(WIDE, "What is this?", extra_body=LABELS, stream=True)]
    assert "".join(chunk.delta.content or "" for chunk in chunks) == wanted.text
    assert chunks[-1].probability == pytest.approx(choice.probability, abs=1e-3)


def test_the_named_adapter_chooses(load, checkpoint, tmp_path):
    with Server(checkpoint("smolvlm"), name="base", adapters=save_adapters(load, "smolvlm", tmp_path)) as server:
        found = [server.chat(WIDE, model=name, extra_body=LABELS).choices[0].probability for name in ("base", "a", "b")]
    assert len({round(probability, 4) for probability in found}) == 3


@pytest.mark.parametrize(
    "fields",
    [
        *({"choices": wrong} for wrong in ("cat,dog", [], ["cat"], ["cat", "cat"], ["cat", ""], ["a", "b" * 40_000])),
        *({"n": 2}, {"temperature": 0.7}, {"logprobs": True}, {"stop": "."}, {"think": True}),
        {"response_format": {"type": "json_object"}},
        {"tools": [{"type": "function", "function": {"name": "look"}}]},
    ],
    ids=lambda fields: str(fields)[:30],
)
def test_what_cannot_be_chosen_is_refused(served, fields):
    with pytest.raises(openai.BadRequestError, match=next(iter(fields))):
        served("smolvlm").chat(extra_body=LABELS | fields)
    served("smolvlm").wait_for(places_taken=0)
