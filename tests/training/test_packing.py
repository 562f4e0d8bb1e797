from random import Random

import pytest
import torch

from mm_models import ConversationCollator
from tests.checkpoints import FAMILIES
from tests.conversations import assistant, user
from tests.training.helpers import BLUE, EDITING_ROW, RED, TEXT_ROWS, cheap, gradients, rows_for

TWO_PICTURES = {"messages": [user(BLUE, "And?"), assistant("Blue."), user(RED, "Now?"), assistant("Red.")]}


def loss_and_gradients(model, batch):
    # BAGEL's noise is drawn picture by picture, so both layouts get the same from one seed.
    batch = {**batch, "num_items_in_batch": 100}
    torch.manual_seed(0)
    loss = model.train()(**batch).loss.detach()
    return loss, {key: gradient.clone() for key, gradient in gradients(model, batch).items()}


@pytest.mark.parametrize("name", FAMILIES)
def test_packed_rows_have_no_padding_and_the_same_loss_and_gradients(name, load):
    model, processor = load(name)
    rows = [TEXT_ROWS[2], TWO_PICTURES, *rows_for(processor), TEXT_ROWS[2]]
    padded, packed = (ConversationCollator(cheap(processor), pack=pack)(rows) for pack in (False, True))
    assert packed["input_ids"].shape == (1, padded["attention_mask"].sum())
    assert (packed["position_ids"] == 0).sum() == len(rows)
    torch.testing.assert_close(
        loss_and_gradients(model, packed), loss_and_gradients(model, padded), atol=2e-5, rtol=1e-4
    )


def test_a_dropped_block_stays_hidden_in_a_packed_row(load):
    model, processor = load("bagel")
    batches = []
    for pack in (False, True):
        collate = ConversationCollator(cheap(processor), drop_conditioning=True, pack=pack)
        collate.chance = lambda _: Random(1)
        batches.append(collate([EDITING_ROW] * 4))
    assert not batches[1]["attention_mask"].all()
    torch.testing.assert_close(*(loss_and_gradients(model, batch) for batch in batches), atol=2e-5, rtol=1e-4)


def test_packing_refuses_options_of_padding(tiny):
    with pytest.raises(ValueError, match="Leave out padding_side"):
        ConversationCollator(tiny("smolvlm")[1], pack=True, padding_side="left")
