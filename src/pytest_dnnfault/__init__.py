"""Release gates for neural networks under hardware faults.

Names load on first use, so that pytest starts without NumPy or a framework.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .analysis.comparison import compare as compare
    from .analysis.probability import PerBit as PerBit
    from .analysis.probability import PerInference as PerInference
    from .analysis.sinks import find_sinks as find_sinks
    from .analysis.verdict import GateFailure as GateFailure
    from .analysis.verdict import Verdict as Verdict
    from .backends.learning import Training as Training
    from .campaign.campaign import Campaign as Campaign
    from .campaign.campaign import load_campaign as load_campaign
    from .campaign.error_rates import accuracy_under_errors as accuracy_under_errors
    from .campaign.injecttf2 import injecttf2_options as injecttf2_options
    from .campaign.network import Network as Network
    from .campaign.network import combine as combine
    from .campaign.run import run_campaign as run_campaign
    from .faults.kinds import BitFlip as BitFlip
    from .faults.kinds import Corruption as Corruption
    from .faults.kinds import StuckAt as StuckAt
    from .faults.sites import Site as Site
    from .remedies.guard import HardFaultError as HardFaultError
    from .remedies.guard import SinkGuard as SinkGuard
    from .remedies.hardening import harden as harden
    from .repair.capture.script import capture_script as capture_script
    from .repair.federation import Federation as Federation
    from .repair.parties import Client as Client
    from .repair.parties import Deployment as Deployment
    from .repair.result import Repair as Repair
    from .repair.run import run_repair as run_repair
    from .repair.selection import select_samples as select_samples
    from .repair.transport.encryption import create_key as create_key
    from .repair.transport.messages import RepairError as RepairError
    from .report.plots import figures as figures
    from .safety.hardware import Hardware as Hardware
    from .safety.safety import Plan as Plan
    from .safety.safety import Safety as Safety
    from .safety.safety import assess as assess
    from .subject.subject import Subject as Subject
    from .tasks.classification import Classification as Classification
    from .tasks.criterion import Criterion as Criterion
    from .tasks.detection import Detection as Detection
    from .tasks.multi_label import MultiLabel as MultiLabel
    from .tasks.regression import Regression as Regression
    from .tasks.segmentation import Segmentation as Segmentation
    from .tasks.tokens import Tokens as Tokens

__version__ = "0.1.0"

_HOMES = {
    "BitFlip": "faults.kinds",
    "Campaign": "campaign.campaign",
    "Classification": "tasks.classification",
    "Client": "repair.parties",
    "Corruption": "faults.kinds",
    "Criterion": "tasks.criterion",
    "Deployment": "repair.parties",
    "Detection": "tasks.detection",
    "Federation": "repair.federation",
    "GateFailure": "analysis.verdict",
    "HardFaultError": "remedies.guard",
    "Hardware": "safety.hardware",
    "MultiLabel": "tasks.multi_label",
    "Network": "campaign.network",
    "PerBit": "analysis.probability",
    "PerInference": "analysis.probability",
    "Plan": "safety.safety",
    "Regression": "tasks.regression",
    "Repair": "repair.result",
    "RepairError": "repair.transport.messages",
    "Safety": "safety.safety",
    "Segmentation": "tasks.segmentation",
    "SinkGuard": "remedies.guard",
    "Site": "faults.sites",
    "StuckAt": "faults.kinds",
    "Subject": "subject.subject",
    "Tokens": "tasks.tokens",
    "Training": "backends.learning",
    "Verdict": "analysis.verdict",
    "accuracy_under_errors": "campaign.error_rates",
    "assess": "safety.safety",
    "capture_script": "repair.capture.script",
    "combine": "campaign.network",
    "compare": "analysis.comparison",
    "create_key": "repair.transport.encryption",
    "figures": "report.plots",
    "find_sinks": "analysis.sinks",
    "harden": "remedies.hardening",
    "injecttf2_options": "campaign.injecttf2",
    "load_campaign": "campaign.campaign",
    "run_campaign": "campaign.run",
    "run_repair": "repair.run",
    "select_samples": "repair.selection",
}
__all__ = list(_HOMES)


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return sorted(_HOMES)
