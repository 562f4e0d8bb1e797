"""What prefill, BAGEL's flow and training ask of a GPU: no square mask, and few launches and synchronisations."""

from itertools import cycle

import pytest
import torch

from mm_models import Engine, load
from mm_models.errors import InputError
from mm_models.kernels.quantized import FP8
from mm_models.layers import sdpa
from mm_models.layers.visibility import Visibility
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, MIXED, TEXT_ONLY, user
from tests.devices.half_precision import ROWS, check_engine, check_training, distance, lora_step
from tests.devices.pretend.hardware import hardware
from tests.devices.pretend.ledger import ledger
from tests.engine.helpers import lengthy, paused

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")
DECODERS = [*FAMILIES, "molmo_e"]


@pytest.fixture
def no_masks(monkeypatch):
    """Of the GPU's calls. The references on the CPU may have them."""
    dense = Visibility.dense

    def for_the_cpu(visibility):
        assert not visibility.start.is_cuda or visibility.queries == 1
        return dense(visibility)

    monkeypatch.setattr(Visibility, "dense", for_the_cpu)


@pytest.mark.parametrize("name", DECODERS)
def test_a_packed_step_has_no_mask_and_does_not_grow_with_its_rows(on_gpu, no_masks, name):
    model, processor = on_gpu(name, device_map="cpu")
    tuned = check_training(model, processor, "cuda:1")
    assert {call.mask for call in ledger.attention} == {None}

    counts = []
    for copies in (2, 8):
        ledger.clear()
        lora_step(tuned, processor, ROWS[2:] * copies)
        counts.append((ledger.launches.total(), ledger.waits.total()))
    layers = sum(hasattr(layer, "self_attn") for layer in model.model.language_model.layers)
    assert counts[0] == counts[1] and counts[0][1] <= 12, ledger.waits
    for operator in ("_flash_attention_forward", "_flash_attention_backward", "swiglu", "swiglu_backward"):
        assert ledger.launches[operator] == layers
    assert ledger.launches["rotate"] == 4 * layers and not ledger.launches["silu"] + ledger.launches["roll"]
    assert ledger.launches["_grouped_mm"] > 0 or name != "molmo_e"


@pytest.mark.parametrize("kernel", ["flash", "cudnn"])
def test_a_flow_step_has_no_mask_and_never_waits(on_gpu, tiny, no_masks, monkeypatch, kernel):
    if kernel == "cudnn":
        monkeypatch.setattr(sdpa, "CUDNN_QUERIES", 2)
    model, processor = on_gpu("bagel", dtype=torch.bfloat16)
    inputs = processor.apply_chat_template(MIXED[1], generation_mode="image", **ENCODE)

    def draw(model, steps):
        ledger.clear()
        options = {"num_inference_steps": steps, "generator": torch.Generator().manual_seed(0)}
        return model.generate_images(**inputs, **options).latents, ledger.launches, ledger.waits

    draw(model, 1)
    (_, launches, waits), (latents, more_launches, more_waits) = draw(model, 2), draw(model, 3)
    assert more_waits == waits and ledger.attention[-2].kernel == kernel  # the last is the VAE's
    assert distance(latents, draw(tiny("bagel")[0], 3)[0]) < 0.1
    step, layers = more_launches - launches, len(model.model.language_model.layers)
    assert step["swiglu"] == 2 * layers and not step["roll"]


@pytest.mark.parametrize("name", DECODERS)
def test_a_prefill_is_one_attention_for_all_pieces(on_gpu, no_masks, name):
    model, processor = on_gpu(name, device_map="cpu")
    check_engine(model, processor, "cuda:1")
    with Engine(model, processor, 8) as engine:
        calls = []
        for count in (2, 8):
            with paused(engine):
                ledger.clear()
                futures = [engine.submit([user(f"{count}{n}" * 20)], **lengthy(1)) for n in range(count)]
            assert all(future.result().token_ids for future in futures)
            calls.append(ledger.launches["_flash_attention_forward"])
    assert 0 < calls[1] <= 2 * calls[0]  # a shared opening passes first


@pytest.mark.parametrize(("name", "bits"), list(zip(DECODERS, cycle(["fp8", 8, 4]))))
def test_quantised_weights_decode_in_graphs_without_being_widened(on_gpu, name, bits):
    model, processor = on_gpu(name, device_map="cpu")
    check_engine(model, processor, "cuda:1", bits)
    assert (ledger.launches["scaled_mm"] > 0) == (bits == "fp8")
    with Engine(model, processor, 1) as engine:
        engine.submit(TEXT_ONLY, **lengthy(1)).result()
        ledger.clear()
        engine.submit(TEXT_ONLY, **lengthy(4)).result()
    assert (ledger.replays >= 3) == (name != "molmo_e")  # quantised experts are chosen from Python
    assert ledger.launches["quantized_product"] and not ledger.launches["dequantize"]


@pytest.mark.parametrize("name", ["bagel", "mllama"])
def test_a_pool_in_fp8_holds_twice_the_tokens(on_gpu, name):
    model, processor = on_gpu(name, device_map="cpu")
    check_engine(model, processor, "cuda:1", kv_cache_dtype="fp8")
    pages = []
    for dtype in (None, "fp8"):
        with Engine(model, processor, 1, kv_memory=2**22, kv_cache_dtype=dtype) as engine:
            pages.append(engine.core.scheduler.pool.num_pages)
    assert pages[1] // 2 == pages[0]


def test_fp8_is_loaded_where_it_runs_and_refused_elsewhere(checkpoint, tmp_path):
    model, processor = load(checkpoint("bagel"), bits="fp8")
    layers = [layer for layer in model.model.language_model.modules() if isinstance(layer, torch.nn.Linear)]
    assert all(layer.rounds_inputs and layer.code_dtype == FP8 for layer in layers)
    model.save_pretrained(tmp_path)
    processor.save_pretrained(tmp_path)
    for bits in (None, "fp8"):
        assert load(tmp_path, bits=bits)[0].model.language_model.layers[0].mlp.up_proj.rounds_inputs == bool(bits)
    with hardware.changed(capability=(8, 6)):
        with pytest.raises(InputError, match="Ada or Hopper"):
            load(checkpoint("bagel"), bits="fp8")
        with pytest.raises(InputError, match="Ada or Hopper"):
            Engine(model, processor, kv_cache_dtype="fp8")
