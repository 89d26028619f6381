"""Keeps finished shards, so that nothing is computed twice or lost."""

import logging
from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cache
from pathlib import Path

from filelock import FileLock

from ..analysis.trials import Trials
from ..digests import digest
from ..subject.examination import Examination
from .archive import DAMAGE, read_archive, write_archive
from .plan import Shard
from .shards import Job, ShardResult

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

    def found(self, shards: Iterable[Shard]) -> dict[str, ShardResult]:
        """The results that it has of these shards, by their names."""
        results = {shard.name: self._memory.get(self._name(shard)) or self._read(shard) for shard in shards}
        return {name: result for name, result in results.items() if result is not None}

    def _read(self, shard: Shard) -> ShardResult | None:
        if self._folder is None:
            return None
        name = self._name(shard)
        with suppress(OSError, *DAMAGE):
            header, arrays = read_archive(self._folder / f"{name}.npz")
            clean = arrays.pop("clean")
            trials = Trials(**arrays)
            if header["name"] == name and len(trials) == len(shard):
                return ShardResult(trials, clean)
        return None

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


def cache_for(
    store: Store, examination: Examination, job: Job, versions: Mapping[str, str]
) -> ShardCache | None:
    """A cache only where the key decides the trials, so that running them again would give the very same."""
    engine = examination.engine
    computation = job.identity.computation
    if callable(job.kind) or examination.judge.key is None or engine.refutation or not computation.complete:
        return None
    # The engine follows the traced path, whatever the sample. The plain executor may take one that was not seen.
    if computation.steered and any(map(engine.needs_plain, job.setting.sites)):
        return None
    # These change only how trials are read.
    drawn = replace(job.setting, nonfinite="", confidence=0, task=None)
    key = digest(job.identity, drawn, examination.judge.key, engine.fallback, versions, _own_digest())
    return ShardCache(store, key)


@cache
def _own_digest() -> str:
    """Of this package's code, which can change between installs from a repository under one version."""
    return digest([path.read_bytes() for path in sorted(Path(__file__).parents[1].rglob("*.py"))])
