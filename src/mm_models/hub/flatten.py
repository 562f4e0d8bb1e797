"""Our modules as siblings in one folder, which is the only layout that transformers' remote-code loader follows."""

import re
from importlib.resources import files
from importlib.util import resolve_name

PACKAGE = __name__.partition(".")[0]
RELATIVE_IMPORT = re.compile(r"^(?P<indent> *)from (?P<module>\.[\w.]+) import", re.MULTILINE)


def flatten(entry: str, source: str) -> dict[str, str]:
    """File name: text, for a module at the package's root and all that it imports, inside functions too."""
    flat: dict[str, str] = {}

    def add(module: str, text: str) -> None:
        def as_sibling(statement: re.Match[str]) -> str:
            imported = resolve_name(statement["module"], module.rpartition(".")[0])
            if f"{flat_name(imported)}.py" not in flat:
                add(imported, read_module(imported))
            return f"{statement['indent']}from .{flat_name(imported)} import"

        file = f"{flat_name(module)}.py"
        flat[file] = text  # claimed first, in case a module that it imports imports it back
        flat[file] = RELATIVE_IMPORT.sub(as_sibling, text)

    add(f"{PACKAGE}.{entry}", source)
    return flat


def flat_name(module: str) -> str:
    """layers/attend.py becomes layers__attend.py."""
    return "__".join(module.split(".")[1:])


def read_module(module: str) -> str:
    *folders, name = module.split(".")[1:]
    return files(PACKAGE).joinpath(*folders, f"{name}.py").read_text(encoding="utf-8")
