"""Batches from a `tf.data` set."""

from collections.abc import Iterator
from typing import Any

import tensorflow as tf


def batches(source: Any, model: Any, ordered: bool) -> Iterator[Any]:
    if source.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The tf.data set repeats for ever. Remove .repeat(), or add .take(n).")
    if ordered and _is_shuffled(source):
        raise ValueError("The tf.data set is shuffled, so separate labels cannot be matched to it.")
    yield from (source if _is_batched(source, model) else source.batch(64)).as_numpy_iterator()


def _is_shuffled(source: Any) -> bool:
    return "Shuffle" in type(source).__name__ or any(map(_is_shuffled, source._inputs()))


def _is_batched(source: Any, model: Any) -> bool:
    first = tf.nest.flatten(source.element_spec)[0].shape
    if (inputs := getattr(model, "inputs", None)) and len(inputs) == 1 and first.rank is not None:
        return bool(first.rank >= len(inputs[0].shape))
    if "Unbatch" in type(source).__name__:
        return False
    return "Batch" in type(source).__name__ or any(_is_batched(inner, None) for inner in source._inputs())
