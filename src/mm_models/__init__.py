"""Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM for transformers. Importing the package registers them."""

import sys
from importlib import import_module
from pathlib import Path

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi


def _is_the_command() -> bool:
    """While `python -m` imports a package, the program is called "-m", and its name precedes the arguments."""
    program = sys.orig_argv[-len(sys.argv)] if sys.argv[:1] == ["-m"] else "".join(sys.argv[:1])
    return program == __name__ or Path(program).stem == "mm-models"


# Registering imports torch, which takes seconds. The commands find their classes without the Auto classes.
if not _is_the_command():
    import_module(".hub.registration", __name__).register()
