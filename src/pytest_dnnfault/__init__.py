"""Release gates for PyTorch and Keras classifiers under hardware faults.

Names load on first use, so that pytest starts without NumPy or a framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.comparison import compare as compare
    from .analysis.network import Network as Network
    from .analysis.network import combine as combine
    from .analysis.probability import PerBit as PerBit
    from .analysis.probability import PerInference as PerInference
    from .analysis.sinks import find_sinks as find_sinks
    from .analysis.verdict import GateFailure as GateFailure
    from .analysis.verdict import Verdict as Verdict
    from .campaign.campaign import Campaign as Campaign
    from .campaign.campaign import load_campaign as load_campaign
    from .campaign.error_rates import accuracy_under_errors as accuracy_under_errors
    from .campaign.injecttf2 import injecttf2_options as injecttf2_options
    from .campaign.run import run_campaign as run_campaign
    from .campaign.subject import Subject as Subject
    from .faults import BitFlip as BitFlip
    from .faults import Corruption as Corruption
    from .faults import StuckAt as StuckAt
    from .sites import Site as Site

_HOMES = {
    "BitFlip": "faults",
    "Campaign": "campaign.campaign",
    "Corruption": "faults",
    "GateFailure": "analysis.verdict",
    "Network": "analysis.network",
    "PerBit": "analysis.probability",
    "PerInference": "analysis.probability",
    "Site": "sites",
    "StuckAt": "faults",
    "Subject": "campaign.subject",
    "Verdict": "analysis.verdict",
    "accuracy_under_errors": "campaign.error_rates",
    "combine": "analysis.network",
    "compare": "analysis.comparison",
    "find_sinks": "analysis.sinks",
    "injecttf2_options": "campaign.injecttf2",
    "load_campaign": "campaign.campaign",
    "run_campaign": "campaign.run",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
