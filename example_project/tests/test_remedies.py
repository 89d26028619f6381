"""What to do about a gate that fails: harden the model, or guard its sinks."""

import pytest
from classifiers import digits

from pytest_dnnfault import GateFailure, HardFaultError, SinkGuard, StuckAt, Subject, harden, run_campaign

CONVOLUTIONS = ["features.0", "features.3"]


@pytest.mark.fault_campaign(sites=CONVOLUTIONS)
def test_the_plain_model_misses_the_stricter_gate(fault_campaign):
    with pytest.raises(GateFailure, match="FAILED"):
        fault_campaign.assert_failure_rate(0.002)


class TestHardened:
    @pytest.fixture
    def fault_subject(self, fault_subject):
        return harden(fault_subject, digits.load("validation"))

    @pytest.mark.fault_campaign(sites=CONVOLUTIONS)
    def test_it_meets_the_stricter_gate(self, fault_campaign):
        fault_campaign.assert_accuracy(0.93)
        fault_campaign.assert_failure_rate(0.002)


def test_the_guard_catches_errors_and_flags_stuck_bits(model, fault_campaign):
    images, labels = digits.load("validation")
    subject = Subject(model, images, labels, class_names=digits.CLASS_NAMES)
    guard = SinkGuard(subject, run_campaign(subject, trials=20_000))
    assert guard.evaluate(fault_campaign).loc["caught", "lower"] > 0.1

    guard(images)
    assert guard.corrections == 0
    sink = digits.CLASS_NAMES.index(guard.sinks[0])
    stuck = StuckAt("head.3", sink, bit=31, value=0), StuckAt("head.3", sink, bit=29, value=1)
    with subject.inject(*stuck), pytest.raises(HardFaultError):
        guard(images)
