"""Gives each script its own imports, as a new process would, although they all share `sys.modules`.

A module that a capture imported stays loaded, because pickle finds a model's class there. The next capture runs it
again, since it may read the command line, or be another folder's `utils`. If it then comes out just as before, the
earlier module keeps its place, so that the models of both captures can be saved.
"""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from importlib.machinery import PathFinder
from pathlib import Path
from types import FunctionType, ModuleType
from typing import Any
from weakref import WeakKeyDictionary

from .libraries import file_of, loaded_modules

# The modules that captures have imported, each with the source that it ran.
_SOURCES: WeakKeyDictionary[ModuleType, bytes] = WeakKeyDictionary()
_ABSENT = object()


class Leftovers:
    """Those of earlier captures, while one script runs."""

    def __init__(self) -> None:
        self._earlier: dict[str, ModuleType] = {}
        self._loaded_before: set[str] = set()

    @contextmanager
    def set_aside(self, folder: Path) -> Iterator[None]:
        """Hide them for the block, and also the test process's own modules that files in the script's folder shadow."""
        shadowed = _shadowed_by(folder)
        own = {name: module for name, module in shadowed.items() if module not in _SOURCES}
        self._earlier = {each.__name__: each for each in _SOURCES if sys.modules.get(each.__name__) is each}
        hidden = shadowed | self._earlier
        parents = {name: _parent(name) for name in hidden}
        for name in hidden:
            del sys.modules[name]
        for name, module in hidden.items():
            # `from package import module` would find it there. A hidden package keeps its modules.
            if getattr(_parent(name), _last_part(name), None) is module:
                delattr(_parent(name), _last_part(name))
        self._loaded_before = set(sys.modules)
        try:
            yield
        finally:
            for name in loaded_modules({name.partition(".")[0] for name in own}):
                del sys.modules[name]
            # A package sorts before its modules.
            for name in sorted(hidden):
                if name not in sys.modules and _parent(name) is parents[name]:
                    _put_back(name, hidden[name])

    def imported(self, module: ModuleType, source: bytes) -> None:
        """Take note of a module that has just run. An import returns whatever is then in `sys.modules`."""
        earlier = self._earlier.get(module.__name__)
        _SOURCES[module] = source
        # A package without `__init__.py` has no source to run, but takes up a name all the same.
        parent = _parent(module.__name__)
        while parent is not None and parent.__name__ not in self._loaded_before:
            _SOURCES.setdefault(parent, b"")
            parent = _parent(parent.__name__)
        # An earlier package would bring its earlier modules along.
        if earlier is None or hasattr(module, "__path__"):
            return
        same_file = file_of(earlier) == file_of(module) and _SOURCES[earlier] == source
        if same_file and _same_members(vars(earlier), vars(module), module.__name__):
            sys.modules[module.__name__] = earlier


def _shadowed_by(folder: Path) -> dict[str, ModuleType]:
    packages = set()
    for name, module in loaded_modules({path.stem for path in folder.iterdir()} - {"__main__"}).items():
        spec = None if "." in name else PathFinder.find_spec(name, [str(folder)])
        if spec and spec.origin and not Path(spec.origin).samefile(str(module.__file__)):
            packages.add(name)
    return loaded_modules(packages)


def _parent(name: str) -> ModuleType | None:
    return sys.modules.get(name.rpartition(".")[0])


def _last_part(name: str) -> str:
    return name.rpartition(".")[2]


def _put_back(name: str, module: ModuleType) -> None:
    sys.modules[name] = module
    if (parent := _parent(name)) is not None:
        vars(parent).setdefault(_last_part(name), module)


def _same_members(earlier: Mapping[str, Any], new: Mapping[str, Any], home: str) -> bool:
    """Of two runs of a module or a class. What Python itself puts there does not count."""
    for name in earlier.keys() | new.keys():
        is_pythons = name.startswith(("__", "_abc_")) and not isinstance(new.get(name), FunctionType)
        if not is_pythons and not _same(earlier.get(name, _ABSENT), new.get(name, _ABSENT), home):
            return False
    return True


def _same(earlier: Any, new: Any, home: str) -> bool:
    """Whether they are equal, or come from one definition in the module `home` and hold equal values."""
    if earlier is new:
        return True
    if type(earlier) is not type(new):
        return False
    # Arrays refuse to be compared so, and a class that holds itself never ends. Either counts as a difference.
    with suppress(Exception):
        if isinstance(new, property):
            return _same(earlier.fget, new.fget, home)
        if getattr(new, "__module__", None) == home and isinstance(new, type):
            return _same_classes(earlier, new, home)
        if getattr(new, "__module__", None) == home and inspect.isroutine(new):
            return _same_functions(inspect.unwrap(earlier), inspect.unwrap(new), home)
        return (earlier == new) is True
    return False


def _same_classes(earlier: type, new: type, home: str) -> bool:
    bases = zip(earlier.__bases__, new.__bases__, strict=True)
    return all(_same(one, other, home) for one, other in bases) and _same_members(
        vars(earlier), vars(new), home
    )


def _same_functions(earlier: FunctionType, new: FunctionType, home: str) -> bool:
    defaults = zip(earlier.__defaults__ or (), new.__defaults__ or (), strict=True)
    return (
        earlier.__code__.co_firstlineno == new.__code__.co_firstlineno
        and all(_same(one, other, home) for one, other in defaults)
        and _same_members(earlier.__kwdefaults__ or {}, new.__kwdefaults__ or {}, home)
        # What a closure holds is not compared. `__class__` is how `super()` knows its class.
        and set(new.__code__.co_freevars) <= {"__class__"}
    )
