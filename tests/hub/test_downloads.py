"""Loading from the Hub: one commit, one question, and trouble named as what it is."""

import json
import shutil

import pytest
import torch
from huggingface_hub import constants, hf_hub_download
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models
from mm_models.hub.info import Description
from mm_models.hub.loading import Checkpoint
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE
from tests.sweeps import sweep

TROUBLES = {
    r"answers 429 \(Too Many Requests\)": lambda hub: hub.refuse(429),
    "answers 503": lambda hub: hub.refuse(503),
    "cannot be reached. Check the network": lambda hub: hub.disconnect(),
    "cannot be reached.*HF_HUB_OFFLINE": lambda hub: hub.go_offline(),
}


@torch.no_grad()
def logits(model, processor):
    return model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits


def by_name(name):
    return AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), AutoProcessor.from_pretrained(name)


def found(name):
    checkpoint = Checkpoint.find(name)
    return checkpoint.model("cpu", "float32"), checkpoint.processor()


@pytest.mark.parametrize("name", sweep(FAMILIES, "mllama", "chameleon_anole"))
def test_published_checkpoints_load_by_name(hub, checkpoint, tiny, name):
    hub.publish("authors/model", checkpoint(name))
    torch.testing.assert_close(logits(*found("authors/model")), logits(*tiny(name)))


@pytest.mark.parametrize(
    "load_it", [Checkpoint.find, AutoProcessor.from_pretrained, mm_models.MMSmolVLMForCausalLM.from_pretrained]
)
@pytest.mark.parametrize(
    ("prepare", "name", "advice"),
    [
        (lambda hub: None, "authors/gated", "is gated. Ask for access at https://huggingface.co/authors/gated"),
        (lambda hub: hub.log_in(None), "authors/gated", "is gated.*hf auth login"),
        (lambda hub: hub.log_in(None), "authors/private", "if the repository is private, run `hf auth login`"),
        (lambda hub: None, "authors/missing", "neither a folder nor a Hub repository.*Check the spelling"),
        (lambda hub: None, "./no/such/folder", "neither a folder nor a Hub repository"),
        (lambda hub: hub.refuse(429), "authors/private", "the Hub answers 429.*Try again later"),
        (lambda hub: hub.disconnect(), "authors/private", "cannot be reached.*the network"),
    ],
)
def test_a_load_that_cannot_work_says_at_once_what_to_do(hub, checkpoint, prepare, name, advice, load_it):
    hub.publish("authors/gated", checkpoint("smolvlm"), gated=True)
    hub.publish("authors/private", checkpoint("smolvlm"), private=True)
    prepare(hub)
    with pytest.raises(OSError, match=advice) as caught:
        load_it(name)
    assert "\n" not in str(caught.value) and not hub.retries


def test_offline_mode_names_itself(hub):
    hub.go_offline()
    with pytest.raises(OSError, match="HF_HUB_OFFLINE"):
        Checkpoint.find("authors/model")


def test_an_adapter_names_the_base_that_is_out_of_reach(hub, checkpoint, tmp_path):
    hub.publish("authors/gated", checkpoint("smolvlm"), gated=True)
    (tmp_path / "adapter_config.json").write_text('{"base_model_name_or_path": "authors/gated"}')
    with pytest.raises(OSError, match="authors/gated is gated"):
        Checkpoint.find(tmp_path)


@pytest.mark.parametrize("trouble", sweep(TROUBLES, *list(TROUBLES)[::2]))
@pytest.mark.parametrize("name", ["smolvlm", "bagel"])
def test_a_downloaded_model_loads_without_a_network(hub, checkpoint, name, trouble):
    hub.publish("authors/model", checkpoint(name))
    online = logits(*found("authors/model"))
    TROUBLES[trouble](hub)
    torch.testing.assert_close(logits(*found("authors/model")), online)
    assert not hub.retries


def test_a_file_that_a_later_commit_adds_is_found(hub, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint("smolvlm"), tmp_path / "model")
    hub.publish("tester/model", folder, private=True)
    assert AutoProcessor.from_pretrained("tester/model").settings.longest_edge == 64
    AutoProcessor.from_pretrained(folder, longest_edge=32).save_pretrained(folder)
    mm_models.push_to_hub(folder, "tester/model")
    assert AutoProcessor.from_pretrained("tester/model").settings.longest_edge == 32


def smaller_pictures(repository):
    settings = json.loads(repository.files["preprocessor_config.json"]) | {"size": {"longest_edge": 32}}
    repository.change({"preprocessor_config.json": json.dumps(settings).encode()})


@pytest.mark.parametrize("trouble", sweep(TROUBLES, *list(TROUBLES)[::2]))
@pytest.mark.parametrize("earlier", ["info", "an older commit", "a cache without a listing"])
def test_a_file_that_is_out_of_reach_is_not_called_absent(hub, checkpoint, trouble, earlier):
    repository = hub.publish("lab/model", checkpoint("smolvlm"))
    if earlier == "an older commit":
        mm_models.load("lab/model")
        smaller_pictures(repository)
    if earlier == "a cache without a listing":
        for file in ("config.json", "tokenizer.json"):
            hf_hub_download("lab/model", file)
    else:
        Description.of("lab/model")
    TROUBLES[trouble](hub)
    for attempt in (
        mm_models.load,
        AutoProcessor.from_pretrained,
        mm_models.MMSmolVLMForCausalLM.from_pretrained,
        lambda name: Checkpoint.find(name).model(),
    ):
        with pytest.raises(OSError, match=f"is not downloaded at commit {repository.sha[:7]}, and the Hub {trouble}"):
            attempt("lab/model")
    assert not hub.retries


@pytest.mark.parametrize("name", ["smolvlm", "bagel"])
def test_a_refusal_of_the_weights_alone_is_named(hub, checkpoint, name):
    hub.publish("lab/model", checkpoint(name))
    checkpoint = Checkpoint.find("lab/model")
    hub.refuse(429, r"\.safetensors$")
    with pytest.raises(OSError, match="the Hub answers 429"):
        checkpoint.model()


def test_the_commit_that_is_downloaded_is_offered_when_a_newer_one_is_out_of_reach(hub, checkpoint):
    repository = hub.publish("lab/model", checkpoint("smolvlm"))
    first = repository.sha
    mm_models.load("lab/model")
    smaller_pictures(repository)
    Description.of("lab/model")
    hub.disconnect()
    with pytest.raises(OSError, match=f'It is downloaded at `revision="{first}"`'):
        mm_models.load("lab/model")
    assert mm_models.load("lab/model", revision=first)[1].settings.longest_edge == 64


def test_what_transformers_downloaded_loads_without_a_network(hub, checkpoint, tiny):
    for file in hub.publish("lab/model", checkpoint("smolvlm")).files:
        hf_hub_download("lab/model", file)
    hub.disconnect()
    torch.testing.assert_close(logits(*found("lab/model")), logits(*tiny("smolvlm")))


@pytest.mark.parametrize("name", sweep(["smolvlm", "janus_pro", "bagel", "adapter"], "smolvlm", "bagel", "adapter"))
def test_a_cached_model_makes_one_api_call_with_a_timeout(hub, checkpoint, tmp_path, name):
    repository = hub.publish("lab/model", checkpoint("smolvlm" if name == "adapter" else name))
    model, _ = mm_models.load("lab/model")
    if name == "adapter":
        get_peft_model(model, mm_models.lora_config(model)).save_pretrained(tmp_path / "adapter")
    hub.requests.clear()
    hub.timeouts.clear()
    mm_models.load(tmp_path / "adapter" if name == "adapter" else "lab/model")
    # For pickled weights, transformers asks whether there are safetensors too.
    others = [f"/lab/model/resolve/{repository.sha}/model.safetensors"] if name == "janus_pro" else []
    assert hub.requests == ["/api/models/lab/model", *others]
    assert hub.timeouts[0] == constants.HF_HUB_ETAG_TIMEOUT and None not in hub.timeouts


def test_a_revision_is_honoured_and_a_found_checkpoint_keeps_its_commit(hub, checkpoint):
    repository = hub.publish("lab/model", checkpoint("smolvlm"))
    first = Checkpoint.find("lab/model")
    assert first.commit == repository.sha
    smaller_pictures(repository)
    repository.files["model.safetensors"] = b"broken"
    assert first.processor().settings.longest_edge == 64
    assert Checkpoint.find("lab/model").processor().settings.longest_edge == 32
    assert mm_models.load("lab/model", revision=first.commit)[1].settings.longest_edge == 64
    hub.requests.clear()
    mm_models.load("lab/model", revision=first.commit)
    assert hub.requests == []
    with pytest.raises(OSError, match="no such `revision`"):
        Checkpoint.find("lab/model", "v9")


def test_an_adapter_and_its_base_each_have_their_own_revision(hub, checkpoint, tmp_path):
    base = hub.publish("lab/model", checkpoint("smolvlm"))
    model, processor = mm_models.load("lab/model")
    adapted = get_peft_model(model, mm_models.lora_config(model, init_lora_weights=False), revision=base.sha)
    adapted.save_pretrained(tmp_path / "adapter")
    adapter = hub.publish("lab/adapter", tmp_path / "adapter")
    first = adapter.sha
    adapter.change({"adapter_model.safetensors": b"broken"})
    base.change({"model.safetensors": b"broken"})
    for loaded in (
        mm_models.load("lab/adapter", revision=first)[0],
        mm_models.MMSmolVLMForCausalLM.from_pretrained("lab/adapter", revision=first),
        AutoModelForCausalLM.from_pretrained(tmp_path / "adapter"),
    ):
        torch.testing.assert_close(logits(loaded, processor), logits(adapted, processor))


def test_an_adapter_on_the_hub_loads_with_the_auto_classes(hub, checkpoint, tmp_path):
    hub.publish("lab/model", checkpoint("smolvlm"))
    model, processor = by_name("lab/model")
    adapted = get_peft_model(model, mm_models.lora_config(model, init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    hub.publish("lab/adapter", tmp_path / "adapter")
    torch.testing.assert_close(logits(*by_name("lab/adapter")), logits(adapted, processor))
