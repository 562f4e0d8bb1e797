import pytest
import torch
from transformers import AutoModelForCausalLM

from mm_models import CheckpointError
from tests.conversations import ENCODE, ONE_PICTURE, user

PICTURE_TOKENS = 64 + 2


def drawing_inputs(processor):
    return processor.apply_chat_template([user("a pear")], generation_mode="image", **ENCODE)


@pytest.mark.parametrize("source", ["vqgan.ckpt", "checkpoint"])
def test_a_decoder_can_be_attached_and_is_saved(checkpoint, tiny, load, tmp_path, source):
    (model, processor), (anole, _) = load("chameleon"), tiny("chameleon_anole")
    with pytest.raises(ValueError, match=r"no VQ decoder.*attach_vq_decoder.*vqgan\.ckpt.*Anole"):
        model.generate_images(**drawing_inputs(processor))
    torch.save(
        {"state_dict": anole.model.autoencoder.state_dict() | {"loss.scale": torch.ones(1)}}, tmp_path / "vqgan.ckpt"
    )
    model.attach_vq_decoder(tmp_path / source if source == "vqgan.ckpt" else checkpoint("chameleon_anole"))
    torch.testing.assert_close(
        model.model.autoencoder.decoder.state_dict(), anole.model.autoencoder.decoder.state_dict()
    )
    model.save_pretrained(tmp_path / "saved")
    again = AutoModelForCausalLM.from_pretrained(tmp_path / "saved")
    first, second = (
        each.generate_images(**drawing_inputs(processor), do_sample=False).images[0] for each in (model, again)
    )
    assert first.tobytes() == second.tobytes()


def test_a_source_without_a_decoder_is_refused(checkpoint, load):
    with pytest.raises(CheckpointError, match="holds no VQ decoder"):
        load("chameleon")[0].attach_vq_decoder(checkpoint("chameleon"))


def test_sampled_text_holds_no_image_or_control_token(tiny):
    model, processor = tiny("chameleon_anole")
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    torch.manual_seed(0)
    answers = model.generate(
        **inputs, temperature=50.0, top_p=1.0, min_new_tokens=40, max_new_tokens=40, num_return_sequences=4
    )
    names = processor.tokenizer.convert_ids_to_tokens(answers[:, -40:].flatten().tolist())
    assert not [name for name in names if name.startswith(("IMGIMG", "<")) and name != "<"]


def interleaved(pair, max_new_tokens):
    """The model is pushed to draw after every second word, whenever that is allowed."""
    model, processor = pair
    inputs = processor.apply_chat_template([user("a story")], **ENCODE)

    def eager_to_draw(ids, scores):
        written = ids.shape[1] - inputs["input_ids"].shape[1]
        scores[:, model.config.eos_token_id] = -torch.inf
        scores[:, model.config.boi_token_id] += 1e4 if written % (PICTURE_TOKENS + 2) == 2 else -1e4
        return scores

    options = {"do_sample": False, "repetition_penalty": 1.0, "logits_processor": [eager_to_draw]}
    (parts,) = model.generate_interleaved(**inputs, processor=processor, max_new_tokens=max_new_tokens, **options)
    (uncached,) = model.generate_interleaved(
        **inputs, processor=processor, max_new_tokens=max_new_tokens, **options, use_cache=False
    )
    assert parts == uncached
    return parts


@pytest.mark.parametrize(
    ("room", "kinds"),
    [
        (2 + PICTURE_TOKENS - 1, ["text"]),
        (2 + PICTURE_TOKENS, ["text", "image"]),
        (2 * (2 + PICTURE_TOKENS) + 3, ["text", "image", "text", "image", "text"]),
    ],
)
def test_interleaved_answers_alternate_and_never_hold_half_a_picture(tiny, room, kinds):
    parts = interleaved(tiny("chameleon_anole"), room)
    assert [part["type"] for part in parts] == kinds
    assert all(part["image"].size == (64, 64) for part in parts if part["type"] == "image")
    tiny("chameleon_anole")[1].apply_chat_template(
        [user("a story"), {"role": "assistant", "content": parts}, user("More")], **ENCODE
    )
