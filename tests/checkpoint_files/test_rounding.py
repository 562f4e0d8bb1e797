"""`bits` rounds the decoder's weights, and such a model does what a plain one with those weights does."""

import pytest
import torch
from peft import IA3Config, LoraConfig, PeftModel, get_peft_model
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM

import mm_models
from mm_models.checkpoints import quantizer, weight_files
from mm_models.checkpoints.quantizer import Codes, LowBits, quantized_weights, round_weights
from mm_models.errors import CheckpointError, InputError
from mm_models.kernels.quantized import QuantizedWeight
from tests.checkpoint_files.helpers import logits, stored_tensors, with_tensors
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
DORA = {"use_dora": True}


@pytest.fixture
def rounded(checkpoint, load):
    """name, bits -> the loaded model, a plain one with each weight rounded on its own, and the processor."""

    def rounded(name, bits=4):
        small, processor = mm_models.load(checkpoint(name), device="cpu", dtype="float32", bits=bits)
        plain, _ = load(name)
        for key, layer in plain.named_modules():
            is_decoders = key.startswith("model.language_model") and not key.endswith("router")
            if isinstance(layer, nn.Linear) and (is_decoders or key == "lm_head"):
                layer.weight.data = QuantizedWeight.of(layer.weight, bits if is_decoders else 8, 32).dequantized(
                    torch.float32
                )
        return small, plain, processor

    return rounded


def adapted(model, **settings):
    torch.manual_seed(0)
    return get_peft_model(model, LoraConfig(**{"target_modules": ["q_proj"], "init_lora_weights": False} | settings))


@pytest.mark.parametrize(
    ("name", "bits"), sweep([*((name, 4) for name in [*FAMILIES, "molmo_e"]), ("bagel", 8)], ("molmo_e", 4))
)
def test_loading_rounds_the_decoder_and_the_saved_model_loads_again(rounded, load, tmp_path, monkeypatch, name, bits):
    monkeypatch.setattr(quantizer, "ROUNDED_AT_ONCE_ON_CPU", 500)
    small, plain, processor = rounded(name, bits)
    assert {weight.bits for weight in quantized_weights(small.model).values()} == {bits}
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)
    later, _ = load(name)
    round_weights(later, bits)
    assert_close(later.state_dict(), small.state_dict(), atol=0, rtol=0)
    later.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), small.state_dict(), atol=0, rtol=0)
    assert_close(AutoModel.from_pretrained(tmp_path).state_dict(), small.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("name", sweep(["molmo_o", "chameleon_anole", "mllama"], "molmo_o"))
def test_beside_4_bits_a_large_embedding_has_8(rounded, tmp_path, monkeypatch, name):
    monkeypatch.setattr(quantizer, "LARGE_EMBEDDING", 1)
    small, plain, processor = rounded(name)
    table = plain.get_input_embeddings().weight
    table.data = QuantizedWeight.of(table, 8, 32).dequantized(torch.float32)
    assert small.get_input_embeddings().weight.nbytes == table.numel() and small.dtype == torch.float32
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)
    small.save_pretrained(tmp_path)
    assert_close(AutoModelForCausalLM.from_pretrained(tmp_path).state_dict(), small.state_dict(), atol=0, rtol=0)
    small, plain = (adapted(model, target_modules=["embed_tokens"]) for model in (small, plain))
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)


def test_no_tensor_of_the_model_keeps_a_file_mapped(checkpoint, monkeypatch):
    read, storages = weight_files.read_tensors, []

    def recording(file):
        tensors = read(file)
        storages.extend(tensor.untyped_storage() for tensor in tensors.values())
        return tensors

    monkeypatch.setattr(weight_files, "read_tensors", recording)
    model, _ = mm_models.load(checkpoint("molmo_d"), device="cpu", dtype="float32", bits=4)
    held = {tensor.untyped_storage().data_ptr() for tensor in model.state_dict().values()}
    assert storages and held.isdisjoint(storage.data_ptr() for storage in storages)


@pytest.mark.exhaustive
def test_half_precision_leaves_the_autoencoder_in_float32(checkpoint, load):
    small, _ = mm_models.load(checkpoint("janus_pro_hf"), device="cpu", dtype="bfloat16", bits=8)
    plain, _ = load("janus_pro_hf", dtype=torch.bfloat16)
    round_weights(plain, 8)
    assert small.dtype == small.lm_head.compute_dtype == torch.bfloat16
    assert_close(small.model.autoencoder.state_dict(), plain.model.autoencoder.state_dict(), atol=0, rtol=0)
    assert_close(small.model.vision_model.state_dict(), plain.model.vision_model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("change", ["missing", "misshapen"])
def test_a_faulty_weight_is_named(checkpoint, tmp_path, change):
    tensors, name = stored_tensors(checkpoint("smolvlm")), "model.text_model.layers.0.mlp.up_proj"
    weight = tensors.pop(f"{name}.weight")
    tensors |= {f"{name}.weight": weight[1:]} if change == "misshapen" else {}
    with pytest.raises(CheckpointError, match=name):
        mm_models.load(with_tensors(checkpoint("smolvlm"), tmp_path, tensors), device="cpu", bits=4)


@pytest.mark.parametrize(
    "settings",
    sweep([{}, DORA, {"modules_to_save": ["lm_head"]}, {"target_modules": ["lm_head", "up_proj"]}], DORA),
    ids=str,
)
def test_an_adapter_loads_and_merges_as_on_the_dequantised_weights(rounded, checkpoint, tmp_path, settings):
    small, plain, processor = rounded("smolvlm", 8)
    plain = adapted(plain, **settings)
    for weight in filter(lambda weight: weight.requires_grad, plain.parameters()):
        weight.data *= 1.1
    plain.save_pretrained(tmp_path)
    expected = logits(plain, processor)
    assert not torch.allclose(logits(small, processor), expected, **CLOSE)
    assert_close(logits(mm_models.load(tmp_path, device="cpu", bits=8)[0], processor), expected, **CLOSE)
    small = PeftModel.from_pretrained(small, tmp_path)
    assert_close(logits(small, processor), expected, **CLOSE)
    with pytest.warns(UserWarning, match="dequantises"):
        merged = small.merge_and_unload(safe_merge=True)
    assert_close(logits(merged, processor), expected, **CLOSE)
    merged.save_pretrained(tmp_path / "merged")
    assert_close(logits(AutoModelForCausalLM.from_pretrained(tmp_path / "merged"), processor), expected, **CLOSE)


def test_an_adapters_own_head_replaces_the_codes_and_codes_never_replace_a_head(rounded, tmp_path):
    small, plain, processor = rounded("smolvlm", 8)
    plain.lm_head.weight.data *= 2
    (plain := adapted(plain)).save_pretrained(tmp_path, save_embedding_layers=True)
    for loaded in (PeftModel.from_pretrained(small, tmp_path), mm_models.load(tmp_path, device="cpu", bits=8)[0]):
        assert_close(logits(loaded, processor), logits(plain, processor), **CLOSE)
    adapted(rounded("smolvlm", 8)[0]).save_pretrained(tmp_path, save_embedding_layers=True)
    with pytest.raises(CheckpointError, match="codes as lm_head"):
        mm_models.load(tmp_path)


def test_an_adapter_that_needs_the_weights_is_refused_until_they_are_dequantised(rounded):
    small, plain, processor = rounded("smolvlm")
    for config in (
        IA3Config(target_modules=["q_proj"], feedforward_modules=[]),
        LoraConfig(init_lora_weights="pissa", target_modules=["q_proj"]),
    ):
        with pytest.raises(InputError, match=r"dequantize\(\)"):
            get_peft_model(small, config)
    assert_close(small.dequantize().state_dict(), plain.state_dict(), atol=0, rtol=0)
    assert not small.is_quantized and not hasattr(small.config, "quantization_config")
    assert_close(logits(get_peft_model(small, config), processor), logits(plain, processor), atol=1e-3, rtol=1e-3)


def test_the_vocabulary_can_grow(rounded, monkeypatch):
    monkeypatch.setattr(quantizer, "LARGE_EMBEDDING", 1)
    small, _, processor = rounded("smolvlm")
    size, before = small.lm_head.out_features, logits(small, processor)
    small.resize_token_embeddings(size + 3)
    assert_close(logits(small, processor)[..., :size], before)


def test_a_device_map_counts_the_codes_and_may_offload_them(rounded, load, tmp_path):
    small, _, processor = rounded("smolvlm")
    room = sum(tensor.nbytes for tensor in small.state_dict().values())
    keywords = {"quantization_config": LowBits(4), "device_map": "auto", "offload_folder": tmp_path}
    whole, _ = load("smolvlm", max_memory={"cpu": int(room * 1.3)}, **keywords)
    assert not any(weight.is_meta for weight in whole.parameters())
    offloaded, _ = load("smolvlm", max_memory={"cpu": room // 2}, **keywords)
    assert offloaded.lm_head.weight.is_meta
    assert_close(logits(offloaded, processor), logits(small, processor))
    with pytest.raises(InputError, match="Offloaded"):
        offloaded.save_pretrained(tmp_path / "saved")


@pytest.mark.parametrize("codes", [Codes(4, 32), Codes(8, 32), Codes(8, None), Codes(8, None, fp8=True)])
def test_the_bytes_that_are_foretold_are_those_of_the_codes_and_scales(codes):
    rounded = codes.rounded(weight := torch.ones(3, 40), weight.device)
    assert codes.bytes_of(weight) == rounded.codes.nbytes + rounded.scales.nbytes


def test_rounding_twice_is_refused(rounded):
    with pytest.raises(InputError, match="quantised already"):
        round_weights(rounded("smolvlm")[0], 8)
