"""Functions whose names start with `on_rank` run on every rank, and the tests read what they return."""

import copy

import pytest
import torch
import torch.distributed as dist
from peft import get_peft_model
from transformers import AutoModelForCausalLM, AutoProcessor

import mm_models
from tests.checkpoints import DRAWING, FAMILIES, SETS, SETS_FOLDER
from tests.conformance.checks import check_chat, check_image, checks_of, load
from tests.conformance.seeded import picture
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, user
from tests.parallel.ranks import Ranks
from tests.sweeps import sweep

pytestmark = pytest.mark.slow

PROJECTIONS = {f"{kind}_proj" for kind in ("q", "k", "v", "o", "gate", "up", "down")}


def decoder_projections(model):
    """The elements that this rank really holds: a view of a whole matrix would count in full."""
    return {
        name: weight.untyped_storage().nbytes() // weight.element_size()
        for name, weight in model.named_parameters()
        if "language_model" in name and name.endswith(".weight") and name.split(".")[-2] in PROJECTIONS
    }


def on_rank_conformance(name, folder):
    model = mm_models.tensor_parallel(folder, dtype=torch.float32)
    processor, passed = AutoProcessor.from_pretrained(folder), []
    cases = [(check, arguments) for _, check, arguments in checks_of(SETS_FOLDER / name)]
    chats = [(check, arguments) for check, arguments in cases if check is check_chat and has_picture(arguments[0])]
    drawings = [(check, arguments) for check, arguments in cases if check is check_image and name in DRAWING]
    for check, arguments in chats[:1] + drawings[:1]:
        check(model, processor, *arguments)
        passed.append(check.__name__)
    return {"passed": passed, "held": decoder_projections(model)}


def has_picture(case):
    return any(part["type"] == "image" for turn in case["messages"] for part in turn["content"])


def sampled(model, processor, seed):
    """Words and a picture from the global generator, and a picture from a given one."""
    torch.manual_seed(seed)
    asked = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    words = model.generate(**asked, **GREEDY | {"do_sample": True, "temperature": 5.0})[0].tolist()
    prompt = processor.apply_chat_template([user("A pear.")], generation_mode="image", **ENCODE)
    short = {"num_inference_steps": 2, "height": 32, "width": 32} if processor.family == "BAGEL" else {}
    drawings = [
        model.generate_images(**prompt, **short, generator=generator)
        for generator in (None, torch.Generator().manual_seed(seed + 10))
    ]
    return [words, *((drawn.latents if drawn.tokens is None else drawn.tokens).tolist() for drawn in drawings)]


def on_rank_sampling(folder):
    model, processor = load(folder)
    return sampled(mm_models.tensor_parallel(model), processor, seed=dist.get_rank())


def on_rank_adapter(folder, adapter):
    model, processor = load(folder)
    model = get_peft_model(model, mm_models.lora_config(model, init_lora_weights=False))
    for weight in model.parameters():
        dist.broadcast(weight.data, 0)
    model.save_pretrained(adapter, is_main_process=mm_models.is_main_rank())
    dist.barrier()
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    wanted = model(**inputs).logits
    return [(mm_models.tensor_parallel(it)(**inputs).logits - wanted).abs().max().item() for it in (model, adapter)]


def served(model, processor, submits=True):
    """Greedy and sampled answers that share steps, around a request that is cancelled."""
    sampling = {"do_sample": True, "temperature": 2.0, "seed": 3, "max_new_tokens": 9}
    with mm_models.Engine(model, processor, max_batch_size=2) as engine:
        if not submits:
            return None
        answers = [engine.submit(messages, **options) for messages in MIXED for options in (GREEDY, sampling)]
        engine.submit(ONE_PICTURE, max_new_tokens=40).cancel()
    return [answer.result().token_ids for answer in answers]


def on_rank_engine(folder):
    """First all ranks submit, as a script does; then only the first, as a server does."""
    model, processor = load(folder)
    model = mm_models.tensor_parallel(model)
    return [served(model, processor), served(model, processor, submits=mm_models.is_main_rank())]


def on_rank_dtypes(folder):
    model = mm_models.tensor_parallel(folder, dtype="bfloat16")
    wanted = AutoModelForCausalLM.from_pretrained(folder, dtype="bfloat16")
    found, wanted = ({name: str(t.dtype) for name, t in it.state_dict().items()} for it in (model, wanted))
    return [found, wanted]


def on_rank_refusals(folder, output):
    model, messages = mm_models.tensor_parallel(folder), []
    for mistake in (mm_models.tensor_parallel, lambda model: model.save_pretrained(output)):
        with pytest.raises(ValueError) as refusal:
            mistake(model)
        messages.append(str(refusal.value))
    return messages


def on_rank_copy(folder):
    """A copy's hooks must touch the copy's weights."""
    model, processor = load(folder)
    twin = copy.deepcopy(model).train()
    twin(**processor.apply_chat_template([user("Hello.")], **ENCODE)).logits.sum().backward()
    models = {"original": model, "copy": twin}
    return {name: sorted({weight.grad is not None for weight in it.parameters()}) for name, it in models.items()}


@pytest.mark.parametrize("name", sweep(SETS, "bagel", "chameleon_anole", "mllama", "molmo_e"))
def test_ranks_that_hold_half_each_reproduce_the_authors_numbers(name, ranks, checkpoint, tiny):
    weights = dict(tiny(name)[0].named_parameters())
    halves = {weight: weights[weight].numel() // 2 for weight in decoder_projections(tiny(name)[0])}
    passed = ["check_chat", "check_image"] if name in DRAWING else ["check_chat"]
    assert halves
    assert ranks.run(on_rank_conformance, name, checkpoint(name)) == [{"passed": passed, "held": halves}] * 2


@pytest.mark.filterwarnings("ignore:The model was trained at")
@pytest.mark.parametrize("name", sweep(DRAWING, "bagel", "janus_pro_hf"))
def test_ranks_with_different_seeds_sample_what_the_first_would_alone(name, ranks, checkpoint, tiny):
    first, second = ranks.run(on_rank_sampling, checkpoint(name))
    assert first == second
    for found, wanted in zip(first, sampled(*tiny(name), seed=0), strict=True):
        torch.testing.assert_close(torch.tensor(found), torch.tensor(wanted), atol=1e-4, rtol=0)


@pytest.mark.parametrize("name", sweep(FAMILIES, "mllama"))
def test_an_engine_on_two_ranks_answers_as_on_one(name, ranks, checkpoint):
    wanted = served(*load(checkpoint(name)))
    assert ranks.run(on_rank_engine, checkpoint(name)) == [[wanted, wanted], [wanted, None]]


def test_adapters_are_split_with_their_layers(ranks, checkpoint, tmp_path):
    assert max(map(max, ranks.run(on_rank_adapter, checkpoint("molmo_o"), tmp_path))) < 1e-4


def test_casting_after_sharding_gives_the_dtypes_of_from_pretrained(ranks, checkpoint):
    for found, wanted in ranks.run(on_rank_dtypes, checkpoint("bagel")):
        assert found == wanted


def test_a_shard_is_neither_split_again_nor_saved(ranks, checkpoint, tmp_path):
    for again, saved in ranks.run(on_rank_refusals, checkpoint("smolvlm"), tmp_path / "halves"):
        assert "sharded already" in again
        assert "only a shard" in saved
    assert not (tmp_path / "halves").exists()


def test_a_copy_keeps_its_own_ranks_in_step(ranks, checkpoint):
    assert ranks.run(on_rank_copy, checkpoint("mllama")) == [{"original": [False], "copy": [True]}] * 2


def real_answer(model, name):
    processor = AutoProcessor.from_pretrained(name, longest_edge=512)
    inputs = processor.apply_chat_template([user(picture("wide:130x70"), "Describe this picture.")], **ENCODE)
    return processor.decode(model.generate(**inputs, do_sample=False, max_new_tokens=20)[0, -20:])


def on_rank_real(name):
    return real_answer(mm_models.tensor_parallel(name, dtype=torch.float32), name)


@pytest.mark.real_weights
@pytest.mark.exhaustive
def test_real_smolvlm_answers_on_three_ranks_as_on_one():
    name = "HuggingFaceTB/SmolVLM-256M-Instruct"
    wanted = real_answer(AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32), name)
    with Ranks(3) as ranks:
        assert ranks.run(on_rank_real, name) == [wanted] * 3
