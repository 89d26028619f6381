"""Recognises a framework's objects without importing a framework that the program has not loaded itself."""

import sys


def is_instance(value: object, module: str, name: str) -> bool:
    """`isinstance`, for the class of that name in that module."""
    return module in sys.modules and isinstance(value, getattr(sys.modules[module], name))
