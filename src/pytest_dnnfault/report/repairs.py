"""A repair's main results, as plain data."""

from dataclasses import asdict

import pandas as pd

from ..analysis.comparison import Comparison
from ..digests import digest
from ..repair.result import Repair
from .campaigns import rows
from .record import Description


def describe_repair(repair: Repair) -> Description:
    """What reports show of a repair."""
    models = {"before": repair.before, "control": repair.control, "after": repair.after}
    judged = {name: model for name, model in models.items() if model is not None}
    by_class = pd.DataFrame({name: model.per_class["estimate"] for name, model in judged.items()})
    answers = [model.predictions.tolist() for model in judged.values()]
    control = repair.control_history
    return {
        "key": digest(repair.method, repair.hardened, repair.history.shape, answers),
        "model": type(repair.model).__name__,
        "method": repair.method,
        "hardened": repair.hardened,
        "clients": repair.clients,
        "diagnosis": str(repair.diagnosis),
        "accuracy": {name: model.accuracy for name, model in judged.items()},
        "classes": rows(by_class.dropna().reset_index()),
        "repaired_name": repair.risks.repaired_name,
        "notes": repair.notes,
        "aimed_at": repair.classes,
        "risks": {title: _risks(each) for title, each in repair.risks.compared.items()},
        "history": repair.history.to_dict("list"),
        "control_history": None if control is None else control["server"].tolist(),
        "work": asdict(repair.costs["repair"]),
    }


def _risks(comparison: Comparison) -> list[Description]:
    """The chance of any failure, and then the classes whose risk grew most."""
    overall = comparison.overall.assign(**{"class": None})
    by_class = comparison.by_class.dropna().sort_values("estimate", ascending=False, kind="stable")
    return [*rows(overall), *rows(by_class.reset_index())]
