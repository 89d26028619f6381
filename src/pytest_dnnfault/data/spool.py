"""Keeps the batches of a stream in a temporary file, so that memory does not grow with their number."""

import tempfile
import threading
import weakref
from typing import Any

import numpy as np

from ..columns import Array
from .batch import Batch


class Spool:
    """Each sample is one record of the file. The first batch fixes their types and shapes."""

    def __init__(self, first: Batch) -> None:
        self._keys = first.keys
        self._fields = [f"input{number}" for number in range(len(first.arrays))]
        pairs = zip(self._fields, first.arrays, strict=True)
        self._record = np.dtype([(name, array.dtype, array.shape[1:]) for name, array in pairs])
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        weakref.finalize(self, self._file.close)
        self._lock = threading.Lock()
        self._count = 0

    def append(self, batch: Batch) -> None:
        """All batches come before the first read, which moves the file's position."""
        records = np.empty(len(batch), self._record)
        for name, array in zip(self._fields, batch.arrays, strict=True):
            if array.shape != records[name].shape:
                raise ValueError(
                    f"Samples differ in shape: {records[name].shape[1:]} and {array.shape[1:]}. "
                    "Resize or pad them all to one shape."
                )
            records[name] = array
        self._file.write(records.tobytes())
        self._count += len(batch)

    def __len__(self) -> int:
        return self._count

    def __reduce__(self) -> tuple[Any, ...]:
        """Workers get the samples themselves, since the file is private to this process."""
        return Batch, (self[np.arange(len(self))].arrays, self._keys)

    def __getitem__(self, rows: Array) -> Batch:
        records = np.empty(len(rows), self._record)
        as_bytes = records.view(np.uint8).reshape(len(rows), -1)
        with self._lock:
            for target, row in zip(as_bytes, rows, strict=True):
                self._file.seek(int(row) * self._record.itemsize)
                self._file.readinto(target.data)
        return Batch(tuple(records[name].copy() for name in self._fields), self._keys)
