import copy
import shutil

import pytest
import torch

from mm_models import ConversationCollator, cache_features, train_only
from tests.checkpoints import FAMILIES
from tests.sweeps import sweep
from tests.training.helpers import DRAWING_ROWS, TEXT_ROWS, cheap, gradients, make_trainer, rows_for, with_lora


def count_pictures(model, monkeypatch):
    """A list that grows by each picture which a model of this class encodes."""
    seen, base = [], type(model.model)
    encode = base.compute_image_features
    monkeypatch.setattr(
        base, "compute_image_features", lambda self, pictures: seen.extend(pictures) or encode(self, pictures)
    )
    return seen


def files(folder):
    return sorted(path for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize("name", sweep(FAMILIES, "bagel", "mllama"))
def test_features_are_computed_once_and_train_alike(name, load, tmp_path, monkeypatch):
    model, processor = load(name)
    seen, batch = count_pictures(model, monkeypatch), ConversationCollator(cheap(processor))(rows_for(processor))
    model = with_lora(model)
    expected = gradients(model, batch)
    cache_features(model, tmp_path)
    first = gradients(model, batch)
    torch.testing.assert_close(first, expected, rtol=1e-4, atol=1e-4)
    seen.clear()
    later = with_lora(load(name)[0])
    cache_features(later, tmp_path)
    torch.testing.assert_close(gradients(later, batch), first, rtol=0, atol=0)
    assert not seen


@pytest.fixture
def cached(load, tmp_path, monkeypatch):
    """A SmolVLM that has met one picture, and a function that says whether it encodes the picture again."""
    model, processor = load("smolvlm")
    train_only(model, "language")
    cache_features(model, tmp_path)
    seen = count_pictures(model, monkeypatch)

    def encodes(model=model, row=TEXT_ROWS[0], **settings):
        seen.clear()
        assert model(**ConversationCollator(processor, **settings)([row])).loss.isfinite()
        return bool(seen)

    assert encodes() and not encodes()
    return model, encodes


def test_another_picture_preprocessing_or_precision_is_a_miss(cached):
    model, encodes = cached
    assert encodes(row=TEXT_ROWS[1]) and encodes(longest_edge=32) and encodes(image_mean=(0.4, 0.4, 0.4))
    with torch.autocast("cpu", torch.bfloat16):
        assert encodes() and not encodes()
    assert not encodes()
    assert encodes(model.to(torch.bfloat16))


def test_building_a_trainer_first_makes_no_difference(cached, tmp_path, tmp_path_factory):
    model, encodes = cached
    make_trainer(model, None, TEXT_ROWS, tmp_path_factory.mktemp("run"))
    cache_features(model, tmp_path)
    assert not encodes()


def test_changed_weights_are_a_miss(cached):
    model, encodes = cached
    weight = model.model.vision_model.layers[0].mlp.fc1.weight
    original = weight.clone()
    weight[3, 5] += 1
    assert encodes() and not encodes()
    weight.data += 0.1
    assert encodes()
    weight.copy_(original)
    assert not encodes()


def test_a_copy_of_the_model_goes_by_its_own_weights(cached):
    model, encodes = cached
    twin = copy.deepcopy(model)
    assert not encodes(twin)
    twin.model.vision_model.layers[0].mlp.fc1.weight.mul_(2)
    assert encodes(twin) and not encodes(model)


def test_a_tower_that_trains_or_has_an_adapter_always_runs(cached, tmp_path):
    model, encodes = cached
    kept = files(tmp_path)
    train_only(model, "vision")
    with torch.no_grad():
        assert encodes() and encodes()
    adapted = with_lora(model, "vision", init_lora_weights=False).requires_grad_(False)
    assert encodes(adapted) and encodes(adapted)
    assert files(tmp_path) == kept
    assert encodes(adapted.merge_and_unload())


def test_the_autoencoder_is_cached_while_the_vision_tower_trains(load, tmp_path, monkeypatch):
    model, processor = load("janus_pro_hf")
    cache_features(model, tmp_path)
    seen, batch = count_pictures(model, monkeypatch), ConversationCollator(processor)([TEXT_ROWS[0], *DRAWING_ROWS])
    gradients(model, batch)
    seen.clear()
    assert any("vision_model" in key for key in gradients(model, batch))
    assert [picture.row for picture in seen] == [0]


@pytest.mark.parametrize("share", [0, 0.01, 0.9])
def test_a_cut_file_is_replaced(cached, tmp_path, share):
    _, encodes = cached
    (file,) = files(tmp_path)
    whole = file.read_bytes()
    file.write_bytes(whole[: int(len(whole) * share)])
    assert encodes()
    assert files(tmp_path) == [file] and file.read_bytes() == whole


def test_the_folder_may_vanish_and_the_cache_may_be_ended(cached, tmp_path):
    model, encodes = cached
    shutil.rmtree(tmp_path)
    assert encodes() and not encodes()
    cache_features(model, None)
    assert encodes()


def test_nothing_is_written_once_half_of_the_free_space_is_gone(cached, tmp_path, monkeypatch):
    _, encodes = cached
    usage = shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=usage.free // 3))
    assert encodes(row=TEXT_ROWS[1]) and len(files(tmp_path)) == 1


def test_the_features_of_earlier_runs_count_toward_the_half(cached, tmp_path, monkeypatch):
    model, encodes = cached
    size, usage = files(tmp_path)[0].stat().st_size, shutil.disk_usage(tmp_path)
    monkeypatch.setattr(shutil, "disk_usage", lambda _: usage._replace(free=(2 - len(files(tmp_path))) * size))
    cache_features(model, tmp_path)
    assert encodes(row=TEXT_ROWS[1]) and len(files(tmp_path)) == 1
