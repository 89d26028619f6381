"""The only code that imports PyTorch or Keras, and only the one that an object came from."""

import sys
from importlib import import_module
from os import PathLike
from pathlib import Path
from types import ModuleType
from typing import Any

from ..errors import require_extra, unknown

_FILES = {".keras": "keras", ".h5": "keras", ".hdf5": "keras", ".pt2": "torch"}
_EXTRAS = {"keras": "tensorflow", "torch": "torch"}


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, without importing a framework that the program has not loaded itself."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))


def framework_of(model: object) -> str:
    """ "torch" or "keras", for a model or the path of a saved one."""
    if isinstance(model, str | PathLike):
        suffix = Path(model).suffix.lower()
        if suffix not in _FILES:
            raise unknown("model file type", suffix, _FILES)
        return _FILES[suffix]
    if is_instance(model, "keras", "Model"):
        return "keras"
    if is_instance(model, "torch.nn", "Module") or is_instance(model, "torch.export", "ExportedProgram"):
        return "torch"
    raise TypeError(
        "The model must be a torch.nn.Module, a keras.Model, or the path of a .keras, .h5 or .pt2 file, "
        f"not {type(model).__name__}."
    )


def part(framework: str, name: str) -> ModuleType:
    """One of the modules that every framework's folder has."""
    require_extra(_EXTRAS[framework], _EXTRAS[framework])
    return import_module(f"{__name__}.{framework}.{name}")


def open_model(model: Any) -> Any:
    """The model itself, or the one saved at a path."""
    return part(framework_of(model), "loading").open_model(model)
