import io
import sys
from pathlib import Path

import pytest
from PIL import Image

from mm_models import Chat
from mm_models.cli.main import main
from tests.checkpoints import FAMILIES
from tests.conversations import ENCODE, SMALL, WIDE, user

SHORT = ["--max-new-tokens", "5", "--temperature", "0"]


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """arguments -> (exit code or error line, what was printed), in a folder that holds `my photo.png`.

    `run.said` is then what went to stderr.
    """
    monkeypatch.chdir(tmp_path)
    WIDE.save("my photo.png")

    def run(*arguments, typed=""):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["mm-models", *map(str, arguments)])
        monkeypatch.setattr(sys, "stdin", io.StringIO(typed))
        with pytest.raises(SystemExit) as exit_info:
            main()
        printed, run.said = capsys.readouterr()
        return exit_info.value.code, printed

    return run


@pytest.fixture
def chats(monkeypatch):
    """Each `Chat` that a command makes."""
    made, reset = [], Chat.reset
    monkeypatch.setattr(Chat, "reset", lambda chat: made.append(chat) or reset(chat))
    return made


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


def test_chat_draws_into_new_files_and_says_what_bagel_needs_for_it(run, checkpoint, chats):
    SMALL.save("drawn-1.png")
    typed = "/draw\n/draw a pear\n/draw in red\n"
    assert run("chat", "--model", checkpoint("janus_pro_hf"), typed=typed) == (0, "drawn-2.png\ndrawn-3.png\n")
    assert Image.open("drawn-3.png").tobytes() == chats[0].messages[3]["content"][0]["image"].tobytes()
    assert Image.open("drawn-1.png").size == SMALL.size
    assert run("chat", "--model", checkpoint("bagel"), typed=typed) == (0, "")
    assert "--drawing-weights" in run.said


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
        ("smolvlm", ["ask", "What?", "--tensor-parallel", "2", "--bits", "8"], "--tensor-parallel cannot be combined"),
        ("smolvlm", ["ask", "What?", "--revision", "main"], "--revision chooses"),
        ("smolvlm", ["chat", "--revision", "main"], "--revision chooses"),
        ("smolvlm", ["point", "it", "my photo.png", "--revision", "main"], "--revision chooses"),
    ],
)
def test_a_mistake_gives_one_line(run, checkpoint, name, arguments, complaint):
    line, printed = run(*arguments, "--model", checkpoint(name))
    assert complaint in line and "\n" not in line and not printed


def test_ask_shows_the_model_what_python_does(run, checkpoint, tiny, chats):
    """A small picture is enlarged as the checkpoint says, on a CPU too."""
    WIDE.resize((30, 20)).save("small.png")
    assert run("ask", "What?", "small.png", "--model", checkpoint("smolvlm"), "--device", "cpu", *SHORT)[0] == 0
    assert [chat.processor.settings for chat in chats] == [tiny("smolvlm")[1].settings]
    inputs = chats[0].processor.apply_chat_template([user(Image.open("small.png"), "What?")], **ENCODE)
    assert inputs["pixel_values"].shape[1] == 5


@pytest.mark.parametrize("words", [["ask", "What?"], ["chat"], ["point", "the cup", "my photo.png"]], ids=str)
def test_a_cut_answer_is_named_as_cut(run, checkpoint, words):
    assert run(*words, "--model", checkpoint("molmo_o"), "--max-new-tokens", 3, typed="What?\n")[0] == 0
    assert "The answer was cut after 3 tokens. Raise --max-new-tokens.\n" in run.said


def test_an_answer_that_fills_the_context_does_not_blame_the_limit(run, checkpoint):
    assert run("ask", "a" * 2020, "--model", checkpoint("smolvlm"), "--temperature", 0)[0] == 0
    assert "The model's context is full" in run.said


def test_json_is_whole_or_an_error(run, checkpoint):
    Path("schema.json").write_text('{"enum": ["a pear"]}', encoding="utf-16")
    words = ["ask", "What?", "--model", checkpoint("smolvlm"), "--json-schema", "schema.json"]
    assert run(*words) == (0, '"a pear"\n')
    assert "cut" not in run.said
    assert "before its JSON was whole" in run(*words, "--max-new-tokens", 3)[0]


def test_eight_bits_on_a_cpu_are_the_native_kernels(run, checkpoint, chats):
    assert run("ask", "What?", "--model", checkpoint("smolvlm"), "--device", "cpu", "--bits", "8", *SHORT)[0] == 0
    assert chats[0].model.lm_head.packed.bits == 8


def test_an_interrupted_turn_keeps_its_picture_for_the_next(run, checkpoint, chats, monkeypatch):
    pieces = Chat.pieces

    def interrupt_once(*_):
        monkeypatch.setattr(Chat, "pieces", pieces)
        raise KeyboardInterrupt

    monkeypatch.setattr(Chat, "pieces", interrupt_once)
    assert run("chat", "my photo.png", "--model", checkpoint("smolvlm"), *SHORT, typed="Who?\nWhat?\nWhy?\n")[0] == 0
    questions = [[part["type"] for part in turn["content"]] for turn in chats[0].messages[::2]]
    assert questions == [["image", "text"], ["text"]]
