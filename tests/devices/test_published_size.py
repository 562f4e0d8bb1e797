"""BAGEL-7B-MoT on a card of 24 GB. Every tensor counts at its real size, but the weights have no values."""

import gc

import pytest
import torch
from PIL import Image

from mm_models import Engine, MMBagelConfig, MMBagelForCausalLM
from mm_models.checkpoints.placement import WORKSPACES
from mm_models.checkpoints.quantizer import round_weights
from tests.conversations import user
from tests.devices.pretend.hardware import hardware

CARD = {"memory": 22 * 2**30 - WORKSPACES, "capability": (8, 6)}  # the smaller cards of 24 GB have about 22.5 GiB
DECODER = {"hidden_size": 3584, "intermediate_size": 18944, "num_hidden_layers": 28, "vocab_size": 152064}
DECODER |= {"num_attention_heads": 28, "num_key_value_heads": 4}
TOWER = {"hidden_size": 1152, "intermediate_size": 4304, "num_hidden_layers": 27, "num_attention_heads": 16}
TOWER |= {"image_size": 980, "patch_size": 14}


@pytest.fixture
def published(tiny):
    """In bfloat16, on a GPU that is large enough for that. Only the tokens are the test checkpoint's."""
    small, processor = tiny("bagel")
    ids = {name: getattr(small.config, name) for name in small.config.token_names}
    config = MMBagelConfig(llm_config=DECODER, vit_config=TOWER, **ids)
    limits = {name: getattr(config, name) for name in ("latent_limits", "vit_limits", "context_length")}
    model = MMBagelForCausalLM.skeleton(config).bfloat16().eval()
    model.model.autoencoder.float()
    gc.collect()
    with hardware.changed(memory=80 * 2**30, is_hollow=True):
        yield model.to("cuda:2"), processor.changed(limits)


@pytest.mark.parametrize("bits", [8, 4])
def test_bagel_draws_and_edits_at_1024_pixels_on_24_gb_with_bits(published, monkeypatch, bits):
    """On the engine, as the commands do, and so beside its page pool. Pretend graphs would free nothing."""
    monkeypatch.setattr("mm_models.engine.decoding_step.can_capture", lambda _: False)
    monkeypatch.setattr("mm_models.checkpoints.quantizer.ROUNDED_AT_ONCE", 2**30)  # only faster
    model, processor = published
    with hardware.changed(**CARD), pytest.raises(torch.OutOfMemoryError):
        Engine(model, processor)
    round_weights(model, bits)
    with hardware.changed(**CARD), Engine(model, processor) as engine:
        for message in (user("A pear."), user(Image.new("RGB", (1024, 1024)), "Make it red.")):
            assert engine.draw([message], num_inference_steps=1).result().images[0].size == (1024, 1024)
