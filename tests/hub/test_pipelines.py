import warnings

import pytest
import torch
from peft import get_peft_model
from PIL import Image
from transformers import pipeline

from mm_models import Engine, lora_config
from mm_models.generation.answers import CAPTION_PROMPT
from tests.checkpoints import DRAWING, EDITING, FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, SMALL, TALL, WIDE, assistant, user
from tests.judging import CASES, ranked
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:An answer was cut")

FAST = {"bagel": {"num_inference_steps": 2}}


def answer(tiny, name, messages):
    model, processor = tiny(name)
    sequence = model.generate(**processor.apply_chat_template(messages, **ENCODE), **GREEDY)
    return processor.decode(sequence[0, -6:], skip_special_tokens=True)


def seeds(*numbers):
    return [torch.Generator().manual_seed(number) for number in numbers]


@pytest.mark.parametrize("name", FAMILIES)
def test_image_to_text_captions_paths_and_lists(checkpoint, tiny, tmp_path, name):
    captioner = pipeline("image-to-text", model=str(checkpoint(name)), dtype=torch.float32)
    WIDE.save(tmp_path / "photo.png")
    caption = answer(tiny, name, [user(WIDE, CAPTION_PROMPT)]).strip()
    assert captioner(str(tmp_path / "photo.png"), **GREEDY) == [{"generated_text": caption}]
    found = captioner([tmp_path / "photo.png", TALL, SMALL], prompt="Why?", batch_size=2, generate_kwargs=GREEDY)
    assert found == [[{"generated_text": answer(tiny, name, [user(p, "Why?")]).strip()}] for p in (WIDE, TALL, SMALL)]


def test_image_to_text_takes_settings_prompts_and_iterators(tiny):
    model, processor = tiny("smolvlm")
    captioner = pipeline("image-to-text", model=model, processor=processor, prompt="Why?", batch_size=2, **GREEDY)
    assert list(captioner(iter([WIDE, TALL]))) == captioner([WIDE, TALL], prompt=["Why?", "Why?"])
    assert captioner(WIDE, longest_edge=32) != captioner(WIDE)
    assert len(captioner(WIDE, num_beams=2, num_return_sequences=2)) == 2
    assert captioner([]) == []
    with pytest.raises(FileNotFoundError, match="absent"):
        captioner("absent.png")
    with pytest.raises(ValueError, match="promt"):
        captioner(WIDE, promt="Why?")


@pytest.mark.parametrize("name", FAMILIES)
def test_image_text_to_text_answers_chats_in_batches(checkpoint, tiny, name):
    chat = pipeline("image-text-to-text", model=str(checkpoint(name)), dtype=torch.float32)
    found = chat(text=MIXED, batch_size=3, generate_kwargs=dict(GREEDY))  # 5.17 writes into it
    assert [records[0]["generated_text"][-1]["content"] for records in found] == [answer(tiny, name, m) for m in MIXED]
    prompt = chat.processor.apply_chat_template(MIXED[1], add_generation_prompt=True)
    (record,) = chat(WIDE, text=prompt, return_full_text=False, generate_kwargs=dict(GREEDY))
    assert record["generated_text"] == answer(tiny, name, MIXED[1])


def routes(model, processor):
    """Each text pipeline as (pictures, options) -> their answers to "Why?"."""
    captioner = pipeline("image-to-text", model=model, processor=processor, prompt="Why?", batch_size=2)
    chat = pipeline("image-text-to-text", model=model, processor=processor, batch_size=2)

    def captions(pictures, **options):
        return [record["generated_text"] for (record,) in captioner(pictures, **options)]

    def replies(pictures, **options):
        found = chat(text=[[user(picture, "Why?")] for picture in pictures], **options)
        return [record["generated_text"][-1]["content"].strip() for (record,) in found]

    return captions, replies


def engines(model, processor, pictures, **options):
    with Engine(model, processor) as engine:
        return [answer.text for answer in engine.map([[user(picture, "Why?")] for picture in pictures], **options)]


@pytest.mark.parametrize("name", sweep(FAMILIES, "bagel", "mllama", "smolvlm"))
def test_sampling_options_mean_what_they_mean_on_the_engine(load, name):
    model, processor = load(name)
    captions, replies = routes(model, processor)
    greedy = engines(model, processor, [WIDE, TALL], max_new_tokens=6, do_sample=False)
    for options, samples in [
        ({"temperature": 5, "seed": 1}, True),
        ({"top_k": 20, "seed": 2}, True),
        ({"top_p": 0.99, "seed": 3}, True),
        ({"temperature": 0}, False),
        ({"temperature": 5.0, "do_sample": False}, False),
    ]:
        wanted = engines(model, processor, [WIDE, TALL], max_new_tokens=6, **options)
        assert (wanted != greedy) == samples
        assert captions([WIDE, TALL], max_new_tokens=6, **options) == wanted
        assert replies([WIDE, TALL], max_new_tokens=6, **options) == wanted


def test_options_given_to_pipeline_hold_and_a_seed_leaves_no_trace(tiny):
    model, processor = tiny("smolvlm")
    options = {"temperature": 5.0, "seed": 1, "max_new_tokens": 6}
    (wanted,) = engines(model, processor, [WIDE], **options)
    state = torch.get_rng_state()
    chat = pipeline("image-text-to-text", model=model, processor=processor, **options)
    (record,) = chat(text=[user(WIDE, "Why?")], return_full_text=False, generate_kwargs={"repetition_penalty": 1.0})
    assert record["generated_text"].strip() == wanted
    assert torch.equal(torch.get_rng_state(), state)


def spelling(processor, text):
    """Options with which the byte-level SmolVLM writes this text, and then ends."""
    tokens = [*processor.tokenizer.encode(text, add_special_tokens=False), processor.tokenizer.eos_token_id]
    lengths = []

    def spell(ids, scores):
        lengths.append(ids.shape[1])
        return scores.index_fill(1, torch.tensor([tokens[min(ids.shape[1] - lengths[0], len(tokens) - 1)]]), 1e4)

    return {"logits_processor": [spell]}


@pytest.mark.parametrize(("stop", "wanted"), [(" ", "A"), (["pear", "z"], "A green"), ("?", "A green pear.")])
def test_a_stop_string_ends_the_answer_and_is_left_out(tiny, stop, wanted):
    model, processor = tiny("smolvlm")
    for route in routes(model, processor):
        assert route([WIDE], stop_strings=stop, **spelling(processor, " A green pear.")) == [wanted]


def test_a_continued_answer_loses_only_its_stop_string(tiny):
    model, processor = tiny("smolvlm")
    chat = pipeline("image-text-to-text", model=model, processor=processor)
    (record,) = chat(text=[user("Why?"), assistant("A. B")], stop_sequence=".", **spelling(processor, "ig. Yes"))
    assert record["generated_text"][-1]["content"][-1]["text"] == "A. Big"


def test_only_a_cut_answer_is_named_as_cut(tiny):
    model, processor = tiny("smolvlm")
    for route in routes(model, processor):
        with pytest.warns(UserWarning, match="cut after 4 tokens, at 'A pe'. Raise `max_new_tokens`"):
            route([WIDE], max_new_tokens=4, **spelling(processor, "A pear"))
        with warnings.catch_warnings(action="error", category=UserWarning):
            assert route([WIDE], max_new_tokens=7, **spelling(processor, "A pear")) == ["A pear"]
            assert route([WIDE], max_new_tokens=4, stop_strings="e", **spelling(processor, "A pear")) == ["A p"]


def test_a_stop_token_that_prints_does_not_trail_the_json(tiny):
    model, processor = tiny("smolvlm")
    (stop,) = processor.tokenizer.encode("!", add_special_tokens=False)
    for route in routes(model, processor):
        assert route([WIDE, TALL], json_schema={"enum": ["pear"]}, eos_token_id=stop) == ['"pear"'] * 2


def test_json_is_valid_or_an_error(tiny):
    model, processor = tiny("smolvlm")
    for route in routes(model, processor):
        assert route([WIDE, TALL], json_schema={"enum": ["pear"]}) == ['"pear"'] * 2
        with pytest.raises(ValueError, match="before its JSON was whole"):
            route([WIDE], json_schema={"enum": ["pear"]}, max_new_tokens=3)
        with pytest.raises(ValueError, match="breaks json_schema"):
            schema = {"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}
            route([WIDE], json_schema=schema, **spelling(processor, "0"))


@pytest.mark.parametrize("options", [{"top_p": 1.5}, {"stop_strings": [""]}, {"seed": "1"}], ids=str)
def test_what_the_engine_refuses_is_refused(tiny, options):
    for route in routes(*tiny("smolvlm")):
        with pytest.raises(ValueError, match=min(options)):
            route([WIDE], **options)


@pytest.mark.parametrize("name", sweep(DRAWING, "bagel"))
def test_a_seed_draws_what_it_draws_on_the_engine(load, name):
    model, processor = load(name)
    painter = pipeline("text-to-image", model=model, processor=processor, **FAST.get(name, {}))
    (_, second), _ = painter(["a pear", "a fig"], seed=4, num_images_per_prompt=2)
    with Engine(model, processor) as engine:
        (wanted,) = engine.draw([user("a pear")], seed=5, **FAST.get(name, {})).result().images
    assert torch.tensor(list(second.tobytes())).sub(torch.tensor(list(wanted.tobytes()))).abs().max() <= 1
    with pytest.raises(ValueError, match="not both"):
        painter("a pear", seed=0, generator=seeds(0))


@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("bagel", True)))
def test_best_of_gives_the_judges_favourites(tiny, name, edits):
    model, processor = tiny(name)
    task, given = ("image-to-image", (SMALL, "a pear")) if edits else ("text-to-image", ("a pear",))
    painter = pipeline(task, model=model, processor=processor, seed=5, **FAST.get(name, {}))
    best, second, _ = ranked(tiny(name), given, painter(*given, num_images_per_prompt=3), 5)
    for wanted, picture in zip((best, second), painter(*given, best_of=3, num_images_per_prompt=2), strict=True):
        wanted.assert_is(picture)


def test_best_of_follows_torchs_seed_and_takes_no_generator_also_in_pefts_wrapper(load):
    model, processor = load("janus_pro_hf")
    model = get_peft_model(model, lora_config(model))
    painter = pipeline("text-to-image", model=model, processor=processor, best_of=2)
    torch.manual_seed(0)
    first, second = painter(["a pear", "a pear"])
    torch.manual_seed(0)
    assert painter("a pear") == first != second
    assert painter("a pear", best_of=None, generator=seeds(3)) == painter("a pear", best_of=1, seed=3)
    for options in ({"generator": seeds(0)}, {"num_images_per_prompt": 3}, {"best_of": 0}):
        with pytest.raises(ValueError, match="best_of"):
            painter("a pear", **options)


@pytest.mark.parametrize("name", DRAWING)
def test_text_to_image_gives_each_prompt_its_own_picture(checkpoint, name):
    painter = pipeline("text-to-image", model=str(checkpoint(name)), dtype=torch.float32, **FAST.get(name, {}))
    pear = painter("a pear", generator=seeds(2)[0])
    assert isinstance(pear, Image.Image)
    pairs = painter(["a fig", "a pear"], num_images_per_prompt=2, generator=seeds(0, 1, 2, 3))
    assert [len(pair) for pair in pairs] == [2, 2]
    assert torch.tensor(list(pairs[1][0].tobytes())).sub(torch.tensor(list(pear.tobytes()))).abs().max() <= 1


@pytest.mark.parametrize("name", EDITING)
def test_image_to_image_depends_on_the_picture(checkpoint, name):
    editor = pipeline("image-to-image", model=str(checkpoint(name)), dtype=torch.float32, **FAST.get(name, {}))
    first, second = (editor(p, prompt="make it red", generator=seeds(0)) for p in (SMALL, SMALL.rotate(90)))
    assert first.size == second.size
    assert first.tobytes() != second.tobytes()
    with pytest.raises(ValueError, match="`prompt`"):
        editor(SMALL)


def test_a_pipeline_that_cannot_draw_or_edit_names_those_that_can(checkpoint):
    with pytest.raises(ValueError, match=r"cannot draw.*BAGEL"):
        pipeline("text-to-image", model=str(checkpoint("smolvlm")))
    with pytest.raises(ValueError, match=r"cannot edit.*BAGEL"):
        pipeline("image-to-image", model=str(checkpoint("janus_pro_hf")))(SMALL, prompt="make it red")
