"""Janus-Pro, Chameleon, BAGEL, Mllama, Molmo and SmolVLM for transformers. Importing the package registers them."""

from importlib import import_module

import lazy_loader

from .integrations.patching import Patches

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)  # the names are in __init__.pyi

# Registering imports torch, which takes seconds. A program that never imports transformers has no need of it.
Patches().after_import("transformers", lambda _: import_module(".hub.registration", __name__).register(), __name__)
