"""Time and memory to load and analyse ten million trials over 1,000 classes. The trials are synthetic."""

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
from pytest_dnnfault.campaign.stages import Stage, Stages

TRIALS, CLASSES, SAMPLES, SITES = 10_000_000, 1000, 5000, 23


def write(path):
    rng = np.random.default_rng(0)
    clean, sample = np.arange(SAMPLES) % CLASSES, rng.integers(SAMPLES, size=TRIALS, dtype=np.int32)
    wrong = np.where(rng.random(TRIALS) < 0.3, 701, rng.integers(CLASSES, size=TRIALS))
    predicted = np.where(rng.random(TRIALS) < 0.2, wrong, clean[sample]).astype(np.int32)
    site, values = rng.integers(SITES, size=TRIALS, dtype=np.int32), rng.random((TRIALS, 1))
    index, bit = rng.integers(4096, size=(TRIALS, 1)), rng.integers(32, size=(TRIALS, 1), dtype=np.int8)
    trials = Trials(
        sample, site, index, bit, values, values, predicted, np.ones(TRIALS, bool), values[:, 0] + 0.4
    )
    sites = tuple(Site(f"layer{n}", "activations", "Conv2d", (4096,), "float32") for n in range(SITES))
    setting = Setting(
        sites, (tuple(range(32)),) * SITES, "flip", 1, 1, "guided", 1.43, 0, "argmax", 0.95, 1.0
    )
    Campaign(Stages(setting, Classes(CLASSES), clean, {}, 1, [Stage(trials, clean, None)], None)).save(path)


def analyse(path):
    started, p = time.perf_counter(), PerInference(0.01)
    campaign = load_campaign(path)
    for by in (None, "site", "bit"):
        campaign.failure_rate(by)
    campaign.network(p).trustworthiness()
    campaign.network(p).locate(701)
    assert set(campaign.sinks()["class"]) == {701}
    with contextlib.suppress(GateFailure):
        campaign.assert_trustworthy(0.99, p=p)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1024
    print(f"{time.perf_counter() - started:.1f} s, {peak:.0f} MB for the whole process")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        {"write": write, "analyse": analyse}[sys.argv[1]](sys.argv[2])
    else:
        with tempfile.TemporaryDirectory() as folder:
            for step in ("write", "analyse"):
                subprocess.run([sys.executable, __file__, step, f"{folder}/campaign.npz"], check=True)
