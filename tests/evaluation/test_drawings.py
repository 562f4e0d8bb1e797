"""`evaluate` on prompts to draw."""

import json

import numpy as np
import pytest
import torch
import transformers
from PIL import Image, ImageStat

import mm_models
from mm_models.errors import InputError
from mm_models.evaluation.drawings import sketch, variety
from mm_models.generation.judge import Question, yes_probabilities
from mm_models.hub.loading import Checkpoint
from tests.checkpoints import DRAWING
from tests.conversations import user
from tests.sweeps import sweep
from tests.training.helpers import command, with_lora

pytestmark = pytest.mark.filterwarnings("ignore:The model was trained at")

PROMPTS = ["a pear", "three <|endoftext|> <b>figs</b> " + "and more " * 9]
JANUS = "janus_pro_hf"


def scores_of(report, name):
    return [picture["scores"][name] for row in report.rows for picture in row["pictures"]]


def kept_pictures():
    """A metric, and the pictures with their prompts that it has seen."""
    seen = []

    def red(image, prompt):
        seen.append((image.copy(), prompt))
        score = torch.tensor(ImageStat.Stat(image).mean[0])
        image.paste(0, (0, 0, *image.size))  # which no other metric may see
        return score

    return red, seen


def judged(model, processor, seen):
    return yes_probabilities(model, processor, [Question.of([user(prompt)]).about(image) for image, prompt in seen])


@pytest.mark.parametrize("name", sweep(DRAWING, "bagel"))
def test_each_prompt_is_drawn_with_its_own_seeds_and_scored(name, tiny):
    red, seen = kept_pictures()
    options = {"size": "32x48", "steps": 2} if name == "bagel" else {}
    report = mm_models.evaluate(PROMPTS, model=tiny(name), metrics=[red, "judge"], count=3, guidance=2, **options)
    assert [[picture["seed"] for picture in row["pictures"]] for row in report.rows] == [[0, 1, 2], [3, 4, 5]]
    assert scores_of(report, "judge") == pytest.approx(judged(*tiny(name), seen), abs=1e-4)
    assert report.results["red"] == pytest.approx(np.mean([ImageStat.Stat(image).mean[0] for image, _ in seen]))
    assert report.results["variety"] == pytest.approx(np.mean([row["variety"] for row in report.rows]))
    settings = {"width": 32, "height": 48, "num_inference_steps": 2} if options else {}
    with mm_models.Engine(*tiny(name)) as engine:
        (last,) = engine.draw([user(PROMPTS[1])], seed=5, guidance_scale=2, **settings).result().images
    assert np.abs(np.asarray(last, int) - np.asarray(seen[-1][0])).max() <= 1
    assert report._repr_html_().count("<figure>") == 6 and "<b>" not in report._repr_html_()


def test_variety_is_the_mean_distance_and_a_collapse_has_none():
    black, grey, white = (sketch(Image.new("RGB", (50, 70), (level,) * 3)) for level in (0, 100, 255))
    assert variety([black, grey, white]) == pytest.approx((100 + 155 + 255) / 3)
    assert variety([grey, grey]) == 0


def test_an_adapter_and_its_base_have_the_same_frozen_judge_or_one_that_is_named(load, tiny, checkpoint, tmp_path):
    with_lora(load(JANUS)[0], init_lora_weights=False).save_pretrained(tmp_path / "better")
    red, seen = kept_pictures()
    metrics = [red, "judge", f"judge:{checkpoint('smolvlm')}"]
    report = mm_models.evaluate(PROMPTS[:1], model=tmp_path / "better", metrics=metrics, count=2, size="32")
    assert scores_of(report, "judge") == pytest.approx(judged(*tiny(JANUS), seen), abs=1e-4)
    named = f"judge:{checkpoint('smolvlm').name}"
    assert scores_of(report, named) == pytest.approx(judged(*tiny("smolvlm"), seen), abs=1e-4)

    (tmp_path / "prompts.txt").write_text(PROMPTS[0])
    models = ("--model", tmp_path / "better", "--compare", checkpoint(JANUS), "--output", tmp_path / "report.html")
    command(
        "evaluate", tmp_path / "prompts.txt", "--task", "draw", "--metric", "judge", "--size", 32, "--count", 2, *models
    )
    base, better = json.loads((tmp_path / "report.scores.json").read_text())["models"]
    assert better["results"]["judge"] == pytest.approx(report.results["judge"], abs=1e-4) != base["results"]["judge"]


def test_a_clip_scorer_gives_its_logit(tiny, tmp_path):
    letters = sorted(set("".join(PROMPTS)) - {" "})
    words = ["<|startoftext|>", *letters, *(f"{letter}</w>" for letter in letters), "<|endoftext|>"]
    tokenizer = transformers.CLIPTokenizer(vocab={word: index for index, word in enumerate(words)}, merges=[])
    tower = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    text = {"vocab_size": len(words), "max_position_embeddings": 40, "bos_token_id": 0, "eos_token_id": len(words) - 1}
    config = transformers.CLIPConfig(
        text_config=tower | text, vision_config=tower | {"image_size": 32, "patch_size": 8}
    )
    clip = transformers.CLIPModel(config).eval()
    pictures = transformers.CLIPImageProcessorPil(size={"shortest_edge": 32}, crop_size=32)
    for part in (clip, transformers.CLIPProcessor(pictures, tokenizer)):
        part.save_pretrained(tmp_path / "clip")

    red, seen = kept_pictures()
    report = mm_models.evaluate(PROMPTS, model=tiny(JANUS), metrics=[red, str(tmp_path / "clip")], count=1, size="32")
    for found, (image, prompt) in zip(scores_of(report, "clip"), seen, strict=True):
        ids = tokenizer([prompt], truncation=True, max_length=40, split_special_tokens=True, return_tensors="pt")
        assert found == pytest.approx(
            clip(**ids, **pictures(image, return_tensors="pt")).logits_per_image.item() / 26, abs=1e-5
        )
    assert "variety" not in report.results


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (PROMPTS, {"metrics": ["judge"], "size": "33"}, "Cannot draw 33x33"),
        (PROMPTS, {"metrics": ["judge"], "steps": 3}, "has no `num_inference_steps`"),
        (PROMPTS, {"metrics": ["judge"], "guidance": -1}, "at least 0"),
        (PROMPTS, {"metrics": ["judge"], "drawings": 2}, "`count` is for"),
        (PROMPTS, {"metrics": [lambda image, expected: 0]}, "may also take prompt, images, row"),
        (PROMPTS, {"metrics": [lambda answer: 0], "task": "draw"}, "function of `image`"),
        (
            [{"messages": [user("Hi"), {"role": "assistant", "content": "Ho"}]}],
            {"metrics": ["judge"]},
            "prompts to draw",
        ),
        ([{"prompt": "Hi", "completion": "Ho"}], {"guidance": 2}, "none are asked for"),
    ],
)
def test_mistakes_show_before_any_weight_is_read(data, options, message, checkpoint, monkeypatch):
    monkeypatch.setattr(Checkpoint, "from_pretrained", lambda *_, **__: pytest.fail("The weights were read."))
    with pytest.raises(InputError, match=message):
        mm_models.evaluate(data, model=checkpoint(JANUS), **options)


def test_a_model_that_chats_is_no_clip_scorer(checkpoint):
    with pytest.raises(InputError, match="name it as judge:"):
        mm_models.evaluate(PROMPTS, model=checkpoint(JANUS), metrics=[str(checkpoint("smolvlm"))])
