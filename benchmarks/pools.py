"""The failures that pools miss: the same trials with pools, and with every trial alone."""

import time
from unittest import mock

import awkward
import models
import pandas as pd
import speed

from pytest_dnnfault import Subject, harden
from pytest_dnnfault.pools import sites as pool_sites
from pytest_dnnfault.subject.examination import Examination

# Samples, and trials for each.
ROWS = {
    "signs": (1000, 2000),
    "signs:weights": (50, 1000),
    "keras-signs": (200, 2000),
    "mobilenetv3": (16, 1000),
    "resnet18": (12, 1000),
    "resnet18:weights": (2, 1000),
    "resnet50": (3, 1000),
    "vgg16": (4, 1000),
    "distilbert": (6, 1000),
    "vit": (1, 500),
    "ties": (128, 2000),
    "int8": (40, 500),
    "routing": (500, 2000),
    "steep": (500, 2000),
    "rounding": (500, 2000),
    "threshold": (500, 2000),
    "branch": (40, 500),
}


def timed_replay(subject, trials):
    started = time.perf_counter()
    outcomes = subject.replay(trials)
    return outcomes, time.perf_counter() - started


def measure(row, data, seed, hardened):
    samples, each = ROWS[row]
    name = row.partition(":")[0]
    load = awkward.load if name in (*awkward.STEPPED, "ties", "int8") else models.load
    subject = Subject(*load(name, data, samples))
    if hardened:
        subject = harden(subject, subject)
    # Under another name, all sites are taken, and so the bounds' own.
    sites = speed.sites_of(f"hardened {row}" if hardened else row, subject)
    width = min(site.format.width for site in sites)
    trials = speed.uniform_trials(subject, sites, samples * each, seed, range(width))
    pooled, with_pools = timed_replay(subject, trials)
    with mock.patch.object(Examination, "may_pool", False):
        alone, without = timed_replay(subject, trials)
    return {
        "model": row,
        "trials": len(trials),
        "failures": alone.failed.sum(),
        "missed": (alone.failed & ~pooled.failed).sum(),
        "added": (pooled.failed & ~alone.failed).sum(),
        "x alone": round(without / with_pools, 1),
        "fallback": subject.fallback,
    }


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parser.add_argument("rows", nargs="*", default=list(ROWS))
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--hardened", action="store_true")
    options = parser.parse_args()
    # The networks with steps are so small that pools would not pay, and would so go untested.
    pool_sites._BOOKKEEPING_VALUES = 0
    results = []
    for name in options.rows:
        results.append(measure(name, options.data, options.seed, options.hardened))
        print(*results[-1].values(), flush=True)
    print(pd.DataFrame(results).to_string(index=False))
