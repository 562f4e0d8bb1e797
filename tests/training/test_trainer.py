"""The models under the stock Trainer."""

import pytest
import torch
from torch.overrides import TorchFunctionMode

from mm_models import ConversationCollator, train_only
from mm_models.hub.estimate import Job
from mm_models.hub.loading import Checkpoint
from mm_models.layers import loss
from mm_models.training.lora import part_of, present_parts
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep
from tests.training.helpers import (
    DRAWING_ROWS,
    EDITING_ROW,
    TEXT_ROWS,
    changed,
    cheap,
    gradients,
    make_trainer,
    rows_for,
    weights,
    with_lora,
)

SGD_STEP = {"max_steps": 1, "optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0.0}


@pytest.fixture
def fresh(load):
    def fresh(name):
        model, processor = load(name)
        return model, cheap(processor)

    return fresh


@pytest.mark.slow
@pytest.mark.parametrize("name", FAMILIES)
def test_full_fine_tuning_changes_every_part_but_the_autoencoder(name, fresh, tmp_path):
    model, processor = fresh(name)
    before = weights(model)
    make_trainer(model, processor, rows_for(processor), tmp_path, **SGD_STEP).train()
    assert {part_of(model, key) for key in changed(model, before)} == set(present_parts(model))


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, "janus_pro_hf"))
def test_frozen_parts_stay_as_they_are(name, fresh, tmp_path):
    model, processor = fresh(name)
    for part in present_parts(model):
        train_only(model, part)
        before = weights(model)
        make_trainer(model, processor, rows_for(processor), tmp_path, **SGD_STEP | {"learning_rate": 0.01}).train()
        assert {part_of(model, key) for key in changed(model, before)} == {part}


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, "molmo_o"))
def test_trainer_resumes_a_full_fine_tune_from_its_own_checkpoint(name, fresh, tmp_path):
    arguments = {"max_steps": 2, "learning_rate": 1e-3, "save_strategy": "steps", "save_steps": 1}
    (unbroken, processor), (resumed, _) = fresh(name), fresh(name)
    make_trainer(unbroken, processor, TEXT_ROWS, tmp_path, **arguments).train()
    make_trainer(resumed, processor, TEXT_ROWS, tmp_path, **arguments).train(str(tmp_path / "checkpoint-1"))
    assert not changed(resumed, weights(unbroken))


@pytest.mark.filterwarnings("ignore:.*gradient_checkpointing:FutureWarning")
@pytest.mark.parametrize("lora", [False, True], ids=["full", "lora"])
@pytest.mark.parametrize("name", sweep(FAMILIES, "bagel", "mllama"))
def test_gradient_checkpointing_gives_the_same_gradients(name, lora, fresh):
    model, processor = fresh(name)
    model = with_lora(model, present_parts(model), init_lora_weights=False) if lora else model
    batch = ConversationCollator(processor)(rows_for(processor))
    layer = next(module for key, module in model.named_modules() if key.endswith("language_model.layers.0.mlp"))
    calls = []
    layer.register_forward_pre_hook(lambda *_: calls.append(1))
    expected, once = gradients(model, batch), len(calls)
    model.gradient_checkpointing_enable()
    torch.testing.assert_close(gradients(model, batch), expected)
    assert len(calls) == 3 * once > 0


NO_TEXT_LABELS = ("bagel", [*DRAWING_ROWS, EDITING_ROW])
ACCUMULATED = sweep([*((name, None) for name in FAMILIES), NO_TEXT_LABELS], ("janus_pro_hf", None), NO_TEXT_LABELS)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "rows"), ACCUMULATED, ids=[*FAMILIES, "bagel_without_text_labels"])
def test_accumulated_steps_equal_one_large_batch(name, rows, fresh, tmp_path):
    """The small batches differ in their number of labels, and some have no text label or no picture."""
    results = []
    for accumulates in (False, True):
        model, processor = fresh(name)
        model = with_lora(model, present_parts(model), init_lora_weights=False, r=2, lora_alpha=0.5)
        rows, before = rows or rows_for(processor), weights(model)
        sizes = {"per_device_train_batch_size": 1, "gradient_accumulation_steps": len(rows)} if accumulates else {}
        trainer = make_trainer(model, processor, rows, tmp_path, **SGD_STEP, **sizes)
        value = trainer.train().training_loss
        results.append((value, torch.cat([(w - before[key]).flatten() for key, w in weights(model).items()])))
    (large_loss, large), (accumulated_loss, accumulated) = results
    assert accumulated_loss == pytest.approx(large_loss, rel=1e-5)
    assert (accumulated - large).norm() < 1e-4 * large.norm()


@pytest.mark.parametrize("name", FAMILIES)
def test_rows_of_every_kind_have_the_same_loss_together_as_alone(name, tiny):
    model, processor = tiny(name)
    collate, rows = ConversationCollator(cheap(processor)), rows_for(processor)

    @torch.no_grad()
    def summed_loss(rows):
        return model(**collate(rows), num_items_in_batch=1).loss

    torch.manual_seed(0)
    together = summed_loss(rows)
    torch.manual_seed(0)
    alone = torch.stack([summed_loss([row]) for row in rows])
    assert (alone > 0).all()
    torch.testing.assert_close(together, alone.sum(), rtol=1e-5, atol=0)


class Shapes(TorchFunctionMode):
    def __init__(self):
        self.seen = []

    def __torch_function__(self, function, types, args=(), kwargs=None):
        result = function(*args, **(kwargs or {}))
        self.seen += [result.shape] if isinstance(result, torch.Tensor) else []
        return result


@pytest.mark.parametrize("name", FAMILIES)
def test_training_holds_the_logits_of_one_chunk_of_labels_only(name, fresh, monkeypatch):
    model, processor = fresh(name)
    batch, vocabulary = ConversationCollator(processor)(TEXT_ROWS), model.lm_head.out_features
    expected = gradients(model, batch)
    monkeypatch.setattr(loss, "LOGITS_PER_CHUNK", 4 * vocabulary)
    rows = []
    model.lm_head.register_forward_hook(lambda _, __, logits: rows.append(logits.shape[:-1].numel()))
    with Shapes() as shapes:
        assert model.train()(**batch).logits is None
    assert (*batch["labels"].shape, vocabulary) not in shapes.seen
    assert max(rows) == 4 and sum(rows) == (batch["labels"] != loss.IGNORED).sum()
    torch.testing.assert_close(gradients(model, batch), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("name", sweep(FAMILIES, "bagel"))
def test_qlora_learns_and_leaves_the_autoencoder_unquantised(name, checkpoint, tiny, tmp_path):
    linear_4bit = pytest.importorskip("bitsandbytes").nn.Linear4bit
    plain, processor = tiny(name)
    frozen = Checkpoint.find(checkpoint(name)).model("cpu", "float32", bits=4, job=Job.LORA)
    model, processor = with_lora(frozen), cheap(processor)
    assert isinstance(model.get_base_model().model.language_model.layers[0].mlp.down_proj.base_layer, linear_4bit)
    if processor.can_draw:
        autoencoder = model.get_base_model().model.autoencoder
        torch.testing.assert_close(autoencoder.state_dict(), plain.model.autoencoder.state_dict(), rtol=0, atol=0)
    rows, before = rows_for(processor), weights(model)

    @torch.no_grad()
    def measured():
        torch.manual_seed(0)
        return model.eval()(**ConversationCollator(processor)(rows)).loss

    first = measured()
    make_trainer(model, processor, rows, tmp_path, max_steps=3, learning_rate=2e-3).train()
    assert measured() < first
    assert all("lora_" in key for key in changed(model, before))
