"""Runs a script with the user's own modules instrumented, and leaves them plain.

A module that the script imports runs as instrumented code. One that was loaded before does not run again: its
functions get instrumented code in place. Either way, every function has its plain code when the script has ended.
"""

import ast
import sys
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import CodeType, ModuleType
from typing import Any

from ...errors import check_choice
from .dataflow import ModuleFlow, ProgramFlow
from .finder import executing_imports
from .imports import imported_packages, names_within_reach
from .instrument import RECORDER, Instrumenter, Location
from .leftovers import Leftovers
from .libraries import loaded_modules
from .recorder import Recorder
from .twins import Twins, exchange, twins


class Program:
    """A script, and the modules that have been followed from it. `wanted` are the names of variables to keep."""

    def __init__(self, script: Path, wanted: Sequence[str]) -> None:
        self._script = script
        self._wanted = wanted
        self._flow = ProgramFlow()
        self._locations: list[Location] = []
        self.recorder = Recorder(self._flow, self._locations, self._follow_package)
        self._leftovers = Leftovers()
        # The script's comes first.
        self._namespaces: list[dict[str, Any]] = []
        self._packages: set[str] = set()
        self._plain_code: Twins = {}

    def run(self, args: Sequence[object]) -> None:
        """As `python script args` would."""
        source = self._script.read_bytes()
        with _as_main(self._script, args) as namespace, self._leftovers.set_aside(self._script.parent):
            self._check_names(ast.parse(source, str(self._script)))
            with self._following():
                try:
                    self._execute(namespace, source, str(self._script))
                except SystemExit as ending:
                    if ending.code:
                        raise RuntimeError(f"{self._script.name} exited with {ending.code!r}.") from None

    def variable(self, name: str) -> Any:
        """Its last value. The script's own variable comes before one of the same name in another module."""
        recorder = self.recorder
        # Imports and definitions bind names too, and are not recorded as they run.
        for values in (recorder.script_variables, recorder.module_variables, *self._namespaces):
            if name in values:
                return values[name]
        self._check_name(name, self._flow.names)
        raise ValueError(f"{self._script.name} never assigned {name!r} on this run.")

    def _check_names(self, script: ast.Module) -> None:
        """Before the run where possible, so that a typing error does not cost a training."""
        if set(self._wanted) <= ModuleFlow(script).names:
            return
        if (known := names_within_reach(script)) is not None:
            for name in self._wanted:
                self._check_name(name, known)

    def _check_name(self, name: str, known: set[str]) -> None:
        check_choice(f"variable in {self._script.name}", name, sorted(known))

    @contextmanager
    def _following(self) -> Iterator[None]:
        try:
            with self.recorder.active(), executing_imports(self._import):
                yield
        finally:
            exchange(self._namespaces, self._plain_code)
            for namespace in self._namespaces:
                # A suspended generator or a thread cannot change its code, and still calls the stopped recorder.
                if not self.recorder.loops.is_open_in(namespace):
                    namespace.pop(RECORDER, None)

    def _import(self, module: ModuleType, file: str) -> None:
        source = Path(file).read_bytes()
        # A reloaded module has run before, and is not this capture's.
        is_new = RECORDER not in vars(module) and "__builtins__" not in vars(module)
        self._follow_package(module.__name__, but=module)
        self._execute(vars(module), source, file)
        if is_new:
            self._leftovers.imported(module, source)
        if (kept := sys.modules.get(module.__name__, module)) is not module and isinstance(kept, ModuleType):
            self._follow_loaded([kept])

    def _execute(self, namespace: dict[str, Any], source: bytes, file: str) -> None:
        tree = ast.parse(source, file)
        _, instrumented = self._instrument(namespace, tree, file)
        self._follow_packages(imported_packages(tree))
        exec(instrumented, namespace)

    def _follow_package(self, module_name: str, but: ModuleType | None = None) -> None:
        self._follow_packages({module_name.partition(".")[0]}, but)

    def _follow_packages(self, packages: set[str], but: ModuleType | None = None) -> None:
        """All their loaded modules, since a package that is loaded does not show again which it imports."""
        if new := packages - self._packages:
            self._packages |= new
            self._follow_loaded([module for module in loaded_modules(new).values() if module is not but])

    def _follow_loaded(self, modules: list[ModuleType]) -> None:
        """A function whose source has changed since it was loaded has no twin, and so runs as it was loaded."""
        namespaces = []
        instrumented_code: Twins = {}
        packages: set[str] = set()
        for module in modules:
            file = getattr(module, "__file__", None)
            if file is None or RECORDER in vars(module):
                continue
            # Whatever the source warns of, it did so when it was loaded.
            with suppress(SyntaxError), warnings.catch_warnings(action="ignore"):
                tree = ast.parse(Path(file).read_bytes(), file)
                instrumented_code |= twins(*self._instrument(vars(module), tree, file))
                namespaces.append(vars(module))
                packages |= imported_packages(tree)
        exchange(namespaces, instrumented_code)
        self._follow_packages(packages)

    def _instrument(
        self, namespace: dict[str, Any], tree: ast.Module, file: str
    ) -> tuple[CodeType, CodeType]:
        """Prepare a module to be followed. Returns its plain code and its instrumented code."""
        plain = compile(tree, file, "exec", dont_inherit=True)
        flow = ModuleFlow(tree)
        self._flow.add(flow)
        in_script = not self._namespaces
        changed = Instrumenter(flow, self._wanted, self._locations, in_script).visit(tree)
        instrumented = compile(ast.fix_missing_locations(changed), file, "exec", dont_inherit=True)
        self._plain_code |= twins(instrumented, plain)
        self._namespaces.append(namespace)
        namespace[RECORDER] = self.recorder
        self.recorder.loops.namespaces.append(namespace)
        return plain, instrumented


@contextmanager
def _as_main(script: Path, args: Sequence[object]) -> Iterator[dict[str, Any]]:
    module = ModuleType("__main__")
    module.__file__ = str(script)
    with ExitStack() as undo:
        undo.callback(setattr, sys, "argv", sys.argv)
        undo.callback(setattr, sys, "path", sys.path)
        undo.callback(sys.modules.__setitem__, "__main__", sys.modules["__main__"])
        sys.argv = [str(script), *map(str, args)]
        sys.path = [str(script.parent), *sys.path]
        sys.modules["__main__"] = module
        yield vars(module)
