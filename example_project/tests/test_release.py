"""What the digit reader must meet before it ships. It reads the amounts on cheques."""

import pytest
from classifiers import digits

from pytest_dnnfault import PerInference

P = PerInference(1e-2)  # one inference in a hundred meets a flip


def test_reads_digits_without_faults(fault_campaign):
    fault_campaign.assert_accuracy(0.93)


@pytest.mark.trustworthy(0.999, p=P)
def test_every_answer_can_be_believed(): ...


def test_a_one_is_rarely_read_as_a_seven(fault_campaign):
    fault_campaign.assert_confusion("one", "seven", 1e-4, p=P)


def test_most_flips_are_harmless(fault_campaign):
    fault_campaign.assert_failure_rate(0.04)


@pytest.mark.fault_campaign(target="weights")
def test_most_weight_flips_are_harmless(fault_campaign):
    fault_campaign.assert_failure_rate(0.02)


@pytest.mark.fault_campaign(sites="head.*", bits="exponent")
@pytest.mark.no_sinks(classes=["nine"])
def test_faults_in_the_head_do_not_inflate_amounts(): ...


@pytest.mark.bit_flip("features.3", index=123, bit=20)
def test_a_mantissa_flip_keeps_the_accuracy(faulty_model):
    images, labels = digits.load("test")
    assert (faulty_model(images).argmax(1) == labels).float().mean() > 0.93
