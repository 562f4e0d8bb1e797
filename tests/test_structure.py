"""Imports point one way, families do not know each other, and shared code does not know them."""

import ast
import re
import subprocess
import sys
from pathlib import Path

import pytest

import mm_models
from mm_models.hub.families import FAMILIES

PACKAGE = Path(mm_models.__file__).parent
NAMES = [family.name for family in FAMILIES]
LEVELS = [
    ["errors"],
    ["kernels"],
    ["layers"],
    ["processing", "checkpoints"],
    ["core"],
    ["generation"],
    NAMES,
    ["serving", "training", "parallel", "hub", "data"],
    ["cli"],
]
LEVEL = {package: level for level, packages in enumerate(LEVELS) for package in packages}
FILES = sorted(PACKAGE.glob("*/**/*.py"))
OPTIONAL = ["peft", "trl", "datasets", "matplotlib", "bitsandbytes", "triton", "deepspeed", "pillow_heif", "skimage"]


def package_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


def imports_of(file):
    """Relative imports as paths, and the others as names."""
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield file.parents[node.level - 1].joinpath(*(node.module or "").split(".")) if node.level else node.module


def test_imports_name_a_module_and_point_one_way():
    for file in FILES:
        for target in imports_of(file):
            if isinstance(target, str):
                # No model of transformers is used, so that they stay independent references. Its tables are.
                assert not re.match(r"mm_models|transformers\.models\.(?!auto\b)", target), file
                continue
            assert target.with_suffix(".py").is_file(), (file, target)
            own, other = package_of(file), package_of(target)
            if own == "integrations":
                assert other not in NAMES, (file, target)
            elif other != "integrations":
                assert LEVEL[other] <= LEVEL[own], (file, target)
            assert own == other or not {own, other} <= set(NAMES), (file, target)


def test_shared_code_never_asks_which_family_it_serves():
    for file in FILES:
        if package_of(file) not in (*NAMES, "hub", "cli"):
            assert not re.search(r"(model_type|\.family) *(==|!=|in )", file.read_text(encoding="utf-8")), file
            assert not any(isinstance(target, Path) and package_of(target) in NAMES for target in imports_of(file))


def test_the_api_reference_lists_the_public_names():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [name for name in mm_models.__all__ if f"`{name}" not in reference] == []


@pytest.mark.slow
def test_the_base_dependencies_suffice_and_each_extra_is_named(checkpoint, tmp_path):
    program = f"""
import sys
sys.modules.update(dict.fromkeys({OPTIONAL}))
import pytest, mm_models
from mm_models.cli.main import main
from mm_models.hub.loading import Checkpoint
found = Checkpoint.find({str(checkpoint("smolvlm"))!r})
for extra, feature in [
    ("train", lambda: mm_models.lora_config(found.model())),
    ("train", lambda: mm_models.load_conversations("rows.jsonl")),
    ("quantize", lambda: found.model(bits=4)),
    ("triton", lambda: found.model(attn_implementation="triton")),
    ("deepspeed", lambda: mm_models.tensor_parallel(found.name)),
]:
    with pytest.raises(ImportError, match=f"'{{extra}}' extra"):
        feature()
sys.argv[1:] = ["ask", "Hi", "--model", found.name, "--max-new-tokens", "3"]
main()
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert run.stdout.strip()
