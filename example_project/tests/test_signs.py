"""Stop-sign gates for the traffic-sign network. They run with --gtsrb=FILE, and training takes minutes."""

import pytest
from classifiers import signs

from pytest_dnnfault import PerInference, Subject

P = PerInference(1e-2)


@pytest.fixture(scope="module")
def fault_subject(pytestconfig):
    path = pytestconfig.getoption("gtsrb") or pytest.skip("needs --gtsrb=FILE")
    model = signs.train(*signs.load(path, "train"))
    return Subject(model, *signs.load(path, "test"), class_names=signs.CLASS_NAMES)


def test_stop_sign(fault_campaign):
    fault_campaign.assert_accuracy(0.90)  # right without faults
    fault_campaign.assert_confusion("Stop", None, 5e-4, p=P)  # a stop sign is rarely missed
    fault_campaign.assert_trustworthy(0.999, p=P, classes=["Stop"])  # "Stop" can be believed


@pytest.mark.fault_campaign(sites="features.*", bits="exponent")
def test_a_stop_sign_does_not_grant_right_of_way(fault_campaign):
    fault_campaign.assert_confusion("Stop", "Priority road", 2e-4, p=P)
