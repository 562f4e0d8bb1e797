import copy

import pytest
import torch
from torch.testing import assert_close

from mm_models import Chat, optimize
from mm_models.generation.static_cache import GROWTH
from mm_models.kernels.narrow_linear import NarrowLinear
from tests.checkpoints import SETS, SETS_FOLDER
from tests.conformance.checks import check_chat, check_image, checks_of
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, WIDE, user

pytestmark = pytest.mark.slow
SCORED = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture(scope="module")
def pair(load):
    """A model whose weights are bfloat16 values, as published ones are; the same optimized; and the processor."""
    plain, processor = load("smolvlm")
    plain.bfloat16().float()
    return plain, optimize(copy.deepcopy(plain)), processor


@pytest.mark.filterwarnings("ignore:The model was trained at")
@pytest.mark.parametrize("name", SETS)
def test_the_conformance_cases_still_pass(load, name):
    model, processor = load(name)
    optimize(model)
    for _, check, arguments in checks_of(SETS_FOLDER / name):
        if check in (check_chat, check_image):
            check(model, processor, *arguments)


def test_weights_are_narrowed_only_where_that_is_exact(pair, load):
    plain, fast, _ = pair
    assert type(fast.lm_head) is type(fast.model.language_model.layers[0].mlp.up_proj) is NarrowLinear
    assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0, check_dtype=False)
    assert not any(isinstance(module, NarrowLinear) for module in optimize(load("smolvlm")[0]).modules())


@pytest.mark.parametrize(
    ("messages", "options"), [(MIXED, {}), (ONE_PICTURE, {"num_beams": 3})], ids=["batch", "beams"]
)
def test_the_scores_stay_the_same(pair, messages, options):
    plain, fast, processor = pair
    inputs = processor.apply_chat_template(messages, **ENCODE)
    assert_close(*(model.generate(**inputs, **SCORED, **options).logits for model in (fast, plain)), **CLOSE)


def test_no_length_compiles_again_and_the_cache_grows(pair):
    plain, fast, processor = pair
    fast.generate(**processor.apply_chat_template([user("Hi")], **ENCODE), **GREEDY)
    with torch.compiler.set_stance("fail_on_recompile"):
        for length in (9, 64, GROWTH - 3, 2 * GROWTH):
            ids = torch.arange(length)[None] % 200
            assert_close(*(model.generate(ids, **SCORED).logits for model in (fast, plain)), **CLOSE)


def test_chats_that_take_turns_do_not_disturb_each_other(pair):
    plain, fast, processor = pair

    def transcript(model):
        first, second = Chat(model, processor, **GREEDY), Chat(model, processor, **GREEDY)
        return [first.ask("What?", WIDE), second.ask("Hello"), first.ask("Why?"), second.ask("This?", WIDE)]

    assert transcript(fast) == transcript(plain)


@pytest.mark.parametrize("name", ["mllama", "bagel"])
def test_a_step_reads_no_value(load, monkeypatch, name):
    model, processor = load(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    sequence = optimize(model).generate(**inputs, **GREEDY, return_dict_in_generate=True)
    with torch.no_grad(), torch.profiler.profile() as profile:
        model(sequence.sequences[:, -1:], past_key_values=sequence.to_tuple()[-1])
    assert not {"aten::item", "aten::nonzero", "aten::equal"} & {event.name for event in profile.events()}


def test_an_offloaded_model_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="one device"):
        optimize(load("smolvlm", device_map={"lm_head": "cpu", "model": "disk"}, offload_folder=tmp_path)[0])


@pytest.mark.parametrize(("rows", "width", "outputs"), [(1, 6000, 7), (3, 4099, 6), (8, 40, 9), (9, 40, 70000)])
def test_a_narrow_head_computes_what_the_plain_one_does(rows, width, outputs):
    torch.manual_seed(0)
    layer, inputs = torch.nn.Linear(width, outputs).bfloat16().float(), torch.randn(rows, width)
    with torch.no_grad():
        wanted = layer(inputs)
        assert type(optimize(layer)) is NarrowLinear
        assert_close(layer(inputs), wanted)
