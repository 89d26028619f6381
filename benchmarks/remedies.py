"""Hypothesis properties and the sink guard, on the sign network and pretrained CNNs."""

import time

import models
import numpy as np
import rivals
import torch
from hypothesis import Phase, given, seed, settings
from hypothesis import strategies as st
from speed import sites_of

from pytest_dnnfault import BitFlip, HardFaultError, SinkGuard, StuckAt, Subject, run_campaign
from pytest_dnnfault.strategies import bit_flips, samples

STOP, PRIORITY_ROAD = 14, 12


def refutes(subject, sample_strategy, fault_strategy, is_wrong, number):
    """Whether 100 examples find a counterexample, and the seconds per example."""
    outcomes = []

    @seed(number)
    @settings(max_examples=100, database=None, deadline=None, phases=[Phase.generate])
    @given(sample_strategy, fault_strategy)
    def run(sample, fault):
        outcomes.append(subject.outcome(sample, fault))

    started = time.perf_counter()
    run()
    return any(map(is_wrong, outcomes[:100])), (time.perf_counter() - started) / len(outcomes)


def properties(name, data):
    subject = Subject(*models.load(name, data, 1000))
    sites = [site for site in subject.sites if site.target == "activations" and not site.by_name_only]

    def uniform(number):
        rng = np.random.default_rng(number)
        site = sites[rng.integers(len(sites))]
        return BitFlip(site.name, rng.integers(site.size), rng.integers(32))

    stops = samples(subject, classes=STOP)
    claims = {
        "Stop stays Stop": (stops, None, lambda o: o.predicted != STOP),
        "nothing else becomes Stop": (samples(subject), STOP, lambda o: o.predicted == STOP != o.clean),
        "Stop never becomes Priority road": (stops, PRIORITY_ROAD, lambda o: o.predicted == PRIORITY_ROAD),
    }
    for claim, (which, towards, is_wrong) in list(claims.items())[: 3 if name == "signs" else 1]:
        draws = {"default": bit_flips(subject), "uniform": st.integers(0, 2**64).map(uniform)}
        draws |= {"towards": bit_flips(subject, towards=towards)} if towards else {}
        for label, faults in list(draws.items())[: 3 if name == "signs" else 1]:
            runs = [refutes(subject, which, faults, is_wrong, number) for number in range(20)]
            found, seconds = np.sum(runs, axis=0)
            print(
                f"{name}, {claim}, {label}: {found:.0f} of 20, {seconds / 20 * 1e3:.1f} ms an example",
                flush=True,
            )


def interval(row):
    return "{estimate:.3%} [{lower:.3%}, {upper:.3%}]".format(**row)


def guarding(name, data):
    count, trials = {"signs": (2000, 40_000), "vgg16": (12, 300)}[name]
    model, images, _ = models.load(name, data, 2 * count)
    first, second = Subject(model, images[:count]), Subject(model, images[count:])
    sites = [site.name for site in sites_of(name, first)]
    guard = SinkGuard(first, run_campaign(first, sites=sites, trials=trials))
    print(name, "guards", guard.restart_sites)
    for figure, row in guard.evaluate(run_campaign(second, sites=sites, trials=trials, seed=1)).iterrows():
        print(name, figure, interval(row))
    batch = images[count:][:8]
    with torch.no_grad():
        times = [rivals.seconds_per_call(lambda call=call: call(batch), 1) for call in (model, guard)]
    print(name, f"a guarded call takes {times[1] / times[0]:.2f} times a plain one")
    try:
        with first.inject(
            *(StuckAt(sites[-1], guard.sinks[0], bit, value) for bit, value in ((31, 0), (29, 1)))
        ):
            guard(batch)
        print(name, "stuck bits were not flagged")
    except HardFaultError as error:
        print(name, "flagged:", error, flush=True)


if __name__ == "__main__":
    parser = models.parser(__doc__)
    parts = {
        "properties": ["signs", "keras-signs"],
        "guarding": ["signs", "vgg16"],
    }
    parser.add_argument("parts", nargs="*", default=list(parts))
    options = parser.parse_args()
    for part in options.parts:
        for row in parts[part]:
            globals()[part](row, options.data)
