"""The ways in which trainers hand a model its labels."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close
from transformers import Trainer, TrainingArguments

from mm_models import ConversationCollator
from mm_models.processing.image_batch import pack_images, unpack_images
from tests.checkpoints import DRAWING, FAMILIES
from tests.conversations import SMALL, TALL, WIDE, assistant, user

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
ROWS = [
    {"messages": [user(WIDE, "What is this?"), assistant("A field.")]},
    {"messages": [user("Name a fruit."), assistant("A pear.")]},
    {"messages": [user("And ", TALL, "this?"), assistant("A tower, I think.")]},
]
DRAWN = [{"messages": [user("a pear"), assistant(SMALL)]}, ROWS[0], {"messages": [user("a plum"), assistant(SMALL)]}]
each_family = pytest.mark.parametrize("name", FAMILIES)


def trainer_of(model, folder, **options):
    return Trainer(model, TrainingArguments(str(folder), use_cpu=True, report_to="none", **options))


def packed(batches):
    images = [image for b in batches for image in unpack_images(b.get("pixel_values"), b.get("image_sizes"))]
    joined = {name: torch.cat([batch[name] for batch in batches], dim=1) for name in ("input_ids", "labels")}
    positions = torch.cat([torch.arange(batch["input_ids"].shape[1]) for batch in batches])[None]
    return {**joined, "position_ids": positions, **pack_images(images, 1)}


@each_family
@pytest.mark.parametrize("with_mask", [False, True])
@torch.no_grad()
def test_packed_rows_keep_their_own_pictures_and_positions(tiny, name, with_mask):
    model, processor = tiny(name)
    alone = [ConversationCollator(processor)([row]) for row in ROWS]
    row = packed(alone)
    mask = torch.ones_like(row["input_ids"]) if with_mask else None
    assert_close(model(**row, attention_mask=mask).logits, torch.cat([model(**b).logits for b in alone], 1), **CLOSE)


@pytest.mark.parametrize("name", DRAWING)
@torch.no_grad()
def test_packed_and_shifted_picture_answers_give_the_same_loss(tiny, name):
    model, processor = tiny(name)
    collate = ConversationCollator(processor)

    def loss(batch):
        torch.manual_seed(0)
        return model(**batch).loss

    batch = collate(DRAWN)
    assert_close(loss(packed([collate([row]) for row in DRAWN])), wanted := loss(batch), **CLOSE)
    batch["shift_labels"] = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=-100)
    assert_close(loss(batch), wanted)


@each_family
@torch.no_grad()
def test_shift_labels_give_each_position_its_own_target(tiny, name):
    model, processor = tiny(name)
    batch = ConversationCollator(processor)(ROWS[:1])
    wanted = F.pad(batch.pop("labels")[:, 1:], (0, 1), value=200)
    output = model(**batch, shift_labels=wanted)
    assert_close(output.loss, F.cross_entropy(output.logits[0], wanted[0]))


@each_family
def test_label_smoothing_predicts_the_next_token(load, tmp_path, name):
    model, processor = load(name)
    batch = ConversationCollator(processor)(ROWS)
    with torch.no_grad():
        logits = model(**batch).logits[:, :-1].flatten(0, 1)
    wanted = F.cross_entropy(logits, batch["labels"][:, 1:].flatten(), label_smoothing=0.1)
    assert_close(trainer_of(model, tmp_path, label_smoothing_factor=0.1).compute_loss(model.train(), batch), wanted)


@pytest.mark.parametrize("name", DRAWING)
def test_label_smoothing_of_picture_answers_is_refused(load, tmp_path, name):
    model, processor = load(name)
    with pytest.raises(ValueError, match="label_smoothing_factor"):
        trainer_of(model, tmp_path, label_smoothing_factor=0.1).compute_loss(
            model.train(), ConversationCollator(processor)(DRAWN)
        )


@each_family
def test_neftune_adds_its_noise_to_a_batch_with_pictures(load, tmp_path, name):
    model, processor = load(name)
    collate = ConversationCollator(processor)
    with torch.no_grad():
        quiet = model(**collate(ROWS[:1])).loss.item()
    trainer = trainer_of(
        model, tmp_path, neftune_noise_alpha=5, max_steps=1, remove_unused_columns=False, save_strategy="no"
    )
    trainer.train_dataset, trainer.data_collator = ROWS[:1], collate
    assert 0 < abs(trainer.train().training_loss - quiet) < 1
