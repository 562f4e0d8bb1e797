import json
from itertools import chain

import pytest
import torch

from mm_models import ConversationCollator
from mm_models.evaluation.examples import NUMBER
from mm_models.layers.loss import IGNORED
from mm_models.processing.image_batch import Purpose, unpack_images
from mm_models.processing.messages import read_conversation
from mm_models.training.objectives import HELD_OUT, RunCollator
from tests.checkpoints import DRAWING, FAMILIES
from tests.conversations import assistant, user
from tests.training.helpers import DRAWING_ROWS, EDITING_ROW, RED, TEXT_ROWS, cheap

TOOL_TEMPLATE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}]{% for p in m.content %}"
    "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}<end_of_utterance>{% endfor %}"
    "{% if add_generation_prompt %}[assistant]{% endif %}"
)
DRAWS = 600
MARGIN = 0.05  # about three standard deviations at the highest rate


def real_ids(batch):
    return [ids[mask == 1].tolist() for ids, mask in zip(batch["input_ids"], batch["attention_mask"], strict=True)]


def labels(batch):
    return [row[row != IGNORED].tolist() for row in batch["labels"]]


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_answers_are_labelled(name, tiny):
    processor = tiny(name)[1]
    chat = {"messages": [user(RED, "What?"), assistant("pear"), user("Sure?"), assistant("yes")]}
    batch = ConversationCollator(processor)([chat, TEXT_ROWS[2]])
    labelled = processor.batch_decode(labels(batch), skip_special_tokens=True)
    assert ["".join(text.split()) for text in labelled] == ["pearyes", "Plum"]


def test_rows_without_messages_or_an_answer_are_refused(tiny):
    collate = ConversationCollator(tiny("smolvlm")[1])
    with pytest.raises(ValueError, match="remove_unused_columns=False"):
        collate([{}])
    with pytest.raises(ValueError, match="Row 1 has no assistant message"):
        collate([TEXT_ROWS[0], {"messages": [user("Hello")]}])


@pytest.mark.parametrize("pack", [False, True])
def test_each_rows_tools_reach_its_prompt(pack, tiny):
    processor = tiny("smolvlm")[1]
    weather, clock = ([{"type": "function", "function": {"name": name}}] for name in ("weather", "clock"))
    rows = [
        TEXT_ROWS[2] | {"tools": None},
        TEXT_ROWS[0] | {"tools": weather},
        TEXT_ROWS[1] | {"tools": json.dumps(clock)},
    ]
    batch = ConversationCollator(processor, pack=pack, chat_template=TOOL_TEMPLATE)(rows)
    alone = [
        ConversationCollator(processor, chat_template=TOOL_TEMPLATE, tools=tools)([{"messages": row["messages"]}])
        for row, tools in zip(rows, [None, weather, clock], strict=True)
    ]
    for read in (real_ids, labels):
        assert list(chain(*read(batch))) == [token for row in alone for token in read(row)[0]]
    text = processor.decode(list(chain(*real_ids(batch))))
    assert text.count("weather") == text.count("clock") == 1
    images = unpack_images(batch["pixel_values"], batch["image_sizes"])
    assert [image.row for image in images] == ([0, 0] if pack else [1, 2])


@pytest.mark.parametrize("cells", [{"choices": ["a", "b"]}, {"objects": {"bbox": [[1, 2, 3, 4]]}}, {"image": RED}])
def test_a_part_of_the_prompt_beside_the_messages_is_refused(cells, tiny):
    collator = ConversationCollator(tiny("smolvlm")[1])
    with pytest.raises(ValueError, match=f"would not see a row's '{next(iter(cells))}'"):
        collator([TEXT_ROWS[2] | cells])
    assert len(collator([TEXT_ROWS[0] | {"image": RED, "choices": None}])["labels"]) == 1


@pytest.mark.parametrize("name", DRAWING)
def test_a_tenth_of_the_captions_is_dropped_and_no_label(name, tiny):
    processor = cheap(tiny(name)[1])
    whole = ConversationCollator(processor)(DRAWING_ROWS[:1] * 50)
    assert real_ids(whole) == real_ids(whole)[:1] * 50
    torch.manual_seed(0)
    dropped = ConversationCollator(processor, drop_conditioning=True)(DRAWING_ROWS[:1] * DRAWS)
    assert sum(ids != real_ids(whole)[0] for ids in real_ids(dropped)) / DRAWS == pytest.approx(0.1, abs=MARGIN * 0.7)
    assert labels(dropped) == labels(whole)[:1] * DRAWS


@pytest.mark.parametrize("name", FAMILIES)
def test_text_answers_keep_their_conditioning(name, tiny):
    processor, rows = cheap(tiny(name)[1]), TEXT_ROWS * 15
    torch.manual_seed(0)
    dropped = ConversationCollator(processor, drop_conditioning=True)(rows)
    torch.testing.assert_close(dropped, ConversationCollator(processor)(rows))


def test_bagel_drops_each_block_of_an_edited_picture_at_its_own_rate(tiny):
    torch.manual_seed(0)
    batch = ConversationCollator(cheap(tiny("bagel")[1]), drop_conditioning=True)([EDITING_ROW] * DRAWS)
    purposes = [picture.geometry.purpose for picture in unpack_images(batch["pixel_values"], batch["image_sizes"])]
    assert purposes.count(Purpose.TARGET) == DRAWS
    for purpose in (Purpose.CONDITION, Purpose.LOOK):
        assert 1 - purposes.count(purpose) / DRAWS == pytest.approx(0.3, abs=MARGIN)


class Scripted(ConversationCollator):
    """Its random numbers are given: 0 drops, 1 keeps."""

    def __init__(self, processor, numbers):
        super().__init__(processor, drop_conditioning=True)
        self.random = iter(numbers).__next__

    def chance(self, rows):
        return self


def test_in_bagel_a_dropped_block_takes_a_position_and_a_dropped_text_does_not(load):
    model, processor = load("bagel")
    positions = []
    model.model.language_model.register_forward_pre_hook(lambda _, inputs: positions.append(inputs[1].positions))

    def target_position(latents, patches, text):
        model(**Scripted(cheap(processor), [latents, patches, text])([EDITING_ROW]))
        return int(positions[-1][0, -1])

    whole = target_position(1, 1, 1)
    assert target_position(0, 1, 1) == target_position(1, 0, 1) == target_position(0, 0, 1) == whole
    instruction = read_conversation(EDITING_ROW["messages"])[0].texts[0]
    assert target_position(1, 1, 0) == whole - len(processor.tokenizer.tokenize(instruction)) - 2


def test_a_run_drops_by_epoch_and_row_and_never_in_held_out_rows(tiny):
    processor = tiny("janus_pro_hf")[1]
    collate = RunCollator(processor, None, seed=0)
    rows = [{**DRAWING_ROWS[0], NUMBER: number} for number in range(60)]
    first, whole = real_ids(collate(rows)), real_ids(ConversationCollator(processor)(rows))
    assert real_ids(collate(rows)) == first != whole
    assert real_ids(collate([{**row, HELD_OUT: True} for row in rows])) == whole
    collate.epoch += 1
    assert real_ids(collate(rows)) != first
