from itertools import product

import pytest
import torch
from peft import get_peft_model
from torch.testing import assert_close

from mm_models import Engine, lora_config
from mm_models.training.lora import present_parts
from tests.checkpoints import DRAWING, FAMILIES
from tests.conversations import ONE_PICTURE, TEXT_ONLY
from tests.engine.helpers import alone, lengthy, paused, spy
from tests.engine.test_draw import assert_same, drawn_alone, quick
from tests.sweeps import sweep

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at", "ignore:Setting `save_embedding_layers`")


def adapted(model, seed, folder=None, **options):
    torch.manual_seed(seed)
    model = get_peft_model(model, lora_config(model, init_lora_weights=False, **options)).eval()
    for name, weight in model.named_parameters():
        if "modules_to_save" in name:
            weight.data += 0.1 * torch.randn_like(weight)
    if folder:
        model.save_pretrained(folder)
    return model


def three_models(load, name, folder):
    """The base model and two adapters of other ranks and parts, by the adapters' names; and their folders."""
    first, second, base = (load(name)[0].bfloat16().float() for _ in range(3))
    everywhere = {"parts": present_parts(second), "r": 5, "lora_alpha": 4, "rank_pattern": {"v_proj": 2}}
    everywhere |= {} if name.startswith("chameleon") else {"modules_to_save": ["lm_head"]}
    models = {
        None: base,
        "a": adapted(first, 0, folder / "a", r=2),
        "b": adapted(second, 1, folder / "b", **everywhere),
    }
    return models, {"a": folder / "a", "b": folder / "b"}


def check_one_batch(model, processor, models, folders):
    requests = [(adapter, messages) for messages in (TEXT_ONLY, ONE_PICTURE) for adapter in models]
    wanted = [alone(models[adapter], processor, messages, **lengthy(8)) for adapter, messages in requests]
    assert len(set(map(tuple, wanted[3:]))) == 3
    events = []
    with Engine(model, processor, 8, adapters=folders) as engine:
        for _ in range(2):  # the second time, from the prefix cache
            with paused(engine):
                answers = [
                    engine.submit(messages, adapter=adapter, logits_processor=spy(events, adapter), **lengthy(8))
                    for adapter, messages in requests
                ]
            assert [answer.result().token_ids for answer in answers] == wanted
    assert all(answer.result().cached_tokens for answer in answers)
    assert set(events[:6]) == {None, "a", "b"}


@pytest.mark.parametrize(
    ("name", "native"),
    sweep(product([*FAMILIES, "molmo_e"], [True, False]), ("mllama", True), ("molmo_e", True), ("smolvlm", False)),
)
def test_adapters_of_different_ranks_and_the_base_model_share_a_batch(load, monkeypatch, tmp_path, name, native):
    if not native:
        monkeypatch.setattr("mm_models.kernels.cpu.packed_linear.can_build", lambda _: False)
    model, processor = load(name)
    processor = processor.changed({"max_crops": 1}) if name.startswith("molmo") else processor
    models, folders = three_models(load, name, tmp_path)
    modules = list(model.bfloat16().float().modules())
    check_one_batch(model, processor, models, folders)
    assert list(model.modules()) == modules and not hasattr(model, "peft_config")
    assert all(weight.requires_grad for weight in model.lm_head.parameters())
    assert_close(model.state_dict(), models[None].state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", sweep(DRAWING, "janus_pro_hf"))
def test_each_drawing_has_its_own_adapter(load, tmp_path, name):
    model, processor = load(name)
    models, folders = three_models(load, name, tmp_path)
    with Engine(model.bfloat16().float(), processor, adapters=folders) as engine, paused(engine):
        futures = {adapter: engine.draw(TEXT_ONLY, seed=0, adapter=adapter, **quick(name)) for adapter in models}
    for adapter, future in futures.items():
        assert_same(future.result(), drawn_alone(models[adapter], processor, TEXT_ONLY, 0, **quick(name)))
    assert len({future.result().images[0].tobytes() for future in futures.values()}) == 3


@pytest.mark.parametrize("options", [{"use_dora": True}, {"modules_to_save": ["norm"]}, {"bias": "all"}], ids=str)
def test_an_adapter_that_cannot_share_a_batch_is_refused_and_harms_nothing(load, tmp_path, options):
    trained = adapted(load("smolvlm")[0], 0, **options)
    for weight in trained.parameters():
        weight.data += 0.01 * weight.requires_grad
    trained.save_pretrained(tmp_path)
    model, processor = load("smolvlm")
    with pytest.raises(ValueError, match="engine of its own"):
        Engine(model, processor, adapters={"odd": tmp_path})
    assert_close(model.state_dict(), load("smolvlm")[0].state_dict(), atol=0, rtol=0)


def switch(model):
    model.set_adapter("other")


def write(model):
    with torch.no_grad():
        model.get_input_embeddings().weight.neg_()


@pytest.mark.parametrize("change", [switch, write, lambda model: model.unload()], ids=["switch", "write", "unload"])
def test_a_changed_model_fails_what_was_running_and_serves_nothing_stale(load, change):
    def two_adapters():
        model = adapted(load("smolvlm")[0], 0, r=2)
        model.add_adapter("other", lora_config(load("smolvlm")[0], r=3, init_lora_weights=False))
        return model.eval()

    model, twin, processor = two_adapters(), two_adapters(), load("smolvlm")[1]
    change(twin)
    wanted = alone(twin.get_base_model(), processor, ONE_PICTURE, **lengthy(8))
    with Engine(model, processor) as engine:
        before = engine.submit(ONE_PICTURE, **lengthy(8)).result()
        with paused(engine, tokens=8) as running:
            change(model)
            after = engine.submit(ONE_PICTURE, **lengthy(8))
    assert before.token_ids != after.result().token_ids == wanted and after.result().cached_tokens == 0
    with pytest.raises(RuntimeError, match="model changed"):
        running.result()
