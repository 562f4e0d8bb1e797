import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from transformers import GenerationConfig

from mm_models.molmo.tiling import Tiling
from tests.conversations import ENCODE, ONE_PICTURE, WIDE


@pytest.mark.parametrize(
    ("size", "grid", "kept"),
    [
        ((336, 336), (1, 1), 288),
        ((900, 60), (1, 1), 288),
        ((337, 336), (1, 2), 384),
        ((700, 112), (1, 3), 480),
        ((640, 427), (2, 3), 704),
        ((1000, 760), (3, 4), 1152),
    ],
)
def test_tilings_equal_the_authors(size, grid, kept):
    tiling = Tiling.plan(size, 14, 24, (4, 4), 12)
    assert (tiling[:2], len(tiling.kept_cells())) == (grid, kept)


@given(
    st.tuples(st.integers(1, 5000), st.integers(1, 5000)),
    st.sampled_from([(0, 0), (2, 2), (4, 2), (0, 4)]),
    st.integers(1, 12),
)
def test_stitching_the_tiles_gives_the_canvas_back(size, margins, most):
    tiling = Tiling.plan(size, 7, 12, margins, most)
    rows, columns = tiling.stitched_shape
    cell_numbers = torch.arange(rows * columns).view(1, rows, columns)
    tiles = tiling.cut(cell_numbers.repeat_interleave(2, 1).repeat_interleave(2, 2), unit=1)[:, 0, ::2, ::2]
    crops = torch.cat([torch.full((1, 6, 6), -1), tiles])
    assert crops.flatten()[tiling.kept_cells()].tolist() == [-1] * 36 + list(range(rows * columns))
    assert len(tiles) <= most and 0 < tiling.height <= tiling.canvas[0] and 0 < tiling.width <= tiling.canvas[1]
    assert tiling.image_shares().shape == (len(crops), 12, 12)


@pytest.mark.parametrize("name", ["molmo_d", "molmo_e"])
def test_the_model_cards_code_runs(tiny, name):
    model, processor = tiny(name)
    inputs = processor.process(images=[WIDE], text="What is this?")
    inputs = {key: value.to(model.device).unsqueeze(0) for key, value in inputs.items()}
    settings = GenerationConfig(max_new_tokens=8, stop_strings="<|endoftext|>")
    output = model.generate_from_batch(inputs, settings, tokenizer=processor.tokenizer)
    assert torch.equal(output, model.generate(**processor.apply_chat_template(ONE_PICTURE, **ENCODE), max_new_tokens=8))


def test_only_kept_cells_are_pooled(load):
    model, processor = load("molmo_o")
    pooled = []
    model.model.connector.pooling.register_forward_pre_hook(lambda _, inputs: pooled.append(len(inputs[0])))
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    model(**inputs)
    assert pooled == [(inputs["input_ids"] == model.config.image_token_id).sum()]
    assert pooled[0] < inputs["pixel_values"].shape[1] * 16
