import json
import shutil

import pytest
import torch
from huggingface_hub import ModelCard
from peft import get_peft_model
from transformers import pipeline
from typer.testing import CliRunner

import mm_models
from mm_models.cli.main import app
from mm_models.cli.reporting import one_line
from mm_models.hub.cards import write_card
from mm_models.hub.export import export_checkpoint
from mm_models.hub.push import check_push
from tests.conversations import WIDE
from tests.hub.mock_hub import READ_TOKEN
from tests.hub.test_downloads import by_name, found, logits
from tests.sweeps import sweep
from tests.training.helpers import command, write_data


@pytest.fixture(scope="module")
def exported(tiny, tmp_path_factory):
    return mm_models.export(*tiny("smolvlm"), tmp_path_factory.mktemp("push") / "export")


def test_a_pushed_export_loads_by_name(hub, exported, tiny):
    assert mm_models.push_to_hub(exported, "mine") == f"{hub.address}/tester/mine"
    repository = hub.repositories["tester/mine"]
    assert repository.private and repository.commits == 1
    assert repository.files.keys() == {path.name for path in exported.iterdir()}
    assert b'\ncheckpoint = "tester/mine"\n' in repository.files["README.md"]
    torch.testing.assert_close(logits(*by_name("tester/mine")), logits(*tiny("smolvlm")))
    assert pipeline("image-to-text", model="tester/mine")(WIDE, max_new_tokens=2)[0].keys() == {"generated_text"}


@pytest.mark.parametrize("name", sweep(["smolvlm", "bagel"], "smolvlm"))
def test_models_and_processors_push_themselves(hub, load, name):
    model, processor = load(name)
    model.push_to_hub("lab/own")
    processor.push_to_hub("lab/own")
    torch.testing.assert_close(logits(*by_name("lab/own")), logits(model, processor))


def test_saving_can_push(hub, load, tmp_path):
    model, processor = load("smolvlm")
    for part in (model, processor):
        part.save_pretrained(tmp_path / "saved", push_to_hub=True, repo_id="tester/saved")
    torch.testing.assert_close(logits(*by_name("tester/saved")), logits(model, processor))


def test_an_adapter_is_pushed_without_the_rest_of_its_folder_and_loads_by_name(hub, checkpoint, tmp_path):
    hub.publish("authors/base", checkpoint("smolvlm"))
    model, processor = by_name("authors/base")
    adapted = get_peft_model(model, mm_models.lora_config(model, init_lora_weights=False))
    adapted.save_pretrained(folder := tmp_path / "adapter")
    write_card(folder, "authors/base")
    run = ("checkpoint-10/config.json", "runs/today/events", "finetune.json", "training_args.bin", "samples.png")
    for unwanted in (*run, "train.jsonl", "data.json", "photos/a.png", "keys.py", "features.safetensors", ".env"):
        (folder / unwanted).parent.mkdir(parents=True, exist_ok=True)
        (folder / unwanted).write_text("private")
    mm_models.push_to_hub(folder, "tester/adapter", private=False)
    repository = hub.repositories["tester/adapter"]
    assert not repository.private
    assert repository.files.keys() == {"README.md", "adapter_config.json", "adapter_model.safetensors"}
    torch.testing.assert_close(logits(*found("tester/adapter")), logits(adapted, processor))


def test_a_model_replaces_the_weights_of_an_earlier_push_and_nothing_else(hub, exported):
    hub.publish("tester/mine", private=True)
    files = hub.repositories["tester/mine"].files
    stale = ["adapter_config.json", "model.safetensors.index.json", "model-00001-of-00002.safetensors"]
    files |= dict.fromkeys([*stale, "notes.txt"], b"{}")
    mm_models.push_to_hub(exported, "tester/mine")
    assert files.keys() == {"notes.txt", *(path.name for path in exported.iterdir())}


def test_the_command_exports_by_name_and_pushes(hub, checkpoint, tmp_path):
    hub.publish("authors/base", checkpoint("smolvlm"), card="---\nlicense: mit\n---\n")
    arguments = ["export", "authors/base", str(tmp_path / "out"), "--push", "lab/out", "--public"]
    assert f"Pushed to {hub.address}/lab/out" in CliRunner().invoke(app, arguments, catch_exceptions=False).output
    assert not hub.repositories["lab/out"].private
    assert b"\nlicense: mit\n" in hub.repositories["lab/out"].files["README.md"]


def test_the_command_checks_the_push_before_it_exports(hub, checkpoint, tmp_path):
    hub.log_in(None)
    result = CliRunner().invoke(app, ["export", str(checkpoint("smolvlm")), str(tmp_path / "out"), "--push", "out"])
    assert "not logged in" in str(result.exception) and not (tmp_path / "out").exists()


def test_only_a_repository_that_is_as_visible_as_was_asked_is_written_to(hub, exported):
    public, private = hub.publish("tester/public"), hub.publish("tester/private", private=True)
    for name, asked in [("public", None), ("public", True), ("private", False)]:
        with pytest.raises(ValueError, match=f"exists and is {name}.*`private=False`") as caught:
            mm_models.push_to_hub(exported, name, private=asked)
        assert one_line(caught.value, {"private": "--private"}).endswith(" --public.")
    assert public.commits == private.commits == 0
    mm_models.push_to_hub(exported, "public", private=False)
    assert public.commits == 1


def test_no_local_path_is_pushed_or_exported(hub, checkpoint, tmp_path):
    base = shutil.copytree(checkpoint("smolvlm"), tmp_path / "secret" / "base")
    model, processor = by_name(base)
    for part in (get_peft_model(model, mm_models.lora_config(model)), processor):
        part.save_pretrained(folder := tmp_path / "adapter")
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert all(b"secret" in before[folder / name] for name in ("adapter_config.json", "README.md"))
    mm_models.push_to_hub(folder, "adapter")
    assert before == {path: path.read_bytes() for path in folder.iterdir()}
    for format in ("model", "peft"):
        export_checkpoint(str(folder), tmp_path / f"as-{format}", format=format)
    pushed = hub.repositories["tester/adapter"].files
    assert json.loads(pushed["adapter_config.json"])["base_model_name_or_path"] == "base"
    shared = pushed | {path: path.read_bytes() for path in tmp_path.glob("as-*/*")}
    assert [name for name, content in shared.items() if str(tmp_path).encode() in content] == []


def test_an_export_goes_up_with_its_code_and_no_other(hub, exported, tmp_path):
    folder = shutil.copytree(exported, tmp_path / "export")
    (folder / "my__script.py").write_text("KEY = 1")
    mm_models.push_to_hub(folder, "mine")
    assert hub.repositories["tester/mine"].files.keys() == {path.name for path in exported.iterdir()}


def test_the_check_creates_nothing(hub):
    assert check_push("new") == "tester/new" and check_push("lab/new") == "lab/new"
    assert not hub.repositories


@pytest.mark.parametrize(
    ("prepare", "name", "advice"),
    [
        (lambda hub: hub.log_in(None), "tester/x", "not logged in.*hf auth login"),
        (lambda hub: hub.log_in("hf_mock_expired"), "tester/x", "does not accept your token.*hf auth login"),
        (lambda hub: hub.log_in(READ_TOKEN), "tester/x", "can only read.*write access"),
        (lambda hub: hub.disconnect(), "tester/x", "cannot be reached.*Check the network"),
        (lambda hub: hub.go_offline(), "tester/x", "cannot be reached.*HF_HUB_OFFLINE"),
        (lambda hub: None, "others/x", "Put it under tester or lab"),
        (lambda hub: hub.publish("others/x", gated=True), "others/x", "may not write there"),
        (lambda hub: hub.publish("tester/x"), "tester/x", "exists and is public"),
        (lambda hub: None, "my model", "not a repository name"),
        (lambda hub: None, "a/b/c", "not a repository name"),
    ],
)
def test_a_push_that_cannot_work_says_what_to_do(hub, exported, prepare, name, advice):
    prepare(hub)
    for attempt in (check_push, lambda name: mm_models.push_to_hub(exported, name)):
        with pytest.raises((OSError, ValueError), match=advice) as caught:
            attempt(name)
        assert "\n" not in str(caught.value)
    assert not any(repository.commits for repository in hub.repositories.values())


@pytest.mark.parametrize(
    ("prepare", "advice"), [(lambda hub: hub.log_in(None), "hf auth login"), (lambda hub: hub.disconnect(), "network")]
)
def test_a_models_and_a_processors_own_push_says_what_to_do(hub, tiny, prepare, advice):
    prepare(hub)
    for part in tiny("smolvlm"):
        with pytest.raises(OSError, match=rf"\ACannot push to tester/x: .*{advice}.*\Z"):
            part.push_to_hub("tester/x")


def test_only_a_model_or_an_adapter_is_pushed(hub, tmp_path):
    with pytest.raises(FileNotFoundError, match="Name a saved model or adapter"):
        mm_models.push_to_hub(tmp_path, "tester/x")
    assert not hub.repositories


@pytest.mark.slow
def test_finetune_pushes_the_adapter_with_its_card_and_no_checkpoint(hub, checkpoint, tmp_path):
    hub.publish("authors/model", checkpoint("smolvlm"), card="---\nlicense: apache-2.0\n---\n")
    training = ["--model", "authors/model", "--epochs", 1, "--held-out", 1]
    command("finetune", write_data(tmp_path), "--output", tmp_path / "out", *training, "--push", "mine")
    files = hub.repositories["tester/mine"].files
    card = ModelCard(files["README.md"].decode())
    assert (card.data.base_model, card.data.license, card.data.library_name) == ("authors/model", "apache-2.0", "peft")
    assert "exact" in card.text and str(tmp_path) not in files["README.md"].decode()
    assert not [name for name in files if name.startswith("checkpoint-")]
    torch.testing.assert_close(logits(*by_name("tester/mine")), logits(*by_name(tmp_path / "out")))


def test_an_adapter_is_not_pushed_beside_a_model_that_it_was_not_trained_on(hub, checkpoint, tmp_path):
    hub.publish("tester/base", checkpoint("smolvlm"), private=True)
    other = hub.publish("tester/other", checkpoint("smolvlm"), private=True)
    model, _ = by_name("tester/base")
    get_peft_model(model, mm_models.lora_config(model)).save_pretrained(tmp_path)
    with pytest.raises(ValueError, match=r"holds a whole model.*another name"):
        mm_models.push_to_hub(tmp_path, "tester/other")
    assert not other.commits
    mm_models.push_to_hub(tmp_path, "tester/base")
    assert "adapter_config.json" in hub.repositories["tester/base"].files
