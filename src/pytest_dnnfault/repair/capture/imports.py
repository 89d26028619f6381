"""What a module's source says that it imports."""

import ast
import importlib.util
import sys
from collections.abc import Iterator
from pathlib import Path

from .dataflow import ModuleFlow, called_name
from .libraries import is_users

# These import a module whose name is known only as the code runs.
IMPORT_FUNCTIONS = ("import_module", "__import__")


def imported_packages(tree: ast.Module) -> set[str]:
    """The top-level names of its absolute imports, wherever in the module they stand."""
    modules = []
    for node in ast.walk(tree):
        if isinstance(node, ast.Import):
            modules += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom) and node.module and not node.level:
            modules.append(node.module)
    return {module.partition(".")[0] for module in modules} - {"__main__"}


def names_within_reach(script: ast.Module) -> set[str] | None:
    """The variables of a script and of the user's packages that it may import, without running any of them.

    None where only a run can tell: it imports by a computed name, or something that is not on the path yet.
    """
    names: set[str] = set()
    seen: set[str] = set()
    pending = [script]
    while pending:
        tree = pending.pop()
        if any(
            isinstance(node, ast.Call) and called_name(node) in IMPORT_FUNCTIONS for node in ast.walk(tree)
        ):
            return None
        names |= ModuleFlow(tree).names
        for package in imported_packages(tree) - seen:
            seen.add(package)
            try:
                pending += [ast.parse(file.read_bytes()) for file in _users_files(package)]
            except (ImportError, SyntaxError, ValueError):
                return None
    return names


def _users_files(package: str) -> Iterator[Path]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        raise ModuleNotFoundError(package)
    is_namespace = spec.origin is None and package not in sys.builtin_module_names
    if not (is_namespace or is_users(package, spec.origin)):
        return
    if spec.origin is not None and not spec.submodule_search_locations:
        yield Path(spec.origin)
    for folder in spec.submodule_search_locations or ():
        yield from (file for file in Path(folder).rglob("*.py") if is_users(package, str(file)))
