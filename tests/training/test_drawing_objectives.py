"""`finetune` on rewards for pictures, and on pairs of them."""

import json
import math
from collections import defaultdict
from pathlib import Path

import pytest
import torch
from PIL import Image, ImageStat

import mm_models
from mm_models.bagel import sde
from mm_models.engine.sampler import BatchSampler
from mm_models.errors import InputError
from mm_models.evaluation.drawings import draw_all
from mm_models.evaluation.examples import Example
from mm_models.evaluation.picture_metrics import Drawn, Judge, OwnModel
from mm_models.generation.drawing_request import DrawingRequest
from mm_models.hub.loading import Checkpoint
from mm_models.training.drawing_rewards import GroupTrainer, Rollout, advantages_of, likelihood_of
from mm_models.training.reference import Judges
from tests.checkpoints import DRAWING, EDITING
from tests.conversations import assistant, user
from tests.sweeps import sweep
from tests.training.helpers import BLUE, RED, cheap, saved, with_lora
from tests.training.test_objectives import history

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:The model was trained at")]

CASES = [(name, method) for name in DRAWING for method in ("lora", "full")]
METHODS = {"lora": (), "full": ("--full",)}
SIZES = {"bagel": ("--size", 32), "janus_pro_hf": ("--size", 32)}
GROUPS = "num_generations: 4, per_device_train_batch_size: 2, gradient_accumulation_steps: 4"
REWARDS = """
from PIL import ImageStat

def red(image):
    return ImageStat.Stat(image).mean[0]

def nothing(image, prompt):
    return None if "fig" in prompt else 1

def broken(image, prompt):
    return 1 / ("fig" not in prompt)

def long(answer):
    return len(answer)
"""


def red(image):
    return ImageStat.Stat(image).mean[0]


@pytest.fixture(autouse=True)
def files(workspace):
    Path("prompts.txt").write_text("a pear\nthree <image> figs\n")
    Path("rewards.py").write_text(REWARDS)
    RED.save("red.png"), BLUE.save("blue.png"), BLUE.rotate(180).save("other.png"), RED.rotate(180).save("again.png")
    pair = {"prompt": "a pear", "chosen": "red.png", "rejected": "blue.png"}
    Path("pairs.jsonl").write_text(json.dumps(pair))
    Path("held.jsonl").write_text(json.dumps({"prompt": "a fig", "chosen": "again.png", "rejected": "other.png"}))


def example(*prompt):
    return Example.of({"number": 1, "messages": list(prompt), "draws": True})


def sampled_log_probs(monkeypatch):
    """By seed: what the engine's sampler gave the codes, or what the noise of the flow's steps implies."""
    found, randomise, normal = defaultdict(list), BatchSampler.randomise, sde.normal

    def watched_sampler(self, requests, scores):
        noisy = randomise(self, requests, scores)
        for request, own, row in zip(requests, scores, noisy, strict=True):
            kept = (own.double() / request.sampling.temperature).masked_fill(row.isinf(), -math.inf)
            found[request.generator.initial_seed()].append(float(kept.log_softmax(0)[row.argmax()]))
        return noisy

    def watched_noise(shape, generator, device):
        noise = normal(shape, generator, device)
        found[generator.initial_seed()].append(-float(noise.double().square().mean()) / 2)
        return noise

    monkeypatch.setattr(BatchSampler, "randomise", watched_sampler)
    monkeypatch.setattr(sde, "normal", watched_noise)
    return found


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", DRAWING)
def test_before_an_update_the_ratio_to_what_the_engine_sampled_is_one(name, checkpointing, load, monkeypatch):
    model, processor = load(name)
    processor = cheap(processor)
    tuned = with_lora(model.bfloat16().float(), init_lora_weights=False, r=2, lora_alpha=0.2).train()
    if checkpointing:
        tuned.gradient_checkpointing_enable()
    settings = (
        {"height": 32, "width": 48} if name == "bagel" else {"temperature": 0.8, "top_k": 9} if checkpointing else {}
    )
    settings = model.exploration | settings
    rows = [example(user("a pear")), example(user("three green figs"))]
    rows += [example(user(RED, "make it blue"))] * (name in EDITING)
    wanted = [(row, 10 * index + seed) for index, row in enumerate(rows) for seed in range(2)]
    sampled = sampled_log_probs(monkeypatch)
    drawn = list(draw_all(tuned, processor, wanted, settings))

    rollouts = [Rollout(row, 0, seed, output) for (row, seed), output in zip(wanted, drawn, strict=True)]
    log_probs = likelihood_of(model, processor, rollouts, settings).log_probs
    ratio = (log_probs.detach() - torch.tensor([sampled[seed] for _, seed in wanted])).exp()
    assert float((ratio - 1).abs().max()) < (5e-6 if name == "bagel" else 2e-4)
    log_probs.sum().backward()
    assert any(weight.grad is not None and weight.grad.any() for weight in model.parameters())
    unguided = likelihood_of(model, processor, rollouts, settings | {"guidance_scale": 1.0}).log_probs
    assert float((unguided - log_probs).detach().abs().max()) > 1e-3


def test_advantages_are_standardised_within_the_group_and_bounded():
    rewards, groups = torch.tensor([1.0, 2.0, 3.0, 2.0]), torch.tensor([7, 8, 7, 8])
    assert advantages_of(rewards, groups, "group").tolist() == pytest.approx([-1 / 1.0001, 0, 1 / 1.0001, 0])
    assert advantages_of(rewards, groups, "batch").tolist() == pytest.approx([-1.414, 0, 1.414, 0], abs=1e-3)
    assert advantages_of(torch.eye(64)[0], torch.zeros(64), "group").max() == 5


@pytest.mark.parametrize(("name", "method"), sweep(CASES, ("bagel", "lora"), ("chameleon_anole", "full")))
def test_a_step_makes_the_better_pictures_likelier(name, method, run, monkeypatch):
    gains, loss_of = [], GroupTrainer.loss_of

    def watched(trainer, batch):
        if trainer.state.global_step == 1:  # the round's second update
            found = likelihood_of(trainer.drawer, trainer.processor, batch["rollouts"], trainer.settings).log_probs
            changes = (found.detach() - trainer.old_log_probs[batch["rollouts"][0].seed]).mean(1).tolist()
            gains.extend(own.advantage * change for own, change in zip(batch["rollouts"], changes, strict=True))
        return loss_of(trainer, batch)

    monkeypatch.setattr(GroupTrainer, "loss_of", watched)
    Path("held.txt").write_text("a <b>plum</b>")
    options = ("--task", "draw", "--reward", "rewards.py:red", "--reward", "judge", *METHODS[method])
    options += ("--reward-weight", 0.5, "--reward-weight", -2, "--eval-data", "held.txt", "--samples", 1)
    yaml = f"max_steps: 2, num_iterations: 2, warmup_steps: 0, learning_rate: 1e-4, {GROUPS}"
    summary = run("prompts.txt", *options, *SIZES.get(name, ()), model=name, yaml=yaml)

    assert len(gains) == 8 and sum(gains) > 0
    (reward,), (redness,), (verdict,) = map(history, ("reward", "rewards/red", "rewards/judge"))
    assert reward == pytest.approx(0.5 * redness - 2 * verdict) and history("variety")[0] > 0
    assert (summary["settings"]["objective"], summary["settings"]["rewards"]) == ("grpo", ["rewards.py:red", "judge"])
    assert summary["settings"]["parts"] == ["drawing"] or name != "bagel"
    assert summary["results"]["before"].keys() == summary["results"]["after"].keys() >= {"red", "judge", "variety"}
    page = Path("out/evaluation.html").read_text(encoding="utf-8")
    assert page.count("<figure>") == 8 and "<b>" not in page and "variety" in Path("out/README.md").read_text("utf-8")
    assert Path("out/loss.png").exists() and Path("out/samples.png").exists()


@pytest.mark.exhaustive  # test_a_step_makes_the_better_pictures_likelier has the direction
@pytest.mark.parametrize("name", DRAWING)
def test_grpo_raises_its_reward_on_other_prompts_and_seeds(name, checkpoint):
    size = {"size": "32"} if name in SIZES else {}
    arguments = {"max_steps": 10, "save_strategy": "no", "gradient_accumulation_steps": 2, "warmup_steps": 0}
    arguments |= {"num_inference_steps": 2} if name == "bagel" else {}
    arguments |= {"max_steps": 30} if name == "chameleon_anole" else {}  # its reward is shared by 64 codes
    keywords = {"rewards": [red], "learning_rate": 1e-2, "batch_size": 16, "samples": 0, "guidance": 1, **size}
    held_out = [f"a plum {number}" for number in range(6)]
    run = mm_models.finetune(
        ["a pear", "a fig"], "out", model=checkpoint(name), eval_data=held_out, arguments=arguments, **keywords
    )
    rows = [own["rows"] for own in json.loads(Path("out/evaluation.scores.json").read_text())["models"]]
    improved = [after["scores"]["red"] > before["scores"]["red"] for before, after in zip(*rows, strict=True)]
    assert run.after["red"] > run.before["red"] and sum(improved) >= 5


def test_the_judge_keeps_the_weights_that_the_run_began_with(load):
    model, processor = load("janus_pro_hf")
    tuned, drawn = with_lora(model), [Drawn(RED, example(user("a pear")))]
    (score,) = Judges(tuned, processor, torch.device("cpu")).scorers([Judge(None)]).values()
    before = score(drawn)
    for weight in filter(lambda weight: weight.requires_grad, tuned.parameters()):
        torch.nn.init.normal_(weight)
    moved = Judge(None).load(OwnModel(lambda: tuned, processor), None)(drawn)
    assert score(drawn) == before != pytest.approx(moved, abs=1e-3)


@pytest.mark.parametrize(("name", "method"), sweep(CASES, ("bagel", "lora"), ("janus_pro_hf", "full")))
def test_pairs_of_pictures_run_dpo(name, method, run):
    yaml = "max_steps: 4, warmup_steps: 0, save_steps: 4, learning_rate: 2e-4"
    options = ("--task", "draw", "--eval-data", "held.jsonl", "--samples", 0, *METHODS[method])
    summary = run("pairs.jsonl", *options, model=name, yaml=yaml)
    first, *_, last = history("loss")
    assert history("eval_loss")[0] == pytest.approx(first) == pytest.approx(math.log(2)) and last < first - 0.01
    assert history("eval_rewards/margins")[0] == 0 < history("rewards/margins")[-1]
    assert summary["settings"]["arguments"]["beta"] == (100 if name == "bagel" else 0.1)
    assert "preference_accuracy" in summary["results"]["after"]


@pytest.mark.parametrize("name", DRAWING)
@torch.no_grad()
def test_only_the_last_picture_counts_and_a_pair_shares_its_noise(name, tiny):
    model, processor = tiny(name)
    collate = mm_models.ConversationCollator(cheap(processor))
    rows = [[user("a pear"), assistant(RED)], [user("a very long fig"), assistant(BLUE)]]
    rows.append([user("What?"), assistant("Well."), user("a pear"), assistant(RED)])
    if name in EDITING:
        rows.append([user("a fig"), assistant(BLUE), user("redder"), assistant(RED)])
    batch = collate([{"messages": row} for row in [*rows, rows[0]]])
    together = model.picture_log_probs(batch, [7] * (len(rows) + 1))
    alone = [model.picture_log_probs(collate([{"messages": row}]), [7]) for row in [*rows, rows[0]]]
    torch.testing.assert_close(together, torch.cat(alone), rtol=1e-4, atol=1e-4)
    _, slots = model.picture_losses(**batch)
    assert slots[0] == slots[2] == slots[-2]


@pytest.mark.parametrize(
    ("name", "objective"), sweep([(n, o) for n in DRAWING for o in ("dpo", "grpo")], ("janus_pro_hf", "grpo"))
)
def test_a_run_resumes_to_the_weights_of_an_unbroken_one(name, objective, run, interrupted):
    options, yaml = ("pairs.jsonl",), "max_steps: 4, save_steps: 2"
    if objective == "grpo":
        options = ("prompts.txt", "--reward", "judge", *SIZES.get(name, ()))
        yaml += f", {GROUPS}, beta: 0.1, num_iterations: 2" + ", num_inference_steps: 4" * (name == "bagel")
    options += ("--task", "draw", "--samples", 0, "--learning-rate", 1e-2)
    run(*options, model=name, yaml=yaml, output="unbroken")
    interrupted(*options, model=name, yaml=yaml, after=3)
    with pytest.raises(InputError, match=r"had (drawing|the data's)|for drawings"):
        run(*options, "--guidance", 2, "--resume", model=name, yaml=yaml)
    run(*options, "--resume", model=name, yaml=yaml)
    torch.testing.assert_close(saved(Path("out")), saved(Path("unbroken")), rtol=0, atol=0)
    assert objective == "dpo" or history("kl")[0] == 0 < history("kl")[-1]


@pytest.mark.parametrize(("reward", "error"), [("nothing", InputError), ("broken", ZeroDivisionError)])
def test_a_reward_without_a_number_stops_the_run_and_names_its_row(reward, error, run):
    options = ("--reward", f"rewards.py:{reward}", "--samples", 0, "--size", 32)
    with pytest.raises(error, match=f"{reward} .* row 2"):
        run("prompts.txt", *options, model="janus_pro_hf", yaml=f"max_steps: 1, {GROUPS}")


JUDGED = ("prompts.txt", "--reward", "judge")


@pytest.mark.parametrize(
    ("name", "options", "yaml", "message"),
    [
        ("smolvlm", JUDGED, "", "cannot draw"),
        ("smolvlm", ("pairs.jsonl", "--task", "draw"), "", "cannot draw"),
        ("chameleon_anole", (*JUDGED, "--size", 48), "", "Cannot draw 48x48"),
        ("janus_pro_hf", JUDGED, "noise_level: 0.7", "has no `noise_level`"),
        ("janus_pro_hf", (*JUDGED, "--image-guidance", 2), "", "has no `image_guidance_scale`"),
        ("janus_pro_hf", JUDGED, "temperature: 0", "temperature must be positive"),
        ("janus_pro_hf", ("edits.jsonl", "--reward", "judge"), "", "Row 1: .*edit"),
        ("janus_pro_hf", (*JUDGED, "--size", 4096), "", "exceed the model's context"),
        ("janus_pro_hf", (*JUDGED, "--parts", "vision"), "", "must include language or drawing"),
        ("bagel", ("pairs.jsonl", "--task", "draw", "--parts", "language"), "", "must include drawing"),
        ("bagel", ("texts.jsonl", "--reward", "judge"), "", "Row 1: .* needs a prompt to draw"),
        ("bagel", JUDGED, "noise_level: 0", "noise_level must be a positive"),
        ("bagel", JUDGED, "temperature: 0.5", "has no `temperature`"),
        ("bagel", JUDGED, "num_inference_steps: 2.5", "whole number"),
        ("bagel", JUDGED, "num_generations: 1", "at least 2"),
        ("bagel", JUDGED, "per_device_train_batch_size: 3, gradient_accumulation_steps: 1", "no whole groups"),
        ("bagel", JUDGED, "num_iterations: 2, save_steps: 3", "multiple of num_iterations"),
        ("bagel", JUDGED, "scale_rewards: rank", "'group' or 'batch'"),
        ("bagel", JUDGED, "loss_type: dapo", "no argument loss_type"),
        ("bagel", (*JUDGED, "--reward", "rewards.py:long"), "", "one kind"),
        ("bagel", (*JUDGED, "--reward-weight", 1, "--reward-weight", 2), "", "one number for each"),
        ("bagel", (*JUDGED, "--pack"), "", "`pack`"),
        ("bagel", (*JUDGED, "--feature-cache", "kept"), "", "`feature_cache`"),
        ("bagel", ("prompts.txt", "--task", "draw", "--reward", "rewards.py:long"), "", "takes `image`"),
        ("bagel", ("prompts.txt", "--task", "draw"), "", "`rewards`"),
        ("bagel", ("pairs.jsonl", "--task", "draw", "--reward", "judge"), "", "rejected answer"),
        ("bagel", ("pairs.jsonl", "--task", "draw"), "beta: 0", "beta must be a positive"),
        ("bagel", ("texts.jsonl", "--size", 32), "", "draws none"),
    ],
)
def test_mistakes_show_before_any_weight_is_read(name, options, yaml, message, run, monkeypatch):
    Path("edits.jsonl").write_text(json.dumps({"instruction": "bluer", "source": "red.png"}))
    Path("texts.jsonl").write_text(json.dumps({"prompt": "Hi", "completion": "Hello"}))
    monkeypatch.setattr(Checkpoint, "from_pretrained", lambda *_, **__: pytest.fail("The weights were read."))
    with pytest.raises(InputError, match=message):
        run(*options, model=name, yaml=yaml)


@pytest.mark.parametrize("name", ["janus_pro_hf", "chameleon_anole"])
def test_a_row_without_room_for_its_picture_is_named_beforehand(name, load):
    model, processor = load(name)
    prompt = "a long pear"
    length = DrawingRequest(prompt).inputs(processor)["input_ids"].shape[1] + model.picture_tokens()
    model.config.get_text_config().max_position_embeddings = length
    assert DrawingRequest(prompt).run(model, processor).tokens.numel() == model.picture_tokens()
    mm_models.evaluate([prompt], model=(model, processor), metrics=[red], count=1)
    model.config.get_text_config().max_position_embeddings -= 1
    with pytest.raises(InputError, match=r"Row 2: .* exceed the model's context"):
        mm_models.finetune(["a", prompt], "out", model=(model, processor), rewards=[red])
    with pytest.raises(InputError, match=r"Row 2: .* exceed the model's context"):
        mm_models.evaluate(["a", prompt], model=(model, processor), metrics=[red])
    assert not Path("out").exists()


def test_an_adapter_without_weights_that_draw_is_no_start(load):
    with_lora(load("bagel")[0], "language").save_pretrained("reader")
    with pytest.raises(InputError, match="adapts no weights that draw"):
        mm_models.finetune("prompts.txt", "out", model="reader", rewards=[red])


@pytest.mark.parametrize("name", sweep(EDITING, "bagel"))
def test_edits_learn_from_a_reward_that_sees_their_source(name, load):
    model, processor = load(name)
    seen = []

    def kept(image, images, prompt, row):
        seen.append((prompt, row["strength"], [source.size for source in images]))
        return red(image)

    rows = [{"instruction": "bluer", "source": Image.open("red.png"), "strength": 3}]
    arguments = {"max_steps": 2, "num_generations": 2, "gradient_accumulation_steps": 1}
    keywords = {"model": (model, cheap(processor)), "rewards": [kept, "judge"], "samples": 0}
    mm_models.finetune(rows, "out", arguments=arguments, batch_size=2, **keywords)
    assert seen == [("bluer", 3, [RED.size])] * 4 and all(0 < norm < math.inf for norm in history("grad_norm"))
