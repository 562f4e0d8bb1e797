"""A run loses nothing: neither its own work, nor another run's, nor the user's files."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from huggingface_hub import ModelCard
from matplotlib.axes import Axes
from PIL import Image
from transformers import Trainer, TrainerState

from mm_models import MMSmolVLMModel
from mm_models.data.load import read_data
from mm_models.evaluation import examples
from mm_models.training.callbacks import LossBar
from mm_models.training.features import FeatureStore
from mm_models.training.output import RunFolder
from tests.training.helpers import near_copy, saved, write_data, write_rows

pytestmark = pytest.mark.slow

FOUR_STEPS = "max_steps: 4, save_steps: 2"


@pytest.fixture
def data(tmp_path):
    (tmp_path / "data").mkdir()
    return write_data(tmp_path / "data")


@pytest.mark.parametrize("spoils_weights", [True, False])
def test_a_loss_that_is_no_number_stops_the_run_and_the_last_checkpoint_stays(spoils_weights, run, data, monkeypatch):
    def compute_loss(trainer, *arguments, **keywords):
        loss = stock(trainer, *arguments, **keywords)
        return loss if trainer.state.global_step < 2 else loss * torch.nan if spoils_weights else loss + torch.nan

    stock = Trainer.compute_loss
    monkeypatch.setattr(Trainer, "compute_loss", compute_loss)
    with pytest.raises(ValueError, match=rf"diverged at step {3 if spoils_weights else 4}.* out.checkpoint-2,"):
        run(data, yaml="max_steps: 8, save_steps: 2, save_total_limit: 1, logging_steps: 100")
    assert [path.name for path in Path("out").glob("checkpoint-*")] == ["checkpoint-2"]
    assert all(weight.isfinite().all() for weight in saved(Path("out/checkpoint-2")).values())


def test_a_second_run_on_a_folder_is_refused(run, data):
    with RunFolder(Path("out")).locked(), pytest.raises(ValueError, match="Another run is using out"):
        run(data, "--overwrite")
    assert run(data)["results"]["steps"] == 2


def test_overwriting_never_takes_a_file_of_the_users(run, data):
    def refused(*names):
        for name in names:
            Path("out", name).write_text("mine")
        with pytest.raises(ValueError, match=f"holds {', '.join(names)}, which no run wrote"):
            run(data, "--overwrite")
        for name in names:
            assert Path("out", name).read_text() == "mine"
            Path("out", name).unlink()

    Path("out").mkdir()
    refused("README.md", "config.json", "finetune.json")
    run(data)
    refused("README.md", "config.json")


def test_a_run_inside_its_data_resumes_after_a_move_but_not_with_other_held_out_rows(run, interrupted, data):
    for name in ("same", "other"):
        write_rows(Path(f"{name}.jsonl"), {"question": "Which?", "answer": name})
    options = ("--eval-data", "same.jsonl", "--max-new-tokens", 3)
    unbroken = run("data", *options, yaml=FOUR_STEPS)
    interrupted("data", *options, yaml=FOUR_STEPS, output="data/out", after=3)
    Path("data").rename("moved")
    with pytest.raises(ValueError, match="held-out rows' fingerprint"):
        run("moved", "--resume", *options[2:], "--eval-data", "other.jsonl", yaml=FOUR_STEPS, output="moved/out")
    resumed = run("moved", "--resume", *options, yaml=FOUR_STEPS, output="moved/out")
    assert resumed["results"] == unbroken["results"]
    assert Path("moved/out/evaluation.html").read_bytes() == Path("out/evaluation.html").read_bytes()
    training_data = ModelCard.load("out/README.md").text.partition("## Training data")[2]
    assert "`data`" in training_data and "same.jsonl" not in training_data


def test_a_run_of_the_first_release_resumes(run, interrupted, data):
    options = ("--held-out", 1)
    run(data, *options, "--no-pack", yaml=FOUR_STEPS, output="unbroken")
    interrupted(data, *options, "--no-pack", yaml=FOUR_STEPS, after=3)
    now = json.loads(Path("out/finetune.json").read_text())
    kept = ("method", "parts", "rank", "bits", "dtype", "longest_edge", "max_length", "processes", "tensor_parallel")
    settings = {name: now["settings"][name] for name in (*kept, "zero", "arguments")}
    rows = {"source": str(data), "rows": 2, "held_out_source": str(data), "held_out_rows": 1}
    first = {"base_model": now["base_model"], "settings": settings, "results": now["results"]}
    Path("out/finetune.json").write_text(
        json.dumps(first | {"data": rows | {"fingerprint": read_data(data).fingerprint}})
    )
    shutil.rmtree("out/.finetune")
    with pytest.raises(ValueError, match="had pack False"):
        run(data, *options, "--resume", "--pack", yaml=FOUR_STEPS)
    assert run(data, *options, "--resume", yaml=FOUR_STEPS)["results"]["before"] == now["results"]["before"]
    torch.testing.assert_close(saved(Path("out")), saved(Path("unbroken")), rtol=0, atol=0)


@pytest.mark.parametrize(("options", "saving"), [((), "save_strategy: best"), (("--full",), "save_steps: 1")])
def test_the_best_checkpoint_can_be_the_result(options, saving, run, data):
    """The loss falls, so with greater_is_better the first checkpoint counts as the best."""
    yaml = f"max_steps: 3, warmup_steps: 0, load_best_model_at_end: true, greater_is_better: true, {saving}"
    summary = run(
        data, "--eval-data", near_copy(data), "--max-new-tokens", 2, "--learning-rate", 1e-3, *options, yaml=yaml
    )
    assert summary["results"]["best_step"] == 1
    assert summary["results"]["after"]["loss"] < summary["results"]["before"]["loss"]
    torch.testing.assert_close(saved(Path("out")), saved(Path("out/checkpoint-1")), rtol=0, atol=0)


def test_the_bars_clock_starts_with_the_first_step_and_knows_where_a_resumed_run_stands():
    bar, state = LossBar("loss", None), TrainerState(global_step=7, max_steps=9)
    bar.on_train_begin(None, state, None)
    assert bar.training_bar is None
    bar.on_step_begin(None, state, None)
    assert (bar.training_bar.initial, bar.training_bar.total) == (7, 9)
    bar.on_train_end(None, state, None)


def test_the_row_check_shows_its_progress_and_the_plot_starts_at_step_zero(run, data, monkeypatch, capsys):
    curves, stock = {}, Axes.plot

    def plot(axes, steps, values, *style, label, **options):
        curves[label] = dict(zip(steps, values, strict=True))
        return stock(axes, steps, values, *style, label=label, **options)

    monkeypatch.setattr(Axes, "plot", plot)
    monkeypatch.setattr(examples, "QUIET_SECONDS", 0)
    before = run(data, "--eval-data", near_copy(data), "--max-new-tokens", 2)["results"]["before"]["loss"]
    assert "Checking rows" in capsys.readouterr().err
    assert list(curves["held out"]) == [0, 1, 2] and curves["held out"][0] == before
    assert curves["training"][0] == pytest.approx(before, abs=1e-3)  # the first batch holds all three rows


def test_packing_and_the_feature_cache_do_not_change_the_result(run, data, monkeypatch):
    written, stock = [], FeatureStore.write
    monkeypatch.setattr(FeatureStore, "write", lambda *arguments: written.append(stock(*arguments)))
    yaml = "max_steps: 2, optim: sgd, learning_rate: 0.1, warmup_steps: 0"
    run(data, "--pack", "--no-feature-cache", "--device", "cpu", yaml=yaml, output="packed")
    assert not written
    run(data, "--no-pack", yaml=yaml)
    assert len(written) == 3
    torch.testing.assert_close(saved(Path("packed")), saved(Path("out")))


def test_an_evaluation_encodes_each_picture_once_even_under_autocast(run, data, monkeypatch):
    encoded, stock = [], MMSmolVLMModel.compute_image_features
    monkeypatch.setattr(
        MMSmolVLMModel, "compute_image_features", lambda model, images: encoded.extend(images) or stock(model, images)
    )
    yaml = "max_steps: 1, bf16: true, eval_strategy: no"
    run(data, "--eval-data", near_copy(data), "--max-new-tokens", 2, "--no-feature-cache", yaml=yaml)
    # Evaluation hands over single tiles. Three pictures of five tiles: before, in the step, and after.
    assert sum(image.geometry.views for image in encoded) == 3 * 5 * 3


def test_samples_show_each_checkpoint_and_leave_the_training_as_it_was(run, interrupted, tmp_path):
    data = write_data(tmp_path, questions=0, captions=3)
    options, keywords = (data, "--task", "draw", "--held-out", 1), {"model": "janus_pro_hf", "yaml": FOUR_STEPS}
    run(*options, "--samples", 0, **keywords, output="plain")
    run(*options, **keywords, output="usual")
    options += ("--sample-prompt", "a pear", "--sample-prompt", "a $fig")
    interrupted(*options, **keywords, after=3)
    run(*options, "--resume", **keywords)
    for folder in ("usual", "out"):
        torch.testing.assert_close(saved(Path(folder)), saved(Path("plain")), rtol=0, atol=0)
        assert "](samples.png)" in ModelCard.load(f"{folder}/README.md").text
    drawn = sorted(file.stem.split("-", 2)[2] for file in Path("out/.finetune").rglob("sample-*"))
    assert drawn == ["0-0", "0-1", "2-0", "2-1", "4-0", "4-1"] and not Path("plain/samples.png").exists()
    assert Image.open("out/samples.png").height > 3 * 64
