"""Three banks each hold some digits only. Together they repair the classes that a campaign finds weakest."""

import pytest
import torch
from classifiers import digits
from classifiers.training import fit

from pytest_dnnfault import Federation, PerInference, Subject, compare, run_campaign, run_repair

P = PerInference(1e-2)
BANKS = ([0, 1, 2, 3], [4, 5, 6], [7, 8, 9])


def subject_of(model, split):
    return Subject(model, *digits.load(split), class_names=digits.CLASS_NAMES)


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


@pytest.mark.federated_repair(rounds=3)
def test_repair_pays(federated_repair):
    federated_repair.assert_gain(0.05)
    federated_repair.assert_gain(0.0, over="control")
    federated_repair.assert_gain(0.15, classes=["nine"])


class TestTheWeakestClasses:
    @pytest.fixture
    def fault_subject(self, fault_federation):
        """The classes are chosen on validation data, so the test set stays for the final figures."""
        return subject_of(fault_federation.model, "validation")

    def test_become_more_trustworthy(self, fault_campaign, fault_federation, capsys):
        weakest = fault_campaign.network(P).weakest(3, against="labels")
        repair = run_repair(fault_federation, rounds=5, classes=weakest, control=False)
        before, after = (
            run_campaign(subject_of(model, "test")) for model in (fault_federation.model, repair.model)
        )
        moved = compare(before, after, p=P, against="labels").by_class.loc[weakest]
        with capsys.disabled():
            print("\nRisk against the labels, before and after the repair:", moved.round(3), sep="\n")
        assert moved["estimate"].mean() < -0.05
