"""Keeps the faults of `faulty_model` in the model for the test's body and the fixtures that ask for it.

The faulty model is the subject's own. So the faults are taken out for all else that may run the model
meanwhile: other fixtures, campaigns and reports.
"""

from collections.abc import Generator, Iterator, Sequence
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from ..faults.kinds import Fault
    from ..subject.subject import Subject


class Injection:
    """One test's faults, as a series of `inject` blocks. They landed if they did in any one block."""

    def __init__(self, subject: "Subject", faults: Sequence["Fault"]) -> None:
        self._subject = subject
        self._faults = faults
        self._block: ExitStack | None = None
        self._landed = False
        self._miss: RuntimeError | None = None
        self.fixtures = {"faulty_model"}
        """The fixtures that ask for the faulty model, directly or through another."""

    def start(self) -> Any:
        """Put the faults in, and return the model."""
        block = ExitStack()
        model = block.enter_context(self._subject.inject(*self._faults))
        self._block = block
        return model

    def stop(self) -> None:
        """Take the faults out. Whether they struck is left to `check_landed`."""
        block = self._block
        if block is None:
            return
        self._block = None
        try:
            block.close()
        except RuntimeError as miss:
            self._miss = miss
        else:
            self._landed = True

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Take the faults out for the length of a block, unless they are out already."""
        __tracebackhide__ = True
        was_in = self._block is not None
        self.stop()
        try:
            yield
        finally:
            if was_in:
                self.start()

    def check_landed(self) -> None:
        """Fail the test if a fault has never struck. It knows of ended blocks only, so pause first."""
        if self._miss is not None and not self._landed:
            pytest.fail(str(self._miss), pytrace=False)


# One test runs at a time, so this is kept on the config, where fixtures of every scope can find it.
INJECTION = pytest.StashKey[Injection]()


def without_faults(config: pytest.Config) -> AbstractContextManager[None]:
    """A block in which the running test's model is free of the faults of `faulty_model`."""
    if INJECTION in config.stash:
        return config.stash[INJECTION].paused()
    return nullcontext()


@pytest.hookimpl(wrapper=True)
def pytest_fixture_setup(
    fixturedef: "pytest.FixtureDef[Any]", request: pytest.FixtureRequest
) -> Generator[None, object, object]:
    __tracebackhide__ = True
    stash = request.config.stash
    if INJECTION in stash and stash[INJECTION].fixtures.isdisjoint(fixturedef.argnames):
        with stash[INJECTION].paused():
            return (yield)
    value = yield
    # It has the faulty model among its arguments, or has just asked for it through `request`.
    if INJECTION in stash:
        stash[INJECTION].fixtures.add(fixturedef.argname)
    return value
