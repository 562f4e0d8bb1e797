"""Runs the manual's Python examples, page by page, with tiny checkpoints in place of the published ones."""

import json
import re
from pathlib import Path

import pytest

import mm_models
from tests.conversations import TALL, WIDE

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"(<!-- not run: .* -->\n)?```python\n((?s:.*?))```")
PAGES = [
    page for page in (ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))) if "```python" in page.read_text("utf-8")
]
STAND_INS = {
    "HuggingFaceTB/SmolVLM-256M-Instruct": "smolvlm",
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
    rows = [{"image": f"{name}.jpg", "question": "What is this?", "answer": f"A {name}."} for name in ("photo", "pear")]
    Path("train.jsonl").write_text("\n".join(map(json.dumps, rows)))


@pytest.mark.slow
@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_run(checkpoint, users_files, page):
    examples = [code for skipped, code in EXAMPLE.findall(page.read_text("utf-8")) if not skipped]
    if not examples:
        pytest.skip("all of this page's examples need more than a test has")
    namespace = {}
    for code in examples:
        for published, name in STAND_INS.items():
            code = code.replace(published, str(checkpoint(name))) if published in code else code
        code = code.replace("longest_edge=512", "longest_edge=32")  # one tile of the stand-in
        exec(compile(code, str(page), "exec"), namespace)
    promised = re.findall(r'(?:\.save|save_pretrained)\("([^"]+)"', "".join(examples))
    assert [path for path in promised if not Path(path).exists()] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.stem)
def test_the_examples_use_only_public_names(page):
    code = "".join(code for _, code in EXAMPLE.findall(page.read_text("utf-8")))
    assert set(re.findall(r"\bmm_models\.(\w+)", code)) <= set(mm_models.__all__)
