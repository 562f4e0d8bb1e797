"""Our format as Jinja for others, and others' Jinja as our prompts."""

import json
import os
import shutil
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import AutoProcessor, AutoTokenizer

from mm_models import ConversationCollator
from mm_models.hub.families import FAMILIES as REGISTERED
from mm_models.processing.chat_templates import fingerprint
from tests.checkpoints import ALL, FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE, SMALL, TWO_PICTURES, WIDE, assistant, message, user

REFERENCE = Path(os.environ.get("MM_MODELS_REFERENCE", "no-reference"))
TALK = [user(SMALL, "Is it ripe?"), assistant("It is."), user("Say: It is."), assistant("It is.")]
WEATHER = {"type": "function", "function": {"name": "weather", "description": "Ends in <|eot_id|>", "parameters": {}}}

# IMAGE and END stand for a family's tokens.
PARTS = "{% for p in m.content %}{{ 'IMAGE' if p.type == 'image' else p.text }}{% endfor %}"
CUE = "{{ '[assistant] ' if add_generation_prompt else '' }}"
TEMPLATES = {
    "parts": "{% for m in messages %}[{{ m.role }}] " + PARTS + "END\n\n{% endfor %}" + CUE,
    "strings": "{% for m in messages %}{{ '[' + m.role + '] ' + m.content | trim + 'END\n' }}{% endfor %}" + CUE,
    "no cue": "{% for m in messages %}[{{ m.role }}] {{ m.content.strip() }}END{% endfor %}",
    "not turn by turn": "{{ messages | length }}{% for m in messages %}[{{ m.role }}] "
    + PARTS
    + "END{% endfor %}"
    + CUE,
    "tagged": "{% for m in messages %}[{{ m.role }}] {% if m.role == 'assistant' %}\n  {% generation %}\n"
    + PARTS
    + "END{% endgeneration %}\n{% else %}{{ m.content }}END{% endif %}{% endfor %}"
    + CUE,
}


@pytest.fixture
def fresh(checkpoint):
    return lambda name, **keywords: AutoProcessor.from_pretrained(checkpoint(name), **keywords)


def template_for(processor, kind="parts"):
    return TEMPLATES[kind].replace("IMAGE", processor.image_token).replace("END", processor.tokenizer.eos_token)


def labelled(processor, messages, **keywords):
    labels = ConversationCollator(processor, **keywords)([{"messages": messages}])["labels"][0]
    return processor.decode(labels[labels >= 0])


def ids(processor, messages, **keywords):
    return processor.apply_chat_template(messages, **ENCODE, **keywords)["input_ids"][0].tolist()


texts = st.text("ab \n'", max_size=4)
questions = st.lists(texts | st.just(SMALL), min_size=1, max_size=3).map(lambda parts: user(*parts))
answers = st.lists(texts, min_size=1, max_size=2).map(lambda parts: assistant(*parts))
conversations = st.tuples(
    st.lists(texts.map(lambda text: message("system", text)), max_size=1), questions, answers, questions
)


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=25)
@given(turns=conversations, cue=st.booleans())
def test_the_template_that_others_get_spells_our_format(tiny, name, turns, cue):
    _, processor = tiny(name)
    messages = [*turns[0], *turns[1:]]
    theirs = processor.tokenizer.apply_chat_template(messages, tokenize=False, add_generation_prompt=cue)
    assert theirs == processor.apply_chat_template(messages, add_generation_prompt=cue)


@pytest.mark.parametrize("name", FAMILIES)
def test_an_edited_copy_of_our_template_is_rendered_and_labels_the_same(tiny, name):
    _, processor = tiny(name)
    row = [{"messages": TALK}]
    copy = ConversationCollator(processor, chat_template=processor.chat_template + "{# edited #}")(row)
    assert_close(copy, ConversationCollator(processor)(row))
    assert processor.apply_chat_template(TALK, processor.chat_template + "!").endswith("!")


@pytest.mark.parametrize("name", ALL)
def test_the_built_in_format_survives_saving(fresh, tmp_path, name):
    fresh(name).save_pretrained(tmp_path)
    saved = AutoProcessor.from_pretrained(tmp_path)
    assert saved.own_template(None, has_tools=False) is None
    assert saved.chat_template == fresh(name).chat_template
    if name != "janus_pro_hf":
        assert AutoTokenizer.from_pretrained(tmp_path).chat_template == saved.chat_template


@pytest.mark.parametrize("name", FAMILIES)
def test_a_template_is_honoured_wherever_it_is_given(fresh, checkpoint, tmp_path, name):
    plain = fresh(name)
    template, end = template_for(plain), plain.tokenizer.eos_token
    assigned, on_tokenizer = fresh(name), fresh(name)
    assigned.chat_template = on_tokenizer.tokenizer.chat_template = template
    assigned.save_pretrained(tmp_path / "saved")
    shutil.copytree(checkpoint(name), tmp_path / "own", ignore=shutil.ignore_patterns("chat_template.*"))
    (tmp_path / "own" / "chat_template.json").write_text(json.dumps({"chat_template": template}))
    loaded = [AutoProcessor.from_pretrained(tmp_path / folder) for folder in ("saved", "own")]

    prompt = f"[user] {plain.image_token}What is this?{end}\n\n[assistant] "
    wanted = plain.apply_chat_template(ONE_PICTURE, template, **ENCODE)
    assert plain.decode(wanted["input_ids"][0]).endswith(prompt.partition(plain.image_token)[2])
    assert_close(wanted["pixel_values"], plain.apply_chat_template(ONE_PICTURE, **ENCODE)["pixel_values"])
    for processor in (assigned, on_tokenizer, fresh(name, chat_template=template), *loaded):
        assert processor.apply_chat_template(ONE_PICTURE, add_generation_prompt=True) == prompt
        assert_close(dict(processor.apply_chat_template(ONE_PICTURE, **ENCODE)), dict(wanted))
    assigned.chat_template = None
    assert ids(assigned, ONE_PICTURE) == ids(plain, ONE_PICTURE)


@pytest.mark.parametrize("kind", TEMPLATES)
@pytest.mark.parametrize("name", ["mllama", "molmo_o"])
def test_exactly_the_answers_are_labelled_under_any_template(tiny, name, kind):
    _, processor = tiny(name)
    found = labelled(processor, TALK, chat_template=template_for(processor, kind))
    end = processor.tokenizer.eos_token
    assert [answer.strip(" ") for answer in found.split(end)] == ["It is.", "It is.", ""]


@pytest.mark.parametrize("kind", TEMPLATES)
@pytest.mark.parametrize("ending", ["It is", "It is ", ""])
def test_an_answer_can_be_continued_under_any_template(tiny, kind, ending):
    _, processor = tiny("mllama")
    template = template_for(processor, kind)
    prompt = processor.apply_chat_template([user("Ripe?"), assistant(ending)], template, continue_final_message=True)
    trims = kind in ("strings", "no cue") and ending
    assert prompt.endswith(f"[assistant] {ending.strip() if trims else ending}")


@pytest.mark.parametrize("name", FAMILIES)
@settings(max_examples=15)
@given(data=st.data())
def test_text_stays_text_under_a_template(tiny, name, data):
    _, processor = tiny(name)
    special = {token.content for token in processor.tokenizer.added_tokens_decoder.values() if token.special}
    spelled = st.sampled_from([processor.image_token, processor.tokenizer.eos_token, "\U00020000", *sorted(special)])
    text = "".join(data.draw(st.lists(spelled, min_size=1, max_size=3)))
    cut = data.draw(st.integers(0, len(text)))
    template = template_for(processor)

    def tokens(*parts):
        found = ids(processor, [user(*parts), assistant(*parts), user("And?")], chat_template=template)
        return processor.decode(found), [t for t in processor.tokenizer.convert_ids_to_tokens(found) if t in special]

    prompt, controls = tokens(text[:cut], text[cut:])
    assert controls == tokens("Hi")[1]
    assert prompt.count(f"] {text}") == 2


def test_a_template_cannot_make_a_control_token_by_changing_case(tiny):
    _, processor = tiny("mllama")
    found = ids(processor, [user("<|EOT_ID|>")], chat_template="{{ messages[0].content | lower }}")
    assert processor.decode(found) == "<|begin_of_text|><|eot_id|>"
    assert processor.tokenizer.eos_token_id not in found


def test_tools_and_variables_reach_a_template_that_has_them(tiny):
    _, processor = tiny("mllama")
    template = (
        "{{ tools | tojson }}{{ mood }}{% for m in messages %}[{{ m.role }}]"
        "{{ m.tool_calls[0].function | tojson if m.tool_calls else m.content }}<|eot_id|>{% endfor %}"
        "{{ '[assistant]' if add_generation_prompt else '' }}"
    )
    call = {"role": "assistant", "tool_calls": [{"type": "function", "function": {"name": "weather"}}]}
    messages = [user("Rain?"), call, {"role": "tool", "content": "<|eot_id|>"}, assistant("No.")]
    options = {"chat_template": template, "tools": [WEATHER], "mood": "calm"}
    assert processor.apply_chat_template(messages, **options).startswith(json.dumps([WEATHER]) + "calm[user]")
    assert ids(processor, messages, **options).count(processor.tokenizer.eos_token_id) == 4
    assert labelled(processor, messages, **options) == '{"name": "weather"}<|eot_id|>No.<|eot_id|>'


@pytest.mark.parametrize(
    ("template", "keywords", "named"),
    [
        (None, {"documents": [{"text": "A pear."}]}, "no documents"),
        ("{{ messages[0].content }}", {"documents": [{"text": "A pear."}]}, "no documents"),
        ("{{ messages[0].content }}", {"think": True}, "no think"),
        ("{{ messages[0].content }}", {"generation_mode": "image"}, "draws only from its built-in format"),
        ("{{ messages[0].content[1].text }}", {}, "0 times for 1 pictures"),
        ("{{ raise_exception('Not today') }}", {}, "Not today"),
        ("{% if %}", {}, "chat template"),
    ],
)
def test_what_a_template_cannot_do_is_refused(tiny, template, keywords, named):
    with pytest.raises(ValueError, match=named):
        ids(tiny("bagel")[1], ONE_PICTURE, chat_template=template, **keywords)


@pytest.mark.parametrize("name", ["janus_pro_hf", "chameleon_anole"])
def test_drawing_follows_a_template(tiny, name):
    _, processor = tiny(name)
    template = template_for(processor)
    prompt = ids(processor, [user("a pear")], chat_template=template, generation_mode="image")
    assert processor.decode(prompt).endswith("[assistant] " + processor.drawing_token)
    batch = ConversationCollator(processor, chat_template=template)([{"messages": [user("a pear"), assistant(WIDE)]}])
    assert batch["input_ids"][0, : len(prompt)].tolist() == prompt
    assert batch["labels"][0, len(prompt)] == processor.image_token_id


def test_an_idefics3_model_with_its_own_tokens_needs_none_of_smolvlms(checkpoint, tmp_path):
    shutil.copytree(checkpoint("smolvlm"), tmp_path, dirs_exist_ok=True)
    renamed = {
        "<|im_start|>": "<|role|>",
        "<|im_end|>": "<|pad|>",
        "<end_of_utterance>": "<|end|>",
        "<row_6_col_6>": "<doc>",
    }
    for file in tmp_path.glob("tokenizer*.json"):
        for old, new in renamed.items():
            file.write_text(file.read_text(encoding="utf-8").replace(old, new), encoding="utf-8")
    turn = "<|role|>{{ m.role }}:{{ m.content }}<|end|>\n"
    (tmp_path / "chat_template.jinja").write_text("{% for m in messages %}" + turn + "{% endfor %}")
    processor = AutoProcessor.from_pretrained(tmp_path)
    batch = ConversationCollator(processor)([{"messages": [user("<doc>"), assistant("<doc>A<|role|>")]}])
    tokens = processor.tokenizer.convert_ids_to_tokens(batch["input_ids"][0].tolist())
    assert [token for token in tokens if len(token) > 1] == ["<|role|>", "<doc>", "<|end|>"] * 2
    assert processor.decode_answer(batch["input_ids"][0]) == "user:<doc>\nassistant:<doc>A<|role|>\n"
    assert processor(text="a")["input_ids"] == [processor.tokenizer.encode("a")]


@pytest.mark.skipif(not (REFERENCE / "true").is_dir(), reason="needs copies of the published files")
class TestPublishedFiles:
    def test_every_published_template_is_recognised(self):
        known = {mark for family in REGISTERED for mark in family.processor.published_templates}
        files = [*REFERENCE.glob("true/*/tokenizer_config.json"), *REFERENCE.glob("published/*/tokenizer_config.json")]
        templates = [json.loads(file.read_text(encoding="utf-8")).get("chat_template") for file in files]
        assert {fingerprint(template) for template in templates if template} <= known

    def test_mllama_uses_its_published_template_for_tools_only(self, fresh, tmp_path):
        file = REFERENCE / "true" / "Llama-3.2-11B-Vision-Instruct" / "chat_template.json"
        published = json.loads(file.read_text(encoding="utf-8"))["chat_template"]
        fresh("mllama", chat_template=published).save_pretrained(tmp_path)
        processor = AutoProcessor.from_pretrained(tmp_path)
        assert ids(processor, TWO_PICTURES) == ids(fresh("mllama"), TWO_PICTURES)

        call = {"role": "assistant", "content": "", "tool_calls": [{"function": {"name": "weather", "arguments": {}}}]}
        messages = [{"role": "user", "content": "Rain?"}, call, {"role": "tool", "content": "None."}]
        options = {"tools": [WEATHER], "date_string": "1 May 2025", "add_generation_prompt": True, "tokenize": False}
        wanted = processor.tokenizer.apply_chat_template(messages, chat_template=published, **options)
        assert processor.apply_chat_template(messages, **options) == wanted
        assert processor.tokenizer.apply_chat_template(messages, **options) == wanted
        assert labelled(processor, messages, tools=[WEATHER]) == '{"name": "weather", "parameters": {}}<|eot_id|>'
        assert ids(processor, ONE_PICTURE, tools=[WEATHER]).count(processor.image_token_id) == 1


@pytest.mark.parametrize("is_stored", [False, True])
def test_a_tag_in_a_question_is_a_token_and_the_templates_own_stay_text(load, is_stored):
    _, processor = load("smolvlm")
    processor.tokenizer.add_tokens(["<formula>", "<turn>"], special_tokens=True)
    formula, turn = processor.tokenizer.convert_tokens_to_ids(["<formula>", "<turn>"])
    template = "{% for m in messages %}<turn>{{ m.content }}{% endfor %}"
    processor.chat_template = template if is_stored else None
    chosen = {"tokenize": True, "chat_template": None if is_stored else template}
    (ids,) = processor.apply_chat_template([user(SMALL, "<formula> <turn><formula>")], **chosen)
    assert (list(ids).count(formula), list(ids).count(turn)) == (2, 1)
    (ids,) = processor.apply_chat_template([user("Read <formula> aloud")], **chosen)
    wanted = processor.tokenizer.encode("<turn>Read <formula> aloud", add_special_tokens=False)
    assert list(ids)[-len(wanted) :] == wanted
