"""The object that an instrumented script calls."""

import sys
from collections.abc import Hashable, Iterable, Iterator
from functools import partial
from typing import Any

from ..frameworks import part
from ..frameworks.recording import Probe, Recording
from .dataflow import Dataflow
from .instrument import Instrumenter

_COMPARISONS = {
    "eq",
    "ne",
    "equal",
    "not_equal",
    "accuracy_score",
    "classification_report",
    "confusion_matrix",
}


class Recorder:
    def __init__(self, flow: Dataflow, probes: Instrumenter) -> None:
        self.recording = Recording()
        self.variables: dict[str, Any] = {}
        self.probes: dict[str, Probe] = {}
        self._flow, self._instrumenter = flow, probes
        self._following: dict[int, set[Hashable]] = {}

    def callee(self, site: int, function: Any) -> Any:
        for framework in ("torch", "keras"):
            if framework not in self.probes and framework in sys.modules:
                self.probes[framework] = part(framework, "probe").probe(self.recording)
        for probe in self.probes.values():
            if (watched := probe.watched(site, function)) is not None:
                return watched
        name = getattr(function, "__name__", None)
        return (
            partial(self._compare, site, function)
            if isinstance(name, str) and name in _COMPARISONS
            else function
        )

    def _compare(self, site: int, function: Any, *args: Any, **kwargs: Any) -> Any:
        operands = [getattr(function, "__self__", None), *args]
        for number, value in enumerate(operands[: len(self._instrumenter.operands[site])]):
            self.operand(site, number, value)
        return function(*args, **kwargs)

    def operand(self, site: int, number: int, value: Any) -> Any:
        """Labels are what predictions are compared with: the operand that does not follow from the model."""
        if self.recording.latest is not None:
            model_call = self.recording.latest[0].site
            if model_call not in self._following:
                self._following[model_call] = self._flow.following([self._instrumenter.calls[model_call]])
            predicted = [
                not self._following[model_call].isdisjoint(r) for r in self._instrumenter.operands[site]
            ]
            # In `labels.view_as(predicted)` both follow, but the predictions still come first.
            if any(predicted) and number != predicted.index(True) and hasattr(value, "__len__"):
                self.recording.offer_labels(value)
        return value

    def loop(self, iterable: Iterable[Any]) -> Iterator[Any]:
        self.recording.loops.append(token := object())
        try:
            yield from iterable
        finally:
            self.recording.loops.remove(token)

    def variable(self, name: str, value: Any) -> None:
        self.variables[name] = value
