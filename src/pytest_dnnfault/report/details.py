"""The data behind a campaign's plots, and its worst faults."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.evidence import Evidence
from ..analysis.probability import PerInference
from ..campaign.campaign import Campaign
from .record import Description

# The chances of a fault per inference at which curves are drawn: one to a decade.
_TOTALS = np.geomspace(1e-6, 1, 7)
# These keep the page of a large model to a few megabytes.
_MOST_HISTOGRAMS = 48
_MOST_WORST_FAULTS = 8
_THUMBNAIL_PIXELS = 128
# An input with a shorter side is a table or a signal.
_SMALLEST_PICTURE = 4
_GREY_OR_COLOUR = (1, 3)


def details_of(campaign: Campaign, *, samples: bool) -> Description:
    """The plots' data and the worst faults. Only with `samples` does it hold anything of the inputs."""
    evidence = campaign.evidence
    networks = [campaign.network(PerInference(total)) for total in _TOTALS]
    risks = np.stack([network.risk("clean")["estimate"].to_numpy() for network in networks], axis=1)
    present = np.flatnonzero(networks[0].present("clean"))
    at_rarest_faults = risks[present, 0]
    weakest = present[np.argsort(-at_rarest_faults, kind="stable")]
    worst_trials = _worst_trials(evidence, weakest, networks[0].parts[0].probabilities)
    worst_faults = [_fault(evidence, trial) for trial in worst_trials]
    if samples:
        _add_samples(campaign, worst_trials, worst_faults)
    return {
        "classes": [str(label) for label in evidence.classes.labels],
        "curves": {
            "totals": _TOTALS.tolist(),
            "classes": weakest.tolist(),
            "risks": _rounded(risks[weakest]),
        },
        "histograms": _histograms(campaign),
        "bits": _bit_rates(evidence),
        "worst_faults": worst_faults,
    }


def _rounded(values: NDArray[Any]) -> Any:
    """Four digits, and None for NaN."""
    if values.ndim > 1:
        return [_rounded(row) for row in values]
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]


def _histograms(campaign: Campaign) -> Description:
    """Each class's share of the answers, without faults and with one at each site."""
    evidence = campaign.evidence
    sinks = campaign.sinks()
    classes = len(evidence.classes)
    names = list(evidence.site_index)
    clean = np.bincount(evidence.clean, minlength=classes) / len(evidence.clean)

    # Sites with sinks are shown in any case, and then those that fail most.
    rates = campaign.failure_rate("site")["estimate"].to_numpy()
    without_sinks = ~np.isin(names, sinks["site"])
    shown = np.lexsort((-rates, without_sinks))[:_MOST_HISTOGRAMS]

    sites = []
    for site in sorted(shown):
        changed = evidence.changed[evidence.changed.site == site]
        failures = evidence.failures[evidence.failures.site == site]
        lost = np.bincount(changed.clean, changed.weight, classes)
        gained = np.bincount(failures.answer, failures.weight, classes)
        own_sinks = sinks["class"][sinks["site"] == names[site]]
        sites.append(
            {
                "site": names[site],
                "faulty": _rounded(np.maximum(clean + gained - lost, 0)),
                "sinks": [evidence.classes.number(label) for label in own_sinks],
            }
        )
    return {"clean": _rounded(clean), "sites": sites}


def _bit_rates(evidence: Evidence) -> Any:
    """The failure rate of each site (a row) and bit (a column)."""
    sites = evidence.setting.sites
    width = max(site.format.width for site in sites)
    cells = evidence.trials.site[:, None].astype(np.int64) * width + evidence.trials.bit
    rates = evidence.failure_share(cells, len(sites) * width, evidence.alpha(None))
    return _rounded(rates.estimate.reshape(-1, width))


def _worst_trials(evidence: Evidence, weakest: NDArray[Any], site_chances: NDArray[Any]) -> list[int]:
    """For each of the least trustworthy classes, a trial from the site that sends it the most."""
    trials = []
    for answer in weakest[:_MOST_WORST_FAULTS]:
        failures = evidence.failures[evidence.failures.answer == answer]
        if len(failures.row):
            harm = np.bincount(failures.site, failures.weight * site_chances[failures.site])
            trials.append(int(failures.row[failures.site == harm.argmax()][0]))
    return trials


def _fault(evidence: Evidence, trial: int) -> Description:
    sample = int(evidence.trials.sample[trial])
    labels = evidence.classes.labels
    return {
        "fault": evidence.faults_of(trial),
        "sample": sample,
        "clean": str(labels[evidence.clean[sample]]),
        "predicted": str(labels[evidence.trials.predicted[trial]]),
        "change": None,
        "image": None,
    }


def _add_samples(campaign: Campaign, trials: list[int], faults: list[Description]) -> None:
    """Give each fault its sample as a picture, and the value that it struck, as far as they are known."""
    table = campaign.trials
    rows_per_trial = len(table) // len(campaign.evidence.trials)
    samples = None if campaign.runner is None else campaign.runner.samples
    for trial, fault in zip(trials, faults, strict=True):
        first = table.iloc[trial * rows_per_trial]
        # NaN stands for a value that was not kept. Only the faulty value can really be NaN.
        if not np.isnan(first["before"]):
            fault["change"] = f"{first['before']:.4g} to {first['after']:.4g}"
        if samples is not None:
            first_input = samples.take([fault["sample"]]).arrays[0]
            fault["image"] = _thumbnail(first_input[0])


def _thumbnail(sample: NDArray[Any]) -> str | None:
    """A PNG in base64, for an input that looks like a picture."""
    from PIL import Image

    if sample.ndim == 3 and sample.shape[0] in _GREY_OR_COLOUR:
        sample = np.moveaxis(sample, 0, -1)
    pixels = np.squeeze(sample).astype(float)
    is_grey = pixels.ndim == 2
    is_colour = pixels.shape[2:] == (3,)
    if not (is_grey or is_colour) or min(pixels.shape[:2]) < _SMALLEST_PICTURE:
        return None
    brightness = (pixels - pixels.min()) / (np.ptp(pixels) or 1)
    image = Image.fromarray((255 * brightness).astype(np.uint8))
    image.thumbnail((_THUMBNAIL_PIXELS, _THUMBNAIL_PIXELS))
    png = io.BytesIO()
    image.save(png, "PNG")
    return base64.b64encode(png.getvalue()).decode()
