"""Markers: each stands for a fixture, and tests that need a campaign wait for --fault-campaign."""

from collections.abc import Callable, Generator
from dataclasses import dataclass
from typing import Any

import pytest

from ..errors import check_keywords
from .options import OPTIONS


@dataclass(frozen=True)
class _Marker:
    """`gate` is the method of a campaign that the marker calls, if it declares a gate."""

    fixture: str
    help: str
    gate: str | None = None


MARKERS = {
    "fault_campaign": _Marker("fault_campaign", "(**options): the options of run_campaign for this test."),
    "trustworthy": _Marker(
        "fault_campaign",
        "(minimum, *, p, classes=None): a gate, as assert_trustworthy.",
        "assert_trustworthy",
    ),
    "no_sinks": _Marker(
        "fault_campaign", "(*, classes=None): a gate, as assert_no_sinks.", "assert_no_sinks"
    ),
    "bit_flip": _Marker(
        "faulty_model", "(site, index, bit): a fault in faulty_model. Also takes fault objects."
    ),
    "federated_repair": _Marker("federated_repair", "(**options): the options of run_repair for this test."),
}
SKIP_REASON = "fault campaigns and repairs run with --fault-campaign"
_COSTLY_FIXTURES = {"fault_campaign", "federated_repair"}


@pytest.hookimpl(wrapper=True)
def pytest_pycollect_makeitem(
    collector: pytest.Module | pytest.Class, name: str, obj: Any
) -> Generator[None, Any, Any]:
    """Request markers' fixtures while tests are generated, so that a parametrized subject multiplies them."""
    if not (collector.istestfunction(obj, name) and _may_be_marked(collector, obj)):
        return (yield)
    as_written = pytest.Function.from_parent(collector, name=name, callobj=getattr(obj, "__func__", obj))
    unlisted = _unlisted_fixtures(as_written)
    if not unlisted:
        return (yield)

    request = pytest.mark.usefixtures(*unlisted).mark
    collector.own_markers.append(request)
    try:
        tests = yield
    finally:
        collector.own_markers.remove(request)
    for test in tests if isinstance(tests, list) else [tests]:
        if isinstance(test, pytest.Function):
            test.fixturenames = _listed_first(test.fixturenames, as_written.fixturenames, unlisted)
    return tests


def _may_be_marked(collector: pytest.Collector, function: Any) -> bool:
    """A quick look, so that other tests' fixtures are not resolved twice."""
    own = getattr(getattr(function, "__func__", function), "pytestmark", [])
    marks = [*collector.iter_markers(), *(own if isinstance(own, list) else [own])]
    return any(mark.name in MARKERS for mark in marks)


def _unlisted_fixtures(test: pytest.Function) -> list[str]:
    """The fixtures behind a test's markers that the test does not ask for."""
    needed = {MARKERS[mark.name].fixture for mark in test.iter_markers() if mark.name in MARKERS}
    return sorted(needed - set(test.fixturenames))


def _listed_first(order: list[str], listed: list[str], unlisted: list[str]) -> list[str]:
    """Undo the head start that `usefixtures` gave to the `unlisted` fixtures and to what they need.

    pytest's `order` is sorted by scope, so wider fixtures come before the unlisted ones. They stay there:

        order   model (session), fault_campaign, fault_subject, pruned
        result  model (session), pruned, fault_campaign, fault_subject
    """
    start = min((order.index(name) for name in unlisted if name in order), default=len(order))
    # Parametrizing can have removed some of the listed fixtures.
    kept = [name for name in listed if name in order]
    return list(dict.fromkeys([*order[:start], *kept, *order]))


# Last, so that it sees the markers that a conftest.py adds.
@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if not isinstance(item, pytest.Function):
            continue
        # The markers of unittest methods and of single parameter sets become known only now.
        fixtures = [*item.fixturenames, *_unlisted_fixtures(item)]
        # The faults go in when all else is ready. A fixture that needs them asks for them itself.
        item.fixturenames = sorted(fixtures, key=lambda name: name == "faulty_model")
        if _COSTLY_FIXTURES.intersection(fixtures) and not config.stash[OPTIONS].enabled:
            item.add_marker(pytest.mark.skip(reason=SKIP_REASON))


def judge_declared_gates(test: pytest.Function) -> None:
    """Judge the gates that a test's markers declare, nearest first."""
    __tracebackhide__ = True
    for mark in test.iter_markers():
        if mark.name in MARKERS and (gate := MARKERS[mark.name].gate):
            call_with(mark, getattr(test.funcargs["fault_campaign"], gate))


def call_with(mark: pytest.Mark, function: Callable[..., Any]) -> Any:
    """Pass a marker's arguments to the function of the same job."""
    __tracebackhide__ = True
    check_keywords(f"keyword of the {mark.name} marker", mark.kwargs, function)
    return function(*mark.args, **mark.kwargs)


def keywords_of(item: pytest.Item, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """The keyword arguments of the nearest marker of this name, which must all be `function`'s."""
    mark = item.get_closest_marker(name)
    if mark is None:
        return {}
    if mark.args:
        raise TypeError(f"The {name} marker takes keyword arguments only, not {mark.args[0]!r}.")
    check_keywords(f"keyword of the {name} marker", mark.kwargs, function)
    return dict(mark.kwargs)
