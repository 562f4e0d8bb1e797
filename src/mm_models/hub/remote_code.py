"""The code of an export, and the config keys that name it.

Our modules become siblings in one folder, the only layout that transformers' loader follows. Everything is reached
through one entry module: with several, transformers would load several unequal copies of a class.
"""

import json
import re
from importlib.resources import files
from importlib.util import resolve_name
from typing import Any

from .chat_pipeline import ChatPipeline
from .exported import ExportedProcessor
from .families import Family
from .pipelines import ImageToImage, ImageToText, TextToImage
from .registration import FULL_MODEL_CLASSES

ENTRY = "modeling_mm_models"
PACKAGE = __name__.partition(".")[0]
RELATIVE_IMPORT = re.compile(r"^(?P<indent> *)from (?P<module>\.[\w.]+) import", re.MULTILINE)

TEMPLATE = '''"""{family} for transformers, copied from mm_models. This code is under the Apache License 2.0."""

from transformers import GenerationMixin

{imports}

{config}.remote_code = {keys}


# transformers saves a remote class together with the module that defines it, so these are defined here.
class {base}(Library{base}):
    config_class = {config}


class {model}(Library{model}, GenerationMixin):
    config_class = {config}


class {processor}(ExportedProcessor, Library{processor}):
    pass
'''


def pipelines_of(family: Family, draws: bool) -> dict[str, type]:
    pipelines: dict[str, type] = {"image-to-text": ImageToText, "image-text-to-text": ChatPipeline}
    if draws:
        pipelines["text-to-image"] = TextToImage
    if draws and family.processor.can_edit:
        pipelines["image-to-image"] = ImageToImage
    return pipelines


def reference(exported: type) -> str:
    return f"{ENTRY}.{exported.__name__}"


def config_keys(family: Family, config: type, draws: bool) -> dict[str, Any]:
    classes = {"AutoConfig": config, "AutoModel": family.model.base_class, "AutoProcessor": family.processor}
    classes |= {auto_class.__name__: family.model for auto_class in FULL_MODEL_CLASSES}
    return {
        "auto_map": {auto_class: reference(ours) for auto_class, ours in classes.items()},
        "custom_pipelines": {
            task: {"impl": reference(pipeline), "pt": ["AutoModelForImageTextToText"]}
            for task, pipeline in pipelines_of(family, draws).items()
        },
    }


def entry_source(family: Family, config: type, draws: bool) -> str:
    """Its imports are written as if it lay at the package's root."""
    subclassed = {"base": family.model.base_class, "model": family.model, "processor": family.processor}
    imports = [
        *map(import_line, [config, ExportedProcessor, *pipelines_of(family, draws).values()]),
        *(f"{import_line(ours)} as Library{ours.__name__}" for ours in subclassed.values()),
    ]
    return TEMPLATE.format(
        family=family.processor.family,
        imports="\n".join(sorted(imports)),
        config=config.__name__,
        keys=json.dumps(config_keys(family, config, draws), indent=4),
        **{role: ours.__name__ for role, ours in subclassed.items()},
    )


def import_line(ours: type) -> str:
    return f"from {ours.__module__.removeprefix(PACKAGE)} import {ours.__name__}"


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
