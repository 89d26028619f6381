"""What one run of one test did: its verdicts, and the campaigns and repairs that it used."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import pytest

from ..analysis.verdict import Verdict
from ..events import Event, Judged, Used, listening

if TYPE_CHECKING:
    from ..campaign.campaign import Campaign


@dataclass(eq=False)
class Use:
    """A campaign, an assessment or a repair, as one test used it.

    `gates` names this test's gates on it, `gated` is what they hold, and `baseline_key` names its entry in the baseline.
    `description` is for reports, and is None whenever a gate may have drawn trials since it was made.
    """

    result: Any
    gates: set[str] = field(default_factory=set)
    gated: list[Any] = field(default_factory=list)
    baseline_key: str | None = None
    description: dict[str, Any] | None = None


@dataclass
class Activity:
    """`uses` are by the id of their result, in order of first use. `new_entries` are for a baseline update."""

    verdicts: list[Verdict] = field(default_factory=list)
    uses: dict[int, Use] = field(default_factory=dict)
    fixture_campaign: "Campaign | None" = None
    new_entries: dict[str, Any] = field(default_factory=dict)
    failed: bool = False

    def note(self, event: Used) -> None:
        """Count a campaign or a repair as used."""
        use = self.uses.setdefault(id(event.result), Use(event.result))
        use.description = None
        if event.gate is not None:
            use.gates.add(event.gate)
        if event.gated is not None:
            use.gated.append(event.gated)

    @contextmanager
    def recording(self, *, uses: bool) -> Iterator[None]:
        """Record the verdicts of all threads inside a block, and also the `uses` if asked to."""
        __tracebackhide__ = True

        def hear(event: Event) -> None:
            if isinstance(event, Judged):
                self.verdicts.append(event.verdict)
            elif uses:
                self.note(event)

        with listening(hear):
            yield

    def include(self, other: "Activity") -> None:
        """Count all that `other` used as used here too."""
        for use in other.uses.values():
            self.note(Used(use.result))
            self.uses[id(use.result)].gates |= use.gates
            self.uses[id(use.result)].gated += use.gated

    def campaigns(self) -> list[Use]:
        """The campaign of the `fault_campaign` fixture, and then the others in order of first use."""
        from ..campaign.campaign import Campaign

        found = [use for use in self.uses.values() if isinstance(use.result, Campaign)]
        return sorted(found, key=lambda use: use.result is not self.fixture_campaign)

    def safeties(self) -> list[Use]:
        """What `assess` gave, in order of first use."""
        from ..safety.safety import Safety

        return [use for use in self.uses.values() if isinstance(use.result, Safety)]

    def repairs(self) -> list[Use]:
        """The repairs, in order of first use."""
        from ..repair.result import Repair

        return [use for use in self.uses.values() if isinstance(use.result, Repair)]


# One test runs at a time, so this is kept on the config, where fixtures of every scope can find it.
ACTIVITY = pytest.StashKey[Activity]()
