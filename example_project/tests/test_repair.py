"""Three banks each hold some digits only. Together they repair the classes that a campaign finds weakest."""

import pytest
import torch
from classifiers import digits
from classifiers.training import fit

from pytest_dnnfault import Federation, PerBit, Subject, run_repair

P = PerBit(1e-9)
BANKS = ([0, 1, 2, 3], [4, 5, 6], [7, 8, 9])


@pytest.fixture(scope="module")
def fault_federation():
    """The model was trained when few eights and nines had been collected."""
    images, labels = digits.load("train")
    early = (labels < 8) | (torch.arange(len(labels)) < 250)
    model = fit(digits.build, images[early], labels[early], epochs=2, rate=3e-3)
    clients = [
        (images[own], labels[own]) for bank in BANKS for own in [torch.isin(labels, torch.tensor(bank))]
    ]
    return Federation(model, clients, digits.load("test"), class_names=digits.CLASS_NAMES)


@pytest.fixture(scope="module")
def fault_subject(fault_federation):
    """The weakest classes are found on validation data, so the test set stays for the final figures."""
    return Subject(fault_federation.model, *digits.load("validation"), class_names=digits.CLASS_NAMES)


def test_one_run_makes_the_model_more_accurate_and_safer(fault_campaign, fault_federation):
    repair = run_repair(fault_federation, rounds=3, classes=fault_campaign, harden=True)
    repair.assert_gain(0.05)
    repair.assert_gain(0.0, over="control")
    repair.assert_gain(0.15, classes=["nine"])
    # Under faults, every digit's risk has fallen by at least a quarter.
    repair.assert_no_less_trustworthy(-0.25, p=P)
