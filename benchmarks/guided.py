"""Guided against uniform sampling: the time to one interval width, and the time to decide a per-class gate."""

import time

import models
import numpy as np
from speed import ROWS, sites_of

from pytest_dnnfault import GateFailure, PerInference, Subject, run_campaign

WIDTH = 0.1
P = PerInference(0.01)


def timed(function):
    started = time.perf_counter()
    return function(), time.perf_counter() - started


def width(campaign):
    rate = campaign.failure_rate().iloc[0]
    return (rate["upper"] - rate["lower"]) / rate["estimate"]


def to_width(subject, sites, sampling, trials, longest):
    """Grow the campaign towards the width. A run that would outlast `longest` seconds is extrapolated."""
    for seed in range(6):
        campaign, seconds = timed(
            lambda n=trials, seed=seed: run_campaign(
                subject, sites=sites, sampling=sampling, trials=n, seed=seed
            )
        )
        growth = (width(campaign) / WIDTH) ** 2
        if abs(growth - 1) < 0.2 or seconds > 0.6 * longest:
            break
        trials = int(trials * min(growth, longest / seconds))
    return (
        {"trials": trials * len(sites), "width": width(campaign), "seconds": seconds},
        seconds * growth,
        campaign,
    )


def to_verdict(subject, sites, sampling, minimum, seed):
    def gate():
        campaign = run_campaign(subject, sites=sites, sampling=sampling, seed=seed)
        try:
            return campaign.assert_trustworthy(minimum, p=P, classes="present")
        except GateFailure as failure:
            return failure.verdict

    verdict, seconds = timed(gate)
    return verdict.status, verdict.facts["trials"], round(seconds, 2)


def measure(name, data, longest):
    subject = Subject(*models.load(name, data, ROWS[name]))
    sites = [site.name for site in sites_of(name, subject)]
    run_campaign(subject, sites=sites, trials=20)
    times = {}
    for sampling in ("uniform", "guided"):
        run, times[sampling], campaign = to_width(subject, sites, sampling, 3000 // len(sites), longest)
        print(name, sampling, run, f"-> {times[sampling]:.2f} s to a width of {WIDTH}", flush=True)
    print(name, f"guided is {times['uniform'] / times['guided']:.1f}x sooner")
    # Every class must meet a threshold of three times the worst class's risk.
    minimum = 1 - 3 * (1 - campaign.network(P).trustworthiness()["estimate"].min())
    for sampling in ("uniform", "guided"):
        runs = [
            to_verdict(subject, sites, sampling, minimum, seed)
            for seed in range(10, 15 if name == "signs" else 11)
        ]
        print(
            name,
            sampling,
            f"gate at {minimum:.6f}:",
            runs,
            f"mean {np.mean([run[2] for run in runs]):.2f} s",
            flush=True,
        )


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument("rows", nargs="*", default=["signs", "resnet18", "vgg16"])
    parser.add_argument("--seconds", type=float, default=35, help="the longest campaign")
    options = parser.parse_args()
    for row in options.rows:
        measure(row, options.data, options.seconds)
