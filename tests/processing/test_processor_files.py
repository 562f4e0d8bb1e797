"""What a processor reads from transformers' files, and what it writes into them."""

import json
import shutil

import pytest
from transformers import AutoModelForCausalLM, AutoProcessor, PreTrainedTokenizerFast

from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE

LEFT_OUT = ["<image_placeholder>", "<patch_placeholder>", "<|ref|>", "<|/ref|>", "<|det|>", "<|/det|>", "<|grounding|>"]
LEFT_OUT += ["<|User|>", "<|Assistant|>"]


def read(file):
    return json.loads(file.read_text(encoding="utf-8"))


@pytest.mark.parametrize("listed_in", ["special_tokens_map.json", "added_tokens.json", "tokenizer_config.json"])
def test_tokens_that_only_the_smaller_files_list_are_added(tiny, checkpoint, tmp_path, listed_in):
    whole_model, whole = tiny("janus_pro")
    shutil.copytree(checkpoint("janus_pro"), tmp_path, dirs_exist_ok=True)
    backend = read(tmp_path / "tokenizer.json")
    numbers = {token["content"]: token["id"] for token in backend["added_tokens"] if token["content"] in LEFT_OUT}
    backend["added_tokens"] = [token for token in backend["added_tokens"] if token["content"] not in LEFT_OUT]
    (tmp_path / "tokenizer.json").write_text(json.dumps(backend))
    (tmp_path / "special_tokens_map.json").unlink()
    entries = {number: {"content": name, "special": True} for name, number in reversed(numbers.items())}
    contents = {
        "special_tokens_map.json": {"additional_special_tokens": LEFT_OUT},
        "added_tokens.json": dict(sorted(numbers.items())),
        "tokenizer_config.json": read(tmp_path / "tokenizer_config.json") | {"added_tokens_decoder": entries},
    }
    (tmp_path / listed_in).write_text(json.dumps(contents[listed_in]))

    processor = AutoProcessor.from_pretrained(tmp_path)
    assert processor.tokenizer.get_vocab() == PreTrainedTokenizerFast.from_pretrained(tmp_path).get_vocab()
    found, wanted = (p.apply_chat_template(ONE_PICTURE, **ENCODE)["input_ids"].tolist() for p in (processor, whole))
    assert found == wanted
    assert AutoModelForCausalLM.from_pretrained(tmp_path).config.image_token_id == whole_model.config.image_token_id


def test_the_older_files_do_not_count_beside_a_list_in_the_tokenizer_config(checkpoint, tmp_path):
    shutil.copytree(checkpoint("mllama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "added_tokens.json").write_text(json.dumps({"<stale>": 9999}))
    assert not AutoProcessor.from_pretrained(tmp_path).has_token("<stale>")


def test_a_cut_tokenizer_file_is_named(checkpoint, tmp_path):
    shutil.copytree(checkpoint("mllama"), tmp_path, dirs_exist_ok=True)
    (tmp_path / "tokenizer.json").write_bytes((tmp_path / "tokenizer.json").read_bytes()[:999])
    with pytest.raises(OSError, match=r"tokenizer\.json"):
        AutoProcessor.from_pretrained(tmp_path)


@pytest.mark.parametrize(
    ("name", "changes", "file", "key", "value"),
    [
        ("smolvlm", {"longest_edge": 32}, "preprocessor_config.json", "size", {"longest_edge": 32}),
        ("smolvlm", {"do_image_splitting": False}, "preprocessor_config.json", "do_image_splitting", False),
        ("smolvlm", {"image_seq_len": 9}, "processor_config.json", "image_seq_len", 9),
        ("mllama", {"tile_size": 14}, "preprocessor_config.json", "size", {"height": 14, "width": 14}),
        ("molmo_o", {"max_crops": 2}, "preprocessor_config.json", "max_crops", 2),
        (
            "janus_pro_hf",
            {"use_default_system_prompt": False},
            "processor_config.json",
            "use_default_system_prompt",
            False,
        ),
        *[(name, {"image_std": (2, 2, 2)}, "preprocessor_config.json", "image_std", [2, 2, 2]) for name in FAMILIES],
    ],
)
def test_a_changed_setting_is_saved_where_other_runtimes_read_it(checkpoint, tmp_path, name, changes, file, key, value):
    processor = AutoProcessor.from_pretrained(checkpoint(name), **changes, max_images=7)
    processor.save_pretrained(tmp_path)
    assert read(tmp_path / file)[key] == value
    assert AutoProcessor.from_pretrained(tmp_path).settings == processor.settings


def test_a_setting_is_changed_in_the_nested_layout_too(checkpoint, tmp_path):
    shutil.copytree(checkpoint("smolvlm"), tmp_path, dirs_exist_ok=True)
    images = read(tmp_path / "preprocessor_config.json")
    (tmp_path / "preprocessor_config.json").unlink()
    (tmp_path / "processor_config.json").write_text(json.dumps({"image_seq_len": 4, "image_processor": images}))
    processor = AutoProcessor.from_pretrained(tmp_path)
    processor.image_processor.size["longest_edge"] = 32
    processor.save_pretrained(tmp_path)
    assert read(tmp_path / "processor_config.json")["image_processor"] == images | {"size": {"longest_edge": 32}}


def test_chameleons_low_level_call_ends_the_turn_once(tiny):
    _, processor = tiny("chameleon")

    def prompt(text, **keywords):
        return processor.decode(processor(text=text, **keywords)["input_ids"][0])

    assert prompt("Hi") == prompt("Hi<reserved08706>") == "<s>Hi<reserved08706>"
    assert prompt("Hi", return_for_text_completion=True) == "<s>Hi"
    assert prompt("Hi", add_special_tokens=False) == "Hi"


def test_all_named_templates_are_saved_and_read(load, tmp_path):
    _, processor = load("smolvlm")
    processor.chat_template = {"default": "a", "rag": "b", "tool_use": "c"}
    processor.save_pretrained(tmp_path)
    assert AutoProcessor.from_pretrained(tmp_path).chat_template == processor.chat_template


@pytest.mark.parametrize("name", FAMILIES)
def test_a_pad_token_can_be_named_when_loading(checkpoint, name):
    processor = AutoProcessor.from_pretrained(checkpoint(name), pad_token="(PAD)")
    short = processor(text=["a", "a longer one"], padding=True, return_tensors="pt")["input_ids"][0]
    assert processor.decode(short[:1]) == "(PAD)"
