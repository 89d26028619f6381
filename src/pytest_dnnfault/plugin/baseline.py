"""Holds a test's campaign against its baseline entry, or makes that entry."""

import shlex
from typing import TYPE_CHECKING, Any

import pytest

from ..analysis.verdict import Verdict, enforce
from .options import OPTIONS

if TYPE_CHECKING:
    from ..campaign.campaign import Campaign

ENTRIES = pytest.StashKey[dict[str, Any]]()


def check_baseline(item: pytest.Item, campaign: "Campaign") -> dict[str, Any] | None:
    """Returns the new entry when the baseline is being updated."""
    __tracebackhide__ = True
    options = item.config.stash[OPTIONS]
    if options.update_baseline:
        return campaign.baseline(tolerance=options.tolerance)
    entry = item.config.stash[ENTRIES].get(item.nodeid)
    if entry is None:
        test = f"{item.path}::{item.nodeid.partition('::')[2]}"
        command = [
            "pytest",
            "--fault-campaign",
            f"--fault-baseline={options.baseline}",
            "--fault-baseline-update",
            test,
        ]
        enforce(
            Verdict(
                "baseline",
                (),
                (f"The baseline has no entry for this test. Create it with: {shlex.join(command)}",),
            )
        )
    else:
        campaign.assert_baseline(entry, tolerance=options.tolerance)
    return None
