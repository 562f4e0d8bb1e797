"""Changes to other libraries that can be undone, and that wait until the library is imported."""

import copy
import logging
import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

logger = logging.getLogger(__name__)


class Patches(ExitStack):
    """`close()` undoes them."""

    def set_items(self, table: MutableMapping[Any, Any], entries: Mapping[Any, Any]) -> None:
        for key, value in entries.items():
            if key in table:
                self.callback(table.__setitem__, key, table[key])
            else:
                self.callback(table.pop, key, None)
            table[key] = value

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        if name in vars(owner):
            self.callback(setattr, owner, name, vars(owner)[name])
        else:  # it is inherited
            self.callback(delattr, owner, name)
        setattr(owner, name, value)

    def after_import(self, name: str, action: Callable[[ModuleType], None], package: str | None = None) -> None:
        """Act on a module now, or once someone imports it. Importing it ourselves would cost every program seconds.

        An action that imports from a `package` also waits until no module of that package is half imported.
        """
        watcher = ImportWatcher(name, action, package)
        if name in sys.modules:
            watcher.act()
        else:
            sys.meta_path.insert(0, watcher)
            self.callback(sys.meta_path.remove, watcher)


@dataclass(eq=False)
class ImportWatcher:
    name: str
    action: Callable[[ModuleType], None]
    package: str | None
    running: int = 0  # imports that it waits for
    has_acted: bool = False

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if self.has_acted or (name != self.name and name.partition(".")[0] != self.package):
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in later)), None)
        if spec and spec.loader:
            spec.loader = copy.copy(spec.loader)  # some loaders serve many modules
            spec.loader.exec_module = partial(self.execute, spec.loader.exec_module)
        return spec

    def execute(self, exec_module: Callable[[ModuleType], None], module: ModuleType) -> None:
        self.running += 1
        try:
            exec_module(module)
        finally:
            self.running -= 1
            if not self.running and not self.has_acted and self.name in sys.modules:
                self.act()

    def act(self) -> None:
        self.has_acted = True
        try:
            self.action(sys.modules[self.name])
        except (AttributeError, ImportError, KeyError) as error:  # a program that has no use for us must still run
            logger.warning(f"mm_models does not know this release of {self.name}, and cannot work with it: {error!r}")
