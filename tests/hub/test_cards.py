import ast
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from huggingface_hub import ModelCard
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt
from peft import get_peft_model
from typer.testing import CliRunner

import mm_models
from mm_models.checkpoints.source import Source
from mm_models.cli.main import app
from mm_models.hub.cards import History, public_card, public_name, save_card, write_card
from tests.conversations import WIDE
from tests.hub.elsewhere import run_example

TRAINING = {"epochs": 3, "learning_rate": 2e-4, "lora": {"rank": 16, "parts": ["language", "drawing"]}}
RESULTS = {"loss before": 2.5, "loss after": 0.123456789}
OWN_LICENCE = "---\nlicense: other\nlicense_name: research-terms\nlicense_link: LICENSE\nbase_model: older/one\n---\n"


@pytest.fixture
def adapter(tmp_path):
    (tmp_path / "adapter").mkdir()
    (tmp_path / "adapter" / "adapter_config.json").write_text("{}")
    return tmp_path / "adapter"


def save_adapter(model, folder):
    get_peft_model(model, mm_models.lora_config(model, r=2)).save_pretrained(folder)
    return folder


def test_an_adapters_card_has_its_metadata_settings_and_results(hub, adapter):
    hub.publish("authors/base", card="---\nlicense: apache-2.0\n---\n# Base", gated=True)
    card = ModelCard.load(write_card(adapter, "authors/base", ["lab/pets"], TRAINING, RESULTS, draws=True))
    data = card.data
    assert (data.base_model, data.license, data.datasets) == ("authors/base", "apache-2.0", ["lab/pets"])
    assert (data.library_name, data.pipeline_tag) == ("peft", "any-to-any")
    for line in ("- `learning_rate`: `0.0002`", "  - `parts`: `language`, `drawing`", "- `loss after`: `0.123457`"):
        assert f"\n{line}\n" in card.text


def test_a_licence_of_the_authors_own_keeps_its_name_and_link(hub, adapter):
    hub.publish("authors/base", card=OWN_LICENCE)
    data = ModelCard.load(write_card(adapter, "authors/base")).data
    assert (data.license, data.license_name, data.base_model) == ("other", "research-terms", "authors/base")
    assert data.license_link == f"{hub.address}/authors/base/resolve/main/LICENSE"


@pytest.mark.parametrize("base_card", [None, "# No metadata", "---\ntags: [a]\n---\n", "---\nlicense: [\n---\n"])
def test_a_licence_is_never_invented(hub, adapter, base_card):
    hub.publish("authors/base", card=base_card)
    card = ModelCard.load(write_card(adapter, "authors/base"))
    assert card.data.license is None and "licence was not found" in card.text


def test_without_a_network_the_card_is_written_at_once_with_what_is_known(hub, adapter):
    for name in ("authors/seen", "authors/unseen"):
        hub.publish(name, card="---\nlicense: mit\n---\n")
    write_card(adapter, "authors/seen")
    hub.disconnect()
    assert ModelCard.load(write_card(adapter, "authors/seen")).data.license == "mit"
    assert ModelCard.load(write_card(adapter, "authors/unseen")).data.license is None
    assert not hub.retries


def test_local_paths_stay_out_of_a_card(adapter, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    base, data = tmp_path / "secret" / "base", Path("secret/train.jsonl")
    base.mkdir(parents=True)
    data.touch()
    (base / "README.md").write_bytes(b"\xef\xbb\xbf---\r\nlicense: mit\r\n---\r\n")  # as Windows saves it
    settings = {"output": tmp_path / "secret" / "out", "rewards": [f"{tmp_path}/secret/mine.py:score"]}
    results = {"after": {r"C:\secret\mine.py:score": 1}}
    card = ModelCard.load(write_card(adapter, base, [str(data)], settings, results))
    assert (card.data.base_model, card.data.datasets, card.data.license) == (None, None, "mit")
    assert "secret" not in card.content and "`train.jsonl`" in card.text


@given(
    st.sampled_from(["/", "../", "C:\\", "~/"]),
    st.lists(st.text("ab é-", min_size=1), min_size=2),
    st.sampled_from("/\\"),
)
def test_of_any_path_only_the_last_part_is_told(root, parts, separator):
    assert public_name(root + separator.join(parts)) == parts[-1]


def test_a_folder_of_the_hubs_cache_is_told_by_its_name_there():
    assert public_name("/home/me/.cache/hub/models--lab--a-model/snapshots/0a1b") == "lab/a-model"


def test_a_row_that_was_asked_for_is_shared_and_the_samples_are_not(adapter):
    (adapter / "samples.png").touch()
    written = write_card(adapter, adapter, example={"prompt": "Who signed?", "has_image": True}).read_text()
    assert "Who signed?" in public_card(adapter) and "samples.png" not in public_card(adapter)
    assert "samples.png" in written and History.read(Source.of(adapter)).example["prompt"] == "Who signed?"


def test_numbers_of_numpy_and_torch_are_written_as_numbers(adapter, tmp_path):
    write_card(adapter, tmp_path, results={"a": np.float32(0.5), "b": torch.tensor(2), "c": None})
    assert History.read(Source.of(adapter)).results == {"a": 0.5, "b": 2, "c": None}


def structure(card):
    """The kinds of all its elements, but for plain text and inline code."""
    tokens = MarkdownIt("commonmark").enable(["table", "strikethrough"]).parse(card.text)
    return [
        part.type for token in tokens for part in token.children or [token] if part.type not in ("text", "code_inline")
    ]


@settings(max_examples=60)
@given(st.text(st.sampled_from("`*_[]()<>|#-:!&\\{}%'\" \t\r\n\x85\u2028a\u00e9\U0001f350"), min_size=1))
@example("x\n---\nlicense: mit\n---\n# Owned")
@example("`` <script>alert(1)</script> [a](b)\n```python\nimport os\n```")
@example("{{ 7 * 7 }}")
@example("no")
def test_a_users_text_stays_text(tmp_path_factory, text):
    folder = tmp_path_factory.getbasetemp()

    def history(text):
        example = dict.fromkeys(("prompt", "has_image", "expected", "answer", "drawing_prompt"), text)
        results = {"before": {text: text}, "after": {text: text}}
        return History(text, [text], {text: {text: [text]}}, results, {}, {"source": text, "rows": 1}, example)

    harmless = structure(ModelCard.load(save_card(folder, history("word"), True)))
    card = ModelCard.load(save_card(folder, history(text), True))
    assert structure(card) == harmless
    assert card.data.to_dict().keys() == {"library_name", "pipeline_tag", "tags", "mm_models"}
    assert History.of_record(card.data.mm_models) == history(text)
    (code,) = [token.content for token in MarkdownIt().parse(card.text) if token.type == "fence"]
    assert [node.value for node in ast.walk(ast.parse(code)) if isinstance(node, ast.Constant)].count(text) >= 2


def test_an_export_carries_over_what_the_adapters_card_recorded(load, tmp_path):
    folder = save_adapter(load("smolvlm")[0], tmp_path / "adapter")
    recorded = History("authors/base", ["lab/pets", "train.jsonl"], TRAINING, RESULTS, {"license": "mit"})
    save_card(folder, recorded, False)
    for source, target in ((folder, tmp_path / "once"), (tmp_path / "once", tmp_path / "twice")):
        CliRunner().invoke(app, ["export", str(source), str(target)], catch_exceptions=False)
        data = ModelCard.load(target / "README.md").data
        assert (data.base_model, data.datasets, data.library_name) == ("authors/base", ["lab/pets"], "transformers")
        assert History.read(Source.of(target)) == recorded


def test_an_export_of_anothers_adapter_has_the_bases_licence(checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("smolvlm"), tmp_path / "base")
    (base / "README.md").write_text(OWN_LICENCE)
    folder = save_adapter(mm_models.MMSmolVLMForCausalLM.from_pretrained(base), tmp_path / "adapter")
    CliRunner().invoke(app, ["export", str(folder), str(tmp_path / "out")], catch_exceptions=False)
    assert History.read(Source.of(tmp_path / "out")) == History(
        "base", licence={"license": "other", "license_name": "research-terms"}
    )


@pytest.mark.parametrize("kind", ["adapter", "model"])
def test_the_usage_example_runs(kind, load, tmp_path, monkeypatch, capsys):
    """Those of exports run where mm_models is absent, in test_export_elsewhere.py."""
    model, processor = load("janus_pro_hf")
    for part in (get_peft_model(model, mm_models.lora_config(model)) if kind == "adapter" else model, processor):
        part.save_pretrained(tmp_path)
    card = write_card(tmp_path, model.name_or_path, draws=True).read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    WIDE.save("photo.jpg")
    run_example(card)
    assert capsys.readouterr().out.strip() and mm_models.read_picture("drawn.png").size == (64, 64)


def test_the_names_of_the_rows_fields_in_an_older_card_are_not_shared(adapter):
    figures = {"exact match": "50.0%", "field accuracy": "75.0%", "field 'Zelda Quirk'": "0.0%"}
    card = write_card(adapter, adapter, results={"before": figures, "after": figures})
    card.write_text(card.read_text().replace("  format: 2\n", ""))
    assert "Zelda" not in public_card(adapter) and "75.0%" in public_card(adapter)
    assert History.read(Source.of(adapter)).results["after"].keys() == {"exact match", "field accuracy"}
