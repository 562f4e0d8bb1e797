import io
import sys
from unittest.mock import Mock

import pytest
from PIL import Image

from mm_models import Chat
from mm_models.cli.answering import answering_processor
from mm_models.cli.main import main
from mm_models.generation.native_step import NativeStep
from mm_models.hub.loading import Checkpoint
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, WIDE, user

SHORT = ["--max-new-tokens", "5", "--temperature", "0"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """arguments -> (exit code or error line, what was printed), in a folder that holds `my photo.png`."""
    monkeypatch.chdir(tmp_path)
    WIDE.save("my photo.png")

    def run(*arguments, typed=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_info:
            main()
        return exit_info.value.code, capsys.readouterr().out

    return run


@pytest.mark.parametrize("name", FAMILIES)
def test_ask_prints_the_answer_alone(run, checkpoint, tiny, name):
    wanted = Chat(*tiny(name)).ask("What?", WIDE, max_new_tokens=5, do_sample=False)
    assert run("ask", "What?", "my photo.png", "--model", checkpoint(name), "--device", "cpu", *SHORT) == (
        0,
        wanted + "\n",
    )


@pytest.mark.parametrize(
    "flags", [["--bits", "4"], ["--bits", "8"], ["--dtype", "bfloat16"], ["--longest-edge", "32"]], ids=str
)
def test_ask_takes_its_loading_flags(run, checkpoint, flags):
    code, printed = run("ask", "What?", "my photo.png", "--model", checkpoint("mllama"), *SHORT, *flags)
    assert code == 0 and printed.strip()


def test_chat_takes_pictures_in_any_turn_and_survives_a_mistake(run, checkpoint, tiny):
    chat = Chat(*tiny("mllama"), max_new_tokens=5, do_sample=False)
    first, second = chat.ask("Hello"), chat.ask("What?", WIDE)
    typed = "Hello\n/image absent.png\n/image my photo.png\n\nWhat?\n/reset\nHello\n"
    assert run("chat", "--model", checkpoint("mllama"), "--device", "cpu", *SHORT, typed=typed) == (
        0,
        f"{first}\n{second}\n{first}\n",
    )


def test_point_prints_pixels_and_marks_them(run, checkpoint, monkeypatch):
    monkeypatch.setattr(Chat, "ask", lambda *_, **__: '<point x="50.0" y="10.0" alt="cup">cup</point>')
    assert run("point", "the cup", "my photo.png", "--model", checkpoint("molmo_o"), "--output", "out.png") == (
        0,
        "65.0\t7.0\tcup\n",
    )
    assert Image.open("out.png").getpixel((65, 7)) != WIDE.getpixel((65, 7))


@pytest.mark.parametrize(
    ("name", "arguments", "complaint"),
    [
        ("smolvlm", ["ask", "What?", "absent.png"], "absent.png"),
        ("smolvlm", ["ask", "What?", "--think"], "no think mode"),
        ("smolvlm", ["ask", "word " * 1000], "context is 2048"),
        ("smolvlm", ["ask", "What?", "--device", "gpu"], "no device 'gpu'"),
        ("smolvlm", ["ask", "What?", "--bits", "3"], "4 or 8 bits"),
    ],
)
def test_a_mistake_gives_one_line(run, checkpoint, name, arguments, complaint):
    line, printed = run(*arguments, "--model", checkpoint(name))
    assert complaint in line and "\n" not in line and not printed


def test_on_a_cpu_a_small_picture_is_not_enlarged_unless_asked(checkpoint, capsys):
    found, small = Checkpoint.find(checkpoint("smolvlm")), [user(WIDE.resize((30, 20)), "What?")]

    def tiles(longest_edge, device):
        processor = answering_processor(found, longest_edge, device)
        return processor.apply_chat_template(small, **ENCODE)["pixel_values"].shape[1], capsys.readouterr().err

    count, said = tiles(None, "cpu")
    assert count == 1 and "not enlarged" in said
    assert tiles(64, "cpu") == tiles(None, "cuda") == (5, "")


def test_ask_shows_the_towers_progress_and_decodes_natively(run, checkpoint, monkeypatch):
    bars, bits = [], set()
    monkeypatch.setattr("mm_models.cli.answering.tqdm", lambda **options: bars.append(Mock(**options)) or bars[-1])
    record = NativeStep.linears
    monkeypatch.setattr(
        NativeStep, "linears", lambda step, x, *layers: bits.add(layers[0].packed.bits) or record(step, x, *layers)
    )
    assert run("ask", "What?", "my photo.png", "--model", checkpoint("smolvlm"), "--bits", "8", *SHORT)[0] == 0
    assert [(bar.total, bar.update.call_count, bar.close.called) for bar in bars] == [(2, 2, True)]
    assert bits == {8}
