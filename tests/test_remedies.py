"""Strategies, hardening and the sink guard, on both frameworks."""

import numpy as np
import pytest
import torch
from hypothesis import find, given, settings, target
from hypothesis import strategies as st
from hypothesis.errors import InvalidArgument
from support import NAMES
from test_torch_models import Net, branches, residual_net, subject_of
from torch import nn

from pytest_dnnfault import (
    BitFlip,
    Corruption,
    HardFaultError,
    SinkGuard,
    StuckAt,
    Subject,
    harden,
    run_campaign,
)
from pytest_dnnfault.strategies import bit_flips, samples, stuck_ats


def test_strategies_keep_to_their_filters(twin, subject):
    @settings(max_examples=40)
    @given(
        bit_flips(subject, sites="conv*", bits="mantissa"),
        stuck_ats(subject, sites=twin.weight("out"), target="weights", bits=["sign", 3], value=0),
        samples(subject, classes="cat"),
    )
    def check(flip, stuck, sample):
        assert (flip.site in ("conv1", "conv2"), flip.bit < 23) == (True, True)
        assert (stuck.site, stuck.bit in (3, 31), stuck.value) == (twin.weight("out"), True, 0)
        outcome = subject.outcome(sample, flip, stuck)
        target(outcome.damage)
        assert NAMES[outcome.clean] == "cat"

    check()


def test_a_failure_with_several_faults_shrinks_to_one_that_pastes(subject):
    def becomes_dog(case):
        return NAMES[subject.outcome(case[0], *case[1]).predicted] == "dog"

    cases = st.tuples(
        samples(subject, classes="ant"), st.lists(bit_flips(subject, towards="dog"), min_size=1, max_size=4)
    )
    sample, (fault,) = find(cases, becomes_dog, settings=settings(max_examples=100))
    assert becomes_dog((sample, [eval(repr(fault), {"BitFlip": BitFlip})]))


def test_strategies_lean_towards_harm(subject):
    harmful = []

    @settings(max_examples=100)
    @given(samples(subject), bit_flips(subject))
    def count(sample, fault):
        harmful.append(subject.outcome(sample, fault).damage > 0)

    count()
    assert np.mean(harmful) > 3 * run_campaign(subject, trials=500).failure_rate()["upper"].item()


def test_strategies_refuse_what_matches_nothing(subject):
    for build in (
        lambda: bit_flips(subject, sites="nope"),
        lambda: stuck_ats(subject, bits=40),
        lambda: samples(subject, classes="cow"),
    ):
        with pytest.raises(InvalidArgument):
            build()


@pytest.mark.parametrize(
    "build",
    [
        residual_net,
        lambda: Net(branches, a=nn.Conv2d(2, 6, 3, padding=1), b=nn.Conv2d(3, 2, 1), head=nn.LazyLinear(4)),
    ],
)
def test_functions_and_repeated_layers_are_bounded(build):
    torch.manual_seed(0)
    model = build()
    subject = subject_of(model, 2, 8, 10)
    model.__class__ = type("OneInput", (Net,), {"forward": lambda self, x: self.run(self, x)})
    hardened = harden(subject, subject)
    inputs = torch.tensor(subject.samples.take(range(6)).arrays[0])
    torch.testing.assert_close(hardened.model(inputs), model(inputs))
    assert hardened.model(inputs * 1e6).abs().max() < 100 < model(inputs * 1e6).abs().max()


def test_nested_keras_models_are_bounded():
    from test_keras_models import data, nested

    subject = nested()
    hardened = harden(subject, data(7, 9, 3))
    np.testing.assert_allclose(hardened.model(data(7, 9, 3)), subject.model(data(7, 9, 3)), atol=1e-6)
    assert "inner/conv_bound" in [site.name for site in hardened.sites]


@pytest.fixture
def guard(subject):
    return SinkGuard(
        subject, run_campaign(subject, sites=["dense", "relu3", "out"], trials=2000), classes=["dog"]
    )


def as_input(twin, inputs):
    return torch.tensor(inputs) if twin.is_torch else inputs


def test_the_guard_is_quiet_on_clean_data_even_on_a_run_of_one_sink_class(twin, subject, guard):
    inputs = np.concatenate([twin.inputs, np.repeat(twin.inputs[twin.labels == 3], 4, axis=0)])
    with subject.inject() as model:
        expected = twin.call(model, inputs)
    np.testing.assert_allclose(guard(as_input(twin, inputs)), expected, atol=1e-5)
    assert (guard.reruns, guard.corrections, guard.self_tests) == (np.sum(expected.argmax(1) == 3), 0, 1)


def test_the_guard_corrects_transient_faults_from_its_restart_site_on(twin, subject, guard):
    assert guard.restart_sites == {"dog": "dense"}
    sample = int(np.argmax(twin.labels != 3))

    def guarded(site, index):
        """The answer when the fault strikes the first run only."""
        strikes = iter([True])
        with subject.inject(Corruption(site, index, lambda values: 1e6 if next(strikes, False) else values)):
            return np.argmax(np.asarray(guard(as_input(twin, twin.inputs[[sample]]))))

    def into_dog(site, size):
        return next(
            n
            for n in range(size)
            if subject.outcome(sample, Corruption(site, n, lambda v: 1e6)).predicted == 3
        )

    assert guarded("relu3", into_dog("relu3", 8)) == twin.labels[sample]
    assert guarded("pool", into_dog("pool", 72)) == 3


def test_the_guard_flags_a_stuck_bit_that_feeds_a_sink(twin, subject, guard):
    faults = StuckAt("out", 3, 31, 0), StuckAt("out", 3, 30, 1)
    with subject.inject(*faults), pytest.raises(HardFaultError, match="came out as class 'dog'"):
        guard(as_input(twin, twin.inputs))


def test_the_guards_figures_match_a_count_by_hand(twin, subject, guard):
    campaign = run_campaign(subject, sites=["pool", "relu3"], sampling="exhaustive", seed=1)
    errors = campaign.trials.query("clean != predicted")
    figures = guard.evaluate(campaign)["estimate"]
    caught = np.mean((errors["predicted"] == 3) & (errors["site"] == "relu3") | ~errors["finite"])
    assert figures[["caught", "missed", "false_alarms"]].tolist() == pytest.approx(
        [caught, 1 - caught, np.mean(twin.labels == 3)]
    )
    assert 0 < figures["extra_compute"] < figures["false_alarms"]
    with pytest.raises(ValueError, match="built from"):
        guard.evaluate(run_campaign(subject, trials=10))
    with pytest.raises(ValueError, match="other weights"):
        SinkGuard(Subject(nn.Linear(2, 4), np.ones((3, 2))), campaign)
