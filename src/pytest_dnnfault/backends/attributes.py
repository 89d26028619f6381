"""Changes an attribute of a model or a layer for a while."""

from contextlib import ExitStack
from typing import Any


def override(undo: ExitStack, owner: Any, name: str, value: Any) -> None:
    """Set an attribute until `undo` closes, and then leave no sign of it.

    It goes past `__setattr__`, where both frameworks would take note of the value as a part of the model.
    """
    attributes = vars(owner)
    if name in attributes:
        undo.callback(attributes.__setitem__, name, attributes[name])
    else:
        undo.callback(attributes.pop, name, None)
    attributes[name] = value
