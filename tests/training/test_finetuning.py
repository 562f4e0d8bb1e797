"""`mm_models.finetune`: its data, its models, its result, and what it tells others."""

import json
import os
import shutil
from itertools import count
from pathlib import Path
from types import SimpleNamespace

import pandas as pd
import pytest
import torch
from datasets import Dataset
from safetensors.torch import save_file
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

import mm_models
from mm_models.hub.loading import for_qlora
from mm_models.training.objectives import RunCollator
from tests.conformance.seeded import picture
from tests.hub.mock_hub import mock_hub
from tests.sweeps import sweep
from tests.training.helpers import ANSWERS, BLUE, RED, changed, near_copy, saved, stopped_after, weights, write_data

pytestmark = pytest.mark.slow

FOUR_STEPS = {"max_steps": 4, "save_steps": 2}
GROUPS = {"max_steps": 1, "num_generations": 2, "per_device_train_batch_size": 2, "gradient_accumulation_steps": 1}


def rows(second=BLUE):
    images = [RED, second, picture("third:40x40")]
    return [
        {"image": image, "question": "What is this?", "answer": a} for image, a in zip(images, ANSWERS, strict=True)
    ]


def held_out():
    return [row | {"image": picture(f"unseen{index}:40x40")} for index, row in enumerate(rows())]


@pytest.fixture
def finetune(checkpoint, workspace):
    def finetune(data, output="out", **keywords):
        usual = {"model": checkpoint("smolvlm"), "arguments": {"max_steps": 2}}
        return mm_models.finetune(data, output, **usual | keywords)

    return finetune


@pytest.fixture
def hub(checkpoint, tmp_path):
    with mock_hub(tmp_path / "home") as hub:
        hub.publish("authors/base", checkpoint("smolvlm"))
        yield hub


def assert_same_weights(one, other):
    torch.testing.assert_close(saved(Path(one)), saved(Path(other)), rtol=0, atol=0)


def test_rows_are_packed_where_they_differ_in_length_and_the_speed_is_told(finetune, monkeypatch, caplog):
    def shapes(data, output, **keywords):
        seen.clear()
        finetune(data, output, arguments={"max_steps": 1}, **keywords)
        return seen[0]

    seen, stock = [], RunCollator.__call__
    monkeypatch.setattr(
        RunCollator, "__call__", lambda *given: seen.append((batch := stock(*given))["labels"].shape) or batch
    )
    monkeypatch.setattr("mm_models.training.callbacks.time", SimpleNamespace(perf_counter=count(step=0.5).__next__))
    alike = [{"question": "Which?", "answer": answer} for answer in "abc"]
    unlike = [*alike[:2], {"question": "Which?", "answer": "long " * 9}]
    assert shapes(alike, "alike")[0] == 3
    with caplog.at_level("INFO", "mm_models.training"):
        batch, tokens = shapes(unlike, "unlike")
        assert batch == 1 and shapes(unlike, "padded", pack=False)[0] == 3
    assert caplog.text.count(f"Trained on {2 * tokens} tokens a second") == 2


def retrained(checkpoint, folder):
    """The tiny SmolVLM with other weights in its decoder."""
    shutil.copytree(checkpoint("smolvlm"), folder, dirs_exist_ok=True)
    tensors = {name: tensor * (1.5 if "mlp" in name else 1) for name, tensor in saved(checkpoint("smolvlm")).items()}
    save_file(tensors, Path(folder, "model.safetensors"), metadata={"format": "pt"})
    return folder


def test_the_function_prints_nothing_and_gives_what_the_command_gives(finetune, run, workspace, capsys):
    data = write_data(workspace)
    capsys.readouterr()
    result = finetune(
        data, "called", eval_data=near_copy(data), max_new_tokens=3, learning_rate=1e-2, parts="language,connector"
    )
    assert capsys.readouterr().out == ""
    options = (
        "--eval-data",
        near_copy(data),
        "--max-new-tokens",
        3,
        "--learning-rate",
        1e-2,
        "--parts",
        "language,connector",
    )
    assert result.summary == run(data, *options)
    assert_same_weights(result, "out")
    assert (result.folder, result.steps, result.url) == (Path("called"), 2, None)
    assert result.after["loss"] < result.before["loss"]


def test_cut_answers_are_counted_in_the_result_and_the_card(finetune):
    result = finetune(rows(), eval_data=held_out(), max_new_tokens=1)
    assert result.cut_answers == {"before": 3, "after": 3}
    assert "| `answers cut at their limit` | `3` | `3` |" in Path("out/README.md").read_text(encoding="utf-8")


@pytest.mark.parametrize("form", sweep([list, pd.DataFrame, Dataset.from_list], pd.DataFrame))
def test_data_in_memory_resumes_by_its_content(form, finetune):
    finetune(rows(), "unbroken", arguments=FOUR_STEPS)
    with stopped_after(3):
        finetune(form(rows()), arguments=FOUR_STEPS)
    with pytest.raises(ValueError, match="the data's fingerprint"):
        finetune(form(rows(picture("other:48x40"))), arguments=FOUR_STEPS, resume=True)
    assert_same_weights(finetune(form(rows(BLUE.copy())), arguments=FOUR_STEPS, resume=True), "unbroken")


def test_rows_need_no_picture(finetune):
    data = [{"question": f"What follows {number}?", "answer": str(number + 1)} for number in range(10)]
    result = finetune(data, max_new_tokens=2, learning_rate=1e-2)
    assert result.summary["data"]["held_out_rows"] == 1 and result.after["loss"] < result.before["loss"]


def test_no_held_out_picture_is_trained_on_and_no_test_row(finetune):
    pictures = [picture(f"scene{number}:40x40") for number in range(5)]
    data = [
        {
            "image": image,
            "question": f"View {view}?",
            "answer": f"scene {number}",
            "split": "train" if number else "test",
        }
        for number, image in enumerate(pictures)
        for view in range(3)
    ]
    result = finetune(data, held_out=3, max_new_tokens=1)
    scored = json.loads(Path("out/evaluation.scores.json").read_text())["models"][0]["rows"]
    assert len(scored) == 3 and len({row["expected"] for row in scored} - {"scene 0"}) == 1
    assert result.summary["data"]["rows"] == 9


def test_the_checkpoints_picture_size_holds(finetune, load):
    model, processor = load("smolvlm")
    pair = (model, processor.changed({"longest_edge": 1024}))
    result = finetune([{"question": "Does any picture need that?", "answer": "No."}], model=pair)
    assert mm_models.load(result)[1].settings.longest_edge == 1024


@pytest.mark.parametrize(("full", "optimized"), sweep([(False, False), (True, False), (False, True)], (False, True)))
def test_a_loaded_pair_trains_as_its_name_and_stays_as_it_was(full, optimized, finetune, checkpoint):
    model, processor = mm_models.load(checkpoint("smolvlm"), device="cpu")
    before = weights(model)
    finetune(rows(), "named", full=full)
    pair = (mm_models.optimize(model) if optimized else model, processor)
    assert_same_weights(finetune(rows(), model=pair, full=full), "named")
    assert weights(model.train()).keys() == before.keys() and not changed(model, before)
    assert all(weight.requires_grad for weight in model.parameters())
    assert mm_models.load("out")[0].config.model_type == model.config.model_type


def test_a_loaded_quantised_model_trains_as_qlora(finetune, load):
    pytest.importorskip("bitsandbytes")
    pair = load("smolvlm", quantization_config=for_qlora(4, torch.float32), device_map="cpu")
    assert_same_weights(finetune(rows(), model=pair), finetune(rows(), "named", bits=4))
    with pytest.raises(ValueError, match="Quantised weights cannot be trained"):
        finetune(rows(), "full", model=pair, full=True)


def test_a_model_that_was_rounded_trains_as_its_dequantised_weights_do(finetune, checkpoint):
    small, processor = mm_models.load(checkpoint("smolvlm"), device="cpu", bits=4)
    small.save_pretrained("small"), processor.save_pretrained("small")
    finetune(rows(), "saved", model="small")
    assert_same_weights(finetune(rows(), model=(small, processor)), "saved")
    assert_same_weights(finetune(rows(), "plain", model=(small.dequantize(), processor)), "saved")
    with pytest.raises(ValueError, match="Quantised weights cannot be trained"):
        finetune(rows(), "full", model="small", full=True)


def test_what_cannot_apply_to_a_loaded_pair_is_refused(finetune):
    adapted = mm_models.load(finetune(rows(), "adapter"))
    for keywords, message in [({}, "pass its folder"), ({"bits": 4}, "`bits`"), ({"revision": "v1"}, "`revision`")]:
        with pytest.raises(ValueError, match=message):
            finetune(rows(), model=adapted, **keywords)


def test_a_reward_may_be_a_function_and_the_reference_is_the_loaded_model(finetune, load):
    def length(answer, prompt):
        prompts.append(prompt)
        return sum(map(ord, answer))

    prompts = []
    model, processor = load("smolvlm")
    model.lm_head.weight.data *= 3  # so the checkpoint of its name is another model
    arguments = GROUPS | {"beta": 0.1}
    result = finetune(
        rows(), model=(model, processor), full=True, rewards=[length], max_new_tokens=3, arguments=arguments
    )
    assert prompts == ["What is this?"] * 2 and result.summary["settings"]["rewards"] == ["length"]
    first = json.loads(Path("out/checkpoint-1/trainer_state.json").read_text())["log_history"][0]
    assert first["kl"] == pytest.approx(0, abs=1e-5) and first["grad_norm"] > 0


@pytest.mark.parametrize("rewards", [None, ["anls"]])
def test_drawing_is_not_learnt_from_preferences_or_rewards_for_texts(rewards, finetune, checkpoint):
    row = {"prompt": "a cat", "answer": "x"} if rewards else {"prompt": "a cat", "chosen": "Yes", "rejected": "No"}
    with pytest.raises(ValueError, match=r"(?i)draw"):
        finetune([row], model=checkpoint("janus_pro_hf"), task="draw", rewards=rewards)
    assert not Path("out").exists()


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"epoch": 3}, "epoch"),
        ({"rank": 0}, "`rank` must be"),
        ({"private": False}, "Name one with `push`"),
        ({"held_out": 0.1}, "`held_out` must be a whole number"),
        ({"arguments": {"learning_rte": 1}}, "Did you mean learning_rate"),
        ({"arguments": {"push_to_hub": True}}, "pass `push`"),
        ({"report_to": "tensorbored"}, "tensorbored is not supported"),
    ],
)
def test_a_wrong_keyword_is_named_and_writes_nothing(keywords, message, finetune):
    with pytest.raises((ValueError, TypeError), match=message):
        finetune(rows(), **keywords)
    assert not Path("out").exists()


def test_tensorboard_gets_the_losses_also_after_resuming(finetune):
    keywords = {"eval_data": held_out(), "max_new_tokens": 1, "report_to": "tensorboard", "arguments": FOUR_STEPS}
    with stopped_after(2):
        finetune(rows(), **keywords)
    result = finetune(rows(), resume=True, **keywords)
    logs = [EventAccumulator(str(file)).Reload() for file in Path("out/runs").rglob("events.*")]
    training, evaluation = (
        {event.step: event.value for log in logs for event in log.Scalars(name)} for name in ("train/loss", "eval/loss")
    )
    assert sorted(training) == [1, 2, 3, 4] and sorted(evaluation) == [2, 4]
    assert evaluation[4] == pytest.approx(result.after["loss"], rel=1e-4)


def test_a_resumed_run_keeps_its_commit_when_the_hubs_model_has_changed(finetune, hub, checkpoint):
    keywords = {"model": "authors/base", "arguments": FOUR_STEPS}
    first = hub.repositories["authors/base"].sha
    finetune(rows(), "unbroken", **keywords)
    with stopped_after(3):
        finetune(rows(), **keywords)
    hub.publish("authors/base", retrained(checkpoint, "newer"), commits=1)
    with pytest.raises(ValueError, match=f"had the model's revisions .*{first}"):
        finetune(rows(), resume=True, revision="main", **keywords)
    assert_same_weights(finetune(rows(), resume=True, **keywords), "unbroken")
    assert json.loads(Path("out/adapter_config.json").read_text())["revision"] == first


def test_a_run_does_not_resume_on_a_folder_whose_weights_were_replaced(finetune, checkpoint):
    shutil.copytree(checkpoint("smolvlm"), "base")
    with stopped_after(3):
        finetune(rows(), model="base", arguments=FOUR_STEPS)
    with pytest.raises(ValueError, match="had the model's revisions"):
        finetune(rows(), model=retrained(checkpoint, "base"), arguments=FOUR_STEPS, resume=True)


def test_a_run_of_format_2_resumes_only_on_the_commit_that_it_can_have_had(finetune, hub, checkpoint):
    keywords = {"model": "authors/base", "arguments": FOUR_STEPS}
    for output in ("out", "other"):
        with stopped_after(3):
            finetune(rows(), output, **keywords)
        summary = json.loads(Path(output, "finetune.json").read_text()) | {"format": 2}
        first = summary.pop("revisions")["authors/base"]
        Path(output, "finetune.json").write_text(json.dumps(summary))
    finetune(rows(), resume=True, **keywords)
    hub.publish("authors/base", retrained(checkpoint, "newer"), commits=1)
    with pytest.raises(ValueError, match="may have changed"):
        finetune(rows(), "other", resume=True, **keywords)
    assert_same_weights(finetune(rows(), "other", resume=True, revision=first, **keywords), "out")


@pytest.mark.parametrize("full", [False, True])
def test_what_is_pushed_holds_no_row_and_no_path(full, finetune, hub, workspace, checkpoint):
    Path("out").mkdir()
    RED.save("out/passport.png")
    row = {"image": "passport.png", "question": "Is this Zelda Quirk?", "answer": '{"Zelda Quirk": true}'}
    (data := workspace / "out" / "train.jsonl").write_text(json.dumps(row))
    keywords = {
        "eval_data": near_copy(data),
        "max_new_tokens": 2,
        "arguments": {"max_steps": 1, "run_name": str(workspace)},
    }
    result = finetune(data, workspace / "out", full=full, overwrite=True, push="mine", **keywords)
    pushed = hub.repositories["tester/mine"]
    assert result.url.endswith("tester/mine") and pushed.private and "README.md" in pushed.files
    assert not pushed.files.keys() & {"train.jsonl", "passport.png"}
    secrets = ["Zelda", os.fspath(workspace), os.fspath(checkpoint("smolvlm"))]
    assert [
        (name, secret) for name, file in pushed.files.items() for secret in secrets if secret.encode() in file
    ] == []
    assert "Is this" not in Path("out/finetune.json").read_text()


def test_the_card_quotes_a_row_when_asked(finetune):
    finetune(rows(), eval_data=held_out(), max_new_tokens=2, quote_rows=True)
    card = Path("out/README.md").read_text(encoding="utf-8")
    assert "What is this?" in card and ANSWERS[0] in card


def test_a_public_repository_is_refused_before_training(finetune, hub):
    hub.publish("tester/open")
    with pytest.raises(ValueError, match="is public"):
        finetune(rows(), push="open")
    assert not Path("out").exists() and not hub.repositories["tester/open"].commits
