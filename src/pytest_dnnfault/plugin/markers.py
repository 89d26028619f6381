"""Markers: each stands for a fixture, and tests that need a campaign wait for --fault-campaign."""

from collections.abc import Callable
from typing import Any

import pytest

from ..errors import check_keywords
from .options import OPTIONS

# Each marker's fixture and help text.
MARKERS = {
    "fault_campaign": ("fault_campaign", "(**options): the options of run_campaign for this test."),
    "trustworthy": ("fault_campaign", "(minimum, *, p, classes=None): a gate, as assert_trustworthy."),
    "no_sinks": ("fault_campaign", "(*, classes=None): a gate, as assert_no_sinks."),
    "bit_flip": ("faulty_model", "(site, index, bit): a fault in faulty_model. Also takes fault objects."),
    "federated_repair": ("federated_repair", "(**options): the options of run_repair for this test."),
}
COSTLY_FIXTURES = ("fault_campaign", "federated_repair")
SKIP_REASON = "fault campaigns and repairs run with --fault-campaign"


@pytest.hookimpl(tryfirst=True)
def pytest_pycollect_makeitem(collector: pytest.Module | pytest.Class, name: str, obj: Any) -> None:
    """Request markers' fixtures before tests are generated, so that a parametrized subject multiplies them."""
    if not collector.istestfunction(obj, name):
        return
    for fixture in _missing_fixtures(list(collector.iter_markers())):
        collector.add_marker(pytest.mark.usefixtures(fixture))
    function = getattr(obj, "__func__", obj)
    marks = getattr(function, "pytestmark", [])
    for fixture in _missing_fixtures(marks if isinstance(marks, list) else []):
        pytest.mark.usefixtures(fixture)(function)


def _missing_fixtures(marks: list[pytest.Mark]) -> list[str]:
    requested = {name for mark in marks if mark.name == "usefixtures" for name in mark.args}
    return sorted({MARKERS[mark.name][0] for mark in marks if mark.name in MARKERS} - requested)


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    for item in items:
        if not isinstance(item, pytest.Function):
            continue
        # Markers on a single parameter set become known only now. The list is shared between the sets.
        late = [
            name for name in _missing_fixtures(list(item.iter_markers())) if name not in item.fixturenames
        ]
        if late:
            item.fixturenames = [*item.fixturenames, *late]
        if not config.stash[OPTIONS].enabled and any(name in item.fixturenames for name in COSTLY_FIXTURES):
            item.add_marker(pytest.mark.skip(reason=SKIP_REASON))


def call_with(mark: pytest.Mark, function: Callable[..., Any]) -> Any:
    """Pass a marker's arguments to the function of the same job."""
    __tracebackhide__ = True
    check_keywords(f"keyword of the {mark.name} marker", mark.kwargs, function)
    return function(*mark.args, **mark.kwargs)


def keywords_of(item: pytest.Item, name: str, function: Callable[..., Any]) -> dict[str, Any]:
    """The keyword arguments of the nearest marker of this name."""
    mark = item.get_closest_marker(name)
    if mark is None:
        return {}
    if mark.args:
        raise TypeError(f"The {name} marker takes keyword arguments only, not {mark.args[0]!r}.")
    check_keywords(f"keyword of the {name} marker", mark.kwargs, function)
    return dict(mark.kwargs)
