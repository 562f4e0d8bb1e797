"""`finetune` on preferences and on rewards."""

import json
import math
import os
import subprocess
import sys
from collections import Counter
from pathlib import Path
from random import Random

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from mm_models.training.objectives import PreferenceCollator
from mm_models.training.rewards import visiting_order
from tests.checkpoints import FAMILIES
from tests.conformance.seeded import picture
from tests.conversations import assistant, user
from tests.sweeps import sweep
from tests.training.helpers import RED, near_copy, saved

pytestmark = pytest.mark.slow

CASES = [(name, method) for name in FAMILIES for method in ("lora", "full")]
METHODS = {"lora": (), "full": ("--full",)}
SMALL = ("--longest-edge", 32, "--max-new-tokens", 4)
GROUPS = "num_generations: 4, per_device_train_batch_size: 4, gradient_accumulation_steps: 2"
REWARD = "def low(answer, row):\n    return row['sign'] * sum(map(ord, answer)) % 17"


@pytest.fixture
def rows(tmp_path, tiny):
    """name, columns -> a file of a row with a picture and one without. Their text spells control tokens."""

    def rows(name, **columns):
        processor = tiny(name)[1]
        picture("rows:40x40").save(tmp_path / "picture.png")
        text = {"type": "text", "text": f"Is {processor.image_token} or {processor.tokenizer.eos_token} here?"}
        contents = [[{"type": "image", "image": "picture.png"}, text], [text]]
        lines = [json.dumps({"prompt": [{"role": "user", "content": content}], **columns}) for content in contents]
        (tmp_path / "rows.jsonl").write_text("\n".join(lines))
        (tmp_path / "reward.py").write_text(REWARD)
        return "rows.jsonl"

    return rows


def history(name, folder="out"):
    checkpoint = max(Path(folder).glob("checkpoint-*"))
    entries = json.loads((checkpoint / "trainer_state.json").read_text())["log_history"]
    return [entry[name] for entry in entries if name in entry]


@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_last_answer_of_a_pair_counts_and_text_stays_text(name, tiny):
    processor = tiny(name)[1]
    spelled = f"{processor.image_token}{processor.tokenizer.eos_token}"
    prompt = [user(RED, "What?"), assistant("Earlier"), user("Sure?")]
    batch = PreferenceCollator(processor)([{"messages": [*prompt, assistant("yes")], "rejected": [assistant(spelled)]}])
    answers = [ids[mask == 1] for ids, mask in zip(batch["input_ids"], batch["completion_mask"], strict=True)]
    assert [text.strip() for text in processor.batch_decode(answers, skip_special_tokens=True)] == ["yes", spelled]


@pytest.mark.parametrize(("name", "method"), sweep(CASES, ("mllama", "lora"), ("chameleon_anole", "full")))
def test_preference_rows_run_dpo(name, method, run, rows):
    data = rows(name, chosen="A pear.", rejected="No.")
    yaml = "max_steps: 3, warmup_steps: 0, save_steps: 3, learning_rate: 5e-4"
    summary = run(data, "--eval-data", near_copy(data), *SMALL, *METHODS[method], model=name, yaml=yaml)
    first, *_, last = history("eval_loss")
    assert first == pytest.approx(math.log(2), abs=1e-4) and last < first - 0.05
    assert summary["settings"]["objective"] == "dpo" and "preference_accuracy" in summary["results"]["after"]
    assert Path("out/loss.png").exists() and "`objective`: `dpo`" in Path("out/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize(("name", "method"), sweep(CASES, ("molmo_o", "lora"), ("bagel", "full")))
def test_a_reward_runs_grpo(name, method, run, rows):
    data = rows(name, sign=1)
    summary = run(
        data, "--reward", "reward.py:low", *SMALL, *METHODS[method], model=name, yaml=f"max_steps: 2, {GROUPS}"
    )
    assert all(0 < norm < math.inf for norm in history("grad_norm")) and len(history("reward")) == 2
    assert (summary["settings"]["objective"], summary["settings"]["rewards"]) == ("grpo", ["reward.py:low"])
    first, last = saved(Path("out/checkpoint-1")), saved(Path("out"))
    assert any(not torch.equal(first[key], last[key]) for key in first)


@pytest.mark.exhaustive
def test_the_command_alone_sets_trl_up_and_never_imports_deepspeed(rows, checkpoint, tmp_path):
    """Unlike this process, the command starts with nothing registered. With beta, TRL needs a reference model."""
    (tmp_path / "a.yaml").write_text(f"{{max_steps: 1, beta: 0.1, {GROUPS}}}")
    words = ["finetune", rows("smolvlm", sign=1), "--reward", "reward.py:low", "--full", "--arguments", "a.yaml"]
    words += ["--model", checkpoint("smolvlm"), "--output", "out", *SMALL]
    run = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "mm_models", *map(str, words)],
        cwd=tmp_path,
        env=os.environ | {"HF_DATASETS_CACHE": str(tmp_path / "cache")},
        capture_output=True,
        text=True,
    )
    assert run.returncode == 0, [line for line in run.stderr.splitlines() if not line.startswith("import time")]
    imported = {line.rpartition("|")[2].strip().partition(".")[0] for line in run.stderr.splitlines()}
    assert "trl" in imported and "deepspeed" not in imported
    assert history("kl", tmp_path / "out") == pytest.approx([0], abs=1e-5)


def test_grpo_raises_its_reward_on_held_out_rows(run, rows):
    data = rows("smolvlm", completion="aaaa")
    Path("reward.py").write_text("def letters(answer):\n    return sum('a' <= letter <= 'z' for letter in answer)")
    yaml = "max_steps: 12, learning_rate: 5e-3, save_steps: 12, per_device_train_batch_size: 16"
    results = run(
        data, "--reward", "reward.py:letters", "--reward", "cer", "--eval-data", near_copy(data), *SMALL, yaml=yaml
    )
    before, after = (results["results"][when]["letters"] for when in ("before", "after"))
    assert after >= before + 1


@pytest.mark.parametrize("objective", sweep(["dpo", "grpo"], "dpo"))
def test_a_run_from_an_adapter_resumes_to_the_weights_of_an_unbroken_one(objective, run, interrupted, rows):
    run(rows("smolvlm", completion="A pear."), "--learning-rate", 1e-2, output="start")
    if objective == "dpo":
        options, yaml = (rows("smolvlm", chosen="A fig.", rejected="No."),), "per_device_train_batch_size: 1"
    else:
        options, yaml = (rows("smolvlm", sign=1), "--reward", "reward.py:low", *SMALL), f"{GROUPS}, beta: 0.1"
    keywords = {"model": "start", "yaml": f"max_steps: 5, save_steps: 3, {yaml}"}
    run(*options, **keywords, output="unbroken")
    interrupted(*options, **keywords, after=4)
    run(*options, "--resume", **keywords)
    torch.testing.assert_close(saved(Path("out")), saved(Path("unbroken")), rtol=0, atol=0)
    # The reference is the adapter as it was, not the base model, and it is not saved.
    figure, at_the_reference = ("loss", math.log(2)) if objective == "dpo" else ("kl", 0)
    assert history(figure)[0] == pytest.approx(at_the_reference, abs=1e-5)
    assert not list(Path("out").rglob("ref"))


@given(st.integers(1, 9), st.integers(1, 40))
def test_every_prompt_is_visited_equally_often(count, length):
    visits = Counter(visiting_order(count, length, Random(0)))
    assert visits.total() == length and all(visits[row] - length // count in (0, 1) for row in range(count))
