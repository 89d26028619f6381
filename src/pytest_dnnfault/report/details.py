"""The data behind a campaign's plots, and its worst faults."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.changes import Changed
from ..analysis.classes import MANY_CLASSES
from ..analysis.evidence import Evidence
from ..analysis.examples import accounts_of, example_among
from ..analysis.probability import PerInference
from ..campaign.campaign import Campaign
from ..columns import Ints
from .flows import flows_of
from .pictures import marked, thumbnail
from .record import Description

# The chances of a fault per inference at which curves are drawn: one to a decade.
_TOTALS = np.geomspace(1e-6, 1, 7)
# These keep the page of a large model to a few megabytes.
_MOST_WORST_FAULTS = 8
_MOST_MISSES = 10
# Of a vocabulary, the plots have so many sinks, so many weak classes and so many common ones.
_CLASSES_OF_A_KIND = 32


def details_of(campaign: Campaign, *, samples: bool) -> Description:
    """The plots' data and the worst faults. Only with `samples` does it hold anything of the inputs."""
    evidence = campaign.evidence
    details: Description = {
        "bits": _bit_rates(evidence),
        "curves": None,
        "flows": flows_of(evidence),
        "misses": [],
    }
    if evidence.known_classes is None:
        trials = _from_worst_sites(evidence, evidence.failures, _MOST_WORST_FAULTS)
    else:
        by_class = _ClassDetails(campaign)
        details |= by_class.plots_and_tables()
        trials = by_class.worst_trials()
    details["worst_faults"] = _faults(campaign, trials)
    if samples:
        _add_samples(campaign, trials, details["worst_faults"])
    return details


class _ClassDetails:
    """Its plots name a class by its position in "classes". That is its number, unless there are too many to show."""

    def __init__(self, campaign: Campaign) -> None:
        self._campaign = campaign
        self._evidence = campaign.evidence
        self._network = campaign.network(PerInference(1.0))
        curve = self._network.risk_curve("clean")
        self._risks = np.stack([curve(total).estimate for total in _TOTALS], axis=1)
        present = np.flatnonzero(self._network.present("clean"))
        self._weakest = present[np.argsort(-self._risks[present, 0], kind="stable")]
        self._sinks = campaign.sinks()
        self._shown = self._classes_to_show()
        self._most_missed = self._most_missed_classes()

    def plots_and_tables(self) -> Description:
        classes = self._evidence.classes
        curves = self._weakest[np.isin(self._weakest, self._shown)]
        return {
            "class_count": len(classes),
            "classes": [str(classes.labels[number]) for number in self._shown],
            "curves": {
                "totals": _TOTALS.tolist(),
                "classes": np.searchsorted(self._shown, curves).tolist(),
                "risks": _rounded(self._risks[curves]),
            },
            "misses": [self._miss(number) for number in self._most_missed],
        }

    def worst_trials(self) -> list[int]:
        """For the most missed and the least trustworthy classes, a trial from the site that is most to blame."""
        changes = self._evidence.changes
        blamed = [changes.losses.of_class(number) for number in self._most_missed[: _MOST_WORST_FAULTS // 2]]
        blamed += [
            changes.gains.of_class(number) for number in self._weakest[: _MOST_WORST_FAULTS - len(blamed)]
        ]
        trials = [trial for failures in blamed for trial in _from_worst_sites(self._evidence, failures, 1)]
        return list(dict.fromkeys(trials))

    def _classes_to_show(self) -> Ints:
        classes = self._evidence.classes
        if len(classes) <= MANY_CLASSES:
            return np.arange(len(classes))
        sinks = [classes.number(label) for label in self._sinks["class"].unique()]
        commonest = np.argsort(-self._evidence.clean_counts, kind="stable")
        kinds = (np.array(sinks, np.int64), self._weakest, commonest)
        return np.unique(np.concatenate([numbers[:_CLASSES_OF_A_KIND] for numbers in kinds]))

    def _most_missed_classes(self) -> list[int]:
        evidence = self._evidence
        if not evidence.has_class_sets:
            return []
        losses = evidence.changes.losses
        counts = evidence.clean_counts
        lost = np.bincount(
            losses.number, losses.weight * evidence.setting.bit_shares[losses.site], len(counts)
        )
        ranked = np.argsort(-lost / np.maximum(counts, 1), kind="stable")[:_MOST_MISSES]
        return [int(number) for number in ranked if lost[number]]

    def _miss(self, number: int) -> Description:
        chance = self._network.confusion(number, None).iloc[0]
        return {
            "class": str(self._evidence.classes.labels[number]),
            "samples": int(self._evidence.clean_counts[number]),
            **chance.to_dict(),
        }


def _rounded(values: NDArray[Any]) -> Any:
    """Four digits, and None for NaN."""
    if values.ndim > 1:
        return [_rounded(row) for row in values]
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]


def _bit_rates(evidence: Evidence) -> Any:
    """The failure rate of each site (a row) and bit (a column)."""
    sites = evidence.setting.sites
    width = max(site.format.width for site in sites)
    cells = evidence.trials.site[:, None].astype(np.int64) * width + evidence.trials.bit
    rates = evidence.failure_share(cells, len(sites) * width, evidence.alpha(None))
    return _rounded(rates.estimate.reshape(-1, width))


def _from_worst_sites(evidence: Evidence, failures: Changed, count: int) -> list[int]:
    """One of these failures from each of the `count` sites that are most to blame for them."""
    harm = np.bincount(failures.site, failures.weight * evidence.setting.bit_shares[failures.site])
    sites = [site for site in np.argsort(-harm, kind="stable")[:count] if harm[site]]
    return [example_among(evidence, failures[failures.site == site]) for site in sites]


def _faults(campaign: Campaign, trials: list[int]) -> list[Description]:
    evidence = campaign.evidence
    faults: list[Description] = [
        {
            "fault": evidence.faults_of(trial),
            "sample": int(evidence.trials.sample[trial]),
            "change": None,
            "image": None,
            "faulty_image": None,
        }
        for trial in trials
    ]
    if evidence.gives_one_class:
        labels = evidence.classes.labels
        for trial, fault in zip(trials, faults, strict=True):
            fault["clean"] = str(labels[evidence.clean[fault["sample"]]])
            fault["predicted"] = str(labels[evidence.trials.predicted[trial]])
    else:
        accounts = accounts_of(evidence, trials, campaign.runner.descriptions if campaign.runner else None)
        for fault, account in zip(faults, accounts, strict=True):
            fault["account"] = account
    return faults


def _add_samples(campaign: Campaign, trials: list[int], faults: list[Description]) -> None:
    """Give each fault its sample as a picture, and the value that it struck, as far as they are known."""
    table = campaign.trials
    rows_per_trial = len(table) // len(campaign.evidence.trials)
    for trial, fault in zip(trials, faults, strict=True):
        first = table.iloc[trial * rows_per_trial]
        # NaN stands for a value that was not kept. Only the faulty value can really be NaN.
        if not np.isnan(first["before"]):
            fault["change"] = f"{first['before']:.4g} to {first['after']:.4g}"
        fault |= _pictures(campaign, trial)


def _pictures(campaign: Campaign, trial: int) -> Description:
    """The trial's sample, or two with the boxes or masks before and after."""
    if campaign.runner is None:
        return {}
    failure = campaign.evidence.trials[[trial]]
    sample = campaign.runner.samples.take(failure.sample).arrays[0][0]
    if campaign.evidence.has_class_sets:
        (account,) = campaign.runner.accounts(failure)
        if account and (pair := marked(sample, account.clean, account.faulty)):
            return dict(zip(("image", "faulty_image"), pair, strict=True))
    return {"image": thumbnail(sample)}
