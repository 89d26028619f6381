"""Time and memory to load and analyse ten million trials over 1,000 classes. The trials are synthetic."""

import argparse
import contextlib
import resource
import subprocess
import sys
import tempfile
import time

import numpy as np

from pytest_dnnfault import Campaign, GateFailure, PerInference, Site, load_campaign
from pytest_dnnfault.analysis.classes import Classes
from pytest_dnnfault.analysis.evidence import Setting
from pytest_dnnfault.analysis.trials import Trials
from pytest_dnnfault.campaign.results import Results, Stage

TRIALS = 10_000_000
CLASSES = 1000
SAMPLES = 5000
SINK = 701
P = PerInference(0.01)


def write(path, site_count):
    """A fifth of the trials fail, and three in ten of those end in the sink. Sites differ 1,000-fold in size."""
    rng = np.random.default_rng(0)
    clean = np.arange(SAMPLES) % CLASSES
    sample = rng.integers(SAMPLES, size=TRIALS, dtype=np.int32)
    wrong = np.where(rng.random(TRIALS) < 0.3, SINK, rng.integers(CLASSES, size=TRIALS))
    values = rng.random((TRIALS, 1))
    predicted = np.where(rng.random(TRIALS) < 0.2, wrong, clean[sample]).astype(np.int32)
    trials = Trials(
        sample=sample,
        site=rng.integers(site_count, size=TRIALS, dtype=np.int32),
        index=rng.integers(1000, size=(TRIALS, 1)),
        bit=rng.integers(32, size=(TRIALS, 1), dtype=np.int8),
        before=values,
        after=values,
        predicted=predicted,
        failed=predicted != clean[sample],
        finite=np.ones(TRIALS, bool),
        weight=1.4 * values[:, 0] + 0.02,
    )
    sizes = np.geomspace(1e6, 1e3, site_count).astype(int).tolist()
    setting = Setting(
        sites=tuple(
            Site(f"layer{n}", "activations", "Conv2d", (size,), "float32") for n, size in enumerate(sizes)
        ),
        bits=(tuple(range(32)),) * site_count,
        fault="flip",
        bits_per_fault=1,
        faults_per_trial=1,
        sampling="guided",
        weight_cap=1.43,
        seed=0,
        nonfinite="argmax",
        confidence=0.95,
        coverage=1.0,
    )
    stages = [Stage(trials, clean, fallback=None)]
    results = Results(setting, Classes(CLASSES), labels=clean, provenance={}, planned=1, stages=stages)
    Campaign(results, None, depth=1).save(path)


@contextlib.contextmanager
def timed(step):
    started = time.perf_counter()
    with contextlib.suppress(GateFailure):
        yield
    print(f"{step}: {time.perf_counter() - started:.2f} s")


def analyse(path):
    with timed("all"):
        with timed("load"):
            campaign = load_campaign(path)
        with timed("failure rates"):
            for by in (None, "site", "bit"):
                campaign.failure_rate(by)
        with timed("network"):
            campaign.network(P).trustworthiness()
            campaign.network(P).locate(SINK)
        with timed("sinks"):
            assert set(campaign.sinks()["class"]) == {SINK}
        with timed("trustworthy gate"):
            campaign.assert_trustworthy(0.99, p=P)
        with timed("sink gate"):
            campaign.assert_no_sinks()
    print(f"{resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024:.0f} MB for the whole process")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sites", type=int, default=120)
    parser.add_argument("--write", metavar="FILE", help="only write the campaign")
    parser.add_argument("--analyse", metavar="FILE", help="only analyse this campaign")
    options = parser.parse_args()
    if options.write:
        write(options.write, options.sites)
    elif options.analyse:
        analyse(options.analyse)
    else:
        # Separate processes keep the writing out of the peak memory.
        with tempfile.TemporaryDirectory() as folder:
            for step in ("--write", "--analyse"):
                command = [
                    sys.executable,
                    __file__,
                    f"--sites={options.sites}",
                    step,
                    f"{folder}/campaign.npz",
                ]
                subprocess.run(command, check=True)
