"""What the tests of one pytest run share: finished trials and repairs, a cluster, and the time."""

import tempfile
from concurrent.futures import Executor
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

import pytest

from ..deadline import limited_to, seconds_left
from ..errors import require_extra
from .options import OPTIONS

if TYPE_CHECKING:
    from ..campaign.cache import Store
    from ..repair.sharing import SharedRepairs

# The entry of xdist's `workerinput` that names the folder which all workers see.
_SHARED_FOLDER = "dnnfault_folder"
# The entry that says how much of the time budget was left when the worker started.
_SECONDS_LEFT = "dnnfault_seconds_left"
# Long enough for a cluster that starts its workers on demand.
_WORKER_WAIT_SECONDS = 300


class Resources:
    """Each is made on first use, and lasts until the run ends."""

    def __init__(self, config: pytest.Config) -> None:
        self._config = config
        self._cleanup = ExitStack()
        config.add_cleanup(self._cleanup.close)
        budget = config.stash[OPTIONS].budget
        if budget is not None:
            seconds = getattr(config, "workerinput", {}).get(_SECONDS_LEFT, budget)
            self._cleanup.enter_context(limited_to(seconds))

    @cached_property
    def _folder_for_workers(self) -> str:
        return self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dnnfault-"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_SHARED_FOLDER] = self._folder_for_workers
        node.workerinput[_SECONDS_LEFT] = seconds_left()

    @cached_property
    def store(self) -> "Store":
        """Where campaigns keep their finished trials."""
        from ..campaign.cache import Store

        shared = getattr(self._config, "workerinput", {}).get(_SHARED_FOLDER)
        return Store(
            lasting=self._cache_folder(),
            shared=None if shared is None else Path(shared),
            most_bytes=self._config.stash[OPTIONS].cache_bytes,
        )

    def _cache_folder(self) -> Path | None:
        """None where pytest's cache is turned off or cannot be written. Campaigns run without it."""
        if not hasattr(self._config, "cache"):
            return None
        try:
            return self._config.cache.mkdir("dnnfault")
        except OSError:
            return None

    @cached_property
    def executor(self) -> Executor | None:
        """The cluster of --fault-scheduler, if there is one."""
        address = self._config.stash[OPTIONS].scheduler
        if address is None:
            return None
        require_extra("distributed", "dask")
        from distributed import Client

        client = self._cleanup.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(1, timeout=_WORKER_WAIT_SECONDS)
        executor: Executor = client.get_executor(pure=False)
        return executor

    @cached_property
    def campaign_options(self) -> dict[str, Any]:
        """What the run's own options say of every campaign that the plugin starts."""
        return {"seed": self._config.stash[OPTIONS].seed, "executor": self.executor, "cache": self.store}

    @cached_property
    def repairs(self) -> "SharedRepairs":
        """Where finished repairs are kept."""
        from ..repair.sharing import SharedRepairs

        return SharedRepairs(self.store.shared, self.campaign_options)


RESOURCES = pytest.StashKey[Resources]()
