"""The fixtures that tests ask for. Users define `fault_subject` and `fault_federation`."""

from collections.abc import Iterator
from functools import partial
from typing import TYPE_CHECKING, Any

import pytest

from .activity import ACTIVITY
from .injection import INJECTION, Injection, without_faults
from .markers import SKIP_REASON, call_with, keywords_of
from .options import OPTIONS, PluginOptions
from .resources import RESOURCES

if TYPE_CHECKING:
    from ..campaign.campaign import Campaign
    from ..faults.kinds import Fault
    from ..repair.federation import Federation
    from ..repair.result import Repair
    from ..subject.subject import Subject


@pytest.fixture
def fault_campaign(request: pytest.FixtureRequest, fault_subject: "Subject") -> "Campaign":
    """The campaign of the nearest fault_campaign marker on `fault_subject`, or the default one."""
    options = _options_or_skip(request.config)
    from ..campaign.run import run_campaign

    resources = request.config.stash[RESOURCES]
    given = keywords_of(request.node, "fault_campaign", run_campaign)
    defaults = dict(resources.campaign_options)
    if not _sets_size(given):
        defaults["trials"] = options.trials
    campaign = run_campaign(fault_subject, **(defaults | given))
    request.config.stash[ACTIVITY].fixture_campaign = campaign
    if "faulty_model" in request.fixturenames:
        # A gate may draw more trials, and the faulty model is the very object that they run on.
        campaign.stages.while_gating = partial(without_faults, request.config)
    return campaign


def _sets_size(given: dict[str, Any]) -> bool:
    """Whether a marker says how many trials to run in a way that excludes `trials`."""
    return "max_trials" in given or "precision" in given or given.get("sampling") == "exhaustive"


@pytest.fixture
def faulty_model(request: pytest.FixtureRequest, fault_subject: "Subject") -> Iterator[Any]:
    """The model of `fault_subject`, with the faults of the test's bit_flip markers in it.

    Fixtures that do not ask for it are set up without the faults. The test fails if a fault never strikes.
    """
    injection = Injection(fault_subject, _marked_faults(request.node))
    model = injection.start()
    request.config.stash[INJECTION] = injection
    yield model
    del request.config.stash[INJECTION]
    injection.stop()


def _marked_faults(item: pytest.Item) -> list["Fault"]:
    from ..faults.kinds import BitFlip, Fault

    faults: list[Fault] = []
    for mark in item.iter_markers("bit_flip"):
        if mark.args and not mark.kwargs and all(isinstance(each, Fault) for each in mark.args):
            faults += mark.args
        else:
            faults.append(call_with(mark, BitFlip))
    if not faults:
        raise ValueError("faulty_model needs a fault: add @pytest.mark.bit_flip(site, index=..., bit=...).")
    return faults


@pytest.fixture
def federated_repair(request: pytest.FixtureRequest, fault_federation: "Federation") -> "Repair":
    """The repair of the nearest federated_repair marker on `fault_federation`, or the default one."""
    options = _options_or_skip(request.config)
    from ..repair.run import run_repair

    given = keywords_of(request.node, "federated_repair", run_repair)
    defaults: dict[str, Any] = {"seed": options.seed, "shared": request.config.stash[RESOURCES].repairs}
    return run_repair(fault_federation, **(defaults | given))


def _options_or_skip(config: pytest.Config) -> PluginOptions:
    options = config.stash[OPTIONS]
    if not options.enabled:
        pytest.skip(SKIP_REASON)
    return options
