import pytest
from classifiers import digits

from pytest_dnnfault import Subject


def pytest_addoption(parser):
    parser.addoption("--gtsrb", metavar="FILE", help="an .npz of GTSRB, for the traffic-sign gates")


@pytest.fixture(scope="session")
def model():
    """The release candidate."""
    return digits.train()


@pytest.fixture(scope="session")
def fault_subject(model):
    return Subject(model, *digits.load("test"), class_names=digits.CLASS_NAMES)
