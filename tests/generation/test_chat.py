import pytest

from mm_models import Chat
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, GREEDY, SMALL, TALL, WIDE

TURNS = [("Hello.", None), ("What is this?", [WIDE]), ("Why?", None), ("And these?", [TALL, SMALL]), ("Sure?", None)]


def afresh(model, processor, messages):
    sequence = model.generate(**processor.apply_chat_template(messages, **ENCODE), **GREEDY)
    return processor.decode(sequence[0, -6:], skip_special_tokens=True).strip()


@pytest.mark.parametrize("name", FAMILIES)
def test_each_turn_equals_asking_afresh_and_sees_only_its_own_pictures(load, monkeypatch, name):
    model, processor = load(name)
    chat, encoded, encode = Chat(model, processor, system="Be brief.", **GREEDY), [], model.model.compute_image_features
    monkeypatch.setattr(
        model.model, "compute_image_features", lambda pictures: encoded.extend(pictures) or encode(pictures)
    )
    for text, images in TURNS:
        encoded.clear()
        answer = chat.ask(text, images)
        assert len(encoded) == len(images or [])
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
