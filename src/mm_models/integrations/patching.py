"""Changes to other libraries that can be undone, and that wait until the library is imported."""

import sys
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from contextlib import ExitStack
from importlib.machinery import ModuleSpec, PathFinder
from types import ModuleType
from typing import Any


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

    def after_import(self, submodule: str, action: Callable[[ModuleType], None]) -> None:
        """Act on a module now, or once someone imports it. Importing it ourselves would cost every program seconds."""
        if submodule in sys.modules:
            action(sys.modules[submodule])
        else:
            sys.meta_path.insert(0, watcher := ImportWatcher(submodule, action))
            self.callback(sys.meta_path.remove, watcher)


class ImportWatcher:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action

    def find_spec(self, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        if name != self.name or (spec := PathFinder.find_spec(name, path, target)) is None:
            return None
        loader: Any = spec.loader  # one is made for each module
        execute = loader.exec_module

        def execute_and_act(module: ModuleType) -> None:
            execute(module)
            self.action(module)

        loader.exec_module = execute_and_act
        return spec
