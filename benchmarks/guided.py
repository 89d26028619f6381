"""What each sampling takes to reach a precision, and to decide gates, in trials and in seconds."""

import time

import models
import numpy as np
import pandas as pd
from speed import ROWS, sites_of

from pytest_dnnfault import GateFailure, PerInference, Subject, run_campaign

PRECISION = 0.1
P = PerInference(0.01)
SAMPLINGS = ("stratified", "uniform", "guided")


def verdict_of(gate):
    try:
        return gate()
    except GateFailure as failure:
        return failure.verdict


def to_precision(subject, sites, sampling, seed):
    """The trials are those that would just reach the precision, since the last stage overshoots it."""
    started = time.perf_counter()
    campaign = run_campaign(subject, sites=sites, sampling=sampling, precision=PRECISION, seed=seed)
    seconds = time.perf_counter() - started
    rate = campaign.failure_rate().iloc[0]
    width = (rate["upper"] - rate["lower"]) / rate["estimate"]
    needed = (width / PRECISION) ** 2
    trials = len(campaign.evidence.trials)
    row = {"trials": trials, "seconds": seconds, "width": width}
    return {**row, "trials needed": trials * needed, "seconds needed": seconds * needed}, campaign


def gates_from(campaign):
    """Gates that the model meets with room to spare, and the one on sinks."""
    rate = campaign.failure_rate()["estimate"].item()
    risks = campaign.network(P).risk()["estimate"].dropna()
    actual = risks.index[0]
    confusion = campaign.network(P).confusion(actual, None)["upper"].item()
    return {
        "rate": lambda other: other.assert_failure_rate(1.25 * rate),
        "trustworthy": lambda other: other.assert_trustworthy(1 - 3 * risks.max(), p=P, classes="present"),
        "confusion": lambda other: other.assert_confusion(actual, None, 2 * confusion, p=P),
        "sinks": lambda other: other.assert_no_sinks(),
    }


def to_verdict(subject, sites, sampling, gate, seed):
    started = time.perf_counter()
    verdict = verdict_of(lambda: gate(run_campaign(subject, sites=sites, sampling=sampling, seed=seed)))
    return {"trials": verdict.facts["trials"], "seconds": time.perf_counter() - started}


def measure(name, options):
    subject = Subject(*models.load(name, options.data, ROWS[name]))
    sites = [site.name for site in sites_of(name, subject)]
    run_campaign(subject, sites=sites, trials=2)
    gates = None
    for sampling in options.samplings:
        row, campaign = to_precision(subject, sites, sampling, seed=0)
        print(name, sampling, {key: round(value, 3) for key, value in row.items()}, flush=True)
        gates = gates or gates_from(campaign)
    if not options.seeds:
        return
    for title, gate in gates.items():
        for sampling in options.samplings:
            runs = [to_verdict(subject, sites, sampling, gate, 1 + seed) for seed in range(options.seeds)]
            print(name, sampling, title, np.round(pd.DataFrame(runs).mean(), 2).to_dict(), flush=True)


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument("rows", nargs="*", default=["signs", "resnet18", "vgg16", "vit"])
    parser.add_argument("--samplings", nargs="+", default=SAMPLINGS)
    parser.add_argument("--seeds", type=int, default=3, help="runs of each gate")
    arguments = parser.parse_args()
    for row in arguments.rows:
        measure(row, arguments)
