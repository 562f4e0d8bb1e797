"""Runs the manual's Python examples and the notebook, with tiny checkpoints in place of the published ones."""

import json
import re
import shlex
from pathlib import Path

import pytest
import typer

import mm_models
from mm_models.cli.main import app
from tests.conversations import TALL, WIDE
from tests.videos import write_video

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"(<!-- not run: .* -->\n)?```python\n((?s:.*?))```")
TEXTS = [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md")), *sorted(ROOT.glob("examples/*/README.md"))]
PAGES = [page for page in TEXTS if "```python" in page.read_text("utf-8")]
COMMAND = re.compile(r"^(?:[^`|\n]* )?(?:mm-models|-m mm_models) (.*)", re.MULTILINE)
NOTEBOOK = json.loads((ROOT / "examples" / "tutorial.ipynb").read_text("utf-8"))
STAND_INS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
    "HuggingFaceTB/SmolVLM2-256M-Video-Instruct": "smolvlm2",
    "deepseek-ai/Janus-Pro-1B": "janus_pro_hf",
    "facebook/chameleon-7b": "chameleon",
    "leloy/Anole-7b-v0.1-hf": "chameleon_anole",
    "ByteDance-Seed/BAGEL-7B-MoT": "bagel",
    "meta-llama/Llama-3.2-11B-Vision-Instruct": "mllama",
    "allenai/Molmo-7B-D-0924": "molmo_o",
}


@pytest.fixture
def users_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("photos").mkdir()
    for name, image in (("photo", WIDE), ("pear", TALL)):
        image.save(f"{name}.jpg")
        image.save(f"photos/{name}.jpg")
        Path(f"photos/{name}.txt").write_text(f"a {name}")
    write_video("clip.mp4")
    rows = [{"image": f"{name}.jpg", "question": "What is this?", "answer": f"A {name}."} for name in ("photo", "pear")]
    for split in ("train", "test"):
        Path(f"{split}.jsonl").write_text("\n".join(map(json.dumps, rows)))


def run_examples(examples, checkpoint, source):
    namespace = {}
    for code in examples:
        for published, name in STAND_INS.items():
            code = code.replace(published, str(checkpoint(name))) if published in code else code
        code = code.replace("longest_edge=512", "longest_edge=32")  # one tile of the stand-in
        code = re.sub("max_new_tokens=(2200|20_000)", "max_new_tokens=200", code)  # its pictures are small too
        exec(compile(code, source, "exec"), namespace)
    return namespace


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(checkpoint, users_files, page):
    examples = [code for skipped, code in EXAMPLE.findall(page.read_text("utf-8")) if not skipped]
    if not examples:
        pytest.skip("all of this page's examples need more than a test has")
    run_examples(examples, checkpoint, str(page))
    promised = re.findall(r'(?:\.save|save_pretrained)\("([^"]+)"', "".join(examples))
    assert [path for path in promised if not Path(path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_use_only_public_names(page):
    code = "".join(code for _, code in EXAMPLE.findall(page.read_text("utf-8")))
    assert set(re.findall(r"\bmm_models\.(\w+)", code)) <= set(mm_models.__all__)


def test_the_commands_parse():
    commands = typer.main.get_command(app).commands
    shown = set()
    for page in TEXTS:
        blocks = "".join(page.read_text("utf-8").split("```")[1::2]).replace("\\\n", "")
        for line in COMMAND.findall(blocks):
            name, *arguments = shlex.split(line.removesuffix("&"), comments=True)
            commands[name].make_context(name, arguments)
            shown.add(name)
    assert shown == set(commands)


@pytest.mark.slow
def test_the_notebook_runs(checkpoint, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cells = ["".join(cell["source"]) for cell in NOTEBOOK["cells"] if cell["cell_type"] == "code"]
    names = run_examples(cells, checkpoint, "tutorial.ipynb")
    assert names["run"].after["loss"] < names["run"].before["loss"]
    assert names["report"]._repr_html_().count("<img") == len(names["test"])
    assert (names["result"].new, names["result"].failed) == (len(names["pictures"]), 0)


def test_the_notebook_stores_no_output():
    assert [cell["id"] for cell in NOTEBOOK["cells"] if cell.get("outputs") or cell.get("execution_count")] == []
