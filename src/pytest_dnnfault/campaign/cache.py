"""Keeps finished shards, so that nothing is computed twice or lost."""

from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from pathlib import Path

from filelock import FileLock

from ..analysis.trials import Trials
from .archive import DAMAGE, read_archive, write_archive
from .shards import Shard, ShardResult


@dataclass(frozen=True)
class Store:
    """Where results may be kept.

    `lasting` is a folder for models that can be keyed safely. `shared` is one that lives as long as a
    pytest run; there `scope` tells apart the models that cannot. `memory` lives as long as the process,
    and so do the corruption `functions` whose ids are in its keys.
    """

    lasting: Path | None = None
    shared: Path | None = None
    scope: str = ""
    memory: dict[str, ShardResult] = field(default_factory=dict)
    functions: list[object] = field(default_factory=list)


class ShardCache:
    """The shards of one campaign key."""

    def __init__(self, folder: Path | None, key: str, memory: dict[str, ShardResult]) -> None:
        self._folder, self._key, self._memory = folder and folder / key, key, memory

    def locked(self) -> AbstractContextManager[object]:
        """Keeps other processes from computing the same shards meanwhile."""
        if self._folder is None:
            return nullcontext()
        self._folder.mkdir(parents=True, exist_ok=True)
        return FileLock(self._folder / "lock")

    def _name(self, shard: Shard) -> str:
        return f"{self._key}-{shard.stage}-{shard.first}-{shard.part}"

    def get(self, shard: Shard) -> ShardResult | None:
        name = self._name(shard)
        if name not in self._memory and self._folder is not None:
            try:
                header, arrays = read_archive(self._folder / f"{name}.npz")
                clean = arrays.pop("clean")
                if header["name"] == name:
                    self._memory[name] = ShardResult(Trials(**arrays), clean, header["fallback"])
            except (OSError, *DAMAGE):
                return None
        return self._memory.get(name)

    def put(self, shard: Shard, result: ShardResult) -> None:
        name = self._name(shard)
        self._memory[name] = result
        if self._folder is not None:
            arrays = {"clean": result.clean, **result.trials.columns()}
            write_archive(self._folder / f"{name}.npz", {"name": name, "fallback": result.fallback}, arrays)
