"""Gives one thread at a time the model, in inference mode, with an examination that is up to date."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from ..engine.plain import struck_throughout
from ..faults.kinds import Fault
from .definition import Definition
from .examination import Examination
from .given_faults import strikes_of


class Examiner:
    """While a thread holds the model, nothing edits it, so only the outermost use checks for changes."""

    def __init__(self, definition: Definition) -> None:
        self.definition = definition
        self._lock = threading.RLock()
        self._latest: Examination | None = None
        self._held = False
        self._injected = False

    def __reduce__(self) -> tuple[type, tuple[Definition]]:
        """A worker examines the model for itself."""
        return Examiner, (self.definition,)

    @contextmanager
    def examined(self, *, anew: bool = False) -> Iterator[Examination]:
        """Hold the model, as it and the data are now.

        Args:
            anew: Keep nothing that an edit could have changed without changing the identity.
        """
        with self._holding() as outermost:
            if outermost or self._latest is None:
                self._latest = self._updated(anew)
            yield self._latest

    @contextmanager
    def unchecked(self) -> Iterator[Examination | None]:
        """Hold the model with its latest examination, if the layers are the same. It may still be out of date."""
        with self._holding():
            if self._latest is not None and self._latest.has_same_parts():
                yield self._latest
            else:
                yield None

    def current(self) -> Examination:
        """For a look at the sites or the executor, which is allowed while faults are injected."""
        if self._injected and self._latest is not None:
            return self._latest
        with self.examined() as examination:
            return examination

    @property
    def holds_faults(self) -> bool:
        return self._injected

    @contextmanager
    def injected(self, faults: Sequence[Fault]) -> Iterator[None]:
        """Hold the model with faults in it, for the user to call."""
        with self.examined() as examination:
            engine = examination.engine
            with struck_throughout(engine.adapter, strikes_of(engine, faults)):
                self._injected = True
                try:
                    yield
                finally:
                    self._injected = False

    @contextmanager
    def _holding(self) -> Iterator[bool]:
        """Yields whether the model was not held already."""
        with self._lock:
            if self._injected:
                raise RuntimeError("The model holds injected faults. Leave the inject() block first.")
            if self._held:
                yield False
                return
            self._held = True
            try:
                with self.definition.backend.inference(self.definition.model):
                    yield True
            finally:
                self._held = False

    def _updated(self, anew: bool) -> Examination:
        known = self._latest
        obstacle = None
        if known is not None and known.is_current():
            computation = known.identity.computation
            shows_every_edit = computation.complete and not computation.steered
            if known.missed_a_path:
                obstacle = "it takes another path for some of the inputs"
            elif shows_every_edit or not anew:
                return known
            elif known.engine.adapter.graph is not None:
                # Without a graph, an unseen edit could also have changed the sites.
                known.forget_answers()
                return known
        # The old activations must be gone before new ones are made.
        del known
        self._latest = None
        return Examination(self.definition, obstacle)
