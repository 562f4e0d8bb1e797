import base64
import json
import re
import shutil
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image, PngImagePlugin

import mm_models
from mm_models.cli.main import main
from mm_models.generation import png_record
from mm_models.generation.drawing_request import DrawingRequest
from mm_models.generation.png_record import DrawingRecord, SourceImage, read_record, save_png
from mm_models.processing.messages import user_message
from tests.checkpoints import DRAWING
from tests.conversations import TALL, WIDE
from tests.hub.mock_hub import mock_hub
from tests.judging import CASES, ranked
from tests.sweeps import sweep

STORED = Path(__file__).parent / "drawn"  # by commit c89624b
ENCODE = {"add_generation_prompt": True, "tokenize": True, "return_dict": True, "return_tensors": "pt"}


@pytest.fixture
def draw(monkeypatch, capsys, tmp_path):
    """arguments -> (exit code or error line, what was printed), in a folder that holds `my photo.png`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(png_record, "folder_notes", lambda: tmp_path / "notes")
    WIDE.save("my photo.png")

    def draw(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", "draw", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return draw


@pytest.fixture
def bagel(checkpoint):
    return ["--model", checkpoint("bagel"), "--steps", "2"]


def difference(first, second):
    """The largest one, in levels. A batch may round differently from a single picture."""
    first, second = (np.asarray(Image.open(file), int) for file in (first, second))
    return np.abs(first - second).max()


@pytest.mark.parametrize("name", DRAWING)
def test_draw_saves_each_picture_and_a_sheet(draw, checkpoint, name):
    common = ["a pear", "--model", checkpoint(name), *(["--steps", "2"] if name == "bagel" else [])]
    assert draw(*common, "--output", "new/sheet.png", "--count", "3", "--seed", "5")[0] == 0
    assert draw(*common, "--output", "one.png", "--seed", "6") == (0, "one.png (seed 6)\n")
    assert difference("one.png", "new/sheet-2.png") <= 1
    second, sheet = map(Image.open, ("new/sheet-2.png", "new/sheet.png"))
    assert sheet.crop((sheet.width - second.width, 0, sheet.width, second.height)).tobytes() == second.tobytes()
    assert read_record(Path("new/sheet-2.png")) == read_record(Path("one.png"))


@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("janus_pro_hf", False)))
def test_best_of_keeps_the_judges_favourite_among_the_pictures_of_count(draw, checkpoint, tiny, name, edits):
    common = ["a pear", "--model", checkpoint(name), "--seed", 5, *["--image", "my photo.png"] * edits]
    common += ["--steps", 2, "--size", 80] * (name == "bagel")
    draw(*common, "--count", 3, "--output", "all.png")
    best, *_ = ranked(tiny(name), [*[WIDE] * edits, "a pear"], [Image.open(f"all-{n}.png") for n in (1, 2, 3)], 5)
    printed = draw(*common, "--best-of", 3, "--output", "best.png")[1]
    seed, score = re.fullmatch(r"best.png \(seed (\d+), score ([\d.]+)\)\n", printed).groups()
    best.assert_is(Image.open("best.png"), int(seed), float(score))
    assert read_record(Path("best.png")) == read_record(Path(f"all-{best.seed - 4}.png"))


@pytest.mark.exhaustive
def test_like_repeats_the_best_few_and_their_sheet_and_can_add_best_of(draw, checkpoint):
    common = ["a pear", "--model", checkpoint("janus_pro_hf"), "--seed", 5]
    assert draw(*common, "--best-of", 1, "--output", "one.png") == (0, "one.png (seed 5)\n")
    printed = draw("--like", "one.png", "--best-of", 4, "--count", 2, "--output", "sheet.png")[1]
    (first, high), (second, low) = re.findall(r"seed (\d+), score ([\d.]+)", printed)
    assert float(high) >= float(low) and first != second and {first, second} != {"5", "6"}
    assert draw("--like", "sheet-2.png", "--output", "alone.png") == (0, f"alone.png (seed {second})\n")
    assert difference("sheet-2.png", "alone.png") <= 1
    assert draw("--like", "sheet.png", "--output", "again.png")[0] == 0
    assert difference("sheet-2.png", "again-2.png") == 0 and read_record(Path("again.png")).best_of == 4


def test_best_of_is_refused_before_the_weights_load(draw, checkpoint, monkeypatch):
    monkeypatch.delattr("mm_models.hub.drawing.sharded_model")
    common = ["--model", checkpoint("janus_pro_hf"), "--output", "out.png", "--best-of", 2]
    assert "--best-of must be at least the 3" in draw("a pear", *common, "--count", 3)[0]
    monkeypatch.setattr("mm_models.generation.judge.QUESTION", "long " * 50_000)
    assert "context" in draw("a pear", *common)[0]


def test_draw_edits_at_the_size_asked_for(draw, bagel):
    edit = ["--image", "my photo.png", "--size", "96x80", "--guidance", "2"]
    assert draw("redder", *bagel, "--output", "out.jpg", *edit)[0] == 0
    assert (Image.open("out.jpg").format, Image.open("out.jpg").size) == ("JPEG", (96, 80))


def test_draw_attaches_a_decoder_and_like_does_so_again(draw, checkpoint):
    decoder = ["--vq-decoder", checkpoint("chameleon_anole")]
    assert draw("a pear", "--model", checkpoint("chameleon"), "--output", "out.png", *decoder)[0] == 0
    assert Image.open("out.png").size == (64, 64)
    assert draw("--like", "out.png", "--output", "again.png")[0] == 0
    assert difference("out.png", "again.png") == 0


@pytest.mark.parametrize("name", DRAWING)
def test_like_repeats_a_drawing_from_another_directory(draw, checkpoint, monkeypatch, name):
    shutil.copytree(checkpoint(name), "my model")
    options = ["--guidance", "2.5", "--dtype", "bfloat16", *(["--steps", "2"] if name == "bagel" else [])]
    assert draw('une poire "mûre" 梨\n', "--model", "my model", "--output", "new/first.PNG", *options)[0] == 0
    monkeypatch.chdir("new")
    assert draw("--like", "first.PNG", "--output", "again.png")[0] == 0
    assert Path("first.PNG").read_bytes() == Path("again.png").read_bytes()


def test_options_override_the_record_and_leave_the_rest(draw, bagel):
    kept = ["--size", "96x80", "--seed", "3"]
    assert draw("a pear", *bagel, *kept, "--guidance", "2", "--bits", "8", "--output", "first.png")[0] == 0
    changes = ["a plum", "--guidance", "0", "--dtype", "float32"]
    assert draw(*changes, "--like", "first.png", "--output", "changed.png")[0] == 0
    assert draw(*changes, *bagel, *kept, "--output", "direct.png")[0] == 0
    assert difference("changed.png", "direct.png") == 0 < difference("changed.png", "first.png")
    assert draw("--like", "first.png", "--seed", "0", "--output", "zero.png") == (0, "zero.png (seed 0)\n")


def test_a_recorded_switch_can_be_turned_off(draw, checkpoint):
    save_png(WIDE, Path("first.png"), DrawingRecord(str(checkpoint("bagel")), "a pear", 1, {"think": True}))
    other = ["--like", "first.png", "--model", checkpoint("janus_pro_hf"), "--output", "out.png"]
    assert "no think mode" in draw(*other)[0]
    assert draw(*other, "--no-think")[0] == 0


def test_each_edit_of_a_sheet_repeats_alone_and_so_does_the_sheet(draw, bagel):
    assert draw("redder", *bagel, "--image", "my photo.png", "--count", "2", "--output", "sheet.png")[0] == 0
    assert draw("--like", "sheet-2.png", "--output", "alone.png")[0] == 0
    assert difference("sheet-2.png", "alone.png") <= 1
    assert draw("--like", "sheet.png", "--output", "again.png")[0] == 0
    assert difference("sheet.png", "again.png") == 0


def test_a_source_that_changed_or_moved_must_be_named_again(draw, bagel):
    assert draw("redder", *bagel, "--image", "my photo.png", "--output", "edit.png")[0] == 0
    again = ["--like", "edit.png", "--output", "again.png"]
    Path("my photo.png").rename("moved.png")
    assert "is not here" in draw(*again)[0]
    TALL.save("my photo.png")
    assert "has changed" in draw(*again)[0]
    assert draw(*again, "--image", "moved.png")[0] == 0
    assert difference("edit.png", "again.png") == 0


def test_a_png_names_no_folder_and_draws_again_wherever_it_is_moved(draw, bagel, checkpoint, tmp_path):
    Path("secret").mkdir()
    source = Path("my photo.png").rename(tmp_path / "secret" / "photo.png")
    assert draw("redder", *bagel, "--image", source, "--count", "2", "--output", "edit.png")[0] == 0
    for file in ("edit.png", "edit-1.png"):
        text = Image.open(file).info["mm_models"]
        assert not {"secret", tmp_path.name, checkpoint("bagel").parent.name} & set(re.split(r'[/"]', text))
        assert '"/' not in text and ".." not in text
    Path("edit-1.png").rename("secret/moved.png")
    assert draw("--like", "secret/moved.png", "--output", "again.png")[0] == 0
    assert difference("secret/moved.png", "again.png") <= 1

    shutil.rmtree("notes")  # as on another machine
    again = ["--like", "again.png", "--output", "elsewhere.png"]
    assert "Pass --image" in draw(*again)[0]
    assert "Pass --model" in draw(*again, "--image", source)[0]
    assert draw(*again, "--image", source, "--model", checkpoint("bagel"))[0] == 0
    assert difference("again.png", "elsewhere.png") == 0


@pytest.mark.parametrize("name", DRAWING)
def test_a_png_of_the_previous_release_draws_again(draw, checkpoint, name):
    """Each is the second picture of a sheet. BAGEL's is an edit, whose record holds the source's absolute path."""
    stored = STORED / f"{name}.png"
    source = ["--image", "my photo.png"] if name == "bagel" else []
    assert draw("--like", stored, "--model", checkpoint(name), *source, "--output", "again.png")[0] == 0
    assert difference(stored, "again.png") <= 1


def test_absolute_paths_in_an_earlier_record_are_followed_and_not_copied(draw, checkpoint, tmp_path):
    fields = json.loads(Image.open(STORED / "bagel.png").info["mm_models"])
    fields["model"] = str(checkpoint("bagel"))
    fields["sources"][0]["path"] = str(tmp_path / "my photo.png")
    chunks = PngImagePlugin.PngInfo()
    chunks.add_text("mm_models", json.dumps(fields))
    WIDE.save("earlier.png", pnginfo=chunks)
    assert draw("--like", "earlier.png", "--output", "again.png")[0] == 0
    assert difference(STORED / "bagel.png", "again.png") <= 1
    assert '"/' not in Image.open("again.png").info["mm_models"]


def test_a_request_gives_the_same_pictures_with_and_without_an_engine(load):
    model, processor = load("bagel")
    request = DrawingRequest("redder", [WIDE], seed=3, count=2, settings={"num_inference_steps": 2})
    with mm_models.Engine(model, processor) as engine:
        drawn = [future.result().latents for future in request.submit(engine)]
    torch.testing.assert_close(request.run(model, processor).latents, torch.cat(drawn), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("counts", [{"count": 2}, {"best_of": 2}])
@pytest.mark.parametrize(("name", "edits"), sweep(CASES, ("bagel", True)))
def test_a_requests_progress_runs_once_from_start_to_end(tiny, name, edits, counts):
    settings = {"num_inference_steps": 2, "height": 80, "width": 80} if name == "bagel" else {}
    request, steps = DrawingRequest("a pear", [WIDE] * edits, settings=settings, **counts), []
    with mm_models.Engine(*tiny(name)) as engine:
        request.submit(engine, on_progress=lambda *step: steps.append(step))
    assert len(steps) > 1 and steps == [(done, len(steps)) for done in range(1, len(steps) + 1)]


def test_a_url_is_neither_recorded_nor_opened(draw, bagel):
    url = "data:image/png;base64," + base64.b64encode(Path("my photo.png").read_bytes()).decode()
    assert draw("redder", *bagel, "--image", url, "--output", "edit.png")[0] == 0
    record = read_record(Path("edit.png"))
    assert record.sources == (SourceImage.of(WIDE),)
    save_png(WIDE, Path("edit.png"), replace(record, sources=[SourceImage.of(WIDE, url)]))
    assert "is not here" in draw("--like", "edit.png", "--output", "again.png")[0]


@pytest.mark.parametrize(
    ("changes", "complaint"),
    [
        ({"model": "foreign"}, "is a 'custom' model"),
        ({"vq_decoder": "vqgan.ckpt"}, "Pass that option again"),
        ({"vq_decoder": "foreign"}, "Pass that option again"),
        ({"dtype": "load"}, "no dtype 'load'"),
        ({"settings": {"trust_remote_code": True}}, "'trust_remote_code' is unknown"),
    ],
)
def test_a_record_can_name_only_our_models_and_settings(draw, checkpoint, changes, complaint):
    Path("foreign").mkdir()
    Path("foreign/config.json").write_text('{"model_type": "custom", "auto_map": {"AutoConfig": "code.Config"}}')
    Path("foreign/code.py").write_text("open('ran', 'w')")
    torch.save({}, "vqgan.ckpt")
    save_png(WIDE, Path("theirs.png"), replace(DrawingRecord(str(checkpoint("chameleon")), "a pear", 1), **changes))
    assert complaint in draw("--like", "theirs.png", "--output", "out.png")[0]
    assert not Path("ran").exists() and not Path("out.png").exists()


def test_a_record_is_enough_to_repeat_the_drawing_in_python(draw, bagel, load):
    assert draw("a pear", *bagel, "--guidance", "2", "--device", "cpu", "--output", "out.png")[0] == 0
    record, (model, processor) = read_record(Path("out.png")), load("bagel")
    mm_models.optimize(model)  # as the command does on a CPU. The plain layers add in another order
    inputs = processor.apply_chat_template([user_message(record.prompt, [])], generation_mode="image", **ENCODE)
    drawn = model.generate_images(**inputs, **record.settings, generator=torch.Generator().manual_seed(record.seed))
    assert drawn.images[0].tobytes() == Image.open("out.png").tobytes()


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("smolvlm", ["a pear", "--output", "out.png"], "cannot draw"),
        ("chameleon", ["a pear", "--output", "out.png"], "--vq-decoder"),
        ("janus_pro_hf", ["red", "--output", "out.png", "--image", "my photo.png"], "cannot edit"),
        ("janus_pro_hf", ["a pear", "--output", "out.png", "--steps", "3"], "no --steps"),
        ("janus_pro_hf", ["a pear", "--output", "out.png", "--step-cache"], "no --step-cache"),
        ("janus_pro_hf", ["a pear", "--output", "out.png", "--size", "big"], "--size"),
        ("janus_pro_hf", ["a pear", "--output", "out.png", "--size", "100"], "multiples of 16"),
        ("chameleon", ["a pear", "--output", "out.png", "--vq-decoder", "absent.ckpt"], "absent.ckpt"),
        ("janus_pro_hf", ["a pear", "--output", "out.txt"], "extension"),
        ("janus_pro_hf", ["a pear", "--output", "my photo.png"], "--overwrite"),
        ("janus_pro_hf", ["--output", "out.png"], "Say what to draw"),
        ("janus_pro_hf", ["--output", "out.png", "--like", "my photo.png"], "does not say what drew it"),
        ("janus_pro_hf", ["--output", "out.png", "--like", "absent.png"], "absent.png"),
    ],
)
def test_a_mistake_gives_one_line(draw, checkpoint, name, arguments, complaint):
    line, printed = draw(*arguments, "--model", checkpoint(name))
    assert complaint in line and "\n" not in line and not printed


def test_like_loads_the_commit_that_drew(draw, checkpoint, tmp_path):
    like = ["--like", "a.png", "--output", "again.png", "--overwrite"]
    with mock_hub(tmp_path / "home") as hub:
        repository = hub.publish("lab/model", checkpoint("janus_pro_hf"))
        first = repository.sha
        assert not draw("a pear", "--model", "lab/model", "--output", "a.png")[0]
        repository.change({"config.json": b"broken"})
        for revision in ([], ["--revision", first]):
            assert not draw(*like, *revision)[0] and Path("again.png").read_bytes() == Path("a.png").read_bytes()
        assert "not valid JSON" in draw(*like, "--revision", "main")[0]
    record = read_record(Path("a.png"))
    assert (record.model, record.revision) == ("lab/model", first)
    assert not draw(*like, "--model", checkpoint("janus_pro_hf"))[0]
    assert read_record(Path("again.png")).revision is None
