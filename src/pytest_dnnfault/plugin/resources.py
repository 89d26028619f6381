"""What the campaigns of one pytest run share: their results, and a cluster."""

import tempfile
from concurrent.futures import Executor
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any
from weakref import WeakKeyDictionary

import pytest

from ..errors import require_extra
from .options import OPTIONS

if TYPE_CHECKING:
    from ..campaign.cache import Store
    from ..repair.result import Repair

_FOLDER = "dnnfault_folder"


class Resources:
    def __init__(self, config: pytest.Config) -> None:
        self._config, self._cleanup = config, ExitStack()
        self.repairs: WeakKeyDictionary[object, dict[str, Repair]] = WeakKeyDictionary()
        config.add_cleanup(self._cleanup.close)

    @cached_property
    def shared_folder(self) -> Path | None:
        """A folder that all xdist workers of this run see."""
        folder = getattr(self._config, "workerinput", {}).get(_FOLDER)
        return None if folder is None else Path(folder)

    @cached_property
    def _folder_for_workers(self) -> str:
        return self._cleanup.enter_context(tempfile.TemporaryDirectory(prefix="dnnfault-"))

    @pytest.hookimpl(optionalhook=True)
    def pytest_configure_node(self, node: Any) -> None:
        node.workerinput[_FOLDER] = self._folder_for_workers

    @cached_property
    def _store(self) -> "Store":
        from ..campaign.cache import Store

        cache = getattr(self._config, "cache", None)
        return Store(None if cache is None else cache.mkdir("dnnfault"), self.shared_folder)

    def store(self, request: pytest.FixtureRequest) -> "Store":
        return replace(self._store, scope=fixture_scope(request, "fault_subject"))

    @cached_property
    def executor(self) -> Executor | None:
        address = self._config.stash[OPTIONS].scheduler
        if address is None:
            return None
        require_extra("distributed", "dask")
        from distributed import Client

        client = self._cleanup.enter_context(Client(address, set_as_default=False))
        client.wait_for_workers(1, timeout=300)
        executor: Executor = client.get_executor(pure=False)
        return executor


def fixture_scope(request: pytest.FixtureRequest, name: str) -> str:
    """Equal for two tests, in any worker, only if they get the same value of a fixture."""
    parameters = getattr(request.node, "callspec", None)
    definitions = request._fixture_defs
    found, pending = {}, [name]
    while pending:
        if (current := pending.pop()) in definitions and current not in found:
            definition = definitions[current]
            found[current] = definition.baseid, parameters and parameters.indices.get(current)
            # A fixture that reads `request` can tell the tests of its scope apart.
            if definition.scope != "session" and "request" in definition.argnames:
                nodes = {"function": request.node, "class": request.node.parent}
                found[f"{current} for"] = getattr(nodes.get(definition.scope), "nodeid", str(request.path)), 0
            pending += definition.argnames
    return repr(sorted(found.items()))


RESOURCES = pytest.StashKey[Resources]()
