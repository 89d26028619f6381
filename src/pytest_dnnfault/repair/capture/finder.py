"""An import hook that hands the user's modules to a function, instead of running their plain code."""

import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import ModuleSpec, SourceFileLoader
from types import ModuleType

from .libraries import is_users

# Runs a module that has just been created. It gets the module and its file.
Execute = Callable[[ModuleType, str], None]


@contextmanager
def executing_imports(execute: Execute) -> Iterator[None]:
    """In the block, `execute` runs each of the user's modules that is imported. No bytecode file is read or written."""
    finder = _Finder(execute)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.execute = None
        sys.meta_path.remove(finder)


class _Finder:
    """It leaves the search to the other finders, among which are those of editable installs."""

    def __init__(self, execute: Execute) -> None:
        self.execute: Execute | None = execute

    def find_spec(
        self, name: str, path: Sequence[str] | None, target: ModuleType | None = None, /
    ) -> ModuleSpec | None:
        for finder in sys.meta_path[sys.meta_path.index(self) + 1 :]:
            spec = finder.find_spec(name, path, target) if hasattr(finder, "find_spec") else None
            if spec is None:
                continue
            if spec.origin is not None and is_users(name, spec.origin):
                spec.loader = _Loader(name, spec.origin, self)
            return spec
        return None


class _Loader(SourceFileLoader):
    def __init__(self, name: str, file: str, finder: _Finder) -> None:
        super().__init__(name, file)
        self._finder = finder

    def exec_module(self, module: ModuleType) -> None:
        plain = SourceFileLoader(self.name, self.path)
        module.__loader__ = plain
        if module.__spec__ is not None:
            module.__spec__.loader = plain
        # A lazy import may come to run only after the block.
        execute = self._finder.execute
        if execute is None:
            plain.exec_module(module)
        else:
            execute(module, self.path)
