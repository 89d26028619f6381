"""Fault properties. They need no campaign, so plain pytest runs them."""

import pytest
from classifiers.digits import CLASS_NAMES
from hypothesis import given, settings, target
from hypothesis import strategies as st

from pytest_dnnfault.strategies import bit_flips, samples


def test_low_mantissa_flips_never_change_a_one(fault_subject):
    flips = bit_flips(fault_subject, bits=range(12))

    @settings(deadline=None, derandomize=True)
    @given(samples(fault_subject, classes="one"), st.lists(flips, min_size=1, max_size=3))
    def holds(sample, faults):
        outcome = fault_subject.outcome(sample, *faults)
        target(outcome.damage)
        assert outcome.predicted == outcome.clean

    holds()


@pytest.mark.xfail(
    strict=True, raises=AssertionError, reason="one exponent flip is enough; --runxfail shows it"
)
def test_no_flip_makes_a_one_into_a_nine(fault_subject):
    @settings(deadline=None, derandomize=True)
    @given(samples(fault_subject, classes="one"), bit_flips(fault_subject, towards="nine"))
    def holds(sample, fault):
        assert CLASS_NAMES[fault_subject.outcome(sample, fault).predicted] != "nine"

    holds()
