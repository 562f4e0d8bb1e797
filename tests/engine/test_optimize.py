import copy
import gc
import pickle
import weakref
from functools import partial
from itertools import product
from unittest.mock import create_autospec

import pytest
import torch
from peft import LoraConfig, get_peft_model, inject_adapter_in_model
from torch.testing import assert_close
from transformers import AutoModelForCausalLM

from mm_models import Chat, lora_config, optimize
from mm_models.checkpoints.quantizer import round_weights
from mm_models.engine.optimize import MIN_CAPACITY
from mm_models.kernels.cpu.build import can_build, cpu_kernels, library_of
from mm_models.kernels.cpu.packed_linear import MANY_ROWS, PackedLinear
from mm_models.kernels.cpu.program import Program
from mm_models.kernels.quantized import QuantizedLinear
from mm_models.layers.native_tower import TowerMLP
from tests.checkpoints import ALL, DRAWING, FAMILIES, SETS, SETS_FOLDER
from tests.conformance.checks import check_chat, check_image, checks_of
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, TEXT_ONLY, WIDE
from tests.sweeps import sweep

SCORED = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
CLOSE = {"atol": 1e-4, "rtol": 1e-4}


@pytest.fixture
def published(load):
    """name -> a model whose weights are bfloat16 values, as published ones are, and its processor."""

    def published(name):
        model, processor = load(name)
        return model.bfloat16().float(), processor.changed({"max_crops": 1}) if name == "molmo_d" else processor

    return published


def scores(model, processor, messages=ONE_PICTURE, **options):
    return model.generate(**processor.apply_chat_template(messages, **ENCODE), **SCORED, **options).logits


def assert_computes(fast, processor, wanted):
    """On AVX2 `bits` rounds products to 16-bit integers. The kernels for other CPUs stay in float32."""
    assert_close(scores(fast, processor), wanted, atol=2e-3, rtol=0)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("mm_models.kernels.cpu.program.cpu_kernels", partial(cpu_kernels, capability="DEFAULT"))
        assert_close(scores(fast, processor), wanted, **CLOSE)


def blocks_run_in_python(model, processor, monkeypatch):
    """How many layers of the decoder call their norms from Python in a decoding step."""
    calls, final = [], model.model.language_model.norm
    forward = type(final).forward
    monkeypatch.setattr(type(final), "forward", lambda self, x: calls.append((self, x.shape[1])) or forward(self, x))
    scores(model, processor, TEXT_ONLY)
    return sum(norm is not final and length == 1 for norm, length in calls) // 5  # five steps


@pytest.mark.filterwarnings("ignore:The model was trained at")
@pytest.mark.parametrize("name", sweep(SETS, "chameleon_swin"))
def test_the_conformance_cases_still_pass(load, name):
    model, processor = load(name)
    optimize(model)
    for _, check, arguments in checks_of(SETS_FOLDER / name):
        if check in (check_chat, check_image):
            check(model, processor, *arguments)


@pytest.mark.parametrize("name", sweep([name for name in ALL if name != "janus_pro"], *FAMILIES))
def test_the_scores_stay_the_same_and_the_layers_run_natively(published, monkeypatch, name):
    model, processor = published(name)
    wanted = scores(model, processor, MIXED), scores(model, processor, num_beams=3)
    assert blocks_run_in_python(model, processor, monkeypatch) > 0
    optimize(model)
    assert model.lm_head.packed.bits == 16
    assert_close((scores(model, processor, MIXED), scores(model, processor, num_beams=3)), wanted, **CLOSE)
    assert blocks_run_in_python(model, processor, monkeypatch) == 0


@pytest.mark.parametrize("name", DRAWING)
def test_the_drawing_stays_the_same(published, name):
    model, processor = published(name)
    inputs = processor.apply_chat_template(TEXT_ONLY, generation_mode="image", **ENCODE)
    options = {"num_inference_steps": 3, "height": 80, "width": 80} if name == "bagel" else {}

    def draw():
        drawn = model.generate_images(
            **inputs, num_images_per_prompt=2, generator=torch.Generator().manual_seed(0), **options
        )
        return drawn.tokens, drawn.latents

    wanted = draw()
    optimize(model)
    assert_close(draw(), wanted, **CLOSE)


@pytest.mark.parametrize(
    ("name", "dora"),
    sweep([*((name, False) for name in FAMILIES), ("smolvlm", True)], ("smolvlm", True), ("bagel", False)),
)
@pytest.mark.parametrize("adapter_first", [True, False])
def test_an_adapter_keeps_its_scores_whether_on_off_or_merged(published, name, dora, adapter_first):
    plain, processor = published(name)
    base = scores(plain, processor)

    def adapted(model):
        torch.manual_seed(0)
        return get_peft_model(
            model, lora_config(model, r=3, lora_alpha=2, init_lora_weights=False, use_dora=dora)
        ).eval()

    wanted = scores(adapted(copy.deepcopy(plain)), processor)
    fast = optimize(adapted(plain)) if adapter_first else optimize(adapted(optimize(plain)))
    assert_close(scores(fast, processor), wanted, **CLOSE)
    with fast.disable_adapter():
        assert_close(scores(fast, processor), base, **CLOSE)
    assert_close(scores(fast.merge_and_unload(), processor), wanted, **CLOSE)


def test_an_optimised_model_saves_copies_converts_and_trains_as_the_plain_one(published, tmp_path):
    plain, processor = published("smolvlm")
    fast, wanted = optimize(copy.deepcopy(plain)), scores(plain, processor)
    assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0)
    fast.save_pretrained(tmp_path)
    for model in (
        AutoModelForCausalLM.from_pretrained(tmp_path),
        copy.deepcopy(fast),
        pickle.loads(pickle.dumps(fast)),
    ):
        assert_close(scores(model, processor), wanted, **CLOSE)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    assert_close(fast(**inputs).logits, plain(**inputs).logits, **CLOSE)  # with gradients on
    assert type(fast.to("cpu").float().lm_head) is PackedLinear
    assert copy.deepcopy(fast).double().lm_head.weight.dtype == torch.float64
    for model in (fast.train(), plain.train()):
        model(**inputs, labels=inputs["input_ids"]).loss.backward()
    assert_close(*([weight.grad for weight in model.parameters()] for model in (fast, plain)))


def test_hooks_are_still_called(published):
    plain, processor = published("smolvlm")
    fast = optimize(copy.deepcopy(plain))
    for model in (plain, fast):
        first, second = model.model.language_model.layers
        first.self_attn.v_proj.register_forward_hook(lambda _, __, output: output * 2)
        second.mlp.register_forward_hook(lambda _, __, output: output + 1)
    assert_close(scores(fast, processor), scores(plain, processor), **CLOSE)


@pytest.mark.parametrize(("name", "bits"), sweep(list(product(FAMILIES, (8, 4))), ("smolvlm", 4), ("mllama", 8)))
def test_fewer_bits_run_natively_compute_their_rounded_weights_and_come_back(published, monkeypatch, name, bits):
    plain, processor = published(name)
    fast = optimize(copy.deepcopy(plain), bits=bits)
    round_weights(plain, bits)
    wanted, layer = scores(plain, processor), fast.model.language_model.layers[0].self_attn.q_proj
    assert layer.packed.bits == bits and layer.scale_bytes is None and not layer.set_aside[0].numel()
    assert_computes(fast, processor, wanted)
    assert blocks_run_in_python(fast, processor, monkeypatch) == 0
    assert_close(fast.state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert_close(scores(fast.train().eval(), processor), wanted, atol=0, rtol=0)
    assert type(layer) is QuantizedLinear


def test_only_with_bits_may_a_model_multiply_in_integers(published):
    for bits in (None, 8):
        model = optimize(published("smolvlm")[0], bits)
        packed = model.model.vision_model.layers[0].mlp.fc1.packed
        assert packed.in_integers == model.lm_head.packed.in_integers == (bits is not None)
        assert packed.bits == 16 and (packed.scales is None) == (bits is None)


@pytest.mark.parametrize("name", sweep([name for name in FAMILIES if "chameleon" not in name], "smolvlm"))
def test_a_packed_tower_calls_neither_torchs_attention_nor_its_gelu(published, monkeypatch, name):
    model, processor = published(name)
    wanted = scores(model, processor)
    monkeypatch.setattr("mm_models.layers.native.FEW_QUERIES", 1)  # the test towers have few patches
    monkeypatch.delattr("torch.nn.functional.scaled_dot_product_attention")
    for mlp in model.modules():
        if isinstance(mlp, TowerMLP):
            mlp.activation = torch.nn.Module()  # which cannot be called
    assert_close(scores(optimize(model), processor), wanted, **CLOSE)


def test_with_bfloat16_instructions_the_tower_and_the_prefill_are_left_to_torch(load, monkeypatch):
    model, _ = load("smolvlm", dtype=torch.bfloat16)
    ids = torch.arange(MANY_ROWS)[None]
    with torch.no_grad():
        wanted = model(ids).logits
        monkeypatch.setattr(torch.cpu, "get_capabilities", lambda: {"avx512_bf16": True})
        optimize(model)
        assert type(model.model.vision_model.layers[0].mlp.fc1) is torch.nn.Linear
        assert type(model.lm_head) is PackedLinear
        assert torch.equal(model(ids).logits, wanted)


@pytest.mark.parametrize("name", FAMILIES)
def test_a_bfloat16_model_stays_close(load, name):
    model, processor = load(name, dtype=torch.bfloat16)
    wanted = scores(model, processor)[0]
    assert torch.cosine_similarity(scores(optimize(model), processor)[0], wanted) > 0.98


def test_the_buffers_grow_and_go_with_their_cache(published):
    plain, _ = published("smolvlm")
    fast = optimize(copy.deepcopy(plain))
    for length in (1, MIN_CAPACITY - 3, 2 * MIN_CAPACITY):
        ids = torch.arange(length)[None] % 200
        found = fast.generate(ids, **SCORED)
        assert_close(found.logits, plain.generate(ids, **SCORED).logits, **CLOSE)
    (buffers,) = [weakref.ref(own) for own, _ in fast.model.language_model.forward.lent.values()]
    del found
    gc.collect()
    assert buffers() is None


def test_chats_that_take_turns_do_not_disturb_each_other(published):
    plain, processor = published("mllama")

    def transcript(model):
        first, second = Chat(model, processor, **GREEDY), Chat(model, processor, **GREEDY)
        return [first.ask("What?", WIDE), second.ask("Hello"), first.ask("Why?"), second.ask("This?", WIDE)]

    assert transcript(optimize(copy.deepcopy(plain))) == transcript(plain)


def test_without_a_compiler_the_plain_path_runs_and_says_so_once(published, monkeypatch, tmp_path):
    model, processor = published("bagel")
    wanted = scores(model, processor, MIXED)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", str(tmp_path / "absent"))
    can_build.cache_clear()
    library_of.cache_clear()
    try:
        with pytest.warns(UserWarning, match="plain path") as warned:
            optimize(optimize(model))
    finally:
        can_build.cache_clear()
    assert len(warned) == 1
    assert_close(scores(model, processor, MIXED), wanted, **CLOSE)


@pytest.mark.parametrize("bits", [None, 8])
def test_only_bits_let_the_tower_attend_in_integers(published, monkeypatch, bits):
    model, processor = published("smolvlm")
    recorded = create_autospec(Program.span_attention, side_effect=Program.span_attention)
    monkeypatch.setattr(Program, "span_attention", recorded)
    scores(optimize(model, bits), processor)
    assert any(call.args[-1] is True for call in recorded.call_args_list) == bool(bits)


@pytest.mark.parametrize("name", ["smolvlm", "janus_pro", "bagel"])
def test_siglips_blocks_run_without_python(published, monkeypatch, name):
    model, processor = published(name)
    wanted = scores(model, processor)
    monkeypatch.setattr(TowerMLP, "forward", None)
    assert_close(scores(optimize(model), processor), wanted, **CLOSE)


@pytest.mark.parametrize("change", ["hook", "lora", "own norm"])
def test_a_change_to_siglips_blocks_is_honoured(published, change):
    model, processor = published("smolvlm")
    before, block = scores(model, processor), model.model.vision_model.layers[-1]
    if change == "hook":
        block.self_attn.register_forward_hook(lambda _, __, output: 3 * output)
    elif change == "lora":
        inject_adapter_in_model(LoraConfig(target_modules=["fc1"], init_lora_weights=False), model).eval()
    else:
        block.input_layernorm = torch.nn.RMSNorm(block.mlp.fc1.in_features)
    wanted = scores(model, processor)
    assert not torch.allclose(wanted[0], before[0], **CLOSE)
    assert_close(scores(optimize(model), processor), wanted, **CLOSE)


def test_products_are_built_only_for_the_formats_in_use(published, monkeypatch):
    """If those of another cannot be, as where a compiler has gone since, its model stays plain."""
    model, processor = published("smolvlm")

    def only_exact(source, *flags):
        if source == "products.cpp" and "-DOWN_FORMAT=FLOAT32" not in flags:
            raise OSError("no compiler")
        return library_of(source, *flags)

    monkeypatch.setattr("mm_models.kernels.cpu.build.library_of", only_exact)
    can_build.cache_clear()
    try:
        exact = optimize(copy.deepcopy(model))
        assert isinstance(exact.lm_head, PackedLinear)
        assert_close(scores(exact, processor), scores(model, processor), **CLOSE)
        with pytest.warns(UserWarning, match="no compiler.*plain path"):
            rounded = optimize(model, bits=8)
        assert not any(isinstance(layer, PackedLinear) for layer in rounded.modules())
        assert scores(rounded, processor)[0].isfinite().any()
    finally:
        can_build.cache_clear()


def test_an_offloaded_model_is_refused(load, tmp_path):
    with pytest.raises(ValueError, match="one device"):
        optimize(load("smolvlm", device_map={"lm_head": "cpu", "model": "disk"}, offload_folder=tmp_path)[0])
