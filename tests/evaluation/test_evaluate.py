import json
import re

import datasets
import pytest
import torch

from mm_models import ConversationCollator, format_points, load_conversations, read_picture
from tests.checkpoints import DRAWING
from tests.training.helpers import answer_with, command, write_data, write_rows


@pytest.fixture(autouse=True)
def own_folder(tmp_path, monkeypatch):
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("batch_size", [1, 2])
def test_the_loss_is_the_mean_over_all_labels_whatever_the_batch(batch_size, checkpoint, tiny, tmp_path, capsys):
    data, (model, processor) = write_data(tmp_path), tiny("smolvlm")
    with torch.no_grad():
        expected = model(**ConversationCollator(processor)(list(load_conversations(data)))).loss.item()
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--batch-size", batch_size, "--device", "cpu")
    printed = re.search(r"3 rows: loss (\S+), exact match 0.0% \(0 of 3\)", capsys.readouterr().out)
    assert float(printed[1]) == pytest.approx(expected, abs=1e-4)


def test_a_match_ignores_case_spacing_and_a_final_stop_only(checkpoint, tmp_path, capsys, monkeypatch):
    answers = ["a  PEAR", "Two figs, ripe.", "Plum."]
    answer_with(monkeypatch, answers)
    command("evaluate", write_data(tmp_path), "--model", checkpoint("smolvlm"))
    assert "66.7% (2 of 3)" in capsys.readouterr().out
    assert re.findall(r'<tr class="(\w*)"', (tmp_path / "evaluation.html").read_text()) == ["wrong", "right", "right"]


def test_the_sheet_keeps_text_as_text_and_no_sheet_is_overwritten_unasked(checkpoint, tmp_path):
    data = write_data(tmp_path)
    data.write_text(json.dumps({"image": "0.png", "question": "<script>梨?</script>", "answer": "<b>&"}))
    words = ["evaluate", data, "--model", checkpoint("smolvlm")]
    command(*words)
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert "&lt;script&gt;梨?" in sheet and "&lt;b&gt;&amp;" in sheet and sheet.count("<img") == 1
    (tmp_path / "evaluation.html").write_text("mine")
    command(*words)
    with pytest.raises(ValueError, match="--overwrite"):
        command(*words, "--output", "evaluation.html")
    assert (tmp_path / "evaluation.html").read_text() == "mine"
    assert (tmp_path / "evaluation-2.html").read_text(encoding="utf-8") == sheet


@pytest.mark.parametrize("name", [*DRAWING, "chameleon"])
def test_picture_answers_have_a_loss_and_are_drawn_if_there_is_a_decoder(name, checkpoint, tmp_path, capsys):
    data = write_data(tmp_path, questions=0, captions=3)
    command("evaluate", data, "--model", checkpoint(name), "--task", "draw", "--limit", 2, "--drawings", 1)
    printed, draws = capsys.readouterr(), name != "chameleon"
    assert re.search(r"2 rows: loss [\d.]+\n", printed.out)
    assert (tmp_path / "evaluation.html").read_text(encoding="utf-8").count("<img") == 2 + draws
    assert ("no VQ decoder" in printed.err) != draws


def test_json_is_scored_by_field_for_two_models_with_the_worst_row_first(checkpoint, tmp_path, capsys, monkeypatch):
    rows = [{"question": "Read.", "answer": {"shop": shop, "total": 2}} for shop in ("A", "B")]
    answer_with(monkeypatch, ["No.", "No.", '{"total": 2, "shop": "A"}', '{"shop": "<i>", "total": 2}'])
    data = write_rows(tmp_path / "rows.jsonl", *rows)
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--compare", checkpoint("molmo_o"))
    assert "valid JSON 100.0% (2 of 2), field accuracy 75.0% (3 of 4)\n  field shop: 50.0%" in capsys.readouterr().out
    other, own = json.loads((tmp_path / "evaluation.scores.json").read_text())["models"]
    assert (other["model"], other["results"]["valid_json"]) == (str(checkpoint("molmo_o")), 0)
    assert (own["results"]["field_accuracy.total"], own["rows"][1]["answer"]) == (1, '{"shop": "<i>", "total": 2}')
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    assert re.findall(r'<tr class="(\w+)"><td>(\d)', sheet) == [("wrong", "2"), ("right", "1")]
    assert re.findall("<mark>(.*?)</mark>", sheet) == ["shop: &quot;&lt;i&gt;&quot;"]


def test_a_point_one_pixel_off_is_right_and_is_marked_on_the_picture(checkpoint, tmp_path, capsys, monkeypatch):
    answer_with(monkeypatch, [format_points([(21, 10)], "cup", (80, 40))])
    data = write_rows(tmp_path / "rows.jsonl", {"label": "cup", "points": [[20, 10]]})
    command("evaluate", data, "--model", checkpoint("smolvlm"))
    assert "point precision 100.0% (1 of 1), point recall 100.0%" in capsys.readouterr().out
    sheet = (tmp_path / "evaluation.html").read_text(encoding="utf-8")
    red, green, _ = read_picture(re.findall(r'src="(.*?)"', sheet)[-1]).getpixel((21, 10))
    assert '<tr class="right">' in sheet and red > 180 and green < 90


def test_rows_without_answers_are_judged_by_the_users_function(checkpoint, tmp_path, capsys):
    (tmp_path / "mine.py").write_text("def weight(answer, row):\n    return row['grams']")
    data = write_rows(tmp_path / "rows.jsonl", {"question": "Why?", "grams": 1}, {"question": "How?", "grams": 4})
    command("evaluate", data, "--model", checkpoint("smolvlm"), "--metric", "mine.py:weight", "--max-new-tokens", 2)
    assert "2 rows: weight 2.5000\n  Answers cut at their limit: 2." in capsys.readouterr().out
