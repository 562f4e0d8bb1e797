"""Imports point one way, families do not know each other, and shared code does not know them."""

import ast
import inspect
import re
import subprocess
import sys
from collections import defaultdict
from functools import cache
from graphlib import TopologicalSorter
from pathlib import Path

import pytest
import typer

import mm_models
from mm_models.cli.main import app, flags_of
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
    ["engine", *NAMES],
    ["parallel", "hub", "data"],
    ["evaluation"],
    ["serving", "batch", "training"],
    ["cli"],
]
LEVEL = {package: level for level, packages in enumerate(LEVELS) for package in packages}
FILES = sorted(PACKAGE.glob("*/**/*.py"))
# Public despite their underscores: NamedTuple's, ctypes', the stages of a pipeline, and the suffix of token keys.
DOCUMENTED = {"_replace", "_asdict", "_fields", "_make", "_fields_", "_forward", "_sanitize_parameters"}
DOCUMENTED |= {"_token", "_token_id", "_repr_html_"}
OPTIONAL = ["peft", "trl", "datasets", "matplotlib", "bitsandbytes", "triton", "deepspeed", "pillow_heif", "skimage"]
OPTIONAL += ["pypdfium2", "ray", "av"]


def package_of(file):
    return file.relative_to(PACKAGE).parts[0].removesuffix(".py")


@cache
def nodes_of(file):
    return list(ast.walk(ast.parse(file.read_text(encoding="utf-8"))))


def imports_of(file):
    """Relative imports as paths, and the others as names."""
    for node in nodes_of(file):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom) and not node.module:
            yield from (file.parents[node.level - 1] / alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield file.parents[node.level - 1].joinpath(*node.module.split(".")) if node.level else node.module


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
                assert other in ("integrations", "errors"), (file, target)
            elif other != "integrations":
                assert LEVEL[other] <= LEVEL[own], (file, target)
            assert own == other or not {own, other} <= set(NAMES), (file, target)


def test_no_modules_import_each_other_in_a_circle():
    """Imports inside functions count too."""
    imported = {file: [it.with_suffix(".py") for it in imports_of(file) if isinstance(it, Path)] for file in FILES}
    TopologicalSorter(imported).prepare()  # its error names the circle


def test_no_class_name_is_used_twice():
    files = defaultdict(list)
    for file in FILES:
        for node in nodes_of(file):
            if isinstance(node, ast.ClassDef):
                files[node.name].append(str(file.relative_to(PACKAGE)))
    assert {name: found for name, found in files.items() if len(found) > 1} == {}


def test_only_the_commands_know_their_flags():
    flags = {flag for name in typer.main.get_group(app).commands for flag in flags_of(name).values()}
    assert "--model" in flags
    named = {
        str(file.relative_to(PACKAGE)): flags
        & set(re.findall(r"(?<![\w(-])--[a-z-]+", file.read_text(encoding="utf-8")))
        for file in FILES
        if package_of(file) != "cli"
    }
    assert {file: found for file, found in named.items() if found} == {}
    assert "from .cli" not in (PACKAGE / "__init__.pyi").read_text(encoding="utf-8")


def test_public_functions_describe_each_argument():
    """Under `Args`, or together with others in a sentence."""
    undescribed = {}
    for name in mm_models.__all__:
        function = getattr(mm_models, name)
        if inspect.isfunction(function):
            text = function.__doc__ or ""
            described = re.findall(r"[ *`](\w+)[:`]", text) if "Args:" in text else []
            undescribed[name] = [it for it in inspect.signature(function).parameters if it not in described]
    assert {name: arguments for name, arguments in undescribed.items() if arguments} == {}


def test_shared_code_never_asks_which_family_it_serves():
    for file in FILES:
        if package_of(file) not in (*NAMES, "hub", "cli"):
            assert not re.search(r"(model_type|\.family) *(==|!=|in )", file.read_text(encoding="utf-8")), file
            assert not any(isinstance(target, Path) and package_of(target) in NAMES for target in imports_of(file))


def private_names(source):
    """The names with a leading underscore that it reads, defines, imports, passes or quotes."""
    fields = {ast.Attribute: "attr", ast.FunctionDef: "name", ast.alias: "name", ast.ImportFrom: "module"}
    fields |= {ast.Name: "id", ast.keyword: "arg", ast.Constant: "value"}
    nodes = list(ast.walk(ast.parse(source)))
    tails = {part for node in nodes if isinstance(node, ast.JoinedStr) for part in node.values[1:]}  # f"{x}_proj"
    names = (getattr(node, fields[type(node)]) for node in nodes if type(node) in fields and node not in tails)
    paths = (name for name in names if isinstance(name, str) and re.fullmatch(r"[\w.]+", name))
    return {part for path in paths for part in path.split(".") if re.match(r"_[a-zA-Z]", part)} - DOCUMENTED


def test_private_names_of_other_libraries_stay_in_integrations():
    """Our own names have no underscore, so any that has one is foreign."""
    found = {file: private_names(file.read_text(encoding="utf-8")) for file in FILES}
    assert {file: names for file, names in found.items() if names and package_of(file) != "integrations"} == {}


@pytest.mark.parametrize(
    "source",
    [
        "model._hook",
        "getattr(model, '_hook')",
        "from torch import _hook",
        "from torch._hook import x",
        "import torch._hook",
        "class Model:\n    _hook = 1",
        "class Model:\n    def _hook(self): ...",
        "load(_hook=True)",
    ],
)
def test_a_private_name_is_found_however_it_is_used(source):
    assert private_names(source) == {"_hook"}


def test_every_package_has_its_place():
    page = (Path(__file__).parents[1] / "docs" / "contributing" / "architecture.md").read_text(encoding="utf-8")
    packages = {package_of(file) for file in FILES}
    assert packages == {*LEVEL, "integrations"} - {"errors"}
    assert [package for package in packages if f"`{package}`" not in page] == []


def test_the_api_reference_lists_the_public_names():
    reference = (Path(__file__).parents[1] / "docs" / "api.md").read_text(encoding="utf-8")
    assert [
        name for name in mm_models.__all__ if f"mm_models.{name}\n" not in reference and f"`{name}`" not in reference
    ] == []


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
    ("quantize", lambda: found.model(bits=4, job="fine-tune with LoRA")),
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
