"""The fixtures that tests ask for. Users define `fault_subject` and `fault_federation`."""

from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

from .markers import SKIP_REASON, call_with, keywords_of
from .options import OPTIONS
from .recording import activity_of
from .resources import RESOURCES

if TYPE_CHECKING:
    from ..campaign.campaign import Campaign
    from ..campaign.subject import Subject
    from ..repair.federation import Federation
    from ..repair.result import Repair


@pytest.fixture
def fault_campaign(request: pytest.FixtureRequest, fault_subject: "Subject") -> "Campaign":
    """The campaign of the nearest fault_campaign marker on `fault_subject`, or the default one."""
    options, resources = request.config.stash[OPTIONS], request.config.stash[RESOURCES]
    if not options.enabled:
        pytest.skip(SKIP_REASON)
    from ..campaign.run import run_campaign

    given = keywords_of(request.node, "fault_campaign", run_campaign)
    sized = given.keys() & {"max_trials", "precision"} or given.get("sampling") == "exhaustive"
    defaults = {"seed": options.seed, "trials": None if sized else options.trials}
    shared = {"executor": resources.executor, "cache": resources.store(request)}
    campaign = run_campaign(fault_subject, **{**defaults, **shared, **given})
    activity_of(request.node).campaign = campaign
    return campaign


@pytest.fixture
def faulty_model(request: pytest.FixtureRequest, fault_subject: "Subject") -> Iterator[Any]:
    """The model of `fault_subject`, with the faults of the test's bit_flip markers in it."""
    from ..faults import BitFlip, Fault

    faults: list[Fault] = []
    for mark in request.node.iter_markers("bit_flip"):
        ready = mark.args and not mark.kwargs and all(isinstance(each, Fault) for each in mark.args)
        faults += mark.args if ready else [call_with(mark, BitFlip)]
    if not faults:
        raise ValueError("faulty_model needs a fault: add @pytest.mark.bit_flip(site, index=..., bit=...).")
    with fault_subject.inject(*faults) as model:
        yield model


@pytest.fixture
def federated_repair(request: pytest.FixtureRequest, fault_federation: "Federation") -> "Repair":
    """The repair of the nearest federated_repair marker on `fault_federation`, or the default one."""
    options, resources = request.config.stash[OPTIONS], request.config.stash[RESOURCES]
    if not options.enabled:
        pytest.skip(SKIP_REASON)
    from ..repair.run import run_repair

    given = {"seed": options.seed, **keywords_of(request.node, "federated_repair", run_repair)}
    key = repr(sorted(given.items()))
    repairs = resources.repairs.setdefault(fault_federation, {})
    if key not in repairs:
        repairs[key] = run_repair(fault_federation, **given)
    activity_of(request.node).repair = repairs[key]
    return repairs[key]
