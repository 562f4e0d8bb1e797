from contextlib import ExitStack
from pathlib import Path
from threading import Event, current_thread, main_thread

import numpy as np
import pytest
from PIL import Image

from mm_models import Engine, run_batch
from mm_models.errors import InputError
from mm_models.generation.png_record import read_record
from tests.batch.helpers import column, counts, table
from tests.checkpoints import DRAWING, EDITING
from tests.conversations import SMALL
from tests.data.helpers import write_rows
from tests.judging import CASES, ranked
from tests.processes import PATIENCE
from tests.sweeps import sweep

QUICK = {"bagel": {"size": "32", "steps": 2}}


@pytest.fixture
def draw(photos, checkpoint):
    def draw(data, name="janus_pro_hf", **keywords):
        return run_batch(data, "drawn", **({"model": checkpoint(name)} | QUICK.get(name, {}) | keywords))

    return draw


def drawings():
    return {file.name: file.read_bytes() for file in Path("drawn").glob("*.png")}


def assert_draw_repeats(command, file):
    assert command("draw", "--like", file, "--output", "again.png", "--overwrite").code == 0
    difference = np.asarray(Image.open(file), int) - np.asarray(Image.open("again.png"), int)
    assert np.abs(difference).max() <= 1  # a batch adds in another order


@pytest.mark.parametrize("name", sweep(DRAWING, "janus_pro_hf"))
def test_a_file_of_prompts_draws_what_draw_does(draw, command, name):
    Path("prompts.txt").write_text("a pear\n\n" + "long " * 50_000 + "\na ripe fig\na pear\n")
    assert counts(draw("prompts.txt", name, seed=5, max_batch_size=2)) == (3, 0, 1)
    assert column("drawn/drawings.jsonl", "drawing") == ["000001.png", None, "000003.png", "000004.png"]
    records = [read_record(file) for file in sorted(Path("drawn").glob("*.png"))]
    assert [(record.prompt, record.seed) for record in records] == [("a pear", 5), ("a ripe fig", 7), ("a pear", 8)]
    for file in ("drawn/000001.png", "drawn/000004.png"):
        assert_draw_repeats(command, file)


@pytest.mark.parametrize("name", sweep(EDITING, "bagel"))
def test_a_folder_is_edited(draw, command, name):
    assert draw("photos", name, prompt="Make it red").new == 3
    assert table("drawn/drawings.jsonl")[0] == {"image": "a.png", "drawing": "000001.png", "error": None}
    assert_draw_repeats(command, "drawn/000002.png")
    assert not any(bytes(Path.cwd()) in content for content in drawings().values())


@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("janus_pro_hf", False)))
def test_best_of_keeps_each_rows_favourite_among_seeds_of_its_own(draw, tiny, name, edits):
    row = {"prompt": "a pear", "score": "mine"} | ({"image": SMALL} if edits else {})
    draw([row] * 6, name, seed=5, model=tiny(name))
    alone = [Image.open(file).convert("RGB") for file in sorted(Path("drawn").glob("*.png"))]
    Path("drawn").rename("alone")
    draw([row] * 2, name, seed=5, model=tiny(name), best_of=3)
    for start, found in zip((0, 3), table("drawn/drawings.jsonl"), strict=True):
        best, *_ = ranked(tiny(name), [*[SMALL] * edits, "a pear"], alone[start : start + 3], 5 + start)
        best.assert_is(Image.open(file := Path("drawn", found["drawing"])), int(found["seed"]), float(found["score"]))
        assert read_record(file) == read_record(Path(f"alone/{best.seed - 4:06}.png"))
        assert found["input_score"] == "mine"


def test_a_run_resumes_only_with_its_best_of(draw, command, checkpoint):
    Path("prompts.txt").write_text("a pear\na fig\n")
    words = ["batch", "prompts.txt", "--model", checkpoint("janus_pro_hf"), "--best-of", 2, "--output"]
    assert "--best-of is for drawing" in command(*words, "answers.csv").code
    assert command(*words, "drawn").code == 0
    before = table("drawn/drawings.jsonl")
    for other in (None, 1, 3):
        with pytest.raises(InputError, match="had `best_of` 2"):
            draw("prompts.txt", best_of=other)
    Path("drawn/000002.png").unlink()
    assert counts(draw("prompts.txt", best_of=2)) == (1, 1, 0)
    assert table("drawn/drawings.jsonl") == [before[0], pytest.approx(before[1], abs=1e-3)]


def test_a_drawing_records_the_commit_of_a_hub_model(draw, hub):
    hub("janus_pro_hf", "a" * 40)
    draw([{"prompt": "a pear"}], model="tiny/janus_pro_hf")
    assert read_record(Path("drawn/000001.png")).revision == "a" * 40


def test_drawings_are_submitted_together(draw, tiny, monkeypatch):
    model, processor = tiny("janus_pro_hf")
    submitted, all_in, original = [], Event(), Engine.draw

    def watched(*arguments, **options):
        submitted.append(original(*arguments, **options))
        if len(submitted) == 3:
            all_in.set()
        return submitted[-1]

    def hold(*_):
        if current_thread() is not main_thread():  # on which the engine tries the model before it takes requests
            assert all_in.wait(PATIENCE)

    monkeypatch.setattr(Engine, "draw", watched)
    with ExitStack() as hooks:
        for module in model.modules():
            hooks.enter_context(module.register_forward_pre_hook(hold))
        assert draw([{"prompt": "a pear"}] * 3, model=(model, processor)).new == 3
    assert len(set(drawings().values())) == 3


def test_a_second_run_draws_what_is_missing_and_replaces_nothing(draw):
    write_rows(Path("rows.csv"), [{"text": text} for text in ("a pear", "a fig", "a plum")])
    draw("rows.csv")
    before = drawings()
    Path("drawn/000002.png").unlink()
    write_rows(Path("rows.csv"), [{"text": text} for text in ("a lime", "a pear", "a fig")])
    assert counts(draw("rows.csv")) == (2, 2, 0)
    assert column("drawn/drawings.jsonl", "drawing") == ["000004.png", "000001.png", "000002.png", "000003.png"]
    assert drawings().keys() > before.keys() and read_record(Path("drawn/000002.png")).seed == 1
    assert all(drawings()[name] == before[name] for name in ("000001.png", "000003.png"))
    with pytest.raises(InputError, match="had `guidance_scale` None"):
        draw("rows.csv", guidance=2)
    assert draw("rows.csv", overwrite=True).new == 3 and read_record(Path("drawn/000001.png")).prompt == "a lime"


def test_the_edit_of_a_picture_that_changed_stays(draw):
    draw("photos", "bagel", prompt="Make it red")
    before = drawings()
    SMALL.save("photos/a.png")
    assert counts(draw("photos", "bagel", prompt="Make it red")) == (0, 2, 1) and drawings() == before
    assert "changed since 000001.png" in table("drawn/drawings.jsonl")[0]["error"]


def test_mistakes(draw, monkeypatch):
    monkeypatch.delattr("mm_models.hub.loading.Checkpoint.inference_model")
    Path("prompts.txt").write_text("a pear")
    for data, keywords, complaint in [
        ("prompts.txt", {"name": "smolvlm"}, "cannot draw. Janus-Pro"),
        ("prompts.txt", {"steps": 3}, "no `num_inference_steps`"),
        ("prompts.txt", {"vq_decoder": "vqgan.ckpt"}, "is for Chameleon"),
        ("prompts.txt", {"best_of": 0}, "best_of must be a whole number"),
        ("photos", {}, "No row can be drawn into the folder drawn"),
    ]:
        with pytest.raises(InputError, match=complaint):
            draw(data, **keywords)
    assert not Path("drawn").exists()
    Path("photos").rename("drawn")
    with pytest.raises(InputError, match="drawn exists"):
        draw("prompts.txt")
