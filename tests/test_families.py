"""What every family must do. A family is tested here because it is registered."""

import copy
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.testing import assert_close
from transformers import AutoConfig, AutoModel, AutoModelForCausalLM, AutoProcessor

from mm_models.integrations.transformers_generation import CACHE_NAME
from tests.checkpoints import ALL, FAMILIES
from tests.conversations import ENCODE, GREEDY, MIXED, ONE_PICTURE, TEXT_ONLY, TWO_PICTURES

CLOSE = {"atol": 1e-4, "rtol": 1e-4}
each_family = pytest.mark.parametrize("name", FAMILIES)
each_layout = pytest.mark.parametrize("name", ALL)


@pytest.fixture(autouse=True)
def no_gradients():
    with torch.no_grad():
        yield


def stored_tensors(folder):
    files = [load_file(file) for file in folder.glob("*.safetensors")]
    files += [torch.load(file, mmap=True) for file in folder.glob("*.bin")]
    return {name: tensor for tensors in files for name, tensor in tensors.items()}


@each_layout
@pytest.mark.parametrize("auto", ["AutoModel", "AutoModelForImageTextToText", "AutoModelForMultimodalLM"])
def test_each_auto_class_loads_every_weight(checkpoint, tiny, name, auto):
    full, _ = tiny(name)
    loaded, report = getattr(transformers, auto).from_pretrained(
        checkpoint(name), dtype="float32", output_loading_info=True
    )
    wanted = full.model if auto == "AutoModel" else full
    assert type(loaded) is type(wanted)
    assert not any(report.values())
    assert_close(loaded.state_dict(), wanted.state_dict(), atol=0, rtol=0)


@each_family
def test_the_concrete_classes_load_without_the_auto_classes(checkpoint, tiny, name):
    model, processor = tiny(name)
    again = type(model).from_pretrained(checkpoint(name), dtype=torch.float32)
    inputs = type(processor).from_pretrained(checkpoint(name)).apply_chat_template(ONE_PICTURE, **ENCODE)
    assert_close(again(**inputs).logits, model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits)


@each_family
def test_a_saved_base_model_loads_again(tiny, tmp_path, name):
    model, processor = tiny(name)
    model.model.save_pretrained(tmp_path)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    assert_close(
        AutoModel.from_pretrained(tmp_path)(**inputs).last_hidden_state, model.model(**inputs).last_hidden_state
    )


@each_family
def test_a_model_built_from_its_config_runs(tiny, name):
    loaded, processor = tiny(name)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(copy.deepcopy(loaded.config))
    assert model(**processor.apply_chat_template(ONE_PICTURE, **ENCODE)).logits.isfinite().all()


@each_layout
def test_saving_writes_back_the_published_names_and_values(checkpoint, tiny, tmp_path, name):
    tiny(name)[0].save_pretrained(tmp_path)
    assert_close(stored_tensors(tmp_path), stored_tensors(checkpoint(name)), atol=0, rtol=0)
    assert AutoConfig.from_pretrained(tmp_path).model_type == AutoConfig.from_pretrained(checkpoint(name)).model_type


@each_family
def test_changed_generation_settings_survive_saving(load, tmp_path, name):
    model, _ = load(name)
    model.generation_config.update(do_sample=True, temperature=0.5, top_k=7, repetition_penalty=1.3)
    model.save_pretrained(tmp_path)
    saved = AutoModelForCausalLM.from_pretrained(tmp_path).generation_config
    assert (saved.do_sample, saved.temperature, saved.top_k, saved.repetition_penalty) == (True, 0.5, 7, 1.3)


@each_family
def test_a_saved_processor_keeps_its_settings_and_needs_no_model(checkpoint, tmp_path, name):
    processor = AutoProcessor.from_pretrained(checkpoint(name), longest_edge=32)
    processor.save_pretrained(tmp_path)
    for again in (AutoProcessor.from_pretrained(tmp_path), pickle.loads(pickle.dumps(processor))):
        assert again.settings == processor.settings
        assert_close(*(dict(p.apply_chat_template(MIXED, **ENCODE)) for p in (again, processor)))


@each_family
@pytest.mark.parametrize("options", [{"use_cache": False}, {"cache_implementation": "static"}], ids=str)
def test_the_cache_does_not_change_the_scores(tiny, name, options):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(MIXED, **ENCODE)
    scored = GREEDY | {"output_logits": True, "return_dict_in_generate": True}
    assert_close(
        model.generate(**inputs, **scored, **options).logits, model.generate(**inputs, **scored).logits, **CLOSE
    )


@each_family
def test_a_cache_returned_by_forward_continues(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    more = torch.tensor([[200, 201, 202]])
    whole = {**inputs, "input_ids": torch.cat([inputs["input_ids"], more], 1), "attention_mask": None}
    continued = model(more, past_key_values=model(**inputs)[CACHE_NAME])
    assert_close(continued.logits, model(**whole).logits[:, -3:], **CLOSE)


@each_family
def test_eager_equals_sdpa(tiny, load, name):
    (model, processor), (eager, _) = tiny(name), load(name, attn_implementation="eager")
    inputs = processor.apply_chat_template(MIXED, **ENCODE)
    real = inputs["attention_mask"].bool()
    assert eager.model.backend == "eager"
    assert_close(eager(**inputs).logits[real], model(**inputs).logits[real], **CLOSE)


@each_family
def test_a_loaded_model_changes_its_attention(load, name):
    model, _ = load(name)
    model.set_attn_implementation("eager")
    with pytest.raises(ValueError, match="Unknown attn_implementation"):
        model.set_attn_implementation("fastest")
    assert model.model.backend == "eager"


@each_family
@pytest.mark.parametrize("side", ["left", "right"])
def test_a_row_does_not_depend_on_its_batch_mates(tiny, name, side):
    model, processor = tiny(name)
    batch = processor.apply_chat_template(MIXED, padding_side=side, **ENCODE)
    logits, answers = model(**batch).logits, model.generate(**batch, **GREEDY)
    assert torch.equal(answers[:, :-6], batch["input_ids"])
    for row, messages in enumerate(MIXED):
        alone = processor.apply_chat_template(messages, **ENCODE)
        assert_close(logits[row, batch["attention_mask"][row].bool()], model(**alone).logits[0], **CLOSE)
        assert torch.equal(answers[row, -6:], model.generate(**alone, **GREEDY)[0, -6:])


@each_family
def test_beams_keep_their_own_pictures(tiny, name):
    model, processor = tiny(name)
    beams = GREEDY | {"num_beams": 3, "num_return_sequences": 2}
    together = model.generate(**processor.apply_chat_template(MIXED, **ENCODE), **beams)[:, -6:]
    alone = [
        model.generate(**processor.apply_chat_template(m, **ENCODE), **beams, use_cache=False)[:, -6:] for m in MIXED
    ]
    assert torch.equal(together, torch.cat(alone))


@each_family
def test_several_samples_keep_their_own_pictures_and_follow_the_seed(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template([ONE_PICTURE, TWO_PICTURES], **ENCODE)
    sampling = GREEDY | {"do_sample": True, "num_return_sequences": 2, "temperature": 2.0}

    def sample(seed, **options):
        torch.manual_seed(seed)
        return model.generate(**inputs, **sampling, **options)

    assert torch.equal(sample(0, top_k=1), model.generate(**inputs, **GREEDY).repeat_interleave(2, 0))
    assert torch.equal(sample(0), sample(0))
    assert not torch.equal(sample(0), sample(1))


@each_family
def test_streamers_logits_processors_and_stop_strings_work(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(ONE_PICTURE, **ENCODE)
    script = [processor.tokenizer.convert_tokens_to_ids(letter) for letter in "qzjxqq"]

    def dictate(ids, scores):
        return scores.index_fill(1, torch.tensor([script[ids.shape[1] - inputs["input_ids"].shape[1]]]), 1e4)

    streamer = transformers.TextIteratorStreamer(processor.tokenizer, skip_prompt=True)
    stopping = {"stop_strings": "zj", "tokenizer": processor.tokenizer}
    model.generate(**inputs, **GREEDY, logits_processor=[dictate], streamer=streamer, **stopping)
    assert "".join(streamer) == "qzj"


@each_family
def test_offloading_to_disk_gives_the_same_output(tiny, load, tmp_path, name):
    model, processor = tiny(name)
    offloaded, _ = load(name, device_map={"lm_head": "cpu", "model": "disk"}, offload_folder=tmp_path)
    inputs = processor.apply_chat_template(MIXED, **ENCODE)
    assert offloaded.model.language_model.norm.weight.is_meta
    assert_close(offloaded(**inputs).logits, model(**inputs).logits)
    assert torch.equal(offloaded.generate(**inputs, **GREEDY), model.generate(**inputs, **GREEDY))


@each_family
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_half_precision_stays_close(tiny, load, name, dtype):
    (model, processor), (half, _) = tiny(name), load(name, dtype=dtype)
    inputs = processor.apply_chat_template(MIXED, **ENCODE)
    logits = half(**inputs).logits[:, -1]
    assert logits.dtype == dtype
    assert torch.cosine_similarity(logits.float(), model(**inputs).logits[:, -1]).min() > 0.98
    assert half.generate(**inputs, **GREEDY).shape[1] == inputs["input_ids"].shape[1] + 6


@each_family
def test_the_loss_is_the_mean_cross_entropy_of_the_next_tokens(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(TEXT_ONLY, **ENCODE)
    output = model(**inputs, labels=inputs["input_ids"])
    assert_close(output.loss, torch.nn.functional.cross_entropy(output.logits[0, :-1], inputs["input_ids"][0, 1:]))


@each_family
def test_hidden_states_attentions_and_embeddings_can_be_asked_for(tiny, name):
    model, processor = tiny(name)
    inputs = processor.apply_chat_template(TEXT_ONLY, **ENCODE)
    output = model(**inputs, output_hidden_states=True, output_attentions=True)
    assert_close(model.lm_head(output.hidden_states[-1]), output.logits)
    assert_close(output.attentions[0].sum(-1), torch.ones(output.attentions[0].shape[:3]))
    assert_close(model(inputs_embeds=output.hidden_states[0]).logits, output.logits)


@each_family
def test_packed_sequences_do_not_see_each_other(tiny, name):
    model, _ = tiny(name)
    ids = torch.arange(200, 207)[None]
    packed = model(ids, position_ids=torch.tensor([[0, 1, 2, 0, 1, 2, 3]])).logits
    assert_close(packed, torch.cat([model(part).logits for part in ids.split([3, 4], dim=1)], dim=1), **CLOSE)
