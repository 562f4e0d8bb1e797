import errno
import json
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub.utils import httpx

from mm_models.cli.main import flags_of, main
from mm_models.cli.reporting import explanation, one_line


@pytest.mark.parametrize(
    ("command", "message", "shown"),
    [
        ("finetune", "Row 1: max_length=64 leaves none.", "Row 1: --max-length 64 leaves none."),
        ("finetune", "Set `split`, or image_root.", "Set --split, or --image-root."),
        ("finetune", 'Pass point_unit="percent".', "Pass --point-unit percent."),
        ("finetune", 'Use columns={"image": ...} or `columns`', "Use --column image=... or --column"),
        ("finetune", 'columns={"videos": None} columns={"a": "b"}', "--column videos= --column a=b"),
        ("draw", "num_inference_steps must be 1, as think=True", "--steps must be 1, as --think"),
        ("ask", "temperature must be positive", "--temperature must be positive"),
        ("ask", "Row 1: max_length=64; `split`", None),
        ("finetune", "The row's 'max_length', /max_length/image_root.png and image_root.png: no split.", None),
        ("ask", "a\n\x1b[2Jb", r"a \x1b[2Jb"),
    ],
)
def test_keywords_become_the_running_commands_flags(command, message, shown):
    assert one_line(message, flags_of(command)) == (shown or message)


def test_a_cell_of_base64_is_shortened():
    assert len(one_line("QUJD" * 100_000, {})) < 250


def test_a_full_disk_a_cut_download_and_deep_json_are_explained_but_a_bug_is_not():
    wrapped = RuntimeError("Generation failed")
    wrapped.__cause__ = OSError(errno.ENOSPC, "No space left on device")
    assert "disk seems full" in explanation(wrapped)
    assert "cut off" in explanation(httpx.RemoteProtocolError("peer closed connection"))
    with pytest.raises(RecursionError) as deep:
        json.loads("[" * 1_000_000)
    assert "nested too deeply" in explanation(deep.value)
    assert explanation(ValueError("shapes differ")) is None


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs a device that is always full")
def test_torchs_own_words_for_a_full_disk():
    with pytest.raises((RuntimeError, OSError)) as error:
        torch.save(torch.zeros(100_000), "/dev/full")
    assert "disk seems full" in explanation(error.value)


@pytest.mark.filterwarnings("default")
def test_the_command_names_flags_in_errors_and_warnings(checkpoint, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    Path("rows.csv").write_bytes("photo,question,answer\npear.jpg,What?,Café\n".encode("cp1252"))
    monkeypatch.setattr(sys, "argv", ["mm-models", "evaluate", "rows.csv", "--model", str(checkpoint("smolvlm"))])
    with pytest.raises(SystemExit, match=r"^Error: rows\.csv, row 1 .* with --column image=\.\.\.\.$"):
        main()
    assert "Warning: rows.csv is not UTF-8" in (printed := capsys.readouterr().err) and "set --encoding." in printed
