import json
import re

import datasets
import pytest
import torch

from mm_models import ConversationCollator, load_conversations
from tests.checkpoints import DRAWING
from tests.training.helpers import command, write_data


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
    monkeypatch.setattr("mm_models.training.evaluation.decode_answers", lambda *_: answers)
    command("evaluate", write_data(tmp_path), "--model", checkpoint("smolvlm"))
    assert "66.7% (2 of 3)" in capsys.readouterr().out
    assert re.findall(r'<tr class="(\w*)"', (tmp_path / "evaluation.html").read_text()) == ["right", "wrong", "right"]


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
