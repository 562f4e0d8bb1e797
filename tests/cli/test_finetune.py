import json
import os
import signal
import socket
import subprocess
import sys
from functools import cache

import datasets
import pytest
import torch
from huggingface_hub import ModelCard
from PIL import Image
from transformers import AutoProcessor

from tests import processes
from tests.sweeps import sweep
from tests.training import killed
from tests.training.helpers import command, near_copy, saved, write_data

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module", autouse=True)
def own_cache(tmp_path_factory):
    folder = tmp_path_factory.mktemp("datasets")
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(datasets.config, "HF_DATASETS_CACHE", folder)
        patch.setenv("HF_DATASETS_CACHE", str(folder))
        patch.setenv("HF_HUB_OFFLINE", "1")
        yield


@pytest.fixture
def finetune(checkpoint, tmp_path):
    """Runs the command on three rows, and returns its summary."""
    data = write_data(tmp_path)

    def finetune(*options, model=None, output="out"):
        command("finetune", data, "--output", tmp_path / output, "--model", model or checkpoint("smolvlm"), *options)
        return json.loads((tmp_path / output / "finetune.json").read_text())

    return finetune


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def test_a_plain_run_on_three_rows_reports_trains_and_saves(finetune, tmp_path, capsys):
    summary = finetune()
    printed, output = capsys.readouterr().out, tmp_path / "out"
    assert f"Trainable: {summary['results']['trainable_parameters']:,} of" in printed
    assert "What is this?<end_of_utterance>\\nAssistant:[[ A pear.<end_of_utterance>]]" in printed
    assert (summary["data"]["rows"], summary["data"]["held_out_rows"], summary["results"]["steps"]) == (3, 0, 30)
    history = json.loads((output / "checkpoint-30" / "trainer_state.json").read_text())["log_history"]
    assert summary["results"]["training_loss"] < history[0]["loss"] - 0.5
    assert Image.open(output / "loss.png").format == "PNG" and not (output / "feature-cache").exists()


def test_held_out_results_are_what_evaluate_measures_on_the_saved_adapter(finetune, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    results = finetune(
        "--eval-data", near_copy("data.jsonl"), "--learning-rate", 1e-2, "--longest-edge", 32, "--quote-rows"
    )
    results = results["results"]
    assert (results["before"]["exact_match"], results["after"]["exact_match"]) == (0, 1)
    assert AutoProcessor.from_pretrained("out").settings.longest_edge == 32
    before, after = json.loads((tmp_path / "out" / "evaluation.scores.json").read_text())["models"]
    assert [row["answer"] for row in after["rows"]] == ["A pear.", "Two figs.", "Plum"]
    assert (before["results"], after["results"]) == (results["before"], results["after"])
    assert "<th>before</th><th>after</th>" in (tmp_path / "out" / "evaluation.html").read_text(encoding="utf-8")
    card = ModelCard.load("out/README.md").text
    assert "| `exact match` | `0.0%` | `100.0%` |" in card and "- This model's answer: `A pear.`" in card
    assert "`learning_rate`: `0.01`" in card and "ddp_find_unused" not in card and "`None`" not in card
    capsys.readouterr()
    command("evaluate", "near.jsonl", "--model", "out")
    assert f"loss {results['after']['loss']:.4f}, exact match 100.0% (3 of 3)" in capsys.readouterr().out
    command("ask", "What is this?", "1.png", "--model", "out")
    assert capsys.readouterr().out.strip() == "Two figs."

    again = finetune("--eval-data", near_copy("data.jsonl"), "--epochs", 1, model="out", output="again")
    assert again["results"]["before"] == pytest.approx(results["after"])
    assert saved(tmp_path / "again").keys() == saved(tmp_path / "out").keys()


def test_flags_win_over_the_yaml_file_which_wins_over_the_defaults(finetune, tmp_path):
    (tmp_path / "a.yaml").write_text("learning_rate: 1e-3\nmax_steps: 9\nweight_decay: 1e-2\nwarmup_steps: 0\n")
    summary = finetune("--arguments", tmp_path / "a.yaml", "--epochs", 2, "--learning-rate", 0.5e-3, "--held-out", 1)
    arguments = summary["settings"]["arguments"]
    assert (arguments["learning_rate"], arguments["weight_decay"], arguments["warmup_steps"]) == (0.5e-3, 0.01, 0)
    assert (summary["results"]["steps"], summary["data"]["rows"], summary["data"]["held_out_rows"]) == (2, 2, 1)


def test_full_fine_tuning_saves_a_whole_model_in_which_only_the_chosen_parts_differ(finetune, checkpoint, tmp_path):
    finetune("--full", "--parts", "vision,connector", "--epochs", 2)
    base, trained = saved(checkpoint("smolvlm")), saved(tmp_path / "out")
    assert trained.keys() == base.keys()
    differ = {name.split(".")[1] for name in base if not torch.equal(base[name], trained[name])}
    assert differ == {"vision_model", "connector"}


def test_a_batch_that_passes_no_trainable_weight_is_no_error(finetune, tmp_path):
    chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
    with (tmp_path / "data.jsonl").open("a") as data:
        data.write("\n" + json.dumps({"messages": chat}))
    assert finetune("--parts", "vision", "--batch-size", 1, "--epochs", 2)["results"]["steps"] == 2


def test_qlora_saves_an_adapter_that_the_unquantised_model_takes(finetune, tmp_path, capsys):
    pytest.importorskip("bitsandbytes")
    finetune("--bits", 4, "--epochs", 2)
    assert all(tensor.any() for tensor in saved(tmp_path / "out").values())
    command("evaluate", tmp_path / "data.jsonl", "--model", tmp_path / "out", "--output", tmp_path / "sheet.html")
    assert "3 rows: loss" in capsys.readouterr().out


def test_an_existing_output_is_replaced_only_when_asked_and_when_the_new_run_can_start(finetune, tmp_path):
    output = tmp_path / "out"
    first = finetune("--full", "--epochs", 2)
    (output / "notes.txt").write_text("mine")
    before = contents(output)
    for options, model, message in [
        ((), None, "`resume` to go on, or `overwrite`"),
        (("--resume", "--full", "--epochs", 3), None, "had num_train_epochs 2.0, not 3.0"),
        (("--overwrite", "--max-length", 5), None, "Row 1: `?max_length=5"),
        (("--overwrite",), output, "holds the model to start from"),
        (("--overwrite",), output / "checkpoint-2", "holds the model to start from"),
    ]:
        with pytest.raises(ValueError, match=message):
            finetune(*options, model=model)
    assert finetune("--resume", "--full", "--epochs", 2) == first
    assert contents(output) == before

    finetune("--overwrite", "--epochs", 1)
    left = {path.name for path in output.iterdir()}
    assert {"notes.txt", "adapter_config.json"} <= left and not {"config.json", "checkpoint-2"} & left
    Image.new("RGB", (40, 40)).save(tmp_path / "0.png")
    with pytest.raises(ValueError, match="the data's fingerprint"):
        finetune("--resume", "--epochs", 1)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (("--parts", "drawing"), "cannot draw"),
        (("--parts", "langauge"), "langauge"),
        (("--full", "--bits", 4), "cannot be combined"),
        (("--held-out", 3), "leaves none"),
        (("--epochs", 0), "positive"),
        (("--learning-rate", "nan"), "positive"),
        (("--column", "photo"), "image=photo"),
        (("--resume", "--overwrite"), "either"),
        (("--metric", "bleu"), "Unknown metric 'bleu'"),
        (("--metric", "anls"), "held-out rows"),
        (("--metric", "points", "--held-out", 1), "needs rows with a picture, and points"),
        (("--reward", "points"), "Row 1: The reward points needs"),
        (("--reward", "anls", "--pack"), "GRPO on text answers, which cannot be combined with `pack`"),
        (("--sample-prompt", "a pear"), "cannot draw"),
        (("--samples", 2), "held-out rows with picture answers"),
        (("--feature-cache", "f", "--no-feature-cache"), "either"),
        (("--device", "meta"), "cannot train on meta"),
    ],
)
def test_a_mistake_is_named_and_writes_nothing(finetune, tmp_path, options, message):
    with pytest.raises(ValueError, match=message):
        finetune(*options)
    assert not (tmp_path / "out").exists()


def test_rows_that_the_model_cannot_learn_are_named(finetune, tmp_path):
    write_data(tmp_path, questions=1, captions=1)
    with pytest.raises(ValueError, match="Row 2: SmolVLM cannot draw"):
        finetune("--task", "draw")


# An epoch has three steps, and every second step is saved. Each case ends in the checkpoint that it resumes from.
KILLS = {
    "before the first checkpoint": ("bagel", "step", 1, None),
    "between epochs": ("bagel", "step", 7, 6),
    "while saving a checkpoint": ("bagel", "checkpoint", 6, 4),
    "while saving the result": ("bagel", "result", None, 8),
    "in full fine-tuning": ("full", "checkpoint", 4, 2),
}
KILLED_ARGUMENTS = (
    "{max_steps: 8, save_steps: 2, per_device_train_batch_size: 1, gradient_accumulation_steps: 2, "
    "learning_rate: 1e-3, save_total_limit: 1}"
)


@pytest.fixture(scope="module")
def unbroken(checkpoint, tmp_path_factory):
    """kind -> the command without its output, and the folder of a run that nothing stopped."""
    folder = tmp_path_factory.mktemp("killed")
    (folder / "arguments.yaml").write_text(KILLED_ARGUMENTS)
    data = write_data(folder, questions=1, captions=6)
    shared = ["finetune", data, "--held-out", 1, "--longest-edge", 32, "--arguments", folder / "arguments.yaml"]
    shared += ["--samples", 0, "--max-new-tokens", 4]

    @cache
    def unbroken(kind):
        # BAGEL draws noise and drops conditioning, so its weights depend on every generator.
        name, *options = ("bagel", "--task", "draw") if kind == "bagel" else ("molmo_o", "--task", "caption", "--full")
        words = [*shared, "--model", checkpoint(name), *options]
        command(*words, "--output", folder / kind)
        return words, folder / kind

    return unbroken


@pytest.mark.parametrize("case", sweep(KILLS, "while saving a checkpoint"))
def test_a_killed_run_resumes_to_the_weights_of_an_unbroken_one(case, unbroken, tmp_path, capsys):
    kind, moment, step, resumes_from = KILLS[case]
    words, reference = unbroken(kind)
    words = [*map(str, words), "--output", str(tmp_path)]
    assert processes.run(killed.command, words, moment, step).returncode == -signal.SIGKILL
    command(*words, "--resume")
    assert (f"checkpoint-{resumes_from}." if resumes_from else "starts again") in capsys.readouterr().out
    torch.testing.assert_close(saved(tmp_path), saved(reference), rtol=0, atol=0)
    assert (tmp_path / "finetune.json").read_text() == (reference / "finetune.json").read_text()


def on_two_ranks(launcher, words):
    """What the ranks printed."""
    with socket.create_server(("127.0.0.1", 0)) as unused:
        port = unused.getsockname()[1]
    env = {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    if launcher == "accelerate":
        # It starts CPU ranks itself only under the name --multi_gpu; --cpu leaves that to mpirun.
        launch = ["-m", "accelerate.commands.launch", "--multi_gpu", "--num_processes", 2, "--main_process_port", port]
        line = [sys.executable, *map(str, [*launch, "-m", "mm_models", *words])]
        ranks = [subprocess.run(line, env=os.environ | env, capture_output=True, text=True, timeout=600)]
    else:
        env |= {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": port, "WORLD_SIZE": 2, "LOCAL_WORLD_SIZE": 2}
        with (
            processes.Process(processes.command, *words, env=env | {"RANK": 0, "LOCAL_RANK": 0}) as first,
            processes.Process(processes.command, *words, env=env | {"RANK": 1, "LOCAL_RANK": 1}) as second,
        ):
            ranks = [first.wait(), second.wait()]
    assert not any(rank.returncode for rank in ranks), [rank.stderr for rank in ranks]
    return "".join(rank.stdout for rank in ranks)


@pytest.mark.parametrize("launcher", sweep(["environment", "accelerate"], "environment"))
def test_two_cpu_ranks_train_as_one_process_and_only_one_speaks(launcher, checkpoint, tmp_path):
    data = write_data(tmp_path, questions=3)
    with data.open("a") as rows:  # one rank's batch has no picture
        chat = [{"role": "user", "content": "Hello"}, {"role": "assistant", "content": "Hi"}]
        rows.write("\n" + json.dumps({"messages": chat}))
    words = ["finetune", data, "--model", checkpoint("smolvlm"), "--parts", "language,connector"]
    words += ["--eval-data", near_copy(data), "--max-new-tokens", 4]
    for name, accumulation in (("one", 4), ("two", 2)):
        given = f"optim: sgd, learning_rate: 0.1, max_steps: 3, gradient_accumulation_steps: {accumulation}"
        (tmp_path / f"{name}.yaml").write_text(f"{{{given}, per_device_train_batch_size: 1}}")
    command(*words, "--arguments", tmp_path / "one.yaml", "--output", tmp_path / "one")
    printed = on_two_ranks(launcher, [*words, "--arguments", tmp_path / "two.yaml", "--output", tmp_path / "two"])
    assert printed.count("Trainable:") == printed.count("Saved to") == 1
    assert json.loads((tmp_path / "two" / "finetune.json").read_text())["settings"]["processes"] == 2
    torch.testing.assert_close(saved(tmp_path / "two"), saved(tmp_path / "one"))
