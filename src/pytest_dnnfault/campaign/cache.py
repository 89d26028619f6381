"""Keeps finished shards, so that nothing is computed twice or lost."""

import logging
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ..analysis.trials import Trials
from .archive import DAMAGE, read_archive, write_archive
from .shards import Shard, ShardResult

_log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Store:
    """Where results may be kept.

    `lasting` is a folder for later runs. Without one, `shared` serves the workers of one pytest run.
    `memory` lives as long as the process.
    """

    lasting: Path | None = None
    shared: Path | None = None
    memory: dict[str, ShardResult] = field(default_factory=dict)


class ShardCache:
    """The shards of one campaign key. A folder that cannot be written costs only the time to compute again."""

    def __init__(self, store: Store, key: str) -> None:
        folder = store.lasting or store.shared
        self._folder = None if folder is None else folder / key
        self._key = key
        self._memory = store.memory
        self._writable = True

    @contextmanager
    def locked(self) -> Iterator[None]:
        """Keeps other processes from computing the same shards meanwhile."""
        with ExitStack() as lock:
            if self._folder is not None and self._writable:
                with self._writing():
                    self._folder.mkdir(parents=True, exist_ok=True)
                    lock.enter_context(FileLock(self._folder / "lock"))
            yield

    def get(self, shard: Shard) -> ShardResult | None:
        name = self._name(shard)
        if name not in self._memory and self._folder is not None:
            try:
                header, arrays = read_archive(self._folder / f"{name}.npz")
                clean = arrays.pop("clean")
                trials = Trials.from_columns(arrays)
                if header["name"] == name and len(trials) == len(shard):
                    self._memory[name] = ShardResult(trials, clean, has_values=False)
            except (OSError, *DAMAGE):
                return None
        return self._memory.get(name)

    def put(self, shard: Shard, result: ShardResult) -> None:
        name = self._name(shard)
        self._memory[name] = result
        if self._folder is not None and self._writable:
            arrays = {"clean": result.clean, **result.trials.columns(values=False)}
            with self._writing():
                write_archive(self._folder / f"{name}.npz", {"name": name}, arrays)

    def discard(self) -> None:
        """Forget every shard."""
        for name in [name for name in self._memory if name.startswith(self._key)]:
            del self._memory[name]
        if self._folder is not None:
            with self._writing():
                for path in self._folder.glob("*.npz"):
                    path.unlink(missing_ok=True)

    def _name(self, shard: Shard) -> str:
        return f"{self._key}-{shard.name}"

    @contextmanager
    def _writing(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self._writable = False
            _log.warning("The campaign goes on without its cache in %s: %s", self._folder, error)
