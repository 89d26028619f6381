"""The data behind a campaign's plots."""

import base64
import io
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ..analysis.evidence import Evidence
from ..analysis.probability import PerInference
from ..campaign.campaign import Campaign
from .record import Description

_TOTALS = np.geomspace(1e-6, 1, 7)
_HISTOGRAMS, _WORST, _THUMBNAIL = 48, 8, 128


def details_of(campaign: Campaign) -> Description:
    evidence = campaign.evidence
    curves = 1 - campaign.sweep(map(PerInference, _TOTALS))["estimate"].to_numpy().reshape(len(_TOTALS), -1).T
    network = campaign.network(PerInference(_TOTALS[0]))
    present = np.flatnonzero(network.present("clean"))
    order = np.argsort(-curves[:, 0], kind="stable")
    return {
        "classes": [str(label) for label in evidence.classes.labels],
        "curves": {
            "totals": _TOTALS.tolist(),
            "classes": present[order].tolist(),
            "risks": _rounded(curves[order]),
        },
        "histograms": _histograms(campaign),
        "bits": _bit_rates(evidence),
        "worst_faults": _worst_faults(campaign, present[order], network.parts[0].probabilities),
    }


def _rounded(values: NDArray[Any]) -> Any:
    """Four digits, and None for NaN."""
    if values.ndim > 1:
        return [_rounded(row) for row in values]
    return [None if np.isnan(value) else float(f"{value:.4g}") for value in values]


def _histograms(campaign: Campaign) -> Description:
    """Each class's share of the answers. Sites with sinks come first, then those that fail most."""
    evidence, sinks = campaign.evidence, campaign.sinks()
    changed, size, names = evidence.changed, len(evidence.classes), list(evidence.site_index)
    clean = np.bincount(evidence.clean, minlength=size) / len(evidence.clean)
    rates = campaign.failure_rate("site")["estimate"].to_numpy()
    sites = []
    for site in sorted(np.lexsort((-rates, ~np.isin(names, sinks["site"])))[:_HISTOGRAMS]):
        lost, gained = changed[changed.site == site], evidence.failures[evidence.failures.site == site]
        faulty = (
            clean
            + np.bincount(gained.answer, gained.weight, size)
            - np.bincount(lost.clean, lost.weight, size)
        )
        own = [evidence.classes.number(label) for label in sinks["class"][sinks["site"] == names[site]]]
        sites.append({"site": names[site], "faulty": _rounded(np.maximum(faulty, 0)), "sinks": own})
    return {"clean": _rounded(clean), "sites": sites}


def _bit_rates(evidence: Evidence) -> Any:
    """The failure rate of each site and bit."""
    trials, width = evidence.trials, max(site.format.width for site in evidence.setting.sites)
    cells = trials.site[:, None].astype(np.int64) * width + trials.bit
    rates = evidence.failure_share(cells, len(evidence.counts) * width, evidence.alpha(None))
    return _rounded(rates.estimate.reshape(-1, width))


def _worst_faults(campaign: Campaign, weakest: NDArray[Any], chances: NDArray[Any]) -> list[Description]:
    """For each of the least trustworthy classes, a fault from the site that sends it the most."""
    evidence, found = campaign.evidence, []
    for answer in weakest[:_WORST]:
        failures = evidence.failures[evidence.failures.answer == answer]
        if len(failures.row):
            site = np.bincount(failures.site, failures.weight * chances[failures.site]).argmax()
            row = int(failures.row[np.argmax(failures.site == site)])
            sample, samples = int(evidence.trials.sample[row]), campaign.stages.samples
            found.append(
                {
                    "fault": evidence.faults_of(row),
                    "sample": sample,
                    "clean": str(evidence.classes.labels[evidence.clean[sample]]),
                    "predicted": str(evidence.classes.labels[answer]),
                    "change": f"{evidence.trials.before[row, 0]:.4g} to {evidence.trials.after[row, 0]:.4g}",
                    "image": None if samples is None else _thumbnail(samples.take([sample]).arrays[0][0]),
                }
            )
    return found


def _thumbnail(sample: NDArray[Any]) -> str | None:
    """A PNG in base64, for an input that looks like a picture."""
    from PIL import Image

    if sample.ndim == 3 and sample.shape[0] in (1, 3):
        sample = np.moveaxis(sample, 0, -1)
    pixels = np.squeeze(sample).astype(float)
    if pixels.shape[2:] not in ((), (3,)) or pixels.ndim < 2 or min(pixels.shape[:2]) < 4:
        return None
    image = Image.fromarray(((pixels - pixels.min()) * 255 / (np.ptp(pixels) or 1)).astype(np.uint8))
    image.thumbnail((_THUMBNAIL, _THUMBNAIL))
    image.save(buffer := io.BytesIO(), "PNG")
    return base64.b64encode(buffer.getvalue()).decode()
