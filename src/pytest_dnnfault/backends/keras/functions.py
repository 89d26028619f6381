"""Runs the user's `tf.function`s as plain Python for a while.

A traced function replays the graph that it made earlier, and so passes by every hook. TensorFlow's own
switch, `run_functions_eagerly`, would also take away the compilation that some Keras layers need on a CPU.
"""

from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from contextvars import ContextVar
from types import FunctionType
from typing import Any

import numpy as np
import tensorflow as tf

from .patch import Patch

_LIBRARIES = ("keras.src.", "tensorflow.")
_keep_traced = ContextVar("keep_traced", default=False)


def untraced() -> AbstractContextManager[None]:
    """Within the block, and in every thread, a `tf.function` of the user's runs its Python code."""
    return _CALL.applied()


@contextmanager
def as_traced() -> Iterator[None]:
    """Within the block, this thread's functions behave as usual, even inside `untraced`."""
    token = _keep_traced.set(True)
    try:
        yield
    finally:
        _keep_traced.reset(token)


def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    code = function.python_function
    from_library = isinstance(code, FunctionType) and code.__module__.startswith(_LIBRARIES)
    if from_library or _keep_traced.get():
        return _CALL.original(function, *args, **kwargs)
    converted = list(tf.nest.map_structure(_as_tensor, args))
    for position, spec in enumerate((function.input_signature or ())[: len(args)]):
        if isinstance(spec, tf.TensorSpec):
            converted[position] = tf.convert_to_tensor(args[position], spec.dtype)
    return code(*converted, **tf.nest.map_structure(_as_tensor, kwargs))


def _as_tensor(value: Any) -> Any:
    """A traced function sees arrays as tensors."""
    if isinstance(value, np.ndarray):
        return tf.constant(value)
    return value


_CALL = Patch(type(tf.function(lambda: None)), "__call__", _call)
