"""Tells the user's own modules from libraries, by where their files are."""

import csv
import sys
from functools import cache
from pathlib import Path
from types import ModuleType

_THIS_PACKAGE = __name__.partition(".")[0]
_INSTALLATION_FOLDERS = {"site-packages", "dist-packages"}
_STANDARD_LIBRARY = Path(csv.__file__).parent


def is_users(name: str, file: str | None) -> bool:
    """Whether the module of this name and file is Python source that no installer has copied there."""
    package = name.partition(".")[0]
    if file is None or not file.endswith(".py") or package == _THIS_PACKAGE:
        return False
    if any(folder in file for folder in _INSTALLATION_FOLDERS):
        return False
    path = Path(file)
    if path.is_relative_to(_STANDARD_LIBRARY):
        return False
    depth = name.count(".") + (path.stem == "__init__")
    root = path.parents[min(depth, len(path.parents) - 1)]
    return package not in _installed_in(root) and path.is_file()


def file_of(module: object) -> str | None:
    """It goes past `__getattr__`, by which a lazy module would load itself."""
    if not issubclass(type(module), ModuleType):
        return None
    file = object.__getattribute__(module, "__dict__").get("__file__")
    return file if isinstance(file, str) else None


def loaded_modules(packages: set[str]) -> dict[str, ModuleType]:
    """The user's, of those in `sys.modules` that are or lie in these top-level packages."""
    return {
        name: module
        for name, module in sys.modules.copy().items()
        if name.partition(".")[0] in packages and is_users(name, file_of(module))
    }


@cache
def _installed_in(folder: Path) -> frozenset[str]:
    """The top-level modules that an installer has put in a folder of another name, as `pip --target` does."""
    names = set()
    for record in folder.glob("*.dist-info/RECORD"):
        for row in csv.reader(record.read_text(encoding="utf-8").splitlines()):
            names |= {file.partition("/")[0].removesuffix(".py") for file in row[:1]}
    return frozenset(names)
