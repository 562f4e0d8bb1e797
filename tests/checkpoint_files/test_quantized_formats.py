"""compressed-tensors, GPTQ and AWQ checkpoints load as published, and compute what their dequantised weights do."""

import json

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from peft import LoraConfig, get_peft_model
from safetensors.torch import load_file, save_file
from torch import nn
from torch.testing import assert_close
from transformers import AutoModel, AutoModelForCausalLM, BitsAndBytesConfig

import mm_models
from mm_models.checkpoints.quantized_formats import StoredFormat, compressed_layer, compressed_settings
from mm_models.checkpoints.quantizer import quantized_weights
from mm_models.errors import CheckpointError, InputError
from mm_models.hub.export import export_checkpoint
from tests.checkpoint_files.helpers import logits
from tests.checkpoint_files.quantizing import FORMATS, asymmetric, awq_layer, gptq_layer, quantized_copy
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, ONE_PICTURE
from tests.engine.helpers import lengthy
from tests.sweeps import sweep

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
MAIN_FORMATS = ["fp8", "w8a8", "w4a16", "gptq desc_act", "awq"]
CASES = [(name, kind) for name in FAMILIES for kind in MAIN_FORMATS]
CASES += [(name, "gptq desc_act") for name in ("janus_pro", "molmo_d", "molmo_e")]
CASES += [("molmo_o", kind) for kind in FORMATS if kind not in MAIN_FORMATS]


def loaded(folder):
    return mm_models.load(folder, device="cpu", dtype="float32")


def generated_logits(model, processor):
    seen, inputs = [], processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    model.generate(**inputs, logits_processor=[lambda _, scores: seen.append(scores.clone()) or scores], **lengthy(4))
    return seen


def served_logits(model, processor):
    seen = []
    with mm_models.Engine(model, processor) as engine:
        watch = [lambda _, scores: seen.append(scores.clone()) or scores]
        engine.submit(ONE_PICTURE, logits_processor=watch, **lengthy(4)).result()
    return seen


def changed(folder, **keys):
    config = json.loads((folder / "config.json").read_text())
    config["quantization_config"] |= keys
    (folder / "config.json").write_text(json.dumps(config))
    return folder


@pytest.mark.parametrize(
    ("name", "kind"),
    sweep(CASES, ("molmo_o", "fp8"), ("smolvlm", "gptq desc_act"), ("smolvlm", "awq")),
)
def test_a_copy_gives_the_logits_of_its_dequantised_weights_and_serves(checkpoint, tmp_path, name, kind):
    (small, processor), (plain, _) = map(loaded, quantized_copy(checkpoint(name), tmp_path, kind))
    weights = quantized_weights(small)
    assert {f"model.language_model.layers.0.self_attn.{part}_proj" for part in "qkvo"} <= weights.keys()
    for layer, weight in weights.items():
        assert_close(weight.dequantized(torch.float32), plain.get_submodule(layer).weight, atol=0, rtol=0)
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)
    assert_close(served_logits(small, processor), generated_logits(plain, processor), **CLOSE)
    assert_close(generated_logits(mm_models.optimize(small), processor), generated_logits(plain, processor), **CLOSE)


@pytest.mark.parametrize("kind", sweep(["fp8", "w8a8", "gptq rows"], "w8a8"))
def test_a_copy_with_a_whole_tower_multiplies_in_integers_only_with_bits(checkpoint, tmp_path, kind):
    """As most are published: the tower is left out, and its values are bfloat16's."""
    folder, _ = quantized_copy(checkpoint("smolvlm"), tmp_path, kind, ["re:.*vision_model.*"])

    def published(**keywords):
        model, processor = mm_models.load(folder, device="cpu", dtype="float32", **keywords)
        model.model.vision_model.bfloat16().float()
        return model, processor

    def in_integers(model):
        base = mm_models.optimize(model).model
        layers = base.language_model.layers[0].self_attn.q_proj, base.vision_model.layers[0].mlp.fc1
        assert layers[0].packed.bits <= 8 and layers[1].packed.bits == 16
        return [layer.packed.in_integers for layer in layers]

    small, processor = published()
    wanted, bits = generated_logits(small, processor), small.hf_quantizer.quantization_config.bits
    assert_close(served_logits(small, processor), wanted, **CLOSE)
    assert in_integers(small) == [False, False]
    assert in_integers(published(bits=bits)[0]) == [True, True]


@pytest.mark.parametrize("kind", sweep(["fp8 blocks", "w8a16", "gptq desc_act", "awq", "w4a16"], "w4a16"))
def test_a_copy_can_be_saved_again_and_loaded_without_its_head(checkpoint, tmp_path, kind):
    folder, _ = quantized_copy(checkpoint("molmo_o"), tmp_path, kind)
    small = AutoModelForCausalLM.from_pretrained(folder, dtype="float32")
    small.save_pretrained(tmp_path / "again")
    assert_close(
        AutoModelForCausalLM.from_pretrained(tmp_path / "again").state_dict(), small.state_dict(), atol=0, rtol=0
    )
    assert_close(
        AutoModel.from_pretrained(folder, dtype="float32").state_dict(), small.model.state_dict(), atol=0, rtol=0
    )


@pytest.mark.parametrize("kind", sweep(["fp8", "fp8 blocks"], "fp8 blocks"))
def test_an_fp8_copy_takes_the_bytes_that_are_foretold(checkpoint, tmp_path, kind):
    small, _ = loaded(quantized_copy(checkpoint("smolvlm"), tmp_path, kind)[0])
    for name, weight in quantized_weights(small).items():
        assert small.hf_quantizer.layers[name].bytes_of(weight.codes) == weight.codes.nbytes + weight.scales.nbytes


def test_an_ignore_list_in_the_published_names_is_followed(checkpoint, tmp_path):
    ignore = ["re:.*lm_head", "re:.*multi_modal_projector.*", "re:.*vision_model.*"]
    (small, processor), (plain, _) = map(loaded, quantized_copy(checkpoint("mllama"), tmp_path, "fp8", ignore))
    decoder = plain.model.language_model.named_modules(prefix="model.language_model")
    assert quantized_weights(small).keys() == {name for name, layer in decoder if isinstance(layer, nn.Linear)}
    assert {weight.codes.dtype for weight in quantized_weights(small).values()} == {torch.float8_e4m3fn}
    assert_close(logits(small, processor), logits(plain, processor), **CLOSE)


@pytest.mark.exhaustive
def test_an_adapter_on_a_copy_is_exported_merged_into_the_dequantised_weights(checkpoint, tmp_path):
    small, processor = loaded(quantized_copy(checkpoint("smolvlm"), tmp_path, "fp8")[0])
    adapted = get_peft_model(small, LoraConfig(target_modules=["q_proj"], init_lora_weights=False))
    adapted.save_pretrained(tmp_path / "adapter")
    export_checkpoint(str(tmp_path / "adapter"), tmp_path / "export")
    assert_close(logits(loaded(tmp_path / "export")[0], processor), logits(adapted, processor), **CLOSE)


@settings(max_examples=25)
@given(st.sampled_from([4, 8]), st.integers(1, 3), st.integers(1, 9), st.sampled_from([8, 16, 32, -1]), st.booleans())
def test_a_layer_keeps_its_weights_from_gptq_to_compressed_tensors(bits, outputs, inputs, group_size, desc_act):
    keys = {"bits": bits, "group_size": group_size, "desc_act": desc_act}
    original = torch.randn(8 * outputs, 8 * inputs, generator=torch.Generator().manual_seed(0))
    original[0] = original[0].abs()  # its zeros are 0, which the format stores as -1
    layer, meant = gptq_layer(original, **keys)
    weight = StoredFormat({"quant_method": "gptq"} | keys).read(layer)
    again = StoredFormat(compressed_settings({"layer": weight})).read(compressed_layer(weight))
    assert torch.equal(weight.dequantized(torch.float32), meant) and torch.equal(
        again.dequantized(torch.float32), meant
    )


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"bits": 3}, "3-bit ints"),
        ({"checkpoint_format": "marlin"}, "'marlin'"),
        ({"quant_method": "awq", "version": "GEMV"}, "'gemv'"),
        (
            {
                "quant_method": "compressed-tensors",
                "config_groups": {"a": {"weights": {"num_bits": 4, "type": "float"}}},
            },
            "4-bit floats",
        ),
        ({"quant_method": "compressed-tensors", "transform_config": {"config_groups": {}}}, "rotated"),
    ],
)
def test_what_would_be_misread_is_refused(checkpoint, tmp_path, keys, message):
    with pytest.raises(CheckpointError, match=f"{message}.*original model with `bits`"):
        loaded(changed(quantized_copy(checkpoint("smolvlm"), tmp_path, "gptq")[0], **keys))


@pytest.mark.parametrize(
    ("kind", "tail"),
    sweep(
        [("gptq", "scales"), ("gptq", "qweight"), ("fp8", "weight_scale"), ("w4a16 asymmetric", "weight_zero_point")],
        ("fp8", "weight_scale"),
    ),
)
def test_a_missing_or_misshapen_tensor_is_named(checkpoint, tmp_path, kind, tail):
    folder, _ = quantized_copy(checkpoint("smolvlm"), tmp_path, kind)
    layer = "model.text_model.layers.0.mlp.up_proj"
    tensors = {name: tensor.clone() for name, tensor in load_file(folder / "model.safetensors").items()}
    whole = tensors.pop(f"{layer}.{tail}")
    for faulty in ({}, {f"{layer}.{tail}": whole[1:].clone()}):
        save_file(tensors | faulty, folder / "model.safetensors")
        with pytest.raises(CheckpointError, match=layer):
            loaded(folder)


def test_a_copy_is_not_quantised_again(checkpoint, tmp_path):
    folder, _ = quantized_copy(checkpoint("smolvlm"), tmp_path, "awq")
    with pytest.raises(InputError, match="saved with 4 bits"):
        mm_models.load(folder, bits=8)
    with pytest.raises(InputError, match="quantised already"):
        AutoModelForCausalLM.from_pretrained(folder, quantization_config=BitsAndBytesConfig(load_in_8bit=True))


def linear_of(weight):
    layer = nn.Linear(*weight.shape[::-1], bias=False)
    layer.weight.data = weight
    return layer


@pytest.mark.parametrize("bits", [4, 8])
def test_gptq_layers_are_packed_here_as_gptqmodel_packs_them(bits):
    pytest.importorskip("gptqmodel")
    from gptqmodel.nn_modules.qlinear.torch import TorchLinear
    from gptqmodel.quantization import QuantizeConfig
    from gptqmodel.utils.model import convert_gptq_v2_to_v1_format_module

    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    weight[0] = weight[0].abs()
    keys = {"bits": bits, "group_size": 32, "desc_act": True}
    newer, meant = gptq_layer(weight, **keys, checkpoint_format="gptq_v2")
    _, scales, zeros, _ = asymmetric(weight, bits, newer["g_idx"])
    theirs = TorchLinear(**keys, sym=False, in_features=96, out_features=64, bias=False)
    theirs.pack_original(linear_of(meant), scales, zeros, newer["g_idx"])
    assert_close({tail: getattr(theirs, tail) for tail in newer}, newer, atol=0, rtol=0)
    convert_gptq_v2_to_v1_format_module(theirs, QuantizeConfig(**keys))
    assert torch.equal(theirs.qzeros, gptq_layer(weight, **keys)[0]["qzeros"])


def test_awq_layers_are_packed_here_as_autoawq_packs_them():
    linear = pytest.importorskip("awq.modules.linear")
    weight = torch.randn(64, 96, generator=torch.Generator().manual_seed(0))
    ours, meant = awq_layer(weight, group_size=32)
    _, scales, zeros, _ = asymmetric(weight, 4, torch.arange(96) // 32)
    theirs = linear.WQLinear_GEMM.from_linear(linear_of(meant), 4, 32, scales=scales.T, zeros=zeros.T)
    assert_close({tail: getattr(theirs, tail) for tail in ours}, ours, atol=0, rtol=0)
