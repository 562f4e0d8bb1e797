import json
import re
from concurrent.futures import Future
from contextlib import nullcontext
from pathlib import Path

import datasets
import pandas as pd
import pytest
import torch

import mm_models
from mm_models import ConversationCollator, format_points, load_conversations, read_picture
from mm_models.engine.request import Answer
from mm_models.evaluation import predictions
from tests.checkpoints import DRAWING
from tests.conversations import WIDE
from tests.training.helpers import answer_with, command, write_data, write_rows


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize(("name", "batch_size"), [("smolvlm", 1), ("smolvlm", 2), ("molmo_o", 2), ("mllama", 2)])
def test_the_loss_is_the_mean_over_all_labels_in_any_batch(name, batch_size, checkpoint, tiny, tmp_path, capsys):
    data, (model, processor) = write_data(tmp_path), tiny(name)
    with torch.no_grad():
        expected = model(**ConversationCollator(processor)(list(load_conversations(data)))).loss.item()
    command("evaluate", data, "--model", checkpoint(name), "--batch-size", batch_size, "--max-new-tokens", 2)
    printed = re.search(r"3 rows: loss (\S+), exact match 0.0% \(0 of 3\)", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(expected, abs=1e-4)


def test_a_match_ignores_case_spacing_and_a_final_stop_only(checkpoint, tmp_path, capsys, monkeypatch):
    answers = ["a  PEAR", "Two figs, ripe.", "Plum."]
    answer_with(monkeypatch, answers)
    command("evaluate", write_data(tmp_path), "--model", checkpoint("smolvlm"))
    assert "66.7% (2 of 3)" in capsys.readouterr().out
    assert re.findall(r'<tr class="(\w*)"', (tmp_path / "evaluation.html").read_text()) == ["wrong", "right", "right"]


def test_the_report_keeps_text_as_text_and_none_is_overwritten_unasked(checkpoint, tmp_path):
    data = write_data(tmp_path)
    data.write_text(json.dumps({"image": "0.png", "question": "<script>梨?</script>", "answer": "<b>&"}))
    words = ["evaluate", data, "--model", checkpoint("smolvlm"), "--max-new-tokens", 2]
    command(*words)
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;梨?" in sheet and "&lt;b&gt;&amp;" in sheet and sheet.count("<img") == 1
    (tmp_path / "evaluation.html").write_text("mine")
    command(*words)
    with pytest.raises(ValueError, match="overwrite"):
        command(*words, "--output", "evaluation.html")
    assert (tmp_path / "evaluation.html").read_text() == "mine"
    assert (tmp_path / "evaluation-2.html").read_text(encoding="utf-8") == sheet


@pytest.mark.parametrize("name", [*DRAWING, "chameleon"])
def test_picture_answers_have_a_loss_and_are_drawn_if_there_is_a_decoder(name, checkpoint, tmp_path, capsys):
    data = write_data(tmp_path, questions=0, captions=3)
    draws = name != "chameleon"
    with nullcontext() if draws else pytest.warns(UserWarning, match="no VQ decoder"):
        command("evaluate", data, "--model", checkpoint(name), "--task", "draw", "--limit", 2, "--drawings", 1)
    printed = capsys.readouterr()
    assert re.search(r"2 rows: loss [\d.]+\n", printed.out)
    assert (tmp_path / "evaluation.html").read_text(encoding="utf-8").count("<img") == 2 + draws


def test_json_is_scored_by_field_for_two_models_with_the_worst_row_first(checkpoint, tmp_path, capsys, monkeypatch):
    rows = [{"question": "Read.", "answer": {"shop": shop, "total": 2}} for shop in ("A", "B")]
    answer_with(monkeypatch, ["No.", "No.", '{"total": 2, "shop": "A"}', '{"shop": "<i>", "total": 2}'])
    data = write_rows(tmp_path / "rows.jsonl", *rows)
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--compare", checkpoint("molmo_o"))
    printed = capsys.readouterr().out
    assert "100.0% (2 of 2), field accuracy 75.0% (3 of 4), JSON score 0.8333\n  field shop: 50.0%" in printed
    other, own = json.loads((tmp_path / "evaluation.scores.json").read_text())["models"]
    assert (other["model"], other["results"]["valid_json"]) == (checkpoint("molmo_o").name, 0)
    assert (own["results"]["field_accuracy.total"], own["rows"][1]["answer"]) == (1, '{"shop": "<i>", "total": 2}')
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert re.findall(r'<tr class="(\w+)"><td>(\d)', sheet) == [("wrong", "2"), ("right", "1")]
    assert re.findall("<mark>(.*?)</mark>", sheet) == ["shop: &quot;&lt;i&gt;&quot;"]


def test_a_point_one_pixel_off_is_right_and_is_marked_on_the_picture(checkpoint, tmp_path, capsys, monkeypatch):
    answer_with(monkeypatch, [format_points([(21, 10)], "cup", (80, 40))])
    data = write_rows(tmp_path / "rows.jsonl", {"label": "cup", "points": [[20, 10]]})
    command("evaluate", data, "--point-unit", "pixels", "--model", checkpoint("smolvlm"))
    assert "point precision 100.0% (1 of 1), point recall 100.0%" in capsys.readouterr().out
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    red, green, _ = read_picture(re.findall(r'src="(.*?)"', sheet)[-1]).getpixel((21, 10))
    assert '<tr class="right">' in sheet and red > 180 and green < 90


def test_rows_without_answers_are_judged_by_the_users_function(checkpoint, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def weight(answer, row):\n    return row['grams']")
    data = write_rows(tmp_path / "rows.jsonl", {"question": "Why?", "grams": 1}, {"question": "How?", "grams": 4})
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--metric", "mine.py:weight", "--max-new-tokens", 2)
    assert "2 rows: weight 2.5000\n  Answers cut at their limit: 2." in capsys.readouterr().out


def test_the_function_and_the_command_agree_and_only_the_command_writes(checkpoint, tiny, tmp_path, capsys):
    data = write_data(tmp_path)
    report = mm_models.evaluate(data, model=tiny("smolvlm"), max_new_tokens=4)
    assert not list(tmp_path.glob("*.html")) and not capsys.readouterr().out
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--max-new-tokens", 4)
    (saved,) = json.loads(Path("evaluation.scores.json").read_text())["models"]
    assert saved["rows"] == report.rows and saved["results"] == pytest.approx(report.results)


@pytest.mark.parametrize("container", [list, pd.DataFrame, datasets.Dataset.from_list])
@pytest.mark.parametrize("picture", [{}, {"image": WIDE}], ids=["text", "picture"])
def test_data_in_memory_is_scored_by_a_plain_function(container, picture, tiny):
    def weight(answer, images, row):
        return row["grams"] + 10 * len(images)

    data = container([{"question": "What?", "answer": "A pear.", "grams": grams, **picture} for grams in (1, 4)])
    report = mm_models.evaluate(data, model=tiny("smolvlm"), metrics=["anls", weight], max_new_tokens=2)
    assert report.results["weight"] == 2.5 + 10 * len(picture) and report.results["anls"] == 0
    assert report._repr_html_().count("<img") == 2 * len(picture)


def test_one_engine_answers_all_rows_in_order_and_each_picture_is_encoded_once(load, tmp_path, monkeypatch):
    model, processor = load("smolvlm")
    data, engines, tiles = write_data(tmp_path, questions=20), [], []
    model.model.vision_model.register_forward_hook(lambda _, __, output: tiles.append(1))

    def small_engine(*pair):
        engines.append(mm_models.Engine(*pair, max_batch_size=2, max_num_batched_tokens=8))  # a few tiles at a time
        return engines[-1]

    monkeypatch.setattr(predictions, "Engine", small_engine)
    report = mm_models.evaluate(data, model=(model.train(), processor), batch_size=1, max_new_tokens=3)
    assert (len(engines), len(tiles), model.training) == (1, 20, True)
    with mm_models.Engine(model, processor) as engine:
        answers = engine.map((row["messages"][:-1] for row in load_conversations(data)), max_new_tokens=3)
        assert [row["answer"] for row in report.rows] == [answer.text.strip() for answer in answers]


def test_the_answers_scored_are_the_engines_greedy_ones_under_the_checkpoints_settings(load, tmp_path):
    model, processor = load("smolvlm")
    data = write_data(tmp_path, questions=1)
    plain = mm_models.evaluate(data, model=(model, processor), max_new_tokens=12).rows[0]["answer"]
    model.generation_config.update(do_sample=True, repetition_penalty=0.01)
    scored = mm_models.evaluate(data, model=(model, processor), max_new_tokens=12).rows[0]["answer"]
    with mm_models.Engine(model, processor) as engine:
        answer = engine.submit(load_conversations(data)[0]["messages"][:-1], temperature=0, max_new_tokens=12).result()
    assert plain != scored == answer.text.strip()


@pytest.mark.parametrize("fields", [2, 150])
def test_the_default_limit_holds_a_right_answer_in_any_layout(fields, tiny, tmp_path, monkeypatch):
    expected = {"items": [{"n": number} for number in range(fields)]}
    right = f"```json\n{json.dumps(expected, indent=4)}\n```"

    def submit(engine, messages, max_new_tokens, **_):
        tokenizer, future = engine.processor.tokenizer, Future()
        ids = tokenizer.encode(right, add_special_tokens=False)
        reason = "stop" if len(ids) < max_new_tokens else "length"
        future.set_result(Answer(tokenizer.decode(ids[:max_new_tokens]), reason, 1, 1))
        return future

    monkeypatch.setattr(mm_models.Engine, "submit", submit)
    data = write_rows(tmp_path / "rows.jsonl", {"question": "Read.", "answer": expected})
    report = mm_models.evaluate(data, model=tiny("smolvlm"))
    assert (report.results["exact_match"], report.rows[0]["finish_reason"], report.cut_answers) == (1, "stop", 0)

    report = mm_models.evaluate(data, model=tiny("smolvlm"), max_new_tokens=5)
    assert (report.rows[0]["finish_reason"], report.cut_answers) == ("length", 1)
    assert '<tr class="cut">' in report._repr_html_() and "cut at their limit: 1" in str(report)


def test_a_report_names_no_folder(checkpoint, tmp_path):
    name, data = checkpoint("smolvlm"), write_data(tmp_path, questions=1)
    report = mm_models.evaluate(data, model=name, compare=name, max_new_tokens=1, output="new/report.html")
    texts = [Path("new/report.html").read_text(), Path("new/report.scores.json").read_text(), report._repr_html_()]
    assert not any(folder.name in text for text in texts for folder in (tmp_path, name.parent))
    assert f"{name.name} (compared) and {name.name} on data.jsonl" in texts[0]
    assert report.compared.rows == report.rows and report.compared.compared is None


def test_a_picture_outside_the_datas_folder_needs_its_folder_named(tiny, tmp_path):
    for folder in ("data", "private"):
        Path(folder).mkdir()
    WIDE.save("private/passport.png")
    Path("data/rows.jsonl").write_text('{"image": "../private/passport.png", "question": "Who?", "answer": "Me."}')
    with pytest.raises(ValueError, match="image_root"):
        mm_models.evaluate("data/rows.jsonl", model=tiny("smolvlm"), output="report.html")
    assert not Path("report.html").exists()


def test_a_folder_is_scored_on_its_test_split(tiny):
    Path("data").mkdir()
    for split in ("train", "test"):
        write_rows(Path(f"data/{split}.jsonl"), {"question": "Which?", "answer": split})

    def scored(**options):
        report = mm_models.evaluate("data", model=tiny("smolvlm"), max_new_tokens=1, **options)
        return [row["expected"] for row in report.rows]

    assert (scored(), scored(split="train")) == (["test"], ["train"])


@pytest.mark.parametrize("option", [{"limit": 0}, {"max_new_tokens": 0}, {"dtype": "float16"}, {"revision": "main"}])
def test_an_option_that_cannot_be_honoured_is_refused(option, tiny, tmp_path):
    with pytest.raises(ValueError, match=f"`{next(iter(option))}`"):
        mm_models.evaluate(write_data(tmp_path), model=tiny("smolvlm"), **option)
