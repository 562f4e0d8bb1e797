import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.testing import assert_close
from transformers import MllamaForConditionalGeneration

from mm_models.mllama.cross_attention import visible_spans
from mm_models.mllama.processing import size_on_canvas
from mm_models.processing.image_batch import Purpose, unpack_images
from tests.conversations import ENCODE, SMALL, user


@pytest.mark.parametrize(
    ("size", "grid", "resized"),
    [
        ((300, 200), (1, 1), (560, 373)),
        ((640, 427), (1, 2), (640, 427)),
        ((1920, 1080), (2, 2), (1120, 630)),
        ((1000, 3000), (3, 1), (560, 1680)),
    ],
)
def test_sizes_equal_metas(tiny, size, grid, resized):
    assert tiny("mllama")[1].changed({"tile_size": 560}).plan_image(size, Purpose.LOOK).details == grid
    assert size_on_canvas(size, (560 * grid[1], 560 * grid[0]), 560) == resized


@given(size=st.tuples(st.integers(1, 9000), st.integers(1, 9000)))
def test_any_picture_fits_its_tiles(tiny, size):
    rows, columns = tiny("mllama")[1].plan_image(size, Purpose.LOOK).details
    width, height = size_on_canvas(size, (56 * columns, 56 * rows), 56)
    assert rows * columns <= 4 and 0 < width <= 56 * columns and 0 < height <= 56 * rows


@given(st.lists(st.sampled_from([0, 0, 2, 3]), min_size=1, max_size=12))
def test_a_token_sees_the_latest_group_of_pictures(key_counts):
    wanted, group, keys = [], [], 0
    for before, count in zip([0, *key_counts], key_counts, strict=False):
        if count:
            group = [*(group if before else []), *range(keys, keys + count)]
        keys += count
        wanted.append(group)
    start, stop = visible_spans(torch.tensor([key_counts]))
    assert [list(range(*span)) for span in zip(start[0].tolist(), stop[0].tolist(), strict=True)] == wanted


@pytest.mark.parametrize("padding_slots_differ", [False, True])
def test_the_shortened_tower_equals_one_that_computes_all_padding(checkpoint, load, padding_slots_differ):
    model, processor = load("mllama")
    stock = MllamaForConditionalGeneration.from_pretrained(checkpoint("mllama"), dtype=torch.float32).model.vision_model
    lengths = []
    model.model.vision_model.layers[0].register_forward_pre_hook(lambda _, inputs: lengths.append(inputs[0].shape[1]))
    inputs = processor.apply_chat_template([user(SMALL, "Hi")], **ENCODE)
    with torch.no_grad():
        for tower in (stock, model.model.vision_model) if padding_slots_differ else ():
            tower.pre_tile_positional_embedding.embedding.weight[1, -32:] = torch.linspace(-2, 2, 32)
        (found,) = model.model.compute_image_features(unpack_images(inputs["pixel_values"], inputs["image_sizes"]))
        tiles = torch.nn.functional.pad(inputs["pixel_values"], (0, 0, 0, 0, 0, 0, 0, 3))[None]
        wanted = stock(tiles, torch.tensor([[1]]), torch.tensor([[[1, 0, 0, 0]]])).last_hidden_state[0, 0, 0]
    assert_close(
        found[:, :32], wanted[:, :32], atol=1e-4, rtol=1e-4
    )  # the port takes the other channels one layer late
    assert lengths == [(4 if padding_slots_differ else 2) * (17 + 1)]
