"""Sampling, bounds and stopping against exhaustive truth, over many seeds."""

from contextlib import suppress

import numpy as np
import pytest
from scipy import stats
from support import tiny_subject

from pytest_dnnfault import GateFailure, PerInference, run_campaign

SEEDS = range(200)
P = PerInference(0.05)


@pytest.fixture(scope="module")
def tiny():
    """Class 2 is rare: it has 2 of the 20 samples."""
    return tiny_subject()


def estimates(campaign):
    network = campaign.network(P)
    tables = [
        campaign.failure_rate(),
        campaign.failure_rate("site"),
        network.trustworthiness(),
        network.confusion(2, None),
    ]
    return np.concatenate([*tables, network.confusion(0, 2)])


def at_most(count, share):
    """A one-sided binomial test at 1%."""
    return stats.binomtest(int(count), len(SEEDS), share, alternative="greater").pvalue > 0.01


def passes(gate):
    with suppress(GateFailure):
        return gate().passed
    return False


@pytest.mark.parametrize(
    "options", [{}, {"sampling": "uniform"}, {"target": "weights"}, {"fault": "stuck-at-1"}], ids=str
)
def test_estimates_are_unbiased_and_intervals_cover(tiny, options):
    truth = estimates(run_campaign(tiny, **{**options, "sampling": "exhaustive"}))[:, 0]
    found = np.array([estimates(run_campaign(tiny, **options, trials=150, seed=seed)) for seed in SEEDS])
    assert (stats.ttest_1samp(found[..., 0], truth).pvalue > 0.01 / len(truth)).all()
    assert all(at_most(misses, 0.05) for misses in ((found[..., 1] > truth) | (found[..., 2] < truth)).sum(0))


def test_guided_sampling_varies_less_than_uniform(tiny):
    rates = {
        sampling: [
            run_campaign(tiny, sampling=sampling, trials=100, seed=s).failure_rate().iloc[0, 0]
            for s in range(60)
        ]
        for sampling in ("guided", "uniform")
    }
    assert np.var(rates["guided"]) < np.var(rates["uniform"]) / 1.5


def test_a_gate_just_out_of_reach_rarely_passes_despite_early_stopping(tiny):
    exact = run_campaign(tiny, sampling="exhaustive")
    rate, trust = exact.failure_rate().iloc[0, 0], exact.network(P).trustworthiness().iloc[2, 0]
    wrong = np.zeros(2)
    for seed in SEEDS:
        campaign = run_campaign(tiny, seed=seed, max_trials=4800)
        wrong[0] += passes(lambda c=campaign: c.assert_failure_rate(rate * 0.999))
        wrong[1] += passes(lambda c=campaign: c.assert_trustworthy(trust + 1e-7, p=P, classes=2))
    assert campaign.stages.planned > 2
    assert all(at_most(count, 0.05) for count in wrong)


def test_a_model_at_half_the_allowed_risk_passes(tiny):
    risk = 1 - run_campaign(tiny, sampling="exhaustive").network(P).trustworthiness()["estimate"]
    minimum = (1 - 2 * risk).to_dict()
    passed = [
        passes(lambda s=seed: run_campaign(tiny, seed=s).assert_trustworthy(minimum, p=P)) for seed in SEEDS
    ]
    assert np.mean(passed) >= 0.9


def test_a_verdict_does_not_depend_on_the_gates_before_it(tiny):
    fresh, used = run_campaign(tiny), run_campaign(tiny)
    rate = fresh.failure_rate().iloc[0, 0]
    assert used.assert_failure_rate(rate * 1.15).facts["trials"] > len(fresh.trials)
    assert used.assert_failure_rate(rate * 2) == fresh.assert_failure_rate(rate * 2)


def test_a_campaign_runs_to_a_precision(tiny):
    rate = run_campaign(tiny, precision=0.05).failure_rate().iloc[0]
    assert 0.02 < (rate["upper"] - rate["lower"]) / rate["estimate"] <= 0.05
    with pytest.raises(RuntimeError, match="Raise max_trials"):
        run_campaign(tiny, precision=0.05, max_trials=100)


def test_a_baseline_passes_the_same_model_and_catches_twice_the_failure_rate(tiny):
    entry = run_campaign(tiny, seed=1000).baseline()
    # Halving what the baseline saw is the same as doubling what the model does.
    halved = {**entry, "failure_rate": {name: value / 2 for name, value in entry["failure_rate"].items()}}
    same = doubled = 0
    for seed in range(60):
        campaign = run_campaign(tiny, seed=seed)
        same += passes(lambda c=campaign: c.assert_baseline(entry))
        doubled += passes(lambda c=campaign: c.assert_baseline(halved))
    assert (same >= 57, doubled <= 3) == (True, True)
