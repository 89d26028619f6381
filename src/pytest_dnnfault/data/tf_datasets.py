"""Batches from a `tf.data` set: every sample once, in the order that it has before any shuffle.

A data set is a chain of stages, each of which holds its input. They have no public classes, so they go by name.
"""

from collections.abc import Generator, Iterator
from typing import Any

import tensorflow as tf

_USUAL_BATCH = 64
_BATCHES = ("BatchDataset", "ParallelBatchDataset", "PaddedBatchDataset")
_MAPS = ("MapDataset", "ParallelMapDataset")
# These change how fast the elements come, and nothing else.
_TUNINGS = ("PrefetchDataset", "CacheDataset", "OptionsDataset")


def batches(source: Any, model: Any, ordered: bool) -> Generator[Any]:
    """`ordered` says that labels were given apart, so the order must be beyond doubt."""
    if source.cardinality() == tf.data.INFINITE_CARDINALITY:
        raise ValueError("The tf.data set repeats for ever. Remove .repeat(), or add .take(n).")
    if ordered and is_shuffled(source):
        raise ValueError("The tf.data set is shuffled, so separate labels cannot be matched to it.")
    plain = in_order(source)
    if not _is_batched(source, model):
        plain = plain.batch(_USUAL_BATCH)
    options = tf.data.Options()
    options.deterministic = True
    yield from plain.with_options(options).as_numpy_iterator()


def is_shuffled(source: Any) -> bool:
    return any(_kind(stage) == "ShuffleDataset" for stage in _stages(source))


def in_order(stage: Any, resizable: bool = True) -> Any:
    """The data set without its shuffles, repeats and dropped remainders, or the same object if it has none.

    `resizable` is false below a function, which may count on the size of a batch.
    """
    kind = _kind(stage)
    if kind in ("ShuffleDataset", "RepeatDataset"):
        return in_order(stage._input_dataset, resizable)
    if kind in _TUNINGS:
        inner = in_order(stage._input_dataset, resizable)
        return stage if inner is stage._input_dataset else inner
    if kind in _BATCHES:
        return _batched_again(stage, resizable)
    if kind in _MAPS:
        return _mapped_again(stage)
    _check_as_it_is(stage)
    return stage


def _batched_again(stage: Any, resizable: bool) -> Any:
    inner = in_order(stage._input_dataset, resizable)
    drop = bool(stage._drop_remainder) and not resizable
    if drop:
        _check_nothing_is_left(inner, stage._batch_size)
    if inner is stage._input_dataset and drop == bool(stage._drop_remainder) and not _is_racy(stage):
        return stage
    if _kind(stage) == "PaddedBatchDataset":
        return inner.padded_batch(stage._batch_size, stage._padded_shapes, stage._padding_values, drop)
    return inner.batch(stage._batch_size, drop)


def _mapped_again(stage: Any) -> Any:
    """With the function as it was traced then. The Python one may since have come to see other variables."""
    inner = in_order(stage._input_dataset, resizable=False)
    if inner is stage._input_dataset and not _is_racy(stage):
        return stage
    function = stage._map_func.function
    variant = tf.raw_ops.ParallelMapDatasetV2(
        input_dataset=tf.data.experimental.to_variant(inner),
        other_arguments=function.captured_inputs,
        num_parallel_calls=getattr(stage, "_num_parallel_calls", 1),
        f=function,
        deterministic="true",
        preserve_cardinality=True,
        **stage._flat_structure,
    )
    mapped = tf.data.experimental.from_variant(variant, stage.element_spec)
    # The variant does not keep the functions alive that it calls.
    mapped._sources = [inner, stage]
    return mapped


def _check_as_it_is(source: Any) -> None:
    """Below a stage such as `take`, the order decides which samples there are, so nothing there is changed."""
    for stage in _stages(source):
        unseeded = _kind(stage) == "ShuffleDataset" and stage._seed == 0 and stage._seed2 == 0
        if unseeded or _is_racy(stage):
            raise ValueError(
                f"The tf.data set has a random order that cannot be undone past its {_kind(source)}, so it would "
                "differ from run to run. Remove .shuffle() and deterministic=False, or give the shuffle a seed."
            )
        if _kind(stage) in _BATCHES and stage._drop_remainder and _kind(source) != "TakeDataset":
            _check_nothing_is_left(stage._input_dataset, stage._batch_size)


def _check_nothing_is_left(samples: Any, batch_size: Any) -> None:
    count = samples.cardinality()
    if count == tf.data.UNKNOWN_CARDINALITY:
        count = samples.reduce(tf.constant(0, tf.int64), lambda so_far, _: so_far + 1)
    if count > 0 and count % batch_size:
        raise ValueError(
            f"The tf.data set leaves out {int(count % batch_size)} of its {int(count)} samples, and later stages "
            "may depend on full batches. Remove drop_remainder=True."
        )


def _is_racy(stage: Any) -> bool:
    """Whether it gives out whichever element is ready first."""
    return getattr(stage, "_deterministic", None) == "false"


def _kind(stage: Any) -> str:
    return type(stage).__name__.lstrip("_")


def _stages(source: Any) -> Iterator[Any]:
    yield source
    for inner in source._inputs():
        yield from _stages(inner)


def _is_batched(source: Any, model: Any) -> bool:
    first = tf.nest.flatten(source.element_spec)[0].shape
    inputs: list[Any] = getattr(model, "inputs", None) or []
    if len(inputs) == 1 and first.rank is not None:
        return bool(first.rank >= len(inputs[0].shape))
    if "Unbatch" in _kind(source):
        return False
    return "Batch" in _kind(source) or any(_is_batched(inner, None) for inner in source._inputs())
