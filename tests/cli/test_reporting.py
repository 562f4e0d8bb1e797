import errno
import json
import logging
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch
import typer
from huggingface_hub.utils import httpx
from hypothesis import given
from hypothesis import strategies as st

from mm_models.cli.main import app, flags_of
from mm_models.cli.reporting import explanation, one_line
from mm_models.errors import InputError
from mm_models.hub.loading import Checkpoint
from tests.processes import command

FINETUNE = flags_of("finetune")


@pytest.mark.parametrize(
    ("command", "message", "shown"),
    [
        ("finetune", "Row 1: `max_length=64` leaves none.", "Row 1: --max-length 64 leaves none."),
        ("finetune", "Set `split`, or (`image_root`).", "Set --split, or (--image-root)."),
        ("finetune", 'Pass `point_unit="percent"`.', "Pass --point-unit percent."),
        ("finetune", 'Use `columns={"image": ...}` or `columns`', "Use --column image=... or --column"),
        ("finetune", '`columns={"videos": None}` `columns={"a": "b"}`', "--column videos= --column a=b"),
        ("draw", "`num_inference_steps` must be 1, as `think=True`", "--steps must be 1, as --think"),
        ("ask", "The authors' `temperature` is '1'", "The authors' --temperature is '1'"),
        ("ask", "Row 1: `max_length=64`; `split`", None),
        ("finetune", "split=train/part  0.csv has the columns image_root, max_length.", None),
        ("finetune", "The row's 'Set `split` now', /data/`split`/a.png and `split`.png", None),
        ("ask", "a\n\x1b[2Jb", r"a \x1b[2Jb"),
    ],
)
def test_keywords_become_the_running_commands_flags(command, message, shown):
    assert one_line(message, flags_of(command)) == (shown or message)


@given(st.lists(st.sampled_from(["`split`", "`max_length=3`", "image_root", "'", '"', "\\", " ", "a"])).map("".join))
def test_quoted_text_is_never_rewritten(text):
    assert one_line(f"Got {text!r}. Set `split`.", FINETUNE) == f"Got {text!r}. Set --split."


@pytest.mark.parametrize("name", typer.main.get_group(app).commands)
def test_an_option_with_one_value_is_refused_twice(name):
    options = [option for option in typer.main.get_group(app).commands[name].params if option.opts[0].startswith("--")]
    single = [option.opts[0] for option in options if not option.multiple and not option.is_flag]
    assert single
    for flag in single:
        with pytest.raises(SystemExit, match=f"^Error: {flag}[/a-z-]* can be given only once"):
            command(name, flag, "A", f"{flag}=B")


def test_a_flag_and_its_opposite_are_refused_together():
    with pytest.raises(SystemExit, match="--private/--public can be given only once"):
        command("export", "model", "folder", "--private", "--public")


@pytest.mark.slow
def test_help_imports_no_torch():
    program = f"""
import runpy, sys
for words in {[[], *([name] for name in typer.main.get_group(app).commands)]}:
    sys.argv = ["mm-models", *words, "--help"]
    try:
        runpy.run_module("mm_models", run_name="__main__")
    except SystemExit as ended:
        assert ended.code == 0
assert not {{"torch", "transformers"}} & sys.modules.keys()
"""
    assert subprocess.check_output([sys.executable, "-c", program], text=True).count("Usage: ") == 11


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
def test_the_command_names_flags_in_errors_warnings_and_the_log(monkeypatch, capsys):
    def find(*_):
        warnings.warn("Set `longest_edge`.", stacklevel=1)
        logging.getLogger("mm_models.data").info("Read a\x1b.csv. Set `dtype`.")
        raise InputError("Lower `max_new_tokens`,\n  please.")

    monkeypatch.setattr(Checkpoint, "find", find)
    with pytest.raises(SystemExit, match=r"^Error: Lower --max-new-tokens, please\.$"):
        command("ask", "Hi")
    assert capsys.readouterr() == ("", "Warning: Set --longest-edge.\nRead a\\x1b.csv. Set --dtype.\n")
    assert not logging.getLogger("mm_models").handlers
