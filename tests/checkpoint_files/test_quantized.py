"""A quantised model computes what its dequantised weights do, and quantises the modules that were meant."""

import sys

import pytest
import torch
from bitsandbytes.functional import dequantize_4bit, int8_vectorwise_quant, quantize_4bit
from bitsandbytes.nn import Linear4bit, Linear8bitLt
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig, TorchAoConfig

from mm_models.integrations.bitsandbytes import import_without_download
from tests.checkpoint_files.helpers import is_linear, logits, stock_class, stored_tensors, with_tensors
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep

CLOSE = {"atol": 1e-4, "rtol": 1e-4}


def nf4(**options):
    return BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **options)


def quantized_layers(model):
    return {name: module for name, module in model.named_modules() if isinstance(module, Linear4bit | Linear8bitLt)}


def weights_4bit(model):
    layers = quantized_layers(model).items()
    return {f"{name}.weight": dequantize_4bit(layer.weight.data, layer.weight.quant_state) for name, layer in layers}


def from_folder(folder, auto_class=AutoModelForCausalLM):
    return auto_class.from_pretrained(folder, dtype=torch.float32, device_map="cpu")


@pytest.mark.parametrize("name", sweep([*FAMILIES, "molmo_e"], "bagel", "molmo_o"))
def test_4_bits_give_the_logits_of_the_dequantised_weights_and_load_again(load, tmp_path, name):
    (plain, processor), (small, _) = load(name), load(name, quantization_config=nf4(), device_map="cpu")
    weights, original = weights_4bit(small), plain.state_dict()
    assert "model.language_model.layers.0.self_attn.q_proj.weight" in weights and "lm_head.weight" not in weights
    assert_close(weights, {key: dequantize_4bit(*quantize_4bit(original[key], quant_type="nf4")) for key in weights})
    assert all(p.dtype == torch.float32 for n, p in small.named_parameters() if "autoencoder" in n)
    plain.load_state_dict(original | weights)
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)
    small.save_pretrained(tmp_path)
    assert_close(logits(from_folder(tmp_path), processor), logits(small, processor))


@pytest.mark.parametrize("name", sweep([*FAMILIES, "molmo_e"], "molmo_o"))
def test_8_bits_hold_the_rounded_weights_and_load_again(tiny, load, tmp_path, name):
    plain, processor = tiny(name)
    small, _ = load(name, quantization_config=BitsAndBytesConfig(load_in_8bit=True), device_map="cpu")
    for layer_name, layer in quantized_layers(small).items():
        assert torch.equal(layer.weight, int8_vectorwise_quant(plain.get_submodule(layer_name).weight.half())[0])
    found = logits(small, processor)  # activations are rounded too, so no plain model gives these
    assert torch.cosine_similarity(found, logits(plain, processor), dim=-1).mean() > 0.95
    small.save_pretrained(tmp_path)
    assert_close(logits(from_folder(tmp_path), processor), found)


@pytest.mark.parametrize(
    ("name", "skipped", "original_format"),
    [
        ("mllama", ["multi_modal_projector", "lm_head", "language_model.layers.1"], True),
        ("mllama", ["model.vision_model.transformer", "lm_head"], False),
        ("smolvlm", ["model.text_model.layers.1", "out_proj", "lm_head"], True),
    ],
)
def test_a_copy_that_transformers_quantised_loads(checkpoint, tiny, tmp_path, name, skipped, original_format):
    settings = nf4(llm_int8_skip_modules=skipped, bnb_4bit_use_double_quant=True)
    stock = stock_class(name).from_pretrained(
        checkpoint(name), dtype="float32", quantization_config=settings, device_map="cpu"
    )
    stock.save_pretrained(tmp_path, save_original_format=original_format)
    ours, processor = tiny(name)
    weights = {key: tensor for key, tensor in stock.state_dict().items() if ".weight." not in key} | weights_4bit(stock)
    expected = type(ours).from_pretrained(None, config=ours.config, state_dict=weights, dtype="float32")
    small = from_folder(tmp_path)
    assert len(quantized_layers(small)) == len(quantized_layers(stock))
    assert_close(logits(small, processor), logits(expected, processor), **CLOSE)


@pytest.mark.parametrize(
    ("name", "skipped", "options"),
    [
        ("molmo_d", ("model.vision_backbone", "model.transformer.ff_out"), {}),  # as in a copy on the Hub
        ("molmo_o", ("model.transformer.ff_out",), {"compress_statistics": True, "quant_storage": torch.bfloat16}),
        ("bagel", ("language_model.lm_head", "vae2llm"), {}),
    ],
)
def test_a_4_bit_copy_of_the_authors_modules_loads(checkpoint, tiny, tmp_path, name, skipped, options):
    tensors, plain = {}, stored_tensors(checkpoint(name))
    for key, tensor in plain.items():
        tensors[key] = tensor
        if is_linear(key, tensor) and not key.startswith(skipped):
            tensors[key], state = quantize_4bit(tensor, quant_type="nf4", **options)
            tensors |= {f"{key}.{tail}": part for tail, part in state.as_dict(packed=True).items()}
            plain[key] = dequantize_4bit(tensors[key], state)
    settings = nf4(llm_int8_skip_modules=list(skipped), bnb_4bit_quant_storage=options.get("quant_storage"))
    folder = with_tensors(checkpoint(name), tmp_path / "small", tensors, quantization_config=settings.to_dict())
    expected, processor = from_folder(with_tensors(checkpoint(name), tmp_path / "plain", plain)), tiny(name)[1]
    small = from_folder(folder)
    assert "model.language_model.layers.0.self_attn.k_proj" in quantized_layers(small)
    assert_close(logits(small, processor), logits(expected, processor), **CLOSE)
    assert_close(weights_4bit(from_folder(folder, AutoModel)), weights_4bit(small.model))
    small.save_pretrained(tmp_path / "again")
    assert_close(logits(from_folder(tmp_path / "again"), processor), logits(small, processor))


def test_an_8_bit_copy_of_fused_layers_loads(checkpoint, load, tmp_path):
    tensors = stored_tensors(checkpoint("molmo_d"))
    for key in [key for key, tensor in tensors.items() if is_linear(key, tensor) and ".blocks." in key]:
        tensors[key], tensors[key.replace(".weight", ".SCB")], _ = int8_vectorwise_quant(tensors[key].half())
        tensors[key + "_format"] = torch.tensor(0, dtype=torch.uint8)
    settings = BitsAndBytesConfig(
        load_in_8bit=True, llm_int8_skip_modules=["model.vision_backbone", "model.transformer.ff_out"]
    )
    folder = with_tensors(checkpoint("molmo_d"), tmp_path, tensors, quantization_config=settings.to_dict())
    expected, processor = load("molmo_d", quantization_config=settings, device_map="cpu")
    assert_close(logits(from_folder(folder), processor), logits(expected, processor))


@pytest.mark.parametrize(
    ("name", "skipped", "plain"),
    [
        ("mllama", "multi_modal_projector", ("model.connector",)),
        ("mllama", "model.connector", ("model.connector",)),
        ("molmo_o", "model.vision_backbone", ("model.connector", "model.vision_model")),
        ("molmo_o", "blocks.0.ff_proj", tuple(f"model.language_model.layers.0.mlp.{n}_proj" for n in ("up", "gate"))),
    ],
)
def test_a_skip_list_may_name_the_published_modules(load, name, skipped, plain):
    settings = nf4(llm_int8_skip_modules=[skipped])
    small, _ = load(name, quantization_config=settings, device_map="cpu")
    linear = {name for name, module in small.named_modules() if isinstance(module, torch.nn.Linear)}
    assert linear - quantized_layers(small).keys() == {name for name in linear if name.startswith(plain)}
    assert settings.llm_int8_skip_modules == [skipped]


@pytest.mark.parametrize("name", sweep(FAMILIES, "molmo_o"))
def test_torchao_gives_the_logits_of_the_dequantised_weights(load, name):
    settings = TorchAoConfig(pytest.importorskip("torchao.quantization").Int8WeightOnlyConfig())
    (plain, processor), (small, _) = load(name), load(name, quantization_config=settings, device_map="cpu")
    weights = {
        key: weight.dequantize() for key, weight in small.named_parameters() if type(weight).__name__ == "Int8Tensor"
    }
    assert {f"model.language_model.layers.0.self_attn.{part}_proj.weight" for part in "qkv"} <= weights.keys()
    for key, weight in weights.items():
        original = plain.get_parameter(key)
        assert ((weight - original).abs() <= original.abs().amax(1, keepdim=True) / 127).all()
    plain.load_state_dict(plain.state_dict() | weights)
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)


def test_importing_bitsandbytes_fetches_no_kernel(monkeypatch, tmp_path):
    kernels = pytest.importorskip("kernels")
    (tmp_path / "bitsandbytes.py").write_text(
        "from kernels import get_kernel\nfound = get_kernel('a/b').gemm_4bit_forward"
    )
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.delitem(sys.modules, "bitsandbytes")
    monkeypatch.setattr(kernels, "get_kernel", fetch := lambda *_, **__: pytest.fail("A kernel was fetched."))
    import_without_download()
    assert sys.modules["bitsandbytes"].found is None and kernels.get_kernel is fetch
